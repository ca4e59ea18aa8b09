"""Compiles the 7B recipe for many simulated devices, without weights, and prints a JSON report.

python -m tests.support.large_mesh MODEL TENSOR_SIZE   # with JAX_NUM_CPU_DEVICES set
"""

import dataclasses
import json
import math
import re
import sys

import jax

from jaxrl.backends.base import Backend
from jaxrl.backends.devices import GIB, Device
from jaxrl.backends.precision import CpuPrecision
from jaxrl.backends.registry import list_backends
from jaxrl.config.loader import read_config
from jaxrl.distributed.mesh import create_mesh
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.spec import ModelSpec
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.planning.plan import RunPlan
from jaxrl.planning.shapes import ShapePlanner
from jaxrl.sampler.sampler import GenerationOptions


def get_peak_bytes(compiled):
    memory = compiled.memory_analysis()
    io_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return io_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def count_device_bytes(tree):
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def build_bf16_backend():
    """Returns the CPU's backend without float32 copies of operands, which a GPU would not make."""
    backend, precision = list_backends("cpu", "bfloat16")[0], CpuPrecision("bfloat16", False)
    matmul = dataclasses.replace(backend.matmul, precision=precision, row_multiple=8)
    attention = dataclasses.replace(backend.attention, precision=precision, matmul=matmul)
    return Backend(backend.name, matmul, attention)


def main(name, tensor_size):
    config = read_config("gsm8k_qwen2_5_7b", {"model.name": name, "mesh.tensor": int(tensor_size)})
    pretrained, mesh = PretrainedModel.from_preset(name), create_mesh(config.mesh)
    spec = ModelSpec.from_config(pretrained.model_config, config.model, mesh, build_bf16_backend())
    memory = MemoryEstimator(config, spec, Device("gpu", 60 * GIB))
    shapes = ShapePlanner(memory, config.data.max_prompt_tokens, False).plan_shapes()
    plan = RunPlan(config, pretrained, spec, memory, shapes)
    learner = plan.build_learner(policy := plan.build_policy())
    sampler = plan.build_sampler(policy, GenerationOptions(0, 1.0, (0, 0, 0)))
    prefill, *_, decode = sampler.trace_programs()
    *_, gradient, optimizer = learner.trace_programs()
    prefill, decode, gradient, optimizer = (
        program.lower().compile() for program in (prefill, decode, gradient, optimizer)
    )

    moment_bytes = count_device_bytes(learner.optimizer_state)
    training_state_bytes = count_device_bytes((learner.state, learner.reference))
    total_moment_bytes = sum(4 * x.size for x in jax.tree.leaves(learner.optimizer_state))
    gathers = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", decode.as_text())
    report = {
        "rollout": [
            memory.estimate_rollout(shapes.sampler),
            training_state_bytes + max(get_peak_bytes(prefill), get_peak_bytes(decode)),
        ],
        "update": [
            memory.estimate_update(shapes.learner),
            max(moment_bytes + get_peak_bytes(gradient), get_peak_bytes(optimizer)),
        ],
        "optimizer_fraction": moment_bytes / total_moment_bytes,
        "decode_gather_shapes": [[int(size) for size in shape.split(",")] for shape in gathers],
        "slot_count": shapes.sampler.max_slots,
        "shapes": repr(shapes),
        "allocated_bytes": sum(array.nbytes for array in jax.live_arrays()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
