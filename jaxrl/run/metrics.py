"""Rollout metrics, and operations on mappings of metrics."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from jaxrl.episode import Episode, Stop, group_episodes, has_reward_variance


def compute_rollout_metrics(episodes: Sequence[Episode], has_tools: bool) -> dict[str, float]:
    stop_counts = collections.Counter(episode.stop for episode in episodes)
    metrics = {
        "reward/mean": compute_mean(episode.reward for episode in episodes),
        "reward/failed": sum(episode.reward is None for episode in episodes),
        "reward/penalty": compute_mean(episode.penalty for episode in episodes),
        "rollout/tokens": sum(len(episode.logprobs) for episode in episodes),
        "rollout/length": compute_mean(len(episode.logprobs) for episode in episodes),
        "rollout/truncated": stop_counts[Stop.LENGTH] / len(episodes),
        "rollout/repetitive": compute_mean(map(_is_repetitive, episodes)),
        "rollout/no_signal_groups": compute_mean(
            not has_reward_variance(group) for group in group_episodes(episodes)
        ),
    }
    if has_tools:
        metrics |= {
            "rollout/turns": compute_mean(len(episode.turns) for episode in episodes),
            **{f"rollout/stop/{stop}": stop_counts[stop] / len(episodes) for stop in Stop},
            "tools/calls": sum(episode.tool_calls for episode in episodes),
            "tools/errors": sum(episode.tool_errors for episode in episodes),
            **{
                f"reward/{name}/mean": compute_mean(
                    episode.scores.get(name) for episode in episodes
                )
                for name in ("tools", "environment")
                if any(name in episode.scores for episode in episodes)
            },
        }
    return metrics


def compute_pass_at_k(k: int, sample_count: int, pass_count: int) -> float:
    """Returns the probability that any of `k` samples, drawn without replacement, passes."""
    return 1 - math.comb(sample_count - pass_count, k) / math.comb(sample_count, k)


def add_prefix(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def replace_non_finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replaces NaN and infinity, which JSON cannot represent, with None."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def merge_metrics(batches: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Merges the reward metrics of equally sized batches: sums counts, and averages the rest."""
    return {
        name: (sum if name.endswith(("/failed", "/timeouts")) else compute_mean)(
            batch[name] for batch in batches if name in batch
        )
        for name in dict.fromkeys(name for batch in batches for name in batch)
    }


def compute_mean(values: Iterable[float | None]) -> float:
    """Returns the mean of the values that are not None, or NaN if there are none."""
    numbers = [value for value in values if value is not None]
    return sum(numbers) / len(numbers) if numbers else math.nan


def _is_repetitive(episode: Episode) -> bool:
    """Returns whether under a third of the 4-grams in the last 128 tokens are distinct."""
    tokens = episode.tokens[episode.turns[-1]][-128:].tolist()
    ngrams = [tuple(tokens[index : index + 4]) for index in range(len(tokens) - 3)]
    return len(tokens) >= 32 and len(set(ngrams)) < len(ngrams) / 3
