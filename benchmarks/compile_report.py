"""Compiles workloads for an H100 with no GPU, and reports launches, host syncs and bytes.

It exits with status 1 if a count exceeds the one recorded in compile_counts.json.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh
from jax.stages import Compiled

from benchmarks import hlo_counts, jaxrl_setup, random_model
from benchmarks.workloads import WORKLOADS, Workload
from jaxrl import cli
from jaxrl.backends.devices import ACCELERATORS
from jaxrl.backends.registry import list_backends
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import AXES
from jaxrl.layers.params import flatten_params
from jaxrl.learner.train_step import LearnerShapes
from jaxrl.models.spec import ModelSpec
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.planning.plan import RunPlan
from jaxrl.planning.shapes import CompiledShapes, ShapePlanner

BASELINE_PATH = Path(__file__).with_name("compile_counts.json")
PROGRAM_NAMES = {
    "jit__run_prefill": "prefill",
    "jit__run_decode": "decode",
    "jit__run_vision": "vision",
    "jit__add_vision_gradient": "vision_gradient",
    "jit__accumulate_gradients": "gradient",
    "jit_compute_logprobs": "logprobs",
    "jit__apply_gradients_if_valid": "optimizer",
}
ProgramCounts = dict[str, dict[str, int]]


def create_h100_mesh(config: MeshConfig) -> Mesh:
    shape = [max(getattr(config, axis), 1) for axis in AXES]
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=Path(__file__).with_name("h100.pbtxt").read_text(),
        topology=f"1x1x{math.prod(shape)}",
    )
    return Mesh(np.reshape(topology.devices, shape), AXES, (AxisType.Auto,) * len(shape))


def select_largest_shapes(shapes: CompiledShapes) -> CompiledShapes:
    sampler, learner, vision = shapes
    return CompiledShapes(
        dataclasses.replace(sampler, slot_buckets=sampler.slot_buckets[-1:]),
        dataclasses.replace(learner, token_buckets=learner.token_buckets[-1:]),
        dataclasses.replace(vision, patch_buckets=vision.patch_buckets[-1:]),
    )


def plan_for_h100(workload: Workload, overrides: dict[str, Any]) -> RunPlan:
    """Plans only the largest shape of each program, and runs no batch-invariance check."""
    with tempfile.TemporaryDirectory() as model_directory:
        random_model.write_model(workload, model_directory)
        config = jaxrl_setup.build_workload_config(workload, model_directory, overrides)
        pretrained = jaxrl_setup.load_pretrained(workload, model_directory)
    backends = {backend.name: backend for backend in list_backends("hopper", config.model.dtype)}
    backends["auto"] = next(iter(backends.values()))
    backend, mesh = backends[config.model.kernels], create_h100_mesh(config.mesh)
    spec = ModelSpec.from_config(pretrained.model_config, config.model, mesh, backend)
    memory = MemoryEstimator(config, spec, ACCELERATORS["h100"], not workload.request_lengths)
    planner = ShapePlanner(memory, jaxrl_setup.get_max_prompt_length(workload), is_multi_turn=False)
    return RunPlan(config, pretrained, spec, memory, select_largest_shapes(planner.plan_shapes()))


def start_compilation(
    name: str, overrides: dict[str, Any], pool: concurrent.futures.Executor
) -> tuple[RunPlan, list[concurrent.futures.Future[Compiled]]]:
    plan = plan_for_h100(WORKLOADS[name], overrides)
    return plan, [pool.submit(program.lower().compile) for program in plan.trace_programs()]


def print_region(region: hlo_counts.Region, label: str, depth: int = 0) -> None:
    launches, host_syncs, *byte_counts = dataclasses.astuple(region.counts)
    megabytes = "".join(f" {count / 1e6:12,.0f}" for count in byte_counts)
    print(f"{'  ' * depth + label:28} {launches:9,} {host_syncs:11,}{megabytes}")
    for child in region.children:
        print_region(child, child.label, depth + 1)


def print_micro_batch_traffic(region: hlo_counts.Region, shapes: LearnerShapes) -> None:
    """Multiplies out the LM head's loop over chunks, if no other loop has an unknown length."""
    loops = [child for child in region.children if child.label == "loop x ?"]
    if len(loops) == region.counts.host_syncs == 1:
        chunk_count = math.ceil(shapes.max_tokens / shapes.logits_chunk_size)
        counts = region.counts + loops[0].counts * (chunk_count - 1)
        print_region(hlo_counts.Region("", counts, []), f"with all {chunk_count} chunks", depth=1)


