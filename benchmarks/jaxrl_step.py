"""Times jaxrl on one workload. The option `plain` selects plain arithmetic."""

import contextlib
import sys
import tempfile
import time

from benchmarks import workloads  # First, because it records the start time.

# isort: split

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.floors import count_step_work
from benchmarks.jaxrl_setup import build_trainer, limit_new_tokens
from jaxrl.episode import count_packed_tokens
from jaxrl.ops.arithmetic import plain_arithmetic
from jaxrl.planning.compilation import compile_programs
from jaxrl.policy import Policy
from jaxrl.run.throughput import count_step_flops


def measure_matmul_rate(policy: Policy, token_count: int) -> float:
    """Returns the FLOP/s of isolated matmuls of `token_count` tokens with the MLP's matrices."""
    matmul, precision = policy.spec.backend.matmul, policy.spec.backend.precision
    weights = precision.from_storage_dtype(policy.model.layers.mlp.up_proj.weight[...])
    weights = precision.to_storage_dtype(weights)
    x = jnp.ones((token_count, weights.shape[-1]), precision.compute_dtype)

    @jax.jit
    def multiply_layers(x: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.lax.scan(
            lambda _, w: (matmul.compute_matmul(x, precision.from_storage_dtype(w)), None),
            jnp.zeros((token_count, weights.shape[1])),
            weights,
        )[0]

    durations = []
    for _ in range(8):
        start_time = time.perf_counter()
        multiply_layers(x, weights).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * token_count * weights.size / float(np.median(durations))


def main(working_directory: str, is_plain: bool) -> None:
    workload, questions, step_count = workloads.parse_arguments()
    overrides = {"mismatch.tolerance": float(is_plain), "run_dir": f"{working_directory}/run"}
    trainer = build_trainer(workload, workload.model_name, questions, overrides)
    plan, start_time = trainer.plan, time.perf_counter()
    compile_programs(plan.trace_programs())
    compile_seconds, timer = time.perf_counter() - start_time, workloads.StepTimer()

    work = []
    with limit_new_tokens(workload):
        for _ in range(step_count):
            episodes = trainer.rollout()
            timer.finish_sampling(sum(len(episode.logprobs) for episode in episodes))
            metrics = trainer.update(episodes)
            timer.finish_step(differing=metrics["mismatch/tokens_differing"])
            flops = count_step_flops(
                plan.spec.abstract_model, count_packed_tokens(episodes), metrics["train/rows"]
            )
            work.append((*flops, count_step_work(plan, episodes).decode_bytes))
    token_counts = workload.prompt_count * workload.group_size, plan.shapes.learner.max_tokens
    rates = [measure_matmul_rate(trainer.learner.policy, count) for count in token_counts]
    rollout_flops, update_flops, decode_bytes = np.median(work[1:], 0)
    memory = jax.devices()[0].memory_stats()
    timer.print_report(
        compile_seconds=compile_seconds,
        floor_seconds=rollout_flops / rates[0] + update_flops / rates[1],
        sampling_gb_per_second=decode_bytes / timer.get_median("sampling_seconds") / 1e9,
        update_tflop_per_second=update_flops / timer.get_median("update_seconds") / 1e12,
        **{"peak_gib": memory["peak_bytes_in_use"] / 2**30} if memory else {},
    )


if __name__ == "__main__":
    is_plain = "plain" in sys.argv[4:]
    arithmetic = plain_arithmetic() if is_plain else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as working_directory, arithmetic:
        main(working_directory, is_plain)
