"""Times loading, generation, evaluation, checkpointing and export, and transformers' equivalents.

python -m benchmarks.commands GSM8K_FILE [MODEL]
"""

import contextlib
import functools
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
import transformers

import jaxrl
from benchmarks import workloads
from jaxrl.models.loading import load_initial_weights
from jaxrl.run.checkpoints import CheckpointWriter
from jaxrl.run.storage import resolve_path

MAX_NEW_TOKENS, PROMPT_COUNT = 48, 64


@contextlib.contextmanager
def print_duration(label: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - start_time:.2f} s", flush=True)


def compare_durations(**functions: Callable[[str], object]) -> None:
    """Prints medians of alternating calls, each of which receives an empty directory."""
    durations: dict[str, list[float]] = {label: [] for label in functions}
    for label, function in [*functions.items()] * 5:
        with tempfile.TemporaryDirectory() as directory:
            durations[label].append(timeit.timeit(functools.partial(function, directory), number=1))
    for label, seconds in durations.items():
        print(f"{label.replace('_', ' ')}: {statistics.median(seconds):.2f} s", flush=True)


def main(run_dir: str, gsm8k_path: str, name: str = workloads.MODEL) -> None:
    questions = workloads.Workload(PROMPT_COUNT).list_questions(gsm8k_path, step_count=1)
    rows = [{"prompt": question} for question in questions]
    settings = {"model.name": name, "reward.fn": "digit_share", "run_dir": run_dir}
    settings["rollout.max_new_tokens"] = MAX_NEW_TOKENS
    trainer = jaxrl.Trainer(settings, train_data=rows, eval_data=rows)
    plan = trainer.plan

    def load_torch_model() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def save_torch_model(output_directory: str) -> None:
        model.save_pretrained(output_directory)
        trainer.tokenizer.save_pretrained(output_directory)

    model = load_torch_model()
    compare_durations(
        jaxrl_load=lambda _: jax.block_until_ready(
            load_initial_weights(plan.spec.abstract_model, plan.pretrained, False, seed=0)
        ),
        transformers_load=lambda _: load_torch_model(),
    )
    compare_durations(jaxrl_export=trainer.export, transformers_save=save_torch_model)
    with contextlib.closing(CheckpointWriter(resolve_path(run_dir), keep=1)) as writer:
        with print_duration("Checkpoint, blocking part"):
            writer.save(1, trainer.learner.state, 0, best_steps=())
        with print_duration("Checkpoint, background part"):
            writer.close()

    model, tokenizer = model.bfloat16(), transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.padding_side = "left"

    def generate_with_torch(texts: list[str]) -> None:
        chats = [[{"role": "user", "content": text}] for text in texts]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats, **options)
        model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)

    for call in ("first call", "second call"):
        with print_duration(f"jaxrl generate, {call}"):
            trainer.generate(questions[0])
        with print_duration(f"transformers generate, {call}"):
            generate_with_torch(questions[:1])
        with print_duration(f"jaxrl evaluate, {PROMPT_COUNT} prompts, {call}"):
            trainer.evaluate()
    with print_duration(f"transformers generate, {PROMPT_COUNT} prompts"):
        generate_with_torch(questions)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_dir:
        main(run_dir, *sys.argv[1:])
