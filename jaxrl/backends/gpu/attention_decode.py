"""Decode attention in two kernels: one computes the splits in parallel, and one merges them.

A thread block has one tile of each pass, for the query heads of one KV head. A tile of the prefix
pass has several samples of a group, so they read their prompt once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.gpu import mosaic, softmax
from jaxrl.backends.gpu.metadata import DecodeMetadata
from jaxrl.backends.gpu.mosaic import BLOCK_ROWS, Ref, load_array, store_array
from jaxrl.backends.gpu.softmax import PAGE_SIZE
from jaxrl.backends.gpu.tensor_cores import TensorCores
from jaxrl.ops.arithmetic import ceil_div
from jaxrl.ops.attention_metadata import QueryTiles
from jaxrl.ops.online_softmax import SoftmaxState

_MAX_TOKENS_PER_BLOCK = 8  # Their loads are unrolled.
_MIN_THREAD_BLOCKS = 2048  # With fewer, a tile's splits are distributed over several.


def launch_decode(
    cores: TensorCores,
    pages_per_split: int,
    q: Array,
    kv: Sequence[Array],
    layer: Array,
    metadata: DecodeMetadata,
) -> list[Array]:
    """Returns the output for `q` [tokens, heads, head_dim], and logsumexp [tokens, heads]."""
    passes, kv_head_count = metadata.passes, kv[0].shape[1]
    tile_count, max_pages = passes[-1].block_table.shape
    split_count, group_size = ceil_div(max_pages, pages_per_split), q.shape[1] // kv_head_count
    worker_count = min(split_count, ceil_div(_MIN_THREAD_BLOCKS, tile_count * kv_head_count))

    def split_kernel(tile: Array, head: Array, worker: Array, *refs: Any) -> None:
        q_ref, kv_refs, layer_ref, passes, *state_refs = refs
        heads = pl.ds(head * group_size, group_size)
        head_refs = [ref.at[layer_ref[0], head] for ref in kv_refs]

        def run_tile(pass_index: int, tiles: QueryTiles) -> None:
            max_tokens = min(tiles.tile_size, _MAX_TOKENS_PER_BLOCK, BLOCK_ROWS // group_size)
            kv_length, query_length = tiles.kv_length[tile], tiles.query_length[tile]
            page_count = mosaic.divide_up(kv_length, PAGE_SIZE)
            remaining_splits = mosaic.divide_up(page_count, pages_per_split) - worker

            @pl.loop(0, mosaic.divide_up(query_length, max_tokens))
            def run_tokens(index: Array) -> None:
                start = tiles.query_start[tile] + index * max_tokens
                token_count = jnp.minimum(query_length - index * max_tokens, max_tokens)

                @pl.loop(0, mosaic.divide_up(remaining_splits, worker_count))
                def run_split(step: Array) -> None:
                    split = worker + step * worker_count
                    first_page = split * pages_per_split
                    state = softmax.attend_to_pages(
                        cores,
                        _load_queries(cores, q_ref.at[:, heads], start, max_tokens),
                        head_refs,
                        tiles.block_table.at[tile],
                        (first_page, jnp.minimum(first_page + pages_per_split, page_count)),
                        lambda key: key < kv_length,
                        is_aligned=True,
                    )
                    targets = [ref.at[pass_index, split, :, heads] for ref in state_refs]
                    _store_state(cores, state, targets, start, token_count)

        for pass_index, tiles in enumerate(passes):
            assert tiles.tile_size == 1 or not tiles.is_causal
            run_tile(pass_index, tiles)

    grid = (tile_count, kv_head_count, worker_count)
    shapes = [(len(passes), split_count, *shape) for shape in (q.shape[:2], q.shape[:2], q.shape)]
    outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    inputs = (q, kv, layer, passes)
    states = mosaic.launch_kernel("attention_splits", split_kernel, grid, inputs, outputs)

    merge_kernel = functools.partial(_merge_splits, pages_per_split * PAGE_SIZE)
    outputs = [jax.typeof(q), jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)]
    return mosaic.launch_kernel(
        "attention_merge", merge_kernel, (len(q),), (states, metadata.kv_lengths), outputs
    )


def _load_queries(cores: TensorCores, q_ref: Ref, start: Array, token_count: int) -> Array:
    """Stacks `q_ref[start + i]` [group, head_dim] in a block. The remaining rows are undefined."""
    _, group_size, head_dim = q_ref.shape

    def load_through(smem_ref: Ref) -> Array:
        tokens = [jnp.minimum(start + index, q_ref.shape[0] - 1) for index in range(token_count)]
        for index, rows in enumerate([load_array(q_ref.at[token]) for token in tokens]):
            store_array(smem_ref.at[pl.ds(index * group_size, group_size)], rows)
        queries = load_array(smem_ref, cores.left_layout)
        cores.commit_smem()
        return queries

    return pl.run_scoped(load_through, plgpu.SMEM((BLOCK_ROWS, head_dim), q_ref.dtype))


def _store_state(
    cores: TensorCores,
    state: SoftmaxState,
    targets: Sequence[Ref],
    start: Array,
    token_count: Array,
) -> None:
    """The inverse of `_load_queries`, for the `targets` [tokens, group, ...] of each field."""
    group_size, layout = targets[2].shape[1], mosaic.build_layout(targets[2].shape[1:])

    def store_through(*smem_refs: Ref) -> None:
        for smem_ref, value in zip(smem_refs, state, strict=True):
            store_array(smem_ref, value)

        @pl.loop(0, token_count)
        def store_token(index: Array) -> None:
            rows, layouts = pl.ds(index * group_size, group_size), _list_state_layouts(layout)
            for target, smem_ref, each in zip(targets, smem_refs, layouts, strict=True):
                store_array(target.at[start + index], load_array(smem_ref.at[rows], each))

        cores.commit_smem()

    pl.run_scoped(store_through, *(plgpu.SMEM(x.shape, x.dtype) for x in state))


def _merge_splits(split_size: int, token: Array, *refs: Any) -> None:
    state_refs, kv_length_refs, output_ref, logsumexp_ref = refs
    layouts = _list_state_layouts(mosaic.build_layout(output_ref.shape[1:]))

    def merge_split(pass_index: int, split: Array, state: SoftmaxState) -> SoftmaxState:
        fields = (ref.at[pass_index, split, token] for ref in state_refs)
        return softmax.merge_states(
            state, SoftmaxState(*map(load_array, fields, layouts, strict=True))
        )

    state = softmax.create_empty_state(*output_ref.shape[1:])
    for pass_index, kv_length_ref in enumerate(kv_length_refs):
        split_count = mosaic.divide_up(kv_length_ref[token], split_size)
        state = lax.fori_loop(0, split_count, functools.partial(merge_split, pass_index), state)
    output, logsumexp = softmax.finalize_state(state)
    store_array(output_ref.at[token], output)
    store_array(logsumexp_ref.at[token], logsumexp)


def _list_state_layouts(accumulator_layout: mosaic.Layout) -> list[mosaic.Layout]:
    return [accumulator_layout.reduce(1), accumulator_layout.reduce(1), accumulator_layout]
