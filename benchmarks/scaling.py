"""Measures how time and memory scale: `python -m benchmarks.scaling [NAME ...]`."""

import concurrent.futures
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import transformers

import jaxrl
from jaxrl.models import tiny
from jaxrl.planning.compilation import compile_programs

SMOLLM_WIDTHS = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
ROWS = [
    {"prompt": f"{index:5} " + "Some question of a usual length. " * 3} for index in range(4096)
]


class ProgramSpan(NamedTuple):
    name: str
    dispatch_time: float
    end_time: float


def compute_sample_reward(episode: jaxrl.Episode) -> float:
    return float(episode.sample)


def build_trainer(model_options: dict[str, Any], **rollout: int) -> jaxrl.Trainer:
    """Unless `model_options` sets `eos_token_id`, every episode has `max_new_tokens` tokens."""
    directory, tokenizer = tempfile.mkdtemp(dir="."), tiny.build_tokenizer()
    options = tiny.build_config(tokenizer).to_diff_dict() | {"eos_token_id": None} | model_options
    for derived_key in ("architectures", "layer_types"):
        options.pop(derived_key, None)
    tokenizer.eos_token = None
    for part in (tokenizer, transformers.AutoConfig.for_model(**options)):
        part.save_pretrained(directory)
    settings = {"model": {"name": directory, "random_weights": True}, "rollout": rollout}
    settings |= {"data.max_prompt_tokens": 128, "run_dir": f"{directory}/run", "steps": 4}
    return jaxrl.Trainer(settings, reward=compute_sample_reward, train_data=ROWS)


@contextlib.contextmanager
def time_optimizer(trainer: jaxrl.Trainer) -> Iterator[list[float]]:
    """Yields a list that receives the seconds of each optimizer step, which is made synchronous."""
    optimizer, durations = trainer.learner._optimizer, []
    program = optimizer.apply_gradients

    def call_synchronously(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        durations.append(time.perf_counter() - start_time)
        return result

    with mock.patch.object(optimizer, "apply_gradients", call_synchronously):
        yield durations


@contextlib.contextmanager
def record_program_spans(trainer: jaxrl.Trainer) -> Iterator[list[ProgramSpan]]:
    """Yields a list that receives the span of each device call. Dispatch stays asynchronous."""
    spans, runner, learner = [], trainer.plan.model_runner, trainer.learner

    def record_span(name: str, dispatch_time: float, output: jax.Array) -> None:
        with contextlib.suppress(RuntimeError):  # The buffer was donated to a later call.
            output.block_until_ready()
        spans.append(ProgramSpan(name, dispatch_time, time.perf_counter()))

    def patch_program(owner: Any, name: str) -> None:
        program = getattr(owner, name)

        def call_program(*arguments: Any) -> Any:
            result = program(*arguments)
            pool.submit(record_span, name, time.perf_counter(), jax.tree.leaves(result)[-1])
            return result

        call_program.trace = program.trace
        stack.enter_context(mock.patch.object(owner, name, call_program))

    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        patch_program(runner, "prefill")
        patch_program(runner, "decode")
        patch_program(learner._programs, "accumulate_gradients")
        patch_program(learner._optimizer, "apply_gradients")
        yield spans


def time_steps(trainer: jaxrl.Trainer, step_count: int) -> list[float]:
    return [trainer.update(trainer.rollout())["time/step"] for _ in range(step_count)]


def compute_gradient_mib(trainer: jaxrl.Trainer) -> float:
    """Returns the compiler's figure for the temporary memory of the largest gradient pass."""
    *_, gradient, _ = trainer.learner.trace_programs()
    return gradient.lower().compile().memory_analysis().temp_size_in_bytes / 2**20


def compute_idle_seconds(spans: Sequence[ProgramSpan]) -> float:
    return sum(max(0, b.dispatch_time - a.end_time) for a, b in itertools.pairwise(spans))


def measure_layers() -> None:
    for count in (4, 64):
        trainer = build_trainer({"num_hidden_layers": count}, prompts=2, max_new_tokens=16)
        start_time = time.perf_counter()
        compile_programs(trainer.plan.trace_programs())
        print(f"{count} layers compile in {time.perf_counter() - start_time:.1f} s")


def measure_episodes() -> None:
    for prompt_count in (32, 320):
        trainer = build_trainer({}, prompts=prompt_count, max_new_tokens=32)
        seconds = statistics.median(time_steps(trainer, 3)[1:])
        print(
            f"{8 * prompt_count} episodes: {seconds:.2f} s, "
            f"{compute_gradient_mib(trainer):.1f} MiB, "
            f"{trainer.plan.shapes.sampler.page_count} pages"
        )


def measure_lengths() -> None:
    for token_count in (2048, 4096, 8192):
        model_options = SMOLLM_WIDTHS | {"num_hidden_layers": 4}
        trainer = build_trainer(model_options, prompts=1, group_size=2, max_new_tokens=token_count)
        print(f"Episodes of {token_count} tokens: {compute_gradient_mib(trainer):.0f} MiB")


def measure_host() -> None:
    """Prints the time in each step of `fit` during which no device program runs."""
    sys.setswitchinterval(1e-4)  # The recording thread then sees a program's end promptly.
    for label, stop_ids, limit in (("64 tokens", None, 64), ("uneven length", [*range(6)], 256)):
        trainer = build_trainer(
            {"eos_token_id": stop_ids}, prompts=1024, group_size=5, max_new_tokens=limit
        )
        with record_program_spans(trainer) as spans:
            trainer.fit()
        ends = [index for index, span in enumerate(spans) if span.name == "apply_gradients"]
        durations = [compute_idle_seconds(spans[a : b + 1]) for a, b in itertools.pairwise(ends)]
        print(f"Completions of {label}: the device idles for", *(f"{s:.2f} s" for s in durations))


def measure_experts() -> None:
    dense = SMOLLM_WIDTHS | {"num_hidden_layers": 4, "vocab_size": 8192}
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536 // 4}
    models = {"Dense": dense, "MoE": dense | experts | {"model_type": "qwen3_moe"}}
    for prompt_count, name in itertools.product((4, 16), models):
        trainer = build_trainer(models[name], prompts=prompt_count, max_new_tokens=64)
        with time_optimizer(trainer) as optimizer_seconds:
            pairs = zip(time_steps(trainer, 4), optimizer_seconds, strict=True)
        seconds = statistics.median([step - optimizer for step, optimizer in pairs][1:])
        print(f"{name}, {8 * prompt_count} episodes: {seconds:.2f} s")


MEASUREMENTS: dict[str, Callable[[], None]] = {
    "layers": measure_layers,
    "episodes": measure_episodes,
    "lengths": measure_lengths,
    "host": measure_host,
    "experts": measure_experts,
}

if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        for name in sys.argv[1:] or MEASUREMENTS:
            MEASUREMENTS[name]()
