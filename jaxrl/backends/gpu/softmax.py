"""The online softmax of the GPU attention kernels, on blocks of 64 queries and 64 keys.

Each pass's keys are divided into splits of a fixed size. Every split starts from an empty state,
and the states are merged in order. Decode can therefore compute them in parallel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.gpu import mosaic
from jaxrl.backends.gpu.mosaic import BLOCK_ROWS, Ref
from jaxrl.backends.gpu.tensor_cores import Stream, TensorCores, transpose_block
from jaxrl.ops.arithmetic import prevent_fma
from jaxrl.ops.online_softmax import (
    INITIAL_ROW_MAX,
    SoftmaxPrimitives,
    SoftmaxState,
    merge_softmax_states,
    update_online_softmax,
)

PAGE_SIZE = BLOCK_ROWS
SCORE_SHAPE = (BLOCK_ROWS, PAGE_SIZE)


def compute_exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))


merge_states = functools.partial(merge_softmax_states, compute_exp, mosaic.broadcast_rows)


def create_empty_state(row_count: int, head_dim: int) -> SoftmaxState:
    row_max = jnp.full(row_count, INITIAL_ROW_MAX, jnp.float32)
    return SoftmaxState(row_max, jnp.zeros(row_count), jnp.zeros((row_count, head_dim)))


def finalize_state(state: SoftmaxState) -> tuple[Array, Array]:
    """Returns the output and the logsumexp. The clamp only affects queries without keys."""
    row_sum = jnp.maximum(state.row_sum, 1)
    output = state.accumulator * mosaic.broadcast_rows(1 / row_sum, state.accumulator.shape)
    return output, state.row_max + prevent_fma(jnp.log(row_sum))


def build_iota(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, SCORE_SHAPE, axis, layout=plgpu.Layout.WGMMA)


def attend_to_pages(
    cores: TensorCores,
    queries: Array | Ref,
    kv_refs: Sequence[Ref],
    block_table: Ref,
    pages: tuple[Array, Array],
    build_mask: Callable[[Array], Array],
    is_aligned: bool,
) -> SoftmaxState:
    """Returns the state of one split: the range `pages` of `block_table`, in one head's `kv_refs`.

    `build_mask` receives each score's key index.
    """
    primitives = SoftmaxPrimitives(
        exp=compute_exp,
        reduce_max=lambda scores: scores.max(1),
        broadcast_rows=mosaic.broadcast_rows,
        round_probabilities=lambda x: x,  # `add_matmul` rounds its operand.
        add_row_sum=lambda row_sum, x: prevent_fma(row_sum) + x.sum(1),
        add_matmul=cores.add_matmul,
    )
    (first_page, end_page), shape = pages, (PAGE_SIZE, queries.shape[1])

    def add_page(step: Array, keys: Ref, values: Ref, state: SoftmaxState) -> SoftmaxState:
        mask = build_mask(build_iota(1) + (first_page + step) * PAGE_SIZE)
        [scores] = cores.compute_matmuls((queries, transpose_block(keys)))
        return update_online_softmax(primitives, state, scores, mask, values)

    state, step_count = create_empty_state(*queries.shape), end_page - first_page
    if is_aligned:
        spec = plgpu.BlockSpec(
            shape, lambda i: (lax.div(block_table[first_page + i], PAGE_SIZE), 0)
        )
        return Stream(kv_refs, [spec] * 2, step_count).fold_blocks(add_page, state)

    def run_unaligned(*buffers: Ref) -> SoftmaxState:
        def run_step(step: Array, state: Any) -> SoftmaxState:
            rows = pl.ds(block_table[first_page + step], PAGE_SIZE)
            cores.copy_to_smem([ref.at[rows] for ref in kv_refs], buffers)
            return add_page(step, buffers[0], buffers[1], state)

        return lax.fori_loop(0, step_count, run_step, state)

    return pl.run_scoped(run_unaligned, *[plgpu.SMEM(shape, jnp.bfloat16)] * 2)
