"""The backward pass of packed attention on TPUs, as block-sparse kernels.

Gradients need not be batch-invariant, so blocks are aligned ranges of the packed tokens. One kernel
keeps a block of query gradients in VMEM, and the other a block of key and value gradients. Each
block is written once, and the pipeline overlaps all transfers with computation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxrl.backends.precision import Precision
from jaxrl.backends.tpu.mosaic import Ref, launch_kernel
from jaxrl.ops.arithmetic import pad_to_multiple, round_up, scatter_unique
from jaxrl.ops.attention_metadata import AttentionPasses, QueryTiles
from jaxrl.ops.online_softmax import compute_score_gradients


class BlockMask(NamedTuple):
    """The keys of each query, and the pairs of blocks in which some query attends to some key."""

    key_ranges: Array  # [2 * passes, padded tokens] the start and the end in each pass
    pairs_by_query: Array  # each `query_block * block_count + key_block`, ascending
    pairs_by_key: Array  # each `key_block * block_count + query_block`, ascending
    pair_count: Array  # Later entries of both are unused.


def build_block_mask(passes: AttentionPasses, token_count: int, block_size: int) -> BlockMask:
    padded_count = round_up(token_count, block_size)
    key_ranges = jnp.stack([x for tiles in passes for x in _get_key_ranges(tiles, padded_count)])
    starts, ends = key_ranges[0::2, :, None], key_ranges[1::2, :, None]
    block_starts = jnp.arange(0, padded_count, block_size)
    overlaps = jnp.maximum(starts, block_starts) < jnp.minimum(ends, block_starts + block_size)
    is_active = overlaps.reshape(len(passes), len(block_starts), block_size, -1).any((0, 2))
    is_active |= jnp.eye(len(block_starts), dtype=bool)  # Every output block must be written.
    pairs = (jnp.argsort(~x.ravel(), stable=True) for x in (is_active, is_active.T))
    return BlockMask(key_ranges, next(pairs), next(pairs), is_active.sum())


def _get_key_ranges(tiles: QueryTiles, token_count: int) -> tuple[Array, Array]:
    """Returns each token's first key and the end of its keys. Packed pages are consecutive."""
    tokens = jnp.arange(token_count)
    first_tokens = jnp.where(tiles.query_length > 0, tiles.query_start, token_count)
    fields = jnp.stack([tiles.query_length, tiles.kv_length, tiles.block_table[:, 0]], 1)
    fields = scatter_unique(jnp.zeros((token_count, 3), jnp.int32), first_tokens, fields)
    tile_starts = lax.cummax(jnp.where(fields[:, 0] > 0, tokens, 0))
    (query_length, kv_length, start), offset = fields[tile_starts].T, tokens - tile_starts
    return start, start + jnp.where(offset < query_length, kv_length + offset * tiles.is_causal, 0)


def compute_attention_gradients(
    precision: Precision, inputs: Sequence[Array], mask: BlockMask, block_size: int, interpret: bool
) -> tuple[Array, Array, Array]:
    """`inputs` are q, k, v, the output gradient, the logsumexp and the delta."""

    def move_tokens(x: Array) -> Array:
        return jnp.moveaxis(pad_to_multiple(x, block_size, 0), 0, -2)

    operands = [move_tokens(precision.to_compute_dtype(x)) for x in inputs[:4]]
    # Scores are [keys, queries], so each query's statistics are in one row, which needs no padding.
    operands += [move_tokens(x).mT for x in inputs[4:]]
    launch = functools.partial(_launch_gradient, precision, operands, mask, block_size, interpret)
    grads = (*launch(is_for_keys=False), *launch(is_for_keys=True))
    q_grad, k_grad, v_grad = (jnp.moveaxis(x, -2, 0)[: len(inputs[0])] for x in grads)
    return q_grad, k_grad, v_grad