def print_memory(plan: RunPlan, programs: dict[str, Compiled]) -> None:
    """Prints the planner's estimate of each phase's peak beside the compiler's figure."""

    def count_device_bytes(tree: Any) -> int:
        leaves = jax.tree.leaves(tree)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def count_peak_bytes(program_names: tuple[str, ...], *buffers: Any) -> int:
        analyses = [programs[name].memory_analysis() for name in program_names if name in programs]
        temporary_bytes = max(
            each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
            for each in analyses
        )
        return memory.state_bytes + count_device_bytes(buffers) + temporary_bytes

    memory, model = plan.memory, plan.spec.abstract_model
    image_embeddings = plan.build_policy().vision_runner.get_abstract_buffer()
    inference_model, caches = plan.model_runner.prepare_model(model)
    master = flatten_params(model)
    copies = [w for name, w in flatten_params(inference_model).items() if w is not master[name]]
    peaks = {
        "rollout": (
            memory.estimate_rollout(plan.shapes.sampler),
            count_peak_bytes(("prefill", "decode", "vision"), copies, caches, image_embeddings),
        )
    }
    if memory.is_training:
        update_programs = ("gradient", "vision_gradient", "optimizer")
        peaks["update"] = (
            memory.estimate_update(plan.shapes.learner),
            count_peak_bytes(update_programs, model.get_trainable_params(), image_embeddings),
        )
    for phase, (estimated, compiled) in peaks.items():
        print(f"{phase}: {compiled / 2**30:.1f} GiB, estimated at {estimated / 2**30:.1f}")


def report_workload(
    name: str, plan: RunPlan, programs: list[Compiled], output_directory: Path | None
) -> ProgramCounts:
    sampler, learner, _ = plan.shapes
    print(
        f"\n{name}: {plan.spec.backend.name} backend, {sampler.max_slots} slots, "
        f"micro-batches of {learner.max_tokens} tokens\n"
        f"{'':28} {'Launches':>9} {'Host syncs':>11} {'MB':>12} {'Fusion MB':>12}"
    )
    counts, programs_by_name = {}, {}
    for program in programs:
        text = program.as_text()
        program_name = PROGRAM_NAMES[re.match(r"HloModule (\w+)", text)[1]]
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
            (output_directory / f"{program_name}.hlo").write_text(text)
        region = hlo_counts.analyze_module(text)
        print_region(region, program_name)
        if program_name == "gradient":
            print_micro_batch_traffic(region, learner)
            overlapped_bytes, total_bytes = hlo_counts.count_weight_gather_bytes(text)
            if total_bytes:
                print(f"  {overlapped_bytes / total_bytes:.0%} of weight gathers overlap a matmul")
        counts[program_name] = dataclasses.asdict(region.counts)
        programs_by_name[program_name] = program
    print_memory(plan, programs_by_name)
    return counts


def list_regressions(actual: ProgramCounts, baseline: ProgramCounts) -> list[str]:
    return [
        f"{program} {metric} rose from {limit:,} to {count:,}"
        for program, counts in actual.items()
        for metric, count in counts.items()
        if count > (limit := baseline.get(program, {}).get(metric, 0))
    ]


def main() -> int:
    baselines = json.loads(BASELINE_PATH.read_text())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compile_report",
        description=__doc__,
        epilog="--config.NAME=VALUE overrides a setting, and disables the comparison.",
        allow_abbrev=False,
    )
    choices = [name for name, workload in WORKLOADS.items() if workload.preset]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=[*baselines])
    parser.add_argument("--output-directory", type=Path, help="receives each program's HLO")
    parser.add_argument("--record", action="store_true", help="save the counts as the baseline")
    options, remaining_arguments = parser.parse_known_args()
    overrides = cli.parse_overrides(remaining_arguments)
    if overrides and options.record:
        parser.error("--record takes no --config overrides.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    regressions = []
    with (
        # `get_compiler_options` then returns the options for GPUs.
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        compilations = {n: start_compilation(n, overrides, pool) for n in options.workloads}
        for name, (plan, futures) in compilations.items():
            output_directory = options.output_directory
            if output_directory and len(compilations) > 1:
                output_directory /= name
            counts = report_workload(name, plan, [f.result() for f in futures], output_directory)
            if options.record:
                baselines[name] = counts
            elif name in baselines and not overrides:
                regressions += [f"{name}: {r}" for r in list_regressions(counts, baselines[name])]
    if options.record:
        BASELINE_PATH.write_text(json.dumps(baselines, indent=2) + "\n")
    if regressions:
        print("", *regressions, "If that is intended, rerun with --record.", sep="\n")
    return int(bool(regressions))


if __name__ == "__main__":
    sys.exit(main())
