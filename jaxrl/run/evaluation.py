"""Evaluation metrics, and the ranking of evaluated steps that defines `best`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.episode import Episode, Stop
from jaxrl.errors import UsageError, suggest_name
from jaxrl.run.metrics import compute_mean, compute_pass_at_k
from jaxrl.task import Task

type Rank = tuple[float, float]  # The number of scored samples, then their mean score.
# The `eval` settings that affect a step's rank.
RANKING_SETTINGS = ("temperature", "samples", "max_new_tokens", "reward_name")


def validate_settings(config: Config, task: Task) -> None:
    """Rejects `eval` settings under which pass@k or `best` would be meaningless."""
    if not task.eval_sets:
        return
    if config.eval.samples > 1 and (config.eval.temperature == 0 or config.rollout.top_k == 1):
        cause = "eval.temperature=0" if config.eval.temperature == 0 else "rollout.top_k=1"
        raise UsageError(
            f"eval.samples={config.eval.samples} needs random sampling, but {cause} is greedy, so "
            "all samples of a prompt would be identical. Change either setting."
        )
    names = [*task.rewards.functions, *(("tools", "environment") if task.tool_loop else ())]
    if (reward_name := config.eval.reward_name) not in ("", *names):
        raise UsageError(
            f"eval.reward_name must be one of {', '.join(names)}, not {reward_name!r}."
            + suggest_name(reward_name, names)
        )


def compute_metrics(
    groups: Sequence[Sequence[Episode]], config: Config, function_names: Iterable[str]
) -> dict[str, float]:
    """Computes the `eval/` metrics of `groups`, each of which has the samples of one prompt.

    `function_names` lists all reward functions, including any that scored no sample.
    """
    episodes = [episode for group in groups for episode in group]
    reward_name = config.eval.reward_name
    metrics = {
        "reward": compute_mean(episode.reward for episode in episodes),
        "rows": len(groups),
        "failed": sum(episode.reward is None for episode in episodes),
        "truncated": compute_mean(episode.stop == Stop.LENGTH for episode in episodes),
    }
    # A sample without a score is left out of `scores`, and does not pass.
    scores = [_list_scores(group, reward_name) for group in groups]
    if reward_name:
        metrics["score"] = compute_mean(score for group in scores for score in group)
        metrics["scored"] = sum(map(len, scores))
    reward_names = {*function_names, *(name for episode in episodes for name in episode.scores)}
    if not config.tools.reward_weight:
        reward_names.discard("tools")
    # A sum of several rewards can reach `eval.pass_reward` with a wrong answer.
    if reward_name or len(reward_names) <= 1:
        sample_count = len(groups[0])
        pass_counts = [sum(score >= config.eval.pass_reward for score in group) for group in scores]
        for k in sorted({2**power for power in range(sample_count.bit_length())} | {sample_count}):
            estimates = (compute_pass_at_k(k, sample_count, count) for count in pass_counts)
            metrics[f"pass@{k}"] = compute_mean(estimates) if any(scores) else math.nan
    return metrics


def compute_rank(metrics: Mapping[str, Any]) -> Rank | None:
    """Returns a step's sort key for `best`, or None if its evaluation is missing or incomplete.

    A named reward may skip samples by returning None. The count comes first in the key, so that a
    mean over fewer samples cannot win.
    """
    score = metrics.get("eval/score", metrics.get("eval/reward"))
    if score is None or not math.isfinite(score) or metrics.get("eval/failed"):
        return None
    return metrics.get("eval/scored") or 0, score


def _list_scores(episodes: Sequence[Episode], reward_name: str) -> list[float]:
    scores = (
        episode.scores.get(reward_name)
        if reward_name and episode.stop != Stop.ERROR
        else episode.reward
        for episode in episodes
    )
    return [score for score in scores if score is not None]