def _launch_gradient(
    precision: Precision,
    operands: Sequence[Array],
    mask: BlockMask,
    block_size: int,
    interpret: bool,
    is_for_keys: bool,
) -> list[Array]:
    """Returns the gradients of the keys and the values, or the gradient of the queries."""
    kv_head_count, group_size, token_count, head_dim = operands[0].shape
    block_count = token_count // block_size
    # The steps that add to one output block must be consecutive.
    inner_grid = (mask.pair_count, group_size) if is_for_keys else (group_size, mask.pair_count)

    def get_indices(head: Array, outer: Array, inner: Array, pairs_ref: Ref) -> tuple[Array, ...]:
        """Returns a step's KV head, query head within the group, query block and key block."""
        pair, member = (outer, inner) if is_for_keys else (inner, outer)
        blocks = lax.div(pairs_ref[pair], block_count), lax.rem(pairs_ref[pair], block_count)
        return head, member, *(blocks[::-1] if is_for_keys else blocks)

    def gradient_kernel(pairs_ref: Ref, ranges_ref: Ref, *refs: Ref) -> None:
        head, outer, inner = map(pl.program_id, range(3))
        pair, grad_refs = outer if is_for_keys else inner, refs[len(operands) :]
        previous_block = lax.div(pairs_ref[jnp.maximum(pair - 1, 0)], block_count)
        is_first_pair = (pair == 0) | (previous_block != lax.div(pairs_ref[pair], block_count))

        @pl.when(is_first_pair & (inner == 0) if is_for_keys else is_first_pair)
        def initialize_gradients() -> None:
            for ref in grad_refs:
                ref[...] = jnp.zeros_like(ref)

        first_key = get_indices(head, outer, inner, pairs_ref)[-1] * block_size
        keys = first_key + lax.broadcasted_iota(jnp.int32, (block_size, block_size), 0)
        bounds = [ranges_ref[row : row + 1] for row in range(len(mask.key_ranges))]
        masks = [(bounds[i] <= keys) & (keys < bounds[i + 1]) for i in range(0, len(bounds), 2)]
        q, k, v, output_grad, logsumexp, delta = (ref[...] for ref in refs[: len(operands)])
        matmul, is_attended = precision.compute_fast_matmul, functools.reduce(jnp.logical_or, masks)
        probabilities, score_grad = compute_score_gradients(
            jnp.exp, matmul(k, q), is_attended, matmul(v, output_grad), logsumexp, delta
        )
        if is_for_keys:
            grad_refs[0][...] += matmul(score_grad, q, is_transposed=True)
            grad_refs[1][...] += matmul(probabilities, output_grad, is_transposed=True)
        else:
            grad_refs[0][...] += precision.compute_weight_gradient(score_grad, k)

    def build_spec(shape: tuple[int | None, ...], select: Callable[..., Any]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *index: select(*get_indices(*index)))

    query_spec = build_spec((None, None, block_size, head_dim), lambda h, g, q, _: (h, g, q, 0))
    key_spec = build_spec((None, block_size, head_dim), lambda h, _, __, k: (h, k, 0))
    row_spec = build_spec((None, None, 1, block_size), lambda h, g, q, _: (h, g, 0, q))
    range_spec = build_spec((len(mask.key_ranges), block_size), lambda _, __, q, ___: (0, q))
    primals = operands[1:3] if is_for_keys else operands[:1]
    return launch_kernel(
        "attention_key_gradient" if is_for_keys else "attention_query_gradient",
        gradient_kernel,
        grid=(kv_head_count, *inner_grid),
        parallel_axis_count=1 if is_for_keys else 2,
        scalars=[mask.pairs_by_key if is_for_keys else mask.pairs_by_query],
        inputs=(mask.key_ranges, *operands),
        in_specs=(range_spec, query_spec, key_spec, key_spec, query_spec, row_spec, row_spec),
        outputs=[jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in primals],
        out_specs=[key_spec, key_spec] if is_for_keys else [query_spec],
        interpret=interpret,
    )
