"""Mosaic GPU attention: the backend, and its forward kernel for prefill and training.

A thread block has 64 consecutive tokens of one query head. It loops over every page that any of
them attends to, and masks that page for the others.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.base import AttentionBackend, AttentionShape, CheckCase, KVCache
from jaxrl.backends.gpu import mosaic, softmax
from jaxrl.backends.gpu.attention_backward import launch_backward
from jaxrl.backends.gpu.attention_decode import launch_decode
from jaxrl.backends.gpu.metadata import DecodeMetadata, KVRange, PackedMetadata
from jaxrl.backends.gpu.mosaic import BLOCK_ROWS, Ref
from jaxrl.backends.gpu.softmax import PAGE_SIZE
from jaxrl.backends.gpu.tensor_cores import TensorCores
from jaxrl.backends.invariance import AttentionCase
from jaxrl.ops.arithmetic import pad_to_multiple
from jaxrl.ops.attention_metadata import AttentionPasses
from jaxrl.ops.online_softmax import SoftmaxState

_HEAD_DIM_MULTIPLE = 16


@dataclasses.dataclass(frozen=True)
class GpuAttention(AttentionBackend):
    cores: TensorCores
    reference: AttentionBackend
    pages_per_split: int = 8
    uses_pallas = True

    def list_check_cases(self, shape: AttentionShape) -> list[CheckCase]:
        # The sequences have three splits, so that the order in which they are merged matters.
        page_count = 2 * self.pages_per_split + 1
        return [AttentionCase.from_shape(self, self.reference, shape, page_count)]

    def build_metadata(self, passes: AttentionPasses, token_count: int) -> Any:
        metadata_type = DecodeMetadata if passes[-1].tile_size == 1 else PackedMetadata
        return metadata_type.from_passes(passes, token_count)

    def compute_forward(
        self, q: Array, cache: KVCache, layer_index: Array | int, metadata: Any, is_aligned: bool
    ) -> tuple[Array, Array]:
        kv = [pad_to_multiple(x, _HEAD_DIM_MULTIPLE, -1) for x in cache]
        layer = mosaic.to_index_array(layer_index)
        if isinstance(metadata, DecodeMetadata):
            queries = _to_operand(q, token_multiple=1)
            results = launch_decode(self.cores, self.pages_per_split, queries, kv, layer, metadata)
            output, logsumexp = results
        else:
            output, logsumexp = self._launch_forward(
                _to_operand(q), kv, layer, metadata, is_aligned
            )
            logsumexp = logsumexp.T
        return _from_operand(output, q.shape), logsumexp[: len(q)].reshape(*q.shape[:3], 1)

    def compute_backward(
        self,
        qkv: Sequence[Array],
        metadata: PackedMetadata,
        output_grad: Array,
        logsumexp: Array,
        delta: Array,
    ) -> tuple[Array, Array, Array]:
        q, k, v, output_grad = map(_to_operand, (*qkv, output_grad))
        vectors = [
            pad_to_multiple(x.reshape(len(x), -1).T, BLOCK_ROWS, 1) for x in (logsumexp, delta)
        ]
        grads = launch_backward(self.cores, (q, output_grad), (k, v), vectors, metadata)
        q_grad, k_grad, v_grad = map(_from_operand, grads, (x.shape for x in qkv), strict=True)
        return q_grad, k_grad, v_grad

    def _launch_forward(
        self,
        q: Array,
        kv: Sequence[Array],
        layer: Array,
        metadata: PackedMetadata,
        is_aligned: bool,
    ) -> list[Array]:
        """Returns the output for `q` [tokens, heads, head_dim], and logsumexp [heads, tokens]."""
        token_count, head_count, head_dim = q.shape
        group_size = head_count // kv[0].shape[1]

        def attention_kernel(block: Array, head: Array, *refs: Any) -> None:
            q_ref, kv_refs, layer_ref, kv_ranges, output_ref, logsumexp_ref = refs
            rows = pl.ds(block * BLOCK_ROWS, BLOCK_ROWS)
            head_refs = [ref.at[layer_ref[0], lax.div(head, group_size)] for ref in kv_refs]

            def run_passes(queries: Ref) -> SoftmaxState:
                self.cores.copy_to_smem([q_ref.at[rows, head]], [queries])
                state = softmax.create_empty_state(BLOCK_ROWS, head_dim)
                for kv_range in kv_ranges:
                    state = self._run_pass(queries, head_refs, kv_range, block, is_aligned, state)
                return state

            state = pl.run_scoped(run_passes, plgpu.SMEM((BLOCK_ROWS, head_dim), q.dtype))
            output, logsumexp = softmax.finalize_state(state)
            mosaic.store_array(logsumexp_ref.at[head, rows], logsumexp)
            mosaic.store_block(output, output_ref.at[rows, head])

        grid = (token_count // BLOCK_ROWS, head_count)
        outputs = (jax.typeof(q), jax.ShapeDtypeStruct((head_count, token_count), jnp.float32))
        inputs = (q, kv, layer, metadata.kv_ranges)
        return mosaic.launch_kernel("attention", attention_kernel, grid, inputs, outputs)

    def _run_pass(
        self,
        queries: Ref,
        kv_refs: Sequence[Ref],
        kv_range: KVRange,
        block: Array,
        is_aligned: bool,
        state: SoftmaxState,
    ) -> SoftmaxState:
        """Adds each segment of `block` to `state`. A segment's tokens share a block table."""
        first_token = block * BLOCK_ROWS
        end_token = first_token + BLOCK_ROWS

        def run_segment(carry: tuple[Array, SoftmaxState]) -> tuple[Array, SoftmaxState]:
            start, state = carry
            end = jnp.minimum(kv_range.segment_end[start], end_token)
            kv_length = kv_range.kv_length[start]
            page_count = mosaic.divide_up(kv_range.kv_length[end - 1], PAGE_SIZE)

            def build_mask(key: Array) -> Array:
                query = softmax.build_iota(0) + (first_token - start)
                is_visible = key < (kv_length + query if kv_range.is_causal else kv_length)
                return (query >= 0) & (query < end - start) & is_visible

            def add_split(split: Array, state: SoftmaxState) -> SoftmaxState:
                first_page = split * self.pages_per_split
                pages = first_page, jnp.minimum(first_page + self.pages_per_split, page_count)
                table = kv_range.block_table.at[kv_range.tile_index[start]]
                split_state = softmax.attend_to_pages(
                    self.cores, queries, kv_refs, table, pages, build_mask, is_aligned
                )
                return softmax.merge_states(state, split_state)

            split_count = mosaic.divide_up(page_count, self.pages_per_split)
            return end, lax.fori_loop(0, split_count, add_split, state)

        return lax.while_loop(lambda c: c[0] < end_token, run_segment, (first_token, state))[1]


def _to_operand(x: Array, token_multiple: int = BLOCK_ROWS) -> Array:
    """[tokens, ..., head_dim] to [tokens, heads, head_dim] in bf16, padded for the kernels."""
    x = x.astype(jnp.bfloat16).reshape(len(x), -1, x.shape[-1])
    return pad_to_multiple(pad_to_multiple(x, token_multiple, 0), _HEAD_DIM_MULTIPLE, 2)


def _from_operand(x: Array, shape: tuple[int, ...]) -> Array:
    return x[: shape[0], :, : shape[-1]].reshape(shape).astype(jnp.float32)
