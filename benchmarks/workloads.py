"""The workloads and the step timer. TRL's and Tunix's scripts import it, so it loads no JAX."""

import dataclasses
import json
import os
import random
import resource
import statistics
import string
import sys
import time
from typing import Any

START_TIME = time.perf_counter()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
REPLY = "Go on."
TEMPLATE_TOKEN_COUNT = 19  # added to a question by the byte-level chat template


@dataclasses.dataclass(frozen=True)
class Workload:
    prompt_count: int = 4
    group_size: int = 8
    max_new_tokens: int = 128
    few_shot_characters: int = 0  # of solved examples, before each question
    has_uneven_lengths: bool = False
    kl_coef: float = 0.0
    lora_rank: int = 0
    max_turns: int = 1  # Above 1, a period ends a turn, and `REPLY` follows it.
    image_size: tuple[int, int] | None = None
    preset: str = ""  # a key of `MODEL_PRESETS`, for an accelerator workload with random weights
    trl_micro_batch_size: int = 4  # in sequences
    layer_count: int = 0  # Above 0, it replaces the layer count of `preset`.
    top_k: int = 0
    top_p: float = 1.0
    kernels: str = "auto"
    device_count: int = -1  # along `mesh.fsdp`; by default, all
    # The prompt and output lengths of a workload that only samples, and ignores EOS.
    request_lengths: tuple[tuple[int, int], ...] = ()

    @property
    def is_random(self) -> bool:
        return bool(self.image_size or self.preset)

    @property
    def model_name(self) -> str:
        return os.environ["RANDOM_MODEL"] if self.is_random else MODEL

    def create_images(self, count: int) -> list[Any]:
        import numpy as np  # Imported late, so that `START_TIME` precedes it.
        from PIL import Image

        pixels = np.random.default_rng(0).integers(256, size=(count, *self.image_size, 3))
        return [*map(Image.fromarray, pixels.astype(np.uint8))]

    def get_token_limit(self, index: int) -> int:
        """Returns the maximum new tokens of the episode at `index` in a step."""
        if self.request_lengths:
            return self.request_lengths[index][1]
        is_short = self.has_uneven_lengths and index % 10
        return self.max_new_tokens // 10 if is_short else self.max_new_tokens

    def list_prompt_lengths(self, step_count: int) -> list[int]:
        """Returns each prompt's text tokens for a `preset` workload, by default like GSM8K's."""
        if self.request_lengths:
            return [prompt_length for prompt_length, _ in self.request_lengths]
        rng = random.Random(0)
        return [220, *(rng.randint(50, 130) for _ in range(step_count * self.prompt_count - 1))]

    def list_questions(self, gsm8k_path: str, step_count: int) -> list[str]:
        """Returns random text for a `preset`, or else GSM8K's last rows, which no tuning used."""
        if self.preset:
            rng, lengths = random.Random(0), self.list_prompt_lengths(step_count)
            return [
                "".join(rng.choices(string.ascii_letters, k=length - TEMPLATE_TOKEN_COUNT))
                for length in lengths
            ]
        with open(gsm8k_path) as lines:
            rows = [*map(json.loads, lines)]
        solved = (f"{row['question']}\n{row['answer']}\n\n" for row in rows)
        questions = []
        for row in rows[-step_count * self.prompt_count :]:
            examples = ""
            while len(examples) < self.few_shot_characters:
                examples += next(solved)
            questions.append(examples[len(examples) - self.few_shot_characters :] + row["question"])
        return questions


def list_nano_vllm_lengths() -> tuple[tuple[int, int], ...]:
    """Returns the 256 requests of nano-vllm's benchmark, which total 133,966 output tokens."""
    rng, prompt_lengths = random.Random(0), []
    for _ in range(256):
        prompt_lengths.append(rng.randint(100, 1024))
        for _ in range(prompt_lengths[-1]):  # It samples the token ids from the same generator.
            rng.randint(0, 10000)
    return tuple((length, rng.randint(100, 1024)) for length in prompt_lengths)


