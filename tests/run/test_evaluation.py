"""Evaluation metrics and the ranking behind `best`, without a model."""

import math
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.config.loader import read_config
from jaxrl.run import evaluation, metrics


def make_episode(scores):
    episode = jaxrl.Episode.from_prompt(np.arange(2), row=0, sample=0, scores=scores)
    episode.extend(np.arange(1), np.zeros(1, np.float32))
    episode.reward = None if None in scores.values() else sum(scores.values())
    return episode


def evaluate_scores(scores_by_prompt, reward_name="", function_names=()):
    config = read_config(None, {"eval.reward_name": reward_name})
    groups = [[make_episode(scores)] for scores in scores_by_prompt]
    return metrics.add_prefix("eval", evaluation.compute_metrics(groups, config, function_names))


def test_metrics_are_null_when_every_reward_fails():
    result = metrics.replace_non_finite(evaluate_scores([{"loss": None}] * 12))
    assert (result["eval/reward"], result["eval/pass@1"], result["eval/failed"]) == (None, None, 12)
    assert math.isnan(
        metrics.compute_rollout_metrics([make_episode({"loss": None})], False)["reward/mean"]
    )


@given(st.lists(st.none() | st.floats(-10, 10), min_size=1, max_size=12))
def test_rank_exists_only_when_no_reward_fails(rewards):
    result = evaluate_scores([{"loss": reward} for reward in rewards])
    rank = evaluation.compute_rank(result)
    assert (rank is None) == (None in rewards)
    assert rank == evaluation.compute_rank(metrics.replace_non_finite(result))


def test_pass_at_k_is_omitted_for_several_unnamed_rewards():
    assert "eval/pass@1" not in evaluate_scores([{"format": 1.0, "correct": 0.0}])
    assert "eval/pass@1" not in evaluate_scores([{"format": 1.0, "environment": 0.0}])
    assert "eval/pass@1" not in evaluate_scores([{"format": 1.0}], "", ["format", "correct"])
    assert evaluate_scores([{"correct": 1.0, "tools": 0.0}])["eval/pass@1"] == 1


def test_pass_at_k_and_rank_follow_named_reward():
    wrong = evaluate_scores([{"format": 1.0, "correct": 0.0}] * 2, "correct")
    half_correct = evaluate_scores(
        [{"format": 0.0, "correct": score} for score in (0.0, 1.0)], "correct"
    )
    assert (wrong["eval/pass@1"], half_correct["eval/pass@1"]) == (0, 0.5)
    assert wrong["eval/reward"] > half_correct["eval/reward"]
    assert evaluation.compute_rank(wrong) < evaluation.compute_rank(half_correct)


def test_rank_is_lower_when_named_reward_skips_samples():
    partial = evaluate_scores([{"format": 1.0, "correct": 1.0}, {"format": 1.0}], "correct")
    complete = evaluate_scores([{"format": 1.0, "correct": 0.5}] * 2, "correct")
    assert evaluation.compute_rank(partial) < evaluation.compute_rank(complete)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval.samples": 8}, "eval.samples=8 .* eval.temperature=0"),
        ({"eval.samples": 2, "eval.temperature": 1, "rollout.top_k": 1}, "rollout.top_k=1"),
        ({"eval.reward_name": "corect"}, "Did you mean correct"),
    ],
)
def test_validate_settings_rejects_meaningless_evaluation(settings, message):
    rewards = types.SimpleNamespace(functions={"correct": None})
    task = types.SimpleNamespace(eval_sets={"test": []}, rewards=rewards, tool_loop=None)
    with pytest.raises(jaxrl.UsageError, match=message):
        evaluation.validate_settings(read_config(None, settings), task)
