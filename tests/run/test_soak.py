"""Crash recovery and long runs of small models: `make test-long`."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.helpers import compute_hash_reward, make_trainer
from tests.support.runs import export_weights, read_json_lines, read_results
from tests.support.tool_user import ROWS as TOOL_ROWS

pytestmark = pytest.mark.long


def start_training(run_dir):
    settings = ["steps=400", "checkpoint.every=3", "eval.every=5", "algo.kl_coef=0.01"]
    settings += ["algo.preset=dapo", "optim.schedule=cosine", "optim.learning_rate=1e-4"]
    flags = [f"--config.{setting}" for setting in (*settings, f"run_dir={run_dir}")]
    return subprocess.Popen(
        [sys.executable, "-m", "jaxrl.train", "--config=tiny", *flags],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def has_partial_checkpoint():
    return any(Path("killed/checkpoints").glob("*tmp*"))


def test_run_is_bitwise_equal_after_twenty_kills():
    rng, kills_during_save = random.Random(0), 0
    for kill_index in range(20):
        with start_training("killed") as job:
            expected_text = "step" if kill_index % 5 else ""  # Every fifth is killed at startup.
            while expected_text not in (job.stdout.readline() if expected_text else ""):
                assert job.poll() is None
            time.sleep(rng.uniform(0, 0.8 if expected_text else 10))
            while kill_index % 2 and expected_text and not has_partial_checkpoint():
                assert job.poll() is None
            job.kill()
        assert job.returncode == -9
        kills_during_save += has_partial_checkpoint()
    assert kills_during_save >= 5
    for run_dir in ("killed", "uninterrupted"):
        with start_training(run_dir) as job:
            job.communicate()
        assert job.returncode == 0
    assert read_results("killed") == read_results("uninterrupted")
    for step in ("last", "best"):
        assert export_weights("killed", f"--step={step}") == export_weights(
            "uninterrupted", f"--step={step}"
        )


def test_thousand_steps_have_no_mismatch_or_memory_growth():
    rss_bytes = {}

    def compute_reward(episode):
        rss_bytes[trainer.step] = psutil.Process().memory_info().rss
        return compute_hash_reward(episode)

    trainer = make_trainer({"steps": 1000, "optim.learning_rate": 1e-4}, reward=compute_reward)
    trainer.fit()
    lines = read_json_lines("runs/tiny/metrics.jsonl")
    assert len(lines) == 1000
    assert all(
        line["mismatch/tokens_checked"] > line["mismatch/tokens_differing"] == 0 for line in lines
    )
    early, late = (
        np.median([rss_bytes[step] for step in range(start, start + 100)]) for start in (200, 900)
    )
    print(f"{early / 2**20:.0f} MiB, then {late / 2**20:.0f} MiB")
    assert late - early < 32 * 2**20


@pytest.mark.parametrize("failure_rate", [0, 0.3])
def test_tool_run_recovers_after_200_steps_of_zero_reward_variance(tool_user, failure_rate):
    rng = random.Random(0)

    async def roll() -> str:
        """Returns a constant, or fails with probability `failure_rate`."""
        if rng.random() < failure_rate:
            raise OSError("injected failure")
        return "six"

    def compute_reward(completion, episode):
        return 150 <= trainer.step < 350 or (completion == "yes" and episode.tool_calls > 0)

    settings = tool_user | {"steps": 500, "algo.kl_coef": 0.001, "optim.learning_rate": 5e-4}
    settings |= {"rollout.max_turns": 3, "rollout.max_new_tokens": 200}
    trainer = make_trainer(settings, train_data=TOOL_ROWS, tools=[roll], reward=compute_reward)
    trainer.fit()
    lines = read_json_lines("runs/tiny/metrics.jsonl")
    series = {
        name: np.array([line[name] for line in lines], float)
        for name in lines[0]
        if "turn_" not in name
    }
    rewards = series["reward/mean"]
    print(
        rewards[:5].mean(), rewards[130:150].mean(), rewards[350:355].mean(), rewards[-20:].mean()
    )
    assert np.isfinite(series["train/grad_norm"]).all()
    assert not series["train/skipped"].any()
    assert not series["mismatch/tokens_differing"].any()
    assert series["tools/errors"].sum() >= 0.9 * failure_rate * series["tools/calls"].sum()
    assert rewards[:5].mean() < 0.5
    assert rewards[-20:].mean() > 0.9