_SMALL, _LARGE = "Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B"
# Those that need the most memory run last, when fewer waiting processes hold a CUDA context.
GPU_WORKLOADS = {
    "qwen3_0_6b": Workload(32, 8, 512, preset=_SMALL, trl_micro_batch_size=16),
    "qwen3_0_6b_long": Workload(2, 8, 4096, preset=_SMALL, trl_micro_batch_size=2),
    "qwen3_0_6b_top_p_kl": Workload(
        32, 8, 256, preset=_SMALL, top_k=20, top_p=0.95, kl_coef=0.04, trl_micro_batch_size=16
    ),
    "qwen3_0_6b_untiled": Workload(
        32, 8, 64, preset=_SMALL, kernels="untiled", trl_micro_batch_size=16
    ),
    "nano_vllm": Workload(256, 1, 1024, preset=_SMALL, request_lengths=list_nano_vllm_lengths()),
    "qwen3_vl_2b": Workload(32, 8, 256, preset="Qwen/Qwen3-VL-2B-Instruct", image_size=(512, 512)),
    "qwen3_30b_a3b_4_layers": Workload(32, 8, 128, preset="Qwen/Qwen3-30B-A3B", layer_count=4),
    "qwen2_5_3b": Workload(32, 8, 512, preset="Qwen/Qwen2.5-3B-Instruct"),
    "qwen3_8b_lora": Workload(32, 8, 512, preset=_LARGE, lora_rank=16),
    "sglang": Workload(256, 1, 1024, preset=_LARGE, request_lengths=((1024, 1024),) * 256),
}
WORKLOADS = {
    "w": Workload(),
    "long_prompts": Workload(prompt_count=2, max_new_tokens=48, few_shot_characters=1650),
    "uneven": Workload(max_new_tokens=160, has_uneven_lengths=True),
    "kl": Workload(kl_coef=0.04),
    "lora": Workload(lora_rank=16),
    "tools": Workload(max_turns=3),
    "images": Workload(max_new_tokens=64, image_size=(256, 384)),
    "smollm2_135m": Workload(32, 8, 512, preset=MODEL, trl_micro_batch_size=32),
    "qwen2_5_7b_8_gpus": Workload(128, 8, 512, preset="Qwen/Qwen2.5-7B-Instruct", device_count=8),
    **GPU_WORKLOADS,
}


def parse_arguments() -> tuple[Workload, list[str], int]:
    """Reads `WORKLOAD GSM8K_FILE STEP_COUNT [OPTION ...]` from the command line."""
    workload, step_count = WORKLOADS[sys.argv[1]], int(sys.argv[3])
    return workload, workload.list_questions(sys.argv[2], step_count), step_count


def compute_reward(completion: str) -> float:
    """The fraction of digits, plus a length term so that every group has reward variance."""
    return sum(map(str.isdigit, completion)) / max(len(completion), 1) + len(completion) / 1e4


class StepTimer:
    """Times complete steps. The first is a warm-up, which the medians exclude."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.start_step()

    def start_step(self) -> None:
        self._start_time = time.perf_counter()

    def finish_sampling(self, token_count: int) -> None:
        self._token_count = token_count
        self._sampling_seconds = time.perf_counter() - self._start_time

    def finish_step(self, **extra_metrics: float) -> None:
        end_time = time.perf_counter()
        seconds = end_time - self._start_time
        metrics = {
            "tokens": self._token_count,
            "step_seconds": seconds,
            "sampling_seconds": self._sampling_seconds,
            "update_seconds": seconds - self._sampling_seconds,
            "tokens_per_second": self._token_count / seconds,
            "elapsed_seconds": end_time - START_TIME,
        }
        self.steps.append(metrics | extra_metrics)
        self.start_step()

    def get_median(self, name: str) -> float:
        return statistics.median(step[name] for step in self.steps[1:])

    def print_report(self, **extra_metrics: float) -> None:
        report = {name: self.get_median(name) for name in self.steps[0]} | {
            "first_step_seconds": self.steps[0]["elapsed_seconds"],
            "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        }
        print(json.dumps(report | extra_metrics))
