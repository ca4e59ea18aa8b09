"""The top-k and top-p cutoff of each token's logits, without sorting the vocabulary."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.ops.vocabulary import GRID_COLUMNS, VocabularyShard, reshape_to_grid, sum_together

_MAX_KEY = 2**31 - 1
_PROBABILITY_SCALE = 2**30  # Top-p sums probabilities as integer multiples of its inverse.


def find_min_kept_logit(logits: Array, shard: VocabularyShard, top_k: int, top_p: float) -> Array:
    """Returns [tokens, 1] for `logits` [tokens, ids] whose maximum is 0.

    It applies `top_k` unless that is 0, and then `top_p` to the remainder. Ties are all kept.
    """
    is_kept = jnp.bool(True)
    if top_k:
        logits = _select_candidates(logits, top_k)
        keys = _MAX_KEY - lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)
        is_kept = keys >= _select_threshold(keys, shard, jnp.ones_like, top_k)
    if top_p < 1:
        weights = jnp.where(is_kept, jnp.exp(logits), 0)
        scale = _PROBABILITY_SCALE / shard.sum_weights(weights)
        keys = jnp.round(weights * scale[:, None]).astype(jnp.int32)
        min_sum = max(1, round(top_p * _PROBABILITY_SCALE))
        is_kept &= keys >= _select_threshold(keys, shard, lambda keys: keys, min_sum)
    return -shard.max_shards(jnp.where(is_kept, -logits, -jnp.inf).max(-1, keepdims=True))


def _select_candidates(logits: Array, top_k: int) -> Array:
    """Returns at most `top_k**2` of each token's `logits`, which include the `top_k` largest.

    Those are in the `top_k` columns with the largest maxima, and there in the `top_k` best rows.
    """
    if top_k >= GRID_COLUMNS:
        return logits
    grid = reshape_to_grid(logits, -jnp.inf)
    grid = jnp.take_along_axis(grid, lax.top_k(grid.max(1), top_k)[1][:, None], 2, mode="clip")
    if top_k < grid.shape[1]:
        rows = lax.top_k(grid.max(2), top_k)[1]
        grid = jnp.take_along_axis(grid, rows[..., None], 1, mode="clip")
    return grid.reshape(len(grid), -1)


def _select_threshold(
    keys: Array, shard: VocabularyShard, get_amounts: Callable[[Array], Array], min_sum: int
) -> Array:
    """Returns each row's largest threshold at which the keys' amounts sum to `min_sum`, or 0.

    This radix select reads the nonnegative `keys` [tokens, n] once for each digit.
    """

    def select_digits(digit_bits: int, keys: Array) -> Array:
        def select_digit(index: Array, threshold: Array) -> Array:
            step = jnp.uint32(1) << (32 - digit_bits * (index + 1)).astype(jnp.uint32)
            terms = [
                jnp.where(keys.astype(jnp.uint32) >= threshold + digit * step, get_amounts(keys), 0)
                for digit in range(1, 2**digit_bits)
            ]
            is_sufficient = shard.sum_shards(jnp.stack(sum_together(terms), 1)) >= min_sum
            return threshold + is_sufficient.sum(1, jnp.uint32, keepdims=True) * step

        zeros = jnp.zeros((len(keys), 1), jnp.uint32)
        return lax.fori_loop(jnp.int32(0), 32 // digit_bits, select_digit, zeros).astype(jnp.int32)

    # A CPU is limited by comparisons, and an accelerator by passes over memory.
    return lax.platform_dependent(
        keys, cpu=functools.partial(select_digits, 1), default=functools.partial(select_digits, 4)
    )
