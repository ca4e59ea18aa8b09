"""The parity checks of `jaxrl.check`, from single operations to the whole model."""

import collections
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.backends.invariance import check_batch_invariance
from jaxrl.distributed import multihost
from jaxrl.episode import Episode
from jaxrl.errors import MismatchError
from jaxrl.layers.capture import CapturePoint, activation_recorder
from jaxrl.objectives.base import TrainingExample
from jaxrl.planning.backend_selection import list_backend_cases, list_tokenwise_cases
from jaxrl.planning.compilation import compile_programs
from jaxrl.planning.image_parity import create_random_images, find_embedding_mismatch
from jaxrl.planning.plan import RunPlan
from jaxrl.sampler.sampler import GenerationOptions, synchronize_episodes

log = logging.getLogger(__name__)
_MAX_CAPTURED_TOKENS = 40  # Each is compared at every operation, which is slow.
type _Checksums = dict[CapturePoint, set[int]]


class ParityChecker:
    """Each check returns a description of the first difference, or None."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._config = plan, plan.config
        self._learner = plan.load_learner(None)
        self.equal_token_count = 0

    def run_checks(self) -> Iterator[tuple[str, str | None]]:
        yield "Each operation across shapes", self.check_operations()
        names = ("Prefill against training", "Decode against prefill")
        yield from zip(names, self.compare_activations(), strict=True)
        if jax.default_backend() != "cpu":  # An accelerator's host has the cores to parallelize it.
            compile_programs(self._plan.trace_programs())
        yield "The whole model", self.check_whole_model()

    def check_operations(self) -> str | None:
        spec, shapes = self._plan.spec, self._plan.shapes
        cases = list_backend_cases(spec, shapes, spec.backend)
        cases += list_tokenwise_cases(spec, shapes, self._plan.sampling)
        image_error = find_embedding_mismatch(
            self._learner.policy, self._config.data.max_prompt_tokens
        )
        errors = multihost.all_gather_objects(lambda: check_batch_invariance(cases) or image_error)
        return next(filter(None, errors), None)

    def compare_activations(self) -> tuple[str | None, str | None]:
        """Returns the first point where training, and where decode, differs from prefill."""
        recorded: dict[str, _Checksums] = collections.defaultdict(dict)

        def record_checksums(phase: str, point: CapturePoint, checksums: Any) -> None:
            recorded[phase].setdefault(point, set()).update(checksums.tolist())

        def gather_checksums(phase: str) -> _Checksums:
            jax.effects_barrier()
            hosts = multihost.all_gather_objects(lambda: recorded[phase])
            assert hosts[0], f"No activations were captured in {phase}."
            return {point: set().union(*(host[point] for host in hosts)) for point in hosts[0]}

        rollout = self._config.rollout
        length = max(1, min(_MAX_CAPTURED_TOKENS, rollout.max_new_tokens - 1))
        with activation_recorder(record_checksums):
            episodes = self.sample_random_prompts(0, min(2, rollout.prompts), length)
            decode = gather_checksums("decode")
            # A continued episode is prefilled completely.
            groups = [[dataclasses.replace(episode, stop=None)] for episode in episodes]
            self._generate_episodes(groups, GenerationOptions(length + 1, 0, (0, 0, 0)))
            self._train_on_episodes(episodes)
            prefill, training = gather_checksums("prefill"), gather_checksums("training")

        def find_first_difference(checksums: _Checksums) -> str | None:
            point = min((p for p in checksums if checksums[p] - prefill[p]), default=None)
            return point and f"layer {point.layer_index}, {point.operation}"

        return find_first_difference(training), find_first_difference(decode)

    def check_whole_model(self) -> str | None:
        """Samples and trains on `check.tokens`, in alternating full and long batches."""
        rollout, token_count = self._config.rollout, self._config.check.tokens
        tokens_per_sample = token_count / 2 / rollout.group_size  # if a batch had one prompt
        full_count = math.ceil(self._plan.max_concurrent_sequences / rollout.group_size)
        full_count = min(rollout.prompts, full_count)
        long_count = min(full_count, math.ceil(tokens_per_sample / rollout.max_new_tokens))
        prompt_counts = enumerate(itertools.cycle((full_count, long_count)), start=1)
        while self.equal_token_count < token_count:
            (seed, prompt_count), start_time = next(prompt_counts), time.perf_counter()
            length = min(rollout.max_new_tokens, math.ceil(tokens_per_sample / prompt_count))
            episodes = self.sample_random_prompts(seed, prompt_count, length)
            sampled_time = time.perf_counter()
            if error := self._train_on_episodes(episodes):
                return error
            self.equal_token_count += sum(len(episode.logprobs) for episode in episodes)
            log.info(
                "%d tokens are equal (%.1f s to sample, %.1f s to update)",
                *(
                    self.equal_token_count,
                    sampled_time - start_time,
                    time.perf_counter() - sampled_time,
                ),
            )
        return None

    def sample_random_prompts(
        self, seed: int, prompt_count: int, max_new_tokens: int
    ) -> list[Episode]:
        """Prompts have up to `data.max_prompt_tokens`. Without images, most are short."""
        config, policy, rng = self._config, self._learner.policy, np.random.default_rng([seed])
        fractions = rng.random(prompt_count) ** (1 if policy.spec.config.vision else 4)
        groups = []
        for row, length in enumerate(2 + (config.data.max_prompt_tokens - 2) * fractions):
            tokens = rng.integers(self._plan.sampling.vocab_size, size=int(length), dtype=np.int32)
            images = create_random_images(policy, len(tokens), rng)
            fields = {"row": row, "group": row, "reward": 0.0, "advantage": 1.0, "pictures": images}
            samples = range(config.rollout.group_size)
            groups.append(
                [Episode.from_prompt(tokens, sample=index, **fields) for index in samples]
            )
        options = GenerationOptions(
            max_new_tokens, config.rollout.temperature, (config.seed, 0, seed)
        )
        return self._generate_episodes(groups, options)

    def _generate_episodes(
        self, groups: Sequence[Sequence[Episode]], options: GenerationOptions
    ) -> list[Episode]:
        episodes = [episode for group in groups for episode in group]
        sampler = self._plan.build_sampler(self._learner.policy, options)
        synchronize_episodes(episodes, lambda: dict.fromkeys(sampler.generate_episodes(groups)))
        return episodes

    def _train_on_episodes(self, episodes: list[Episode]) -> str | None:
        # In reverse order, prompts and images get other offsets than they had in the sampler.
        examples = [TrainingExample.from_episode(episode) for episode in reversed(episodes)]
        try:
            self._learner.update_policy(examples, learning_rate=0.0)
        except MismatchError as error:
            return " ".join(str(error).splitlines()[:2])
        return None
