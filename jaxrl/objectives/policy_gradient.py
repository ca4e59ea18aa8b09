"""The clipped, GSPO and CISPO policy losses, with a KL term and an entropy bonus."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.config.schema import AlgoConfig
from jaxrl.objectives.base import LossInputs, LossOutputs, TrainingExample

_MAX_LOG_RATIO = 20.0  # It keeps the exponential and its gradient finite.


@dataclasses.dataclass(frozen=True)
class PolicyGradientObjective:
    loss: str
    clip_low: float
    clip_high: float
    kl_coef: float
    kl_estimator: str
    entropy_coef: float
    max_importance_weight: float
    is_sequence_level: bool

    @classmethod
    def from_config(cls, algo: AlgoConfig, max_importance_weight: float) -> PolicyGradientObjective:
        return cls(
            loss=algo.loss,
            clip_low=algo.clip_low,
            clip_high=algo.clip_high,
            kl_coef=0 if algo.kl_estimator == "k1" else algo.kl_coef,  # k1 penalizes the reward
            kl_estimator=algo.kl_estimator,
            entropy_coef=algo.entropy_coef,
            max_importance_weight=max_importance_weight,
            # With one update per rollout, GSPO's sequence ratio is always 1.
            is_sequence_level=algo.loss == "gspo" and algo.minibatches * algo.epochs > 1,
        )

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    def has_gradient(self, group: Sequence[TrainingExample]) -> bool:
        return bool(self.kl_coef or self.entropy_coef) or any(np.any(e.advantage) for e in group)

    def compute_loss(self, inputs: LossInputs) -> LossOutputs:
        losses, is_clipped = self._compute_policy_loss(inputs)
        kl = jnp.zeros_like(losses)
        if inputs.reference_logprobs is not None:
            kl = estimate_kl(
                self.kl_estimator, inputs.unfiltered_logprobs, inputs.reference_logprobs
            )
            losses += self.kl_coef * kl
        if self.entropy_coef:
            losses -= self.entropy_coef * inputs.entropy
        return LossOutputs(losses, {"kl": kl, "clipped": is_clipped})

    def _compute_policy_loss(self, inputs: LossInputs) -> tuple[Array, Array]:
        """Returns the surrogate loss of each token, and whether it was clipped.

        On policy, the old policy is this forward pass, and any mismatch with the sampler becomes a
        truncated importance weight, which is exactly 1 in an exact run. Off policy, the old policy
        is the sampler, so the ratio includes the mismatch and the weight is 1.
        """
        logprobs, advantages = inputs.logprobs, inputs.advantages
        detached = lax.stop_gradient(logprobs)
        old_logprobs = jnp.where(inputs.is_on_policy, detached, inputs.sampler_logprobs)
        weights = jnp.exp(_clip_log_ratio(old_logprobs - inputs.sampler_logprobs))
        weights = jnp.minimum(weights, self.max_importance_weight)
        if self.is_sequence_level:
            # GSPO-token: the value is the sequence's ratio, and the gradient is the token's.
            log_ratio = _compute_sequence_mean(detached - old_logprobs, inputs) + (
                logprobs - detached
            )
        else:
            log_ratio = logprobs - old_logprobs
        ratio = jnp.exp(_clip_log_ratio(log_ratio))
        clipped_ratio = jnp.clip(ratio, 1 - self.clip_low, 1 + self.clip_high)
        if self.loss == "cispo":
            losses = -weights * lax.stop_gradient(clipped_ratio) * advantages * logprobs
            return losses, clipped_ratio != ratio
        is_clipped = clipped_ratio * advantages < ratio * advantages
        return -weights * jnp.where(is_clipped, clipped_ratio, ratio) * advantages, is_clipped


def estimate_kl(estimator: str, logprobs: Array, reference_logprobs: Array) -> Array:
    """Estimates KL(policy || reference) from one sample: k2, or else k3 (verl's `low_var_kl`)."""
    log_ratio = reference_logprobs - logprobs
    if estimator == "k2":
        return log_ratio**2 / 2
    return jnp.expm1(_clip_log_ratio(log_ratio)) - _clip_log_ratio(log_ratio)


def _compute_sequence_mean(values: Array, inputs: LossInputs) -> Array:
    """Returns, for each token, the mean of `values` over the targets of its sequence."""

    def sum_by_sequence(x: Array) -> Array:
        masked = jnp.where(inputs.loss_mask, x, 0)
        return jax.ops.segment_sum(masked, inputs.sequence_ids, len(x))[inputs.sequence_ids]

    return sum_by_sequence(values) / jnp.maximum(sum_by_sequence(jnp.ones_like(values)), 1)


def _clip_log_ratio(log_ratio: Array) -> Array:
    return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
