"""Scores episodes during sampling, sums the weighted scores, and applies the failure policy."""

import collections
import concurrent.futures
import contextlib
import logging
import types
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrl.config.lists import split_list
from jaxrl.config.schema import Config
from jaxrl.data.chat import ChatRenderer
from jaxrl.data.readers import Record
from jaxrl.episode import Episode, Stop, group_episodes
from jaxrl.errors import TrainingError, UsageError, escape_control_characters
from jaxrl.rewards.function import RewardFunction, RewardResult, RewardSpec
from jaxrl.utils.imports import ModuleCache
from jaxrl.workers.executors import run_in_background
from jaxrl.workers.invocation import CallTimeoutError, is_finite

log = logging.getLogger(__name__)
RewardResults = dict[Episode, dict[str, RewardResult]]  # by episode and function name
_MAX_CONSECUTIVE_FAILURES = 3  # batches in which most calls fail
_MAX_CONSECUTIVE_TIMEOUTS = 64  # calls within one batch


class RewardManager:
    def __init__(
        self,
        specs: RewardSpec | Sequence[RewardSpec],
        config: Config,
        has_tool_rewards: bool = False,
        is_primary_process: bool = True,
    ) -> None:
        """`specs` may be empty only if `has_tool_rewards`."""
        entries: Any = split_list(specs) if isinstance(specs, str) else specs
        entries = entries if isinstance(entries, list | tuple) else [entries]
        if not entries and not has_tool_rewards:
            raise UsageError("reward.fn is not set. Set it to a built-in name or file.py:function.")
        self.functions: dict[str, RewardFunction] = {}
        modules: ModuleCache = {}
        for spec in entries:
            function = RewardFunction(spec, config.reward, modules)
            is_duplicate = function.name in (*self.functions, "tools", "environment")
            suffix = f"_{len(self.functions) + 1}" if is_duplicate else ""
            self.functions[function.name + suffix] = function
        for key in config.reward.kwargs:
            if not any(key in function.keywords for function in self.functions.values()):
                raise UsageError(f"reward.kwargs has {key}, which no function of reward.fn takes.")
        weights = _parse_weights(config.reward.weights, len(entries))
        self._weights = dict(zip(self.functions, weights, strict=True))
        self._weights |= {"tools": config.tools.reward_weight, "environment": 1.0}
        self._config, self._is_primary_process = config, is_primary_process
        self._step, self._max_steps, self._train_row_count = 0, config.steps, 0
        # A function has an entry once it has returned a score.
        self._consecutive_failures: dict[str, int] = {}

    def validate_columns(self, records: Sequence[Record]) -> None:
        """Rejects rows that a function cannot score. The first call is for the training data."""
        self._train_row_count = self._train_row_count or len(records)
        for function in self.functions.values():
            function.validate_columns(records)

    def compute_code_fingerprints(self) -> dict[str, str]:
        """A hash of each reward's code and of the local code that it uses, by reward name."""
        return {name: function.code.fingerprint for name, function in self.functions.items()}

    def get_column_names(self) -> set[str] | None:
        """The keys of `Record.columns` that the rewards read, or None if they may read all."""
        name_sets = [function.get_column_names() for function in self.functions.values()]
        return None if None in name_sets else set().union(*filter(None, name_sets))

    def set_step(self, step: int, max_steps: int) -> None:
        """Sets the progress in TRL's `trainer_state`. `step` counts finished rollouts."""
        self._step, self._max_steps = step, max_steps

    def compute_scores(
        self, episodes: Sequence[Episode], finished: Iterable[Episode], chat: ChatRenderer
    ) -> RewardResults:
        """Calls the functions on each episode, or its group, as soon as `finished` yields it."""
        calls: dict[concurrent.futures.Future[list[RewardResult]], tuple[str, list[Episode]]] = {}
        groups = {group[0].group: group for group in group_episodes(episodes)}
        unfinished_counts = collections.Counter(episode.group for episode in episodes)
        results: RewardResults = {}
        timeout_counts: collections.Counter[str] = collections.Counter()
        trainer_state = self._build_trainer_state()
        try:
            for episode in finished:
                results[episode] = {}
                unfinished_counts[episode.group] -= 1
                for name, function in self.functions.items():
                    if not (function.takes_groups and unfinished_counts[episode.group]):
                        batch = groups[episode.group] if function.takes_groups else [episode]
                        scoring = function.score_episodes(batch, chat, trainer_state)
                        calls[run_in_background("rewards", scoring)] = name, batch
            for call in concurrent.futures.as_completed(calls):
                name, batch = calls[call]
                for episode, result in zip(batch, call.result(), strict=True):
                    results[episode][name] = result
                is_timeout = isinstance(result.error, CallTimeoutError)
                timeout_counts[name] = timeout_counts[name] + 1 if is_timeout else 0
                if timeout_counts[name] == _MAX_CONSECUTIVE_TIMEOUTS:
                    raise TrainingError(
                        f"The reward {name} timed out in {timeout_counts[name]} consecutive calls. "
                        f"Fix it, or increase reward.timeout={self._config.reward.timeout:g}."
                    )
        finally:
            for call in calls:
                call.cancel()
        return results

    def assign_rewards(
        self, episodes: Sequence[Episode], results: RewardResults
    ) -> dict[str, float]:
        """Sets each `reward`, to None if anything failed. Returns each function's metrics."""
        _report_tool_failures(episodes)
        for episode in episodes:
            self._assign_reward(episode, results[episode])
        metrics: dict[str, float] = {}
        for name in self.functions:
            function_results = [results[episode][name] for episode in episodes]
            failed_count = sum(episode.scores.get(name, 0.0) is None for episode in episodes)
            self._report_failures(name, function_results, failed_count)
            metrics |= _compute_metrics(name, function_results, failed_count)
        return metrics

    def _build_trainer_state(self) -> types.SimpleNamespace:
        """The progress fields of transformers' `TrainerState`, whose steps are optimizer steps."""
        config, row_count = self._config, max(self._train_row_count, 1)
        prompt_count, updates_per_step = config.rollout.prompts, config.updates_per_step
        return types.SimpleNamespace(
            global_step=self._step * updates_per_step,
            max_steps=self._max_steps * updates_per_step,
            epoch=self._step * prompt_count / row_count,
            num_train_epochs=-(-self._max_steps * prompt_count // row_count),
            logging_steps=updates_per_step,
            eval_steps=config.eval.every * updates_per_step,
            save_steps=config.checkpoint.every * updates_per_step,
            is_local_process_zero=True,
            is_world_process_zero=self._is_primary_process,
        )

    def _assign_reward(self, episode: Episode, results: dict[str, RewardResult]) -> None:
        # In TRL, None means that a function does not apply to a sample, and the others score it.
        applicable_names = [
            name
            for name, function in self.functions.items()
            if not function.is_trl or results[name].score is not None or results[name].error
        ]
        episode.scores |= {name: results[name].score for name in applicable_names or self.functions}
        for name in self.functions:
            episode.extras.update(results[name].extras)
        has_failed = episode.stop == Stop.ERROR or None in episode.scores.values()
        total = sum(self._weights[name] * (score or 0) for name, score in episode.scores.items())
        episode.reward = None if has_failed or not is_finite(total) else float(total)

    def _report_failures(self, name: str, results: list[RewardResult], failed_count: int) -> None:
        """Logs one function's failures in a batch, and raises `TrainingError` if they persist."""
        errors = [result.error for result in results if result.error]
        is_failed_batch = failed_count == len(results) or 2 * len(errors) > len(results)
        failures = self._consecutive_failures
        if name in failures or any(result.score is not None for result in results):
            failures[name] = failures.get(name, 0) + 1 if is_failed_batch else 0
        if failed_count:
            summaries = collections.Counter([*map(str, errors)] or ["it returned None"])
            [(summary, _)] = summaries.most_common(1)
            prefix = f"The reward {name} failed on {failed_count} of {len(results)} samples"
            has_never_scored = name not in failures
            if is_failed_batch and (
                has_never_scored or failures[name] >= _MAX_CONSECUTIVE_FAILURES
            ):
                details = next((e.traceback_text for e in errors if str(e) == summary), "")
                raise TrainingError(
                    escape_control_characters(f"{prefix}: {summary}\n{details}".strip())
                )
            log.warning("%s, which are excluded: %s", prefix, escape_control_characters(summary))


def _compute_metrics(name: str, results: list[RewardResult], failed_count: int) -> dict[str, float]:
    metrics = {
        f"{name}/failed": float(failed_count),
        f"{name}/timeouts": sum(isinstance(result.error, CallTimeoutError) for result in results),
    }
    if scores := [result.score for result in results if result.score is not None]:
        metrics[f"{name}/mean"] = sum(scores) / len(scores)
    for key in {key: None for result in results for key in result.metrics}:
        values = [result.metrics[key] for result in results if key in result.metrics]
        suffix = "_value" if key in ("mean", "failed", "timeouts") else ""
        metrics[f"{name}/{key}{suffix}"] = sum(values) / len(values)
    return metrics


def _report_tool_failures(episodes: Sequence[Episode]) -> None:
    errors = [escape_control_characters(episode.error) for episode in episodes if episode.error]
    if len(errors) == len(episodes):
        raise TrainingError(f"The tools failed in every episode: {errors[0]}")
    if errors:
        log.warning(
            "The tools failed outside a call in %d of %d episodes, which are excluded: %s",
            *(len(errors), len(episodes), errors[0].splitlines()[0]),
        )


def _parse_weights(text: str, count: int) -> list[float]:
    with contextlib.suppress(ValueError):
        weights = [float(weight) for weight in split_list(text)] or [1.0] * count
        if len(weights) == count and all(map(is_finite, weights)):
            return weights
    raise UsageError(
        f"reward.weights must be {count} finite number(s), one for each function of reward.fn, "
        f"not {text!r}."
    )
