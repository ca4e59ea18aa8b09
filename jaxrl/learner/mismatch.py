"""The comparison of the trainer's log-probs with the sampler's, and its metrics and error."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import MismatchError
from jaxrl.objectives.base import TrainingExample

type TrainerLogprobs = Mapping[TrainingExample, np.ndarray]  # of examples that were sampled


def is_bitwise_different(trainer_logprobs: Any, sampler_logprobs: Any) -> Any:
    """Compares two float32 arrays elementwise. A NaN differs even from itself."""
    is_nan = trainer_logprobs != trainer_logprobs
    return (trainer_logprobs.view(np.int32) != sampler_logprobs.view(np.int32)) | is_nan


class MismatchStats(NamedTuple):
    """Running totals. They stay on the device, where they gate the optimizer step."""

    checked_count: Any
    differing_count: Any
    absolute_difference: Any

    @classmethod
    def from_logprobs(cls, trainer: Any, sampler: Any, mask: Any) -> MismatchStats:
        """Accepts JAX or NumPy arrays."""
        difference = trainer.__array_namespace__().where(mask, abs(trainer - sampler), 0)
        is_different = mask & is_bitwise_different(trainer, sampler)
        return cls(mask.sum(), is_different.sum(), difference.sum())

    def is_within(self, tolerance: float) -> Any:
        if tolerance:
            return self.absolute_difference <= tolerance * self.checked_count
        return self.differing_count == 0


def validate_logprobs(logprobs: TrainerLogprobs, tolerance: float) -> dict[str, float]:
    """Applies the mismatch gate on the host, and returns its metrics."""
    trainer, sampler = _concatenate_logprobs(logprobs)
    stats = MismatchStats.from_logprobs(trainer, sampler, np.ones(len(trainer), bool))
    if not stats.is_within(tolerance):
        raise build_mismatch_error(stats, logprobs, tolerance)
    return compute_mismatch_metrics(stats, logprobs)


def compute_mismatch_metrics(stats: MismatchStats, logprobs: TrainerLogprobs) -> dict[str, float]:
    """Returns jaxrl's counts, and slime's and verl's metrics under their own names."""
    trainer, sampler = (values.astype(float) for values in _concatenate_logprobs(logprobs))
    difference, probabilities = np.abs(trainer - sampler), np.exp([trainer, sampler])
    probability_difference = np.abs(probabilities[0] - probabilities[1])
    # The correlation of constant probabilities is undefined, so equality is reported instead.
    is_equal = not probability_difference.any()
    is_defined = not is_equal and probabilities.std(axis=1).all()
    correlation = np.corrcoef(probabilities)[0, 1] if is_defined else is_equal
    ddof = int(len(difference) > 1)
    return {
        "mismatch/tokens_checked": int(stats.checked_count),
        "mismatch/tokens_differing": int(stats.differing_count),
        "mismatch/max_abs": float(difference.max()),
        **_compute_turn_metrics(logprobs),
        "train/train_rollout_logprob_abs_diff": float(difference.mean()),
        "training/rollout_probs_diff_max": float(probability_difference.max()),
        "training/rollout_probs_diff_mean": float(probability_difference.mean()),
        "training/rollout_probs_diff_std": float(probability_difference.std(ddof=ddof)),
        "training/rollout_actor_probs_pearson_corr": float(correlation),
    }


def build_mismatch_error(
    stats: MismatchStats, logprobs: TrainerLogprobs, tolerance: float
) -> MismatchError:
    """Describes the first token that differs, and suggests a remedy."""
    example = next(
        e for e, v in logprobs.items() if is_bitwise_different(v, e.sampler_logprobs).any()
    )
    trainer, sampler = _concatenate_logprobs({example: logprobs[example]})
    index = int(np.argmax(is_bitwise_different(trainer, sampler)))
    position = example.target_indices[index]
    mean_difference = stats.absolute_difference / stats.checked_count
    if not np.isfinite(mean_difference):
        advice = "A log-prob is not finite: check the model's weights for NaN or infinity."
    elif tolerance:
        advice = (
            f"The mean absolute difference, {mean_difference:.3g}, is above "
            f"mismatch.tolerance={tolerance}."
        )
    else:
        advice = (
            "If these episodes were edited, or sampled before the last update, take a new rollout. "
            "Otherwise a kernel is not batch-invariant on this device: set model.kernels=portable, "
            "or set mismatch.tolerance=0.1 to continue with importance correction."
        )
    return MismatchError(
        f"{stats.differing_count} of {stats.checked_count} log-probs differ between sampling and "
        "training, so the update was not applied.\n"
        f"The first is in {example.label} (group {example.group}), at position {position} "
        f"(turn {_get_turn_numbers(example)[index]}, token {example.tokens[position]}): "
        f"sampler {_format_bits(sampler[index])}, trainer {_format_bits(trainer[index])}.\n{advice}"
    )


def _concatenate_logprobs(logprobs: TrainerLogprobs) -> tuple[np.ndarray, np.ndarray]:
    sampler: list[Any] = [example.sampler_logprobs for example in logprobs]
    return np.concatenate([*logprobs.values()]), np.concatenate(sampler)


def _compute_turn_metrics(logprobs: TrainerLogprobs) -> dict[str, float]:
    turns = np.concatenate([_get_turn_numbers(example) for example in logprobs])
    differing = np.bincount(turns, is_bitwise_different(*_concatenate_logprobs(logprobs)))
    counts = {"tokens_checked": np.bincount(turns), "tokens_differing": differing}
    return {
        f"mismatch/turn_{turn}/{name}": int(values[turn])
        for turn in range(1, len(differing))
        for name, values in counts.items()
    }


def _get_turn_numbers(example: TrainingExample) -> np.ndarray:
    """Returns each target's turn, counted from 1. A turn is a run of consecutive targets."""
    return np.cumsum(np.diff(example.target_indices, prepend=-1) > 1)


def _format_bits(value: np.float32) -> str:
    return f"{value!s} (0x{value.view(np.uint32):08x})"
