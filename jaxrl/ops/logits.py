"""Logit processing and sampling. The sampler and the learner use the same distribution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.ops.arithmetic import ceil_div, prevent_fma
from jaxrl.ops.truncation import find_min_kept_logit
from jaxrl.ops.vocabulary import GRID_COLUMNS, VocabularyShard, reshape_to_grid, sum_columns


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """Logit processors, in the order in which transformers applies them."""

    vocab_size: int  # of the tokenizer; higher ids pad the LM head and are never sampled
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def has_repetition_penalty(self) -> bool:
        return self.repetition_penalty != 1

    @property
    def unfiltered(self) -> SamplingParams:
        """Only the temperature. KL divergence and entropy use this distribution."""
        return SamplingParams(self.vocab_size, temperature=self.temperature)


class TokenDistribution(NamedTuple):
    """An unnormalized distribution over the vocabulary for each token."""

    shard: VocabularyShard
    logits: Array  # [tokens, shard.size] processed, and shifted so that the maximum is 0
    weights: Array  # [tokens, shard.size] exp(logits), or 0 outside the top-k and top-p set
    column_maxima: Array  # [tokens, GRID_COLUMNS] of the logits before the shift
    gather_logits: Callable[[Array], Array]  # `logits` at one id for each token

    def compute_logprobs(self, token_ids: Array) -> Array:
        return self.gather_logits(token_ids) - jnp.log(self.shard.sum_weights(self.weights))

    def compute_entropy(self) -> Array:
        """Unlike the log-probs, it is not batch-invariant."""
        normalizer = self.shard.sum_weights(self.weights)
        terms = reshape_to_grid(self.weights * jnp.where(self.weights > 0, self.logits, 0), 0)
        [column_sums] = sum_columns(terms)
        return jnp.log(normalizer) - self.shard.sum_shards(column_sums.sum(-1)) / normalizer

    def sample_tokens(self, rng_keys: Array, is_greedy: Array | bool = False) -> Array:
        """Samples one id for each key by Gumbel-max: first a grid column, then an id in it.

        The two stages need about a thousand random numbers instead of one for each id.
        `is_greedy` selects the largest logit without a branch, which would wait for the host.
        """
        rows = jnp.arange(ceil_div(self.shard.total_size, GRID_COLUMNS))
        shape = (GRID_COLUMNS + len(rows),)
        uniform = jax.vmap(lambda key: jax.random.uniform(key, shape, minval=2.0**-24))(rng_keys)
        column_noise, row_noise = jnp.split(-jnp.log(uniform), [GRID_COLUMNS], -1)
        scores = self.shard.compute_column_sums(self.weights) / column_noise
        columns = jnp.where(is_greedy, self.column_maxima, scores).argmax(-1)
        weights = self.shard.gather_ids(self.weights, columns[:, None] + rows * GRID_COLUMNS)
        return columns + GRID_COLUMNS * (weights / jnp.where(is_greedy, 1, row_noise)).argmax(-1)


def process_logits(
    logits: Array,
    params: SamplingParams,
    inverse_temperature: Array | None = None,
    repetition_mask: Array | None = None,
    forced_token_ids: Array | None = None,
    shard: VocabularyShard | None = None,
) -> TokenDistribution:
    """Applies `params` to `logits` [tokens, ids], of `shard` or of the complete vocabulary.

    `inverse_temperature` overrides `params.temperature` without a recompilation.
    `repetition_mask` [tokens, ids] selects the ids for the repetition penalty.
    `forced_token_ids` [tokens] are never filtered out, so that a sampled token keeps a finite
    log-prob after the weights have changed.
    """
    shard = shard or VocabularyShard(logits.shape[-1])
    scale = 1 / params.temperature if inverse_temperature is None else inverse_temperature
    scale_logits = functools.partial(_scale_logits, params, scale)

    def gather_logits(token_ids: Array) -> Array:
        """Gathers before it processes, so that it reads only one value for each token."""
        mask = repetition_mask
        if mask is not None:
            mask = shard.gather_ids(mask.astype(jnp.int8), token_ids[:, None]) > 0
        selected = scale_logits(_gather_logits(shard, raw_logits, token_ids)[:, None], mask)
        return jnp.where(token_ids < params.vocab_size, (selected - row_max)[:, 0], -jnp.inf)

    raw_logits, logits = logits, scale_logits(logits, repetition_mask)
    if params.vocab_size < shard.total_size:
        logits = jnp.where(shard.token_ids < params.vocab_size, logits, -jnp.inf)
    column_maxima = shard.compute_column_maxima(lax.stop_gradient(logits))
    row_max = column_maxima.max(-1, keepdims=True)
    logits -= row_max
    weights = jnp.exp(logits)
    if params.top_k or params.top_p < 1:
        cutoff = find_min_kept_logit(lax.stop_gradient(logits), shard, params.top_k, params.top_p)
        mask = logits >= cutoff
        if forced_token_ids is not None:
            mask |= shard.token_ids == forced_token_ids[:, None]
        weights = jnp.where(mask, weights, 0)
    return TokenDistribution(shard, logits, weights, column_maxima, gather_logits)


def _scale_logits(
    params: SamplingParams, scale: Array | float, logits: Array, repetition_mask: Array | None
) -> Array:
    if params.has_repetition_penalty:
        assert repetition_mask is not None
        factor = jnp.where(logits > 0, 1 / params.repetition_penalty, params.repetition_penalty)
        logits = prevent_fma(logits * jnp.where(repetition_mask, factor, 1))
    return prevent_fma(logits * scale)


def build_repetition_mask(token_ids: Array, context_mask: Array, shard: VocabularyShard) -> Array:
    """Returns [tokens, shard.size]: the `token_ids` that each row of `context_mask` selects."""
    token_index, indices = jnp.arange(len(context_mask))[:, None], token_ids - shard.first_id
    indices = jnp.where(context_mask & (indices >= 0), indices, shard.size)
    mask = jnp.zeros((len(context_mask), shard.size), bool)
    return mask.at[token_index, indices].set(True, mode="drop")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gather_logits(shard: VocabularyShard, logits: Array, token_ids: Array) -> Array:
    return shard.gather_ids(logits, token_ids[:, None])[:, 0]


@_gather_logits.defjvp
def _gather_logits_jvp(
    shard: VocabularyShard, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Uses a mask, because a scatter would split the logits' gradient into several passes."""
    tangent = jnp.where(shard.token_ids == primals[1][:, None], tangents[0], 0).sum(-1)
    return _gather_logits(shard, *primals), shard.sum_shards(tangent)
