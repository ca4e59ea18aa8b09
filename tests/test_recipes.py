"""Runs the large recipes with the real tokenizer and narrowed copies of the published models."""

import json
from pathlib import Path

import pytest

import jaxrl
from tests.support.helpers import compute_hash_reward, mark_long
from tests.support.models import DATA, needs_data, write_published_model

pytestmark = pytest.mark.usefixtures("single_bucket")

MODEL_BY_RECIPE = {
    "gsm8k_qwen3_0_6b": "Qwen3-0.6B",
    "gsm8k_qwen2_5_0_5b": "Qwen2.5-0.5B",
    "gsm8k_qwen2_5_7b": "Qwen2.5-7B-Instruct",
    "gsm8k_tool_qwen2_5_3b": "Qwen2.5-3B-Instruct",
    "gsm8k_lora_qwen2_5_3b": "Qwen2.5-3B-Instruct",
    "gsm8k_qwen3_30b_a3b": "Qwen3-30B-A3B",
    "geo3k_qwen3_vl_2b": "Qwen3-VL-2B-Instruct",
    "geo3k_qwen3_vl_8b": "Qwen3-VL-8B-Instruct",
}
# Each of these differs from another recipe mainly in model size.
LONG_RECIPES = ("gsm8k_qwen2_5_0_5b", "gsm8k_qwen2_5_7b", "geo3k_qwen3_vl_8b")


def read_geometry_lines():
    for path in sorted(DATA.glob("geometry3k_sample/*/data.json")):
        problem = f"<image>{json.loads(path.read_text())['problem_text']}"
        images = [str(path.with_name("img_diagram.png"))]
        yield json.dumps({"problem": problem, "images": images, "answer": "3"}) + "\n"


def reduce_hidden_size(config_path, hidden_size=32):
    """The embedding and the head of a 152k vocabulary dominate the time. Head counts stay."""
    config = json.loads(config_path.read_text())
    text_config = config.get("text_config", config)
    text_config.setdefault("head_dim", 8)
    text_config["hidden_size"] = hidden_size
    config.get("vision_config", {})["out_hidden_size"] = hidden_size
    config_path.write_text(json.dumps(config))


def assert_recipe_trains(recipe, model_directory, step_count):
    for split, row_count in [("train", 8), ("test", 2)]:
        lines = (DATA / f"gsm8k/{split}.jsonl").read_text().splitlines(keepends=True)
        lines = [*read_geometry_lines()] if recipe.startswith("geo3k") else lines
        Path(f"{split}.jsonl").write_text("".join(lines[:row_count]))
    settings = {
        "steps": step_count,
        "model": {"name": model_directory, "random_weights": True},
        "data": {
            "train": "train.jsonl",
            "eval": "test.jsonl",
            # The vision encoder's batch has four patches for each of these tokens.
            "max_prompt_tokens": 256 if recipe.startswith("geo3k") else 512,
            "max_pixels": 256**2,
        },
        "rollout": {"prompts": 2, "group_size": 2, "max_new_tokens": 6},
        "optim.micro_batch_tokens": 256,
        "mesh.fsdp": 1,
        "reward.workers": 0,
    }
    config = jaxrl.load_config(recipe, settings)
    jaxrl.Trainer(config, reward=[config.reward.fn, compute_hash_reward]).fit()
    _, *steps = map(json.loads, Path(f"runs/{recipe}/metrics.jsonl").read_text().splitlines())
    assert len(steps) == step_count
    for metrics in steps:
        assert metrics["mismatch/tokens_checked"] > metrics["mismatch/tokens_differing"] == 0
        assert (
            metrics["train/grad_norm"] > metrics["reward/failed"] == metrics["train/skipped"] == 0
        )


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [*(name for name in MODEL_BY_RECIPE if name not in LONG_RECIPES), *mark_long(*LONG_RECIPES)],
)
def test_recipe_trains_two_steps_on_narrowed_model(recipe):
    model_directory = write_published_model(MODEL_BY_RECIPE[recipe], "model")
    reduce_hidden_size(Path(model_directory, "config.json"))
    assert_recipe_trains(recipe, model_directory, 2)


@needs_data
@pytest.mark.long
def test_recipe_trains_one_step_on_full_size_model():
    model_directory = write_published_model("Qwen3-0.6B", "model", is_narrowed=False)
    assert_recipe_trains("gsm8k_qwen3_0_6b", model_directory, 1)
