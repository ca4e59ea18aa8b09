"""Complete recipes and full-size models: `make test-long`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.data import builtin
from jaxrl.sampler.sampler import GenerationOptions
from tests.support.helpers import SMOLLM, assert_exact_update, episodes_to_bytes, make_trainer
from tests.support.runs import read_json_lines

pytestmark = pytest.mark.long


def run_python(*arguments, device_count=1):
    root = str(Path(__file__).parents[1])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "PYTHONPATH": root}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.mark.parametrize(
    ("recipe", "seed"), [("quickstart", 0), ("quickstart", 1), ("quickstart", 2), ("calculator", 0)]
)
def test_recipe_raises_eval_reward_without_mismatch(recipe, seed):
    run_python("-m", "jaxrl.train", f"--config={recipe}", f"--config.seed={seed}")
    first, *steps = read_json_lines(f"runs/{recipe}/metrics.jsonl")
    assert steps[-1]["eval/reward"] - first["eval/reward"] >= 0.3
    assert not any(step["mismatch/tokens_differing"] for step in steps)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_smollm2_is_bitwise_equal_at_every_length(dtype, monkeypatch):
    monkeypatch.setattr("jaxrl.models.pretrained.PretrainedModel.stop_ids", ())
    settings = {"model.name": SMOLLM, "model.dtype": dtype, "rollout.max_new_tokens": 1000}
    trainer = make_trainer(settings | {"rollout.slots": 2})
    episodes, prompts = [], zip(trainer.task.train, (1, 50, 300, 1000), strict=False)
    for group, (prompt, length) in enumerate(prompts):
        options = GenerationOptions(length, 1.0, (0, 0, 0))
        sampler = trainer.plan.build_sampler(trainer.learner.policy, options)
        episodes += sampler.generate_episodes([prompt.create_episodes(group, 2)])
    for episode in episodes:
        episode.reward, episode.advantage = 0.0, episode.sample - 0.5
    assert assert_exact_update(trainer, episodes)["mismatch/tokens_checked"] == 2702


def test_smollm2_on_a_mesh_is_bitwise_equal_to_one_device():
    settings = {"model.name": SMOLLM, "rollout.max_new_tokens": 16}
    expected = episodes_to_bytes(make_trainer(settings).rollout())
    trainer = make_trainer(settings | {"mesh.fsdp": 2, "mesh.tensor": 2})
    episodes = trainer.rollout()
    assert episodes_to_bytes(episodes) == expected
    assert_exact_update(trainer, episodes)


def test_check_passes_at_the_size_of_qwen3_0_6b():
    sizes = ["model.random_weights=true", "check.tokens=200", "data.max_prompt_tokens=128"]
    sizes += ["rollout.prompts=2", "rollout.group_size=4", "rollout.max_new_tokens=24"]
    flags = ["--config=gsm8k_qwen3_0_6b", "--json", *(f"--config.{size}" for size in sizes)]
    report = json.loads(run_python("-m", "jaxrl.check", *flags))
    assert list(report["checks"].values()) == ["equal"] * 4


@pytest.mark.parametrize(
    ("billions", "device_count", "tensor_size"), [(7, 16, 2), (7, 64, 2), (32, 32, 4)]
)
def test_large_model_compiles_sharded_within_memory_estimate(billions, device_count, tensor_size):
    arguments = ["tests.support.large_mesh", f"Qwen/Qwen2.5-{billions}B-Instruct", str(tensor_size)]
    report = json.loads(run_python("-m", *arguments, device_count=device_count))
    print(report)
    assert report["allocated_bytes"] < 2**20
    assert report["optimizer_fraction"] < 1.05 / device_count
    # Decode gathers only activations, which have a row for each slot.
    assert report["decode_gather_shapes"]
    assert all(report["slot_count"] in shape for shape in report["decode_gather_shapes"])
    for estimated, compiled in (report["rollout"], report["update"]):
        assert estimated == pytest.approx(compiled, rel=0.2)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_vision_model_learns_only_if_images_match_their_rows(is_shuffled):
    def load_rows(name):
        rows = builtin.DATA[name]()
        order = np.random.default_rng(0).permutation(len(rows)) if is_shuffled else range(len(rows))
        return [row | {"image": rows[i]["image"]} for row, i in zip(rows, order, strict=True)]

    config = jaxrl.load_config("colours", {"mesh.fsdp": 1})
    train_data, eval_data = load_rows("colours"), load_rows("colours_eval")
    (trainer := jaxrl.Trainer(config, train_data=train_data, eval_data=eval_data)).fit()
    reward = trainer.evaluate()["eval/reward"]
    print("eval/reward", reward)
    assert reward < 0.4 if is_shuffled else reward > 0.9  # Random guessing scores 0.25.
