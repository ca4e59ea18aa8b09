"""Samples and scores episodes: for a training step, for an evaluation, or for one prompt."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from jaxrl.data.dataset import Prompt, get_shuffled_indices
from jaxrl.episode import Episode, group_episodes, has_reward_variance
from jaxrl.errors import UsageError
from jaxrl.objectives.advantages import assign_advantages, compute_overlong_ramp
from jaxrl.planning.plan import RunPlan
from jaxrl.policy import Policy
from jaxrl.run import evaluation
from jaxrl.run.metrics import add_prefix, merge_metrics
from jaxrl.sampler.sampler import GenerationOptions, synchronize_episodes
from jaxrl.task import Task
from jaxrl.tools.loop import record_turn


class _RngStream(enum.IntEnum):
    TRAIN = 0
    EVAL = 1
    GENERATE = 2


class Rollout(NamedTuple):
    episodes: list[Episode]
    discarded: list[Episode]  # by dynamic sampling
    prompt_count: int  # including discarded groups
    metrics: dict[str, float]  # those that cannot be derived from the episodes


@dataclasses.dataclass
class RolloutCollector:
    plan: RunPlan
    policy: Policy
    task: Task
    step: int

    def collect_rollout(
        self, data_offset: int, compute_sequence_kl: Callable[[list[Episode]], list[float]]
    ) -> Rollout:
        """Samples the prompts from `data_offset` on, and assigns rewards and advantages."""
        config, rollout, dataset = self.plan.config, self.plan.config.rollout, self.task.train
        rng_seed = (config.seed, int(_RngStream.TRAIN), self.step)
        options = GenerationOptions(rollout.max_new_tokens, rollout.temperature, rng_seed)
        shuffle_seed = config.seed if config.data.shuffle else None
        groups: list[list[Episode]] = []
        round_metrics = []
        for _ in range(config.algo.sampling_rounds):
            start = data_offset + len(groups)
            indices = get_shuffled_indices(len(dataset), start, rollout.prompts, shuffle_seed)
            episodes, reward_metrics = self._sample_and_score(
                dataset.get_batch(indices), rollout.group_size, options, len(groups)
            )
            groups += group_episodes(episodes)
            round_metrics.append(reward_metrics)
            if sum(map(has_reward_variance, groups)) >= rollout.prompts:
                break
        # If the rounds are exhausted, groups without reward variance fill the batch.
        ranked = sorted(range(len(groups)), key=lambda i: not has_reward_variance(groups[i]))
        kept, discarded = (
            [episode for index in sorted(part) for episode in groups[index]]
            for part in (ranked[: rollout.prompts], ranked[rollout.prompts :])
        )
        metrics = add_prefix("reward", merge_metrics(round_metrics))
        metrics |= self._assign_penalties(kept, compute_sequence_kl)
        assign_advantages(kept, config.algo.advantage)
        return Rollout(
            kept, discarded, len(groups), metrics | {"rollout/rounds": len(round_metrics)}
        )

    def run_evaluation(self) -> dict[str, float]:
        """Returns the metrics of each evaluation set, and of all sets together."""
        if not self.task.eval_sets:
            raise UsageError("data.eval is not set, so there is nothing to evaluate on.")
        config, function_names = self.plan.config, self.task.rewards.functions.keys()
        evaluation.validate_settings(config, self.task)
        options, all_groups = self._get_eval_options(_RngStream.EVAL), []
        metrics: dict[str, float] = {}
        for name, dataset in self.task.eval_sets.items():
            episodes, reward_metrics = self._sample_and_score(
                list(dataset), config.eval.samples, options
            )
            all_groups += (groups := group_episodes(episodes))
            set_metrics = evaluation.compute_metrics(groups, config, function_names)
            metrics |= add_prefix(
                f"eval/{name}", add_prefix("reward", reward_metrics) | set_metrics
            )
        return metrics | add_prefix(
            "eval", evaluation.compute_metrics(all_groups, config, function_names)
        )

    def generate_episode(self, prompt: Any, images: Any) -> Episode:
        [encoded] = self.task.build_prompt_dataset(prompt, images)
        group, options = encoded.create_episodes(0, 1), self._get_eval_options(_RngStream.GENERATE)
        synchronize_episodes(group, lambda: dict.fromkeys(self._sample_groups([group], options)))
        return group[0]

    def _sample_and_score(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        options: GenerationOptions,
        first_group: int = 0,
    ) -> tuple[list[Episode], dict[str, float]]:
        groups = [p.create_episodes(i, group_size) for i, p in enumerate(prompts, first_group)]
        episodes, rewards = [episode for group in groups for episode in group], self.task.rewards
        with contextlib.closing(self._sample_groups(groups, options)) as finished:
            scores = synchronize_episodes(
                episodes, lambda: rewards.compute_scores(episodes, finished, self.task.chat)
            )
        return episodes, rewards.assign_rewards(episodes, scores)

    def _sample_groups(
        self, groups: list[list[Episode]], options: GenerationOptions
    ) -> Generator[Episode]:
        if tool_loop := self.task.tool_loop:
            with tool_loop.open_session(options.max_new_tokens) as handle_turn:
                options = options._replace(handle_turn=handle_turn)
                yield from self.plan.build_sampler(self.policy, options).generate_episodes(groups)
        else:
            for episode in self.plan.build_sampler(self.policy, options).generate_episodes(groups):
                record_turn(episode, self.task.chat)
                yield episode

    def _assign_penalties(
        self, episodes: list[Episode], compute_sequence_kl: Callable[[list[Episode]], list[float]]
    ) -> dict[str, float]:
        algo, max_new_tokens = self.plan.config.algo, self.plan.config.rollout.max_new_tokens
        for episode in episodes:
            ramp = compute_overlong_ramp(
                len(episode.new_tokens), max_new_tokens, algo.overlong_share
            )
            episode.penalty = algo.overlong_penalty * ramp
        if not (algo.kl_coef and algo.kl_estimator == "k1"):
            return {}
        divergences = compute_sequence_kl(episodes)
        for episode, divergence in zip(episodes, divergences, strict=True):
            episode.penalty += algo.kl_coef * divergence
        return {"train/kl": sum(divergences) / sum(len(episode.logprobs) for episode in episodes)}

    def _get_eval_options(self, stream: _RngStream) -> GenerationOptions:
        config = self.plan.config
        rng_seed = (config.seed, int(stream), self.step)
        return GenerationOptions(config.eval_max_new_tokens, config.eval.temperature, rng_seed)
