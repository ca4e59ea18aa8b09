"""Detects from the metrics that a run is not learning, is diverging, or cannot continue."""

import collections
import logging
import math
import statistics
from collections.abc import Iterator, Mapping

from jaxrl.errors import TrainingError

log = logging.getLogger(__name__)
_CONSECUTIVE_STEPS = 3
_WINDOW_STEPS = 10
_SPIKE_FACTOR = 10
_BRANCH_ADVICE = "Branch from the best checkpoint with a lower optim.learning_rate"
# The minimum value of a spike, and the end of its warning. The KL starts at 0, so it also grows
# tenfold in a healthy run.
_SPIKE_RULES = {
    "train/kl": (0.05, " or a higher algo.kl_coef"),
    "train/grad_norm": (0.0, ", if the reward falls"),
}


class HealthMonitor:
    def __init__(self, updates_per_step: int) -> None:
        self._updates_per_step, self._best_reward = updates_per_step, -math.inf
        self._recent_metrics: collections.deque[Mapping[str, float]] = collections.deque(
            maxlen=_WINDOW_STEPS + 1
        )
        self._reported_names: set[str] = set()

    def check_metrics(self, metrics: Mapping[str, float]) -> None:
        """Warns once about each abnormal metric. Raises if the gradient stays non-finite."""
        self._recent_metrics.append(dict(metrics))
        for name, explanation in self._detect_anomalies():
            if name not in self._reported_names:
                self._reported_names.add(name)
                log.warning("%s=%.3g %s.", name, *self._get_values(name, 1), explanation)
        if self._get_minimum("train/skipped") >= self._updates_per_step:
            raise TrainingError(
                f"The loss or its gradient was not finite for {_CONSECUTIVE_STEPS} consecutive "
                f"steps, so their updates were skipped. {_BRANCH_ADVICE}."
            )

    def _detect_anomalies(self) -> Iterator[tuple[str, str]]:
        """Yields the name of each abnormal metric, and the rest of its warning."""
        # Completions of one token are class labels, which are truncated by design.
        if set(self._get_values("rollout/length", _CONSECUTIVE_STEPS)) != {1} and (
            self._get_minimum(name := "rollout/truncated") > 0.9
            or self._get_minimum(name, _WINDOW_STEPS) > 0.5
        ):
            yield name, "means that most completions are truncated. Raise rollout.max_new_tokens"
        if self._get_minimum(name := "rollout/no_signal_groups") == 1:
            yield (
                name,
                "means that every group has zero reward variance, so all advantages are 0. Check "
                "the reward against the saved episodes, or raise rollout.group_size",
            )
        if self._get_minimum(name := "rollout/repetitive") > 0.25:
            yield name, f"stays above 0.25. {_BRANCH_ADVICE} or a higher algo.kl_coef"
        if self._has_reward_collapsed():
            yield (
                "reward/mean",
                f"is far below its best {_WINDOW_STEPS}-step mean of {self._best_reward:.3g}. "
                + _BRANCH_ADVICE,
            )
        for name, (threshold, advice) in _SPIKE_RULES.items():
            values = self._get_values(name, _WINDOW_STEPS + 1)
            # A step in which no group has reward variance reports 0.
            baseline = [value for value in values[:-1] if 0 < value < math.inf]
            median = (
                statistics.median(baseline) if len(baseline) >= _WINDOW_STEPS // 2 else math.inf
            )
            if values and values[-1] > max(threshold, _SPIKE_FACTOR * median):
                yield (
                    name,
                    f"is over {_SPIKE_FACTOR} times its {_WINDOW_STEPS}-step median of "
                    f"{median:.3g}. {_BRANCH_ADVICE}{advice}",
                )

    def _has_reward_collapsed(self) -> bool:
        """Returns whether the mean lost half of its best value, and three standard deviations."""
        rewards = self._get_values("reward/mean", _WINDOW_STEPS)
        if len(rewards) < _WINDOW_STEPS or not all(map(math.isfinite, rewards)):
            return False
        mean = statistics.fmean(rewards)
        self._best_reward = best = max(self._best_reward, mean)
        return best - mean > max(abs(best) / 2, 3 * statistics.stdev(rewards))

    def _get_minimum(self, name: str, step_count: int = _CONSECUTIVE_STEPS) -> float:
        """Returns the minimum over the last `step_count` steps, or -inf if there are fewer."""
        values = self._get_values(name, step_count)
        return min(values) if len(values) == step_count else -math.inf

    def _get_values(self, name: str, step_count: int) -> list[float]:
        return [metrics[name] for metrics in self._recent_metrics if name in metrics][-step_count:]
