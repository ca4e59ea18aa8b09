"""Sampler and trainer are bitwise equal at published widths, on every backend of this device."""

import numpy as np
import pytest

import jaxrl
from benchmarks.random_model import build_published_shape
from jaxrl.backends.registry import detect_platform, list_backends
from jaxrl.planning.image_parity import find_embedding_mismatch
from tests.support.backends import record_freed_lengths, run_exact_steps
from tests.support.helpers import SMOLLM, assert_exact_update, make_random_image, make_trainer

pytestmark = pytest.mark.gpu

DTYPES = ["bfloat16", "float32"]
BACKENDS = [
    (dtype, each.name) for dtype in DTYPES for each in list_backends(detect_platform(), dtype)
]
SAMPLING_OPTIONS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
# With the template, these end before, on and after a page boundary, and span several pages.
TEXT_ROWS = [{"prompt": "x" * length} for length in (45, 46, 47, 300)]
IMAGE_ROWS = [
    {"prompt": "<image>Which?", "images": [make_random_image(96, 160)]},
    {
        "prompt": "<image>or<image>?",
        "images": [make_random_image(320, 416), make_random_image(64, 64)],
    },
    {"prompt": "No image."},
    {"prompt": "Look: <image>", "images": [make_random_image(512, 384)]},
]
# Each rollout refills its slots, and each update splits a group between micro-batches.
SETTINGS = {
    "model.random_weights": True,
    "data.max_prompt_tokens": 384,
    "rollout.prompts": 4,
    "rollout.group_size": 6,
    "rollout.slots": 16,
    "rollout.max_new_tokens": 72,
    "optim.micro_batch_tokens": 480,
    "optim.learning_rate": 1e-4,
}

each_backend = pytest.mark.parametrize(("dtype", "backend"), BACKENDS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


class FollowUp(jaxrl.Environment):
    def reply(self, completion):
        return "And then?"


def write_config(shape, **text_options):
    """Writes `shape` with two layers, a small vocabulary and no weights, and returns its path."""
    tokenizer, config, *image_processor = build_published_shape(shape, layer_count=2)
    config.get_text_config().update({"vocab_size": 4096} | text_options)
    if image_processor:
        config.vision_config.update({"depth": 3, "deepstack_visual_indexes": [0, 1]})
    for part in (tokenizer, config, *image_processor):
        part.save_pretrained("model")
    return "model"


def build_trainer(model_directory, dtype, backend, overrides=None, **keywords):
    settings = {"model.name": model_directory, "model.dtype": dtype, "model.kernels": backend}
    try:
        return make_trainer(
            SETTINGS | settings | (overrides or {}), **{"train_data": TEXT_ROWS} | keywords
        )
    except jaxrl.UsageError as error:
        # Only the backends that leave their matmuls to cuBLAS may fail the batch-invariance check.
        if backend in (
            "hopper",
            "untiled",
            "xla",
            "tiled-attention",
        ) and "batch-invariance check" in str(error):
            pytest.skip(str(error))
        raise


@each_dtype
def test_text_is_exact_with_large_batches_and_the_full_vocabulary(dtype):
    model_directory = write_config("Qwen/Qwen3-0.6B", vocab_size=151936)
    sizes = {"rollout.group_size": 144, "rollout.slots": 0, "rollout.max_new_tokens": 96}
    trainer = build_trainer(
        model_directory, dtype, "auto", sizes | {"optim.micro_batch_tokens": 4096}
    )
    assert sum(len(episode.logprobs) for episode in run_exact_steps(trainer)[-1]) > 50_000


@pytest.mark.parametrize("backend", ["auto", "untiled"])
def test_text_is_exact_when_keys_span_several_splits(backend):
    sizes = {"data.max_prompt_tokens": 1280, "rollout.max_new_tokens": 1100, "rollout.prompts": 2}
    rows = [{"prompt": "x" * length} for length in (494, 1200)]
    model_directory = write_config("Qwen/Qwen3-0.6B")
    trainer = build_trainer(model_directory, "bfloat16", backend, sizes, train_data=rows)
    assert max(len(episode.logprobs) for episode in run_exact_steps(trainer)[-1]) > 1024


@each_backend
def test_images_are_exact(dtype, backend):
    model_directory = write_config("Qwen/Qwen3-VL-2B-Instruct")
    trainer = build_trainer(model_directory, dtype, backend, train_data=IMAGE_ROWS)
    run_exact_steps(trainer)
    assert find_embedding_mismatch(trainer.learner.policy, 384) is None


def test_images_are_exact_with_vision_heads_of_72():
    model_directory = write_config("Qwen/Qwen3-VL-8B-Instruct")
    run_exact_steps(build_trainer(model_directory, "bfloat16", "auto", train_data=IMAGE_ROWS))


@each_backend
def test_experts_are_exact(dtype, backend):
    model_directory = write_config("Qwen/Qwen3-30B-A3B", num_experts=16)
    sizes = {"rollout.max_new_tokens": 16}
    run_exact_steps(build_trainer(model_directory, dtype, backend, sizes))


@each_backend
def test_lora_is_exact_with_a_kl_term(dtype, backend):
    model_directory = write_config("Qwen/Qwen2.5-3B-Instruct")
    options = {"model.lora_rank": 16, "algo.kl_coef": 0.04, "optim.learning_rate": 1e-3}
    trainer = build_trainer(model_directory, dtype, backend, options)
    run_exact_steps(trainer)
    assert trainer.metrics[2]["train/kl"] > 0


@each_backend
def test_tool_turns_are_exact(dtype, backend):
    model_directory = write_config(SMOLLM, eos_token_id=[*range(257, 4096, 12)])
    trainer = build_trainer(
        model_directory, dtype, backend, {"rollout.max_new_tokens": 144}, tools=[FollowUp]
    )
    assert max(len(episode.turns) for episode in run_exact_steps(trainer)[-1]) > 2


@each_backend
def test_text_is_exact_after_evictions(dtype, backend, monkeypatch):
    freed_lengths = record_freed_lengths(monkeypatch)
    model_directory = write_config("Qwen/Qwen2.5-0.5B-Instruct")
    sizes = {"rollout.cache_tokens": 1536, "rollout.max_new_tokens": 260, "rollout.prompts": 2}
    trainer = build_trainer(model_directory, dtype, backend, sizes)
    episodes = trainer.rollout()
    # Without evictions, each episode and each prompt is freed once.
    assert np.count_nonzero(freed_lengths) > len(episodes) + 2
    assert_exact_update(trainer, episodes)


@each_backend
def test_text_is_exact_with_all_sampling_options(dtype, backend):
    options = {f"rollout.{name}": value for name, value in SAMPLING_OPTIONS.items()}
    run_exact_steps(build_trainer(write_config("Qwen/Qwen3-0.6B"), dtype, backend, options))


@each_dtype
@pytest.mark.parametrize("name", SAMPLING_OPTIONS)
def test_text_is_exact_with_one_sampling_option(name, dtype):
    model_directory = write_config(SMOLLM, vocab_size=49152)
    option = {f"rollout.{name}": SAMPLING_OPTIONS[name]}
    run_exact_steps(build_trainer(model_directory, dtype, "auto", option))
