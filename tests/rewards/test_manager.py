"""Weighted sums of rewards, their metrics, and the failure policy."""

import threading
import time

import pytest

from jaxrl import TrainingError, UsageError
from jaxrl.rewards import manager
from tests.support.tasks import (
    REWARD_ROWS,
    compute_rewards,
    create_finished_episodes,
    make_reward_task,
    score_completions,
)


def score_verl(solution_str, ground_truth):
    return {"score": (solution_str == ground_truth) * (10 + 10 * int(ground_truth)), "acc": True}


def test_reward_manager_weights_and_logs_each_function():
    rewards, metrics = score_completions(
        make_reward_task([score_verl, "exact", lambda: 1], weights="0.1, 2, -1")
    )
    assert rewards == [2, -1, -1, 3]
    logged = [
        metrics[name] for name in ("score_verl/mean", "score_verl/acc", "exact/mean", "lambda/mean")
    ]
    assert logged == [7.5, 1, 0.5, 1]
    with pytest.raises(UsageError, match=r"reward\.weights must be 2"):
        make_reward_task([score_verl, "exact"], weights="1")


def test_reward_kwargs_are_rejected_if_no_function_takes_them():
    with pytest.raises(UsageError, match=r"reward\.kwargs has scale"):
        make_reward_task("exact", kwargs={"scale": 3})


def test_reward_manager_starts_scoring_before_all_episodes_finish():
    started = threading.Event()
    task = make_reward_task(lambda: started.set() or 1)
    episodes = create_finished_episodes(task)

    def yield_finished():
        yield episodes[0]
        assert started.wait(30)
        yield from episodes[1:]

    task.rewards.assign_rewards(
        episodes, task.rewards.compute_scores(episodes, yield_finished(), task.chat)
    )
    assert [episode.reward for episode in episodes] == [1] * 4


def test_trl_reward_does_not_apply_to_samples_for_which_it_returns_none():
    def second_task(completions, label):
        return [5 if text == "1" else None for text in label]

    assert compute_rewards(["exact", second_task]) == [1, 0, 5, 6]
    assert compute_rewards(["exact", lambda completions: [None, 1]]) == [1, 1, 0, 2]


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_trl_rewards_drop_a_sample_only_if_all_return_none(missing):
    rewards = [lambda completions: [missing, 1, missing], lambda completions: [2, 2, None]]
    assert score_completions(make_reward_task(rewards, REWARD_ROWS[:1]), "abc")[0] == [2, 3, None]


def test_trl_rewards_stop_the_run_if_none_ever_scores():
    with pytest.raises(TrainingError, match="returned None"):
        compute_rewards([lambda completions: [None, None]] * 2)


@pytest.mark.parametrize("invalid_score", [None, float("nan"), float("inf"), "1", {}])
def test_reward_manager_excludes_a_sample_with_an_invalid_score(invalid_score, caplog):
    rewards, metrics = score_completions(
        make_reward_task(lambda completion: 1 if completion == "1" else invalid_score)
    )
    assert (rewards, metrics["lambda/failed"]) == ([None, 1, None, 1], 2)
    assert "failed on 2 of 4" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1 / 0, r"(?s)ZeroDivisionError.*line \d+, in <lambda>"),
        (lambda completions: [1], "a list of 2 rewards"),
    ],
)
def test_reward_manager_raises_with_the_error_if_every_call_fails(function, message, workers):
    with pytest.raises(TrainingError, match=message):
        compute_rewards(function, workers=workers)


def test_reward_manager_raises_after_max_consecutive_failures():
    task = make_reward_task(lambda completion: 1 / int(completion))
    for texts in ("11", "00", "00", "11", "00", "001"):
        assert score_completions(task, texts)[0].count(None) == 2 * texts.count("0")
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        score_completions(task, "00")


def test_reward_manager_raises_after_max_consecutive_timeouts(monkeypatch):
    monkeypatch.setattr(manager, "_MAX_CONSECUTIVE_TIMEOUTS", 2)
    with pytest.raises(TrainingError, match="timed out in 2 consecutive calls"):
        compute_rewards(lambda: time.sleep(5), timeout=0.05)
