"""The attention gradient. One kernel owns query blocks and one key blocks, without atomics."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.gpu import mosaic, softmax
from jaxrl.backends.gpu.metadata import BlockLists, PackedMetadata
from jaxrl.backends.gpu.mosaic import BLOCK_ROWS, Ref
from jaxrl.backends.gpu.tensor_cores import Stream, TensorCores, transpose_block
from jaxrl.ops.online_softmax import compute_score_gradients


def launch_backward(
    cores: TensorCores,
    query_inputs: Sequence[Array],
    kv_inputs: Sequence[Array],
    query_vectors: Sequence[Array],
    metadata: PackedMetadata,
) -> list[Array]:
    """Returns the gradients of q, k and v.

    `query_inputs` are q and the output gradient, and `kv_inputs` are k and v, each [tokens, heads,
    head_dim]. `query_vectors` are the logsumexp and the delta, each [heads, tokens].
    """
    vectors = (query_vectors, metadata.query_range_by_key)
    return [
        *_sum_gradients(cores, 0, query_inputs, kv_inputs, metadata.key_blocks, vectors),
        *_sum_gradients(cores, 1, kv_inputs, query_inputs, metadata.query_blocks, vectors),
    ]


def _sum_gradients(
    cores: TensorCores,
    query_axis: int,
    resident: Sequence[Array],
    streamed: Sequence[Array],
    streamed_blocks: BlockLists,
    vectors: Any,
) -> list[Array]:
    """Sums gradients for each block of `resident`, over its blocks of `streamed`.

    With `query_axis` 0, the queries are resident, and it returns [q_grad]. With 1, the keys are
    resident, the scores are transposed, and it returns [k_grad, v_grad].
    """
    token_count, head_count, head_dim = resident[0].shape
    shape, streamed_head_count = (BLOCK_ROWS, head_dim), streamed[0].shape[1]
    heads_per_block = max(1, streamed_head_count // head_count)  # of `streamed`

    def backward_kernel(block: Array, head: Array, *refs: Any) -> None:
        resident_refs, streamed_refs, (counts_ref, lists_ref), vector_refs, *output_refs = refs
        first_head = lax.div(head * streamed_head_count, head_count)

        def locate_step(step: Array) -> tuple[Array, Array]:
            index, member = lax.div(step, heads_per_block), lax.rem(step, heads_per_block)
            return lists_ref[block, index], first_head + member

        def load_vectors(axis: int, block: Array, head: Array) -> list[Array]:
            """Returns the two vectors that vary along `axis` of the scores."""
            refs = [r.at[head] for r in vector_refs[0]] if axis == query_axis else vector_refs[1]
            layout, rows = (
                plgpu.Layout.WGMMA.reduce(1 - axis),
                pl.ds(block * BLOCK_ROWS, BLOCK_ROWS),
            )
            return [mosaic.load_array(ref.at[rows], layout) for ref in refs]

        rows, resident_vectors = pl.ds(block * BLOCK_ROWS, BLOCK_ROWS), load_vectors(0, block, head)

        def run_blocks(*smem: Ref) -> list[Array]:
            def add_block(step: Array, first: Ref, second: Ref, grads: Any) -> list[Array]:
                other_block, other_head = locate_step(step)
                vectors = resident_vectors, load_vectors(1, other_block, other_head)
                (logsumexp, delta), (start, end) = (
                    [lax.broadcast_in_dim(x, softmax.SCORE_SHAPE, [axis]) for x in vectors[axis]]
                    for axis in (query_axis, 1 - query_axis)
                )
                query = (
                    softmax.build_iota(query_axis) + (block, other_block)[query_axis] * BLOCK_ROWS
                )
                scores, probability_grad = cores.compute_matmuls(
                    (smem[0], transpose_block(first)), (smem[1], transpose_block(second))
                )
                mask = (start <= query) & (query < end)
                probabilities, score_grad = compute_score_gradients(
                    softmax.compute_exp, scores, mask, probability_grad, logsumexp, delta
                )
                terms = zip(grads, (score_grad, probabilities), (first, second), strict=False)
                return [cores.add_matmul(*operands) for operands in terms]

            cores.copy_to_smem([ref.at[rows, head] for ref in resident_refs], smem)
            spec = plgpu.BlockSpec(shape, locate_step)
            stream = Stream(streamed_refs, [spec] * 2, counts_ref[block] * heads_per_block)
            return stream.fold_blocks(add_block, [jnp.zeros(shape) for _ in output_refs])

        grads = pl.run_scoped(run_blocks, *[plgpu.SMEM(shape, jnp.bfloat16)] * 2)
        for grad, output_ref in zip(grads, output_refs, strict=True):
            mosaic.store_block(grad, output_ref.at[rows, head])

    name = "attention_kv_gradient" if query_axis else "attention_q_gradient"
    inputs = (resident, [x.reshape(token_count, -1) for x in streamed], streamed_blocks, vectors)
    outputs = [jax.typeof(resident[0])] * (1 + query_axis)
    grid = (token_count // BLOCK_ROWS, head_count)
    return mosaic.launch_kernel(name, backward_kernel, grid, inputs, outputs)
