"""Advantage estimators, and the overlong penalty."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxrl.episode import Episode, group_episodes

_ESTIMATORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "grpo": lambda returns: (returns - returns.mean()) / (returns.std(ddof=1) + 1e-6),
    "dr_grpo": lambda returns: returns - returns.mean(),
    "rloo": lambda returns: returns - (returns.sum() - returns) / (len(returns) - 1),
}


def assign_advantages(episodes: Iterable[Episode], estimator: str = "grpo") -> None:
    """Sets each episode's `advantage` from its group's values of `reward - penalty`.

    An episode without a reward is excluded from the baseline. Equal returns give exactly zero.
    """
    for group in group_episodes(episodes):
        returns = {e: e.reward - e.penalty for e in group if e.reward is not None}
        advantages = {}
        if len(set(returns.values())) > 1:
            values = _ESTIMATORS[estimator](np.array([*returns.values()], float))
            advantages = dict(zip(returns, values.tolist(), strict=True))
        for episode in group:
            episode.advantage = advantages.get(episode, 0.0)


def compute_overlong_ramp(length: int, max_length: int, fraction: float) -> float:
    """DAPO's soft overlong penalty: it rises from 0 to 1 over the last `fraction` of the limit."""
    return max(0.0, 1 - (max_length - length) / (fraction * max_length)) if fraction else 0.0
