"""AdamW behind the mismatch gate, and the learning rate schedule."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl.config.schema import OptimizerConfig
from jaxrl.layers.params import FlatParams
from jaxrl.learner.programs import GradientAccumulator
from jaxrl.models.spec import ModelSpec
from jaxrl.ops.arithmetic import get_compiler_options

# optax's schedules compute in float32 on a device, which would change the rates of stored runs.
_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def compute_learning_rate(config: OptimizerConfig, step: int, step_count: int) -> float:
    """`step` counts from 0. Neither the first nor the last step has a rate of zero."""
    if step < config.warmup_steps:
        return config.learning_rate * (step + 1) / config.warmup_steps
    progress = min(1, (step - config.warmup_steps) / max(1, step_count - config.warmup_steps))
    decay = (1 - config.final_rate_share) * (1 - _DECAY_CURVES[config.schedule](progress))
    return config.learning_rate * (1 - decay)


class OptimizerOptions(NamedTuple):
    b1: float
    b2: float
    weight_decay: float
    clip_norm: float
    mismatch_tolerance: float


class UpdateStatus(NamedTuple):
    is_matched: Any
    is_finite: Any
    grad_norm: Any


class GatedOptimizer:
    """Holds compiled programs and no state. Obtain it through `get_programs`."""

    def __init__(self, spec: ModelSpec, options: OptimizerOptions) -> None:
        self._options = options
        params, replicated = (
            spec.abstract_model.get_trainable_params(),
            NamedSharding(spec.mesh, P()),
        )
        initialize = self._build_adamw(0.0).init
        self.abstract_state = optax.tree.map_params(
            self._build_adamw(0.0),
            lambda _, param: param,  # Each moment is sharded like its weight.
            jax.eval_shape(initialize, params),
            params,
            transform_non_params=lambda x: x.update(sharding=replicated),
        )
        shardings = jax.tree.map(lambda x: x.sharding, (params, self.abstract_state))
        self.create_state = jax.jit(initialize, out_shardings=shardings[1])
        self.apply_gradients = jax.jit(
            self._apply_gradients_if_valid,
            out_shardings=(shardings, replicated),
            donate_argnums=0,
            compiler_options=get_compiler_options(),
        )

    def _build_adamw(self, learning_rate: Any) -> optax.GradientTransformation:
        options = self._options
        return optax.adamw(learning_rate, options.b1, options.b2, weight_decay=options.weight_decay)

    def _apply_gradients_if_valid(
        self, state: tuple[FlatParams, Any], accumulator: GradientAccumulator, learning_rate: Array
    ) -> tuple[tuple[FlatParams, Any], UpdateStatus]:
        """Updates the weights and the optimizer `state`, unless they mismatch or are not finite."""
        params, optimizer_state = state
        gradients = jax.tree.map(lambda copies: copies.sum(0), accumulator.gradients)
        norm, max_norm = optax.tree.norm(gradients), self._options.clip_norm or jnp.inf
        is_matched = accumulator.mismatch.is_within(self._options.mismatch_tolerance)
        is_finite = jnp.isfinite(norm) & jnp.isfinite(accumulator.loss)

        def apply_update() -> Any:
            # optax's clipping divides each element, for which XLA copies the gradients.
            clipped = optax.tree.scale(jnp.minimum(1, max_norm / norm), gradients)
            adamw = self._build_adamw(learning_rate)
            updates, new_state = adamw.update(clipped, optimizer_state, params)
            return optax.apply_updates(params, updates), new_state

        state = lax.cond(is_matched & is_finite, apply_update, lambda: state)
        return state, UpdateStatus(is_matched, is_finite, norm)
