"""Runs one workload for `benchmarks.gpu`: `WORKLOAD MODEL_DIRECTORY [BACKEND STEP_COUNT]`.

Without BACKEND, it writes the model's files and prints the backend that passes the
batch-invariance check. With it, it compiles, prints a line, waits for a line on standard input, and
then prints its timings as JSON. It allocates no GPU memory before that line, so that many workers
can compile concurrently.
"""

import functools
import json
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks import jaxrl_setup, random_model
from benchmarks.floors import count_step_work
from benchmarks.workloads import WORKLOADS, Workload
from jaxrl.layers.params import Role, flatten_params, get_param_infos, replace_params
from jaxrl.models.decoder import Decoder
from jaxrl.planning import backend_selection
from jaxrl.planning.compilation import compile_programs
from jaxrl.planning.plan import RunPlan, plan_run
from jaxrl.policy import Policy
from jaxrl.sampler.sampler import GenerationOptions

# Runs one step. Returns its episodes, and its durations and counts.
StepFunction = Callable[[], tuple[list[jaxrl.Episode], dict[str, float]]]


def compile_initializer(abstract_model: Decoder) -> Callable[[], Decoder]:
    """Returns a device program for weights that are distributed as with `model.random_weights`."""
    params, infos = flatten_params(abstract_model), get_param_infos(abstract_model)

    def create_weight(name: str, param: Any) -> jax.Array:
        if param.dtype == jnp.uint16:  # the CPU's storage dtype for bf16
            return create_weight(name, param.update(dtype=jnp.bfloat16)).view(jnp.uint16)
        info, key = infos[name], jax.random.key(zlib.crc32(name.encode()), impl="rbg")
        values = jax.random.normal(key, param.shape, param.dtype)
        if param.ndim - len(info.stack.axes) == 2:
            return values * (0 if info.role is Role.LORA_B else param.shape[-1] ** -0.5)
        return values * 0.1 + (info.role is Role.SCALE)

    program = jax.jit(
        lambda: {name: create_weight(name, param) for name, param in params.items()},
        out_shardings={name: param.sharding for name, param in params.items()},
    )
    compiled = program.lower().compile()
    return lambda: replace_params(abstract_model, compiled())


def plan_workload(workload: Workload, model_directory: str, overrides: dict[str, Any]) -> RunPlan:
    return plan_run(
        jaxrl_setup.build_workload_config(workload, model_directory, overrides),
        jaxrl_setup.load_pretrained(workload, model_directory),
        jaxrl_setup.get_max_prompt_length(workload),
        is_training=not workload.request_lengths,
    )


def start_training(trainer: jaxrl.Trainer, policy: Policy) -> StepFunction:
    trainer.learner = trainer.plan.build_learner(policy)
    trainer.learner.initialize_state(lambda: policy.model, None)

    def run_step() -> tuple[list[jaxrl.Episode], dict[str, float]]:
        episodes = trainer.rollout()
        return episodes, trainer.update(episodes)

    return run_step


def start_sampling(workload: Workload, plan: RunPlan, policy: Policy) -> StepFunction:
    rng = np.random.default_rng(0)
    options = GenerationOptions(workload.max_new_tokens, temperature=0.6, rng_seed=(0, 0, 0))

    def run_step() -> tuple[list[jaxrl.Episode], dict[str, float]]:
        prompts = [rng.integers(10000, size=n, dtype=np.int32) for n, _ in workload.request_lengths]
        groups = [
            [jaxrl.Episode.from_prompt(tokens, row=index, group=index, sample=0)]
            for index, tokens in enumerate(prompts)
        ]
        start_time = time.perf_counter()
        with jaxrl_setup.limit_new_tokens(workload):
            episodes = list(plan.build_sampler(policy, options).generate_episodes(groups))
        return episodes, {"time/rollout": time.perf_counter() - start_time}

    return run_step


def reserve_memory_pool() -> None:
    """Grows the allocator's pool to one contiguous region, as preallocation would have."""
    if stats := jax.local_devices()[0].memory_stats():
        jnp.zeros((int(0.8 * stats["bytes_limit"]) // 2**20, 2**18)).block_until_ready().delete()


def time_workload(workload: Workload, model_directory: str, backend: str, step_count: int) -> None:
    overrides = {"model.kernels": backend, "run_dir": f"{model_directory}/run"}
    # Both patches keep the device's memory unused: no invariance check runs, and no weights load.
    with (
        mock.patch.object(backend_selection, "select_backend", lambda candidates, _: candidates[0]),
        mock.patch.object(RunPlan, "fits_beside_loaded_policies", return_value=False),
    ):
        if workload.request_lengths:
            plan = plan_workload(workload, model_directory, overrides)
            start_workload = functools.partial(start_sampling, workload, plan)
        else:
            questions = workload.list_questions("", step_count)
            trainer = jaxrl_setup.build_trainer(workload, model_directory, questions, overrides)
            plan, start_workload = trainer.plan, functools.partial(start_training, trainer)
    create_model = compile_initializer(plan.spec.abstract_model)
    compile_programs(plan.trace_programs())
    print("compiled", flush=True)
    input()
    reserve_memory_pool()
    run_step = start_workload(plan.build_policy(create_model()))
    steps = [run_step() for _ in range(step_count)]
    episodes, metrics = steps[-1]
    durations = [name for name in ("time/rollout", "time/update") if name in metrics]
    counts = [name for name in metrics if name.startswith("mismatch/tokens_")]
    result = {
        **{name: statistics.median(step[name] for _, step in steps[1:]) for name in durations},
        **{name: sum(step[name] for _, step in steps) for name in counts},
        "rollout/tokens": sum(len(episode.logprobs) for episode in episodes),
        "work": count_step_work(plan, episodes),
        "backend": backend,
        "slots": plan.shapes.sampler.max_slots,
    }
    print(json.dumps(result), flush=True)


def main(name: str, model_directory: str, backend: str = "", step_count: str = "") -> None:
    if backend:
        time_workload(WORKLOADS[name], model_directory, backend, int(step_count))
    else:
        random_model.write_model(WORKLOADS[name], model_directory)
        print(plan_workload(WORKLOADS[name], model_directory, {}).spec.backend.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
