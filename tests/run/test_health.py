import math

import numpy as np
import pytest

import jaxrl
from jaxrl.run.health import HealthMonitor
from jaxrl.run.metrics import compute_rollout_metrics

HEALTHY_METRICS = {
    "rollout/truncated": 0.1,
    "rollout/no_signal_groups": 0.4,
    "rollout/repetitive": 0.0,
    "reward/mean": 0.6,
    "train/kl": 0.01,
    "train/grad_norm": 1.0,
    "train/skipped": 0,
}


def simulate_steps(monitor, step_count, overrides):
    rng = np.random.default_rng(0)
    for _ in range(step_count):
        metrics = {name: value * rng.uniform(0.7, 1.3) for name, value in HEALTHY_METRICS.items()}
        monitor.check_metrics(metrics | overrides)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("rollout/truncated", 1.0, "rollout.max_new_tokens"),
        ("rollout/truncated", 0.6, "rollout.max_new_tokens"),
        ("rollout/no_signal_groups", 1.0, "rollout.group_size"),
        ("rollout/repetitive", 0.5, "algo.kl_coef"),
        ("reward/mean", 0.1, "far below its best"),
        ("train/kl", 0.5, "algo.kl_coef"),
        ("train/grad_norm", 30.0, "optim.learning_rate"),
    ],
)
def test_monitor_warns_once_for_abnormal_metric(name, value, advice, caplog):
    monitor = HealthMonitor(updates_per_step=1)
    simulate_steps(monitor, 200, {})
    assert not caplog.messages
    for overrides in ({name: value}, {}, {name: value}):
        simulate_steps(monitor, 30, overrides)
    [warning] = caplog.messages
    assert warning.startswith(f"{name}={value:g} ")
    assert advice in warning


def test_monitor_ignores_kl_that_grows_from_zero(caplog):
    monitor = HealthMonitor(updates_per_step=1)
    for step in range(100):
        simulate_steps(monitor, 1, {"train/kl": 1e-6 * step**3})
    assert not caplog.messages


def test_monitor_ignores_truncation_of_single_token_completions(caplog):
    overrides = {"rollout/truncated": 1.0, "rollout/length": 1.0}
    simulate_steps(HealthMonitor(updates_per_step=1), 30, overrides)
    assert not caplog.messages


def test_monitor_ignores_step_without_mean_reward(caplog):
    monitor = HealthMonitor(updates_per_step=1)
    for step in range(30):
        monitor.check_metrics({"reward/mean": math.nan if step == 12 else 0.5})
    assert not caplog.messages


def test_monitor_raises_after_three_steps_with_all_updates_skipped():
    monitor = HealthMonitor(updates_per_step=2)
    simulate_steps(monitor, 5, {"train/skipped": 1})
    simulate_steps(monitor, 2, {"train/skipped": 2})
    with pytest.raises(jaxrl.TrainingError, match="3 consecutive steps"):
        simulate_steps(monitor, 1, {"train/skipped": 2})


def test_repetitive_fraction_counts_only_short_cycles():
    episodes = [jaxrl.Episode.from_prompt(np.arange(3), row=0, sample=index) for index in range(4)]
    for episode, period in zip(episodes, (1, 9, 60, 200), strict=True):
        episode.extend(np.arange(200) % period, np.zeros(200, np.float32))
    assert compute_rollout_metrics(episodes, has_tools=False)["rollout/repetitive"] == 0.5
