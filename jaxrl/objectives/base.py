"""The interface between the learner and a training objective."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxrl.episode import Episode, ImageInput, Stop
from jaxrl.errors import UsageError


@dataclasses.dataclass(eq=False)
class TrainingExample:
    tokens: np.ndarray  # [length] int32
    loss_mask: np.ndarray  # [length] nonzero for each target token; the first token is never one
    group: int  # A group stays in one minibatch, and adjacent equal prefixes are computed once.
    images: tuple[ImageInput, ...] = ()
    advantage: float | np.ndarray = 0.0  # for the example, or for each target token
    # [targets] float32. If present, the mismatch gate compares them with the trainer's.
    sampler_logprobs: np.ndarray | None = None
    is_excluded: bool = False  # from the loss and from its denominator
    label: str = "an example"  # for error messages

    @classmethod
    def from_episode(cls, episode: Episode, drop_truncated: bool = False) -> TrainingExample:
        mask, logprobs = episode.sampled, episode.logprobs
        label = f"the episode of row {episode.row}, sample {episode.sample}"
        is_aligned = len(mask) == len(episode.tokens) and np.count_nonzero(mask) == len(logprobs)
        if not (is_aligned and len(logprobs) and not mask[0] and logprobs.dtype == np.float32):
            raise UsageError(
                f"{label.capitalize()} is malformed. It needs a prompt, a completion, a `sampled` "
                "flag for each token and a float32 log-prob for each 1."
            )
        is_excluded = episode.reward is None or (drop_truncated and episode.stop == Stop.LENGTH)
        images, advantage = episode.pictures, episode.advantage
        return cls(
            episode.tokens, mask, episode.group, images, advantage, logprobs, is_excluded, label
        )

    @functools.cached_property
    def target_indices(self) -> np.ndarray:
        return np.flatnonzero(self.loss_mask)

    @property
    def prefix_length(self) -> int:
        """The tokens before the one that predicts the first target. See `Episode.prefix_length`."""
        return int(self.target_indices[0]) - 1


class LossInputs(NamedTuple):
    """Each array has one entry for each target token, followed by padding."""

    logprobs: Array  # under the sampling distribution, including top-k, top-p and penalties
    unfiltered_logprobs: Array  # with only the temperature applied
    entropy: Array  # of the unfiltered distribution
    sampler_logprobs: Array  # 0 for examples that were not sampled
    reference_logprobs: Array | None  # unfiltered; None unless `Objective.needs_reference`
    advantages: Array
    sequence_ids: Array  # equal within an example, and below the micro-batch's length
    loss_mask: Array  # False for padding
    is_on_policy: Array  # scalar: whether the weights are still those that sampled


class LossOutputs(NamedTuple):
    token_losses: Array  # The learner weights and sums them, as `algo.average` specifies.
    metrics: dict[str, Array]  # per token; each mean is logged as `train/NAME`


class Objective(Protocol):
    """Implementations are hashable, such as frozen dataclasses."""

    @property
    def needs_reference(self) -> bool: ...

    @property
    def is_sequence_level(self) -> bool:
        """Whether `compute_loss` needs complete sequences, which costs a second LM head pass.

        Otherwise it receives arbitrary chunks of tokens.
        """

    def compute_loss(self, inputs: LossInputs) -> LossOutputs: ...

    def has_gradient(self, group: Sequence[TrainingExample]) -> bool:
        """If False, the learner skips the group, but still counts it in the loss's denominator."""
