"""FlashAttention's online softmax and its gradient, shared by every attention backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.ops.arithmetic import prevent_fma

INITIAL_ROW_MAX = -1e30  # Finite, so that a fully masked query does not produce NaN.


class SoftmaxState(NamedTuple):
    """Each query's running statistics. The backend chooses the layout of the first two."""

    row_max: Array
    row_sum: Array
    accumulator: Array  # [..., queries, head_dim] unnormalized output


class SoftmaxPrimitives(NamedTuple):
    """The operations whose layout or instructions differ between backends."""

    exp: Callable[[Array], Array]
    reduce_max: Callable[[Array], Array]  # over keys, to the layout of `row_max`
    broadcast_rows: Callable[[Array, tuple[int, ...]], Array]  # from that layout to a shape
    round_probabilities: Callable[[Array], Array]
    add_row_sum: Callable[[Array, Array], Array]  # row_sum + sum of probabilities over keys
    add_matmul: Callable[[Array, Array, Any], Array]  # accumulator + probabilities @ values


def update_online_softmax(
    primitives: SoftmaxPrimitives, state: SoftmaxState, scores: Array, mask: Array, values: Any
) -> SoftmaxState:
    """Adds one block of keys, given its `scores` and `mask` [..., queries, keys].

    A masked key adds exactly zero, so a fully masked block leaves `state` bitwise unchanged.
    """
    scores = jnp.where(mask, scores, -jnp.inf)
    # Reducing each page first is faster, but changes rare bits with some CPU compilers.
    row_max = jnp.maximum(state.row_max, primitives.reduce_max(scores))
    rescale_factor = _compute_rescale_factor(primitives.exp, state.row_max, row_max)
    probabilities = primitives.round_probabilities(
        primitives.exp(scores - primitives.broadcast_rows(row_max, scores.shape))
    )
    accumulator = state.accumulator * primitives.broadcast_rows(
        rescale_factor, state.accumulator.shape
    )
    return SoftmaxState(
        row_max,
        primitives.add_row_sum(state.row_sum * rescale_factor, probabilities),
        primitives.add_matmul(accumulator, probabilities, values),
    )


def merge_softmax_states(
    exp: Callable[[Array], Array],
    broadcast_rows: Callable[[Array, tuple[int, ...]], Array],
    first: SoftmaxState,
    second: SoftmaxState,
) -> SoftmaxState:
    """Combines the states of two sets of keys. One without keys leaves the other unchanged."""
    row_max, row_sums, accumulators = jnp.maximum(first.row_max, second.row_max), [], []
    for state in (first, second):
        factor = _compute_rescale_factor(exp, state.row_max, row_max)
        row_sums.append(prevent_fma(state.row_sum * factor))
        factor = broadcast_rows(factor, state.accumulator.shape)
        accumulators.append(prevent_fma(state.accumulator * factor))
    return SoftmaxState(row_max, jnp.add(*row_sums), jnp.add(*accumulators))


def _compute_rescale_factor(exp: Callable[[Array], Array], old_max: Array, new_max: Array) -> Array:
    return jnp.where(new_max == old_max, 1.0, exp(old_max - new_max))


def compute_score_gradients(
    exp: Callable[[Array], Array],
    scores: Array,
    mask: Array,
    probability_grad: Array,
    logsumexp: Array,
    delta: Array,
) -> tuple[Array, Array]:
    """Returns one block's probabilities and the gradient of its `scores`.

    `delta` is each query's `sum(output * output_grad)`. All arguments broadcast to `scores`.
    """
    probabilities = jnp.where(mask, exp(scores - logsumexp), 0.0)
    return probabilities, probabilities * (probability_grad - delta)
