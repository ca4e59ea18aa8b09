"""Pallas attention for TPUs: a tile batch reads its pages directly from the KV cache.

Prefill, decode and training run the same kernel, on a grid of (heads, tiles, queries, blocks of
keys). A block is `pages_per_block` entries of a block table, so it depends only on the episode.
Only one tile batch's block tables are in scalar memory at a time, because all would not fit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxrl.backends.base import AttentionShape, CheckCase, KVCache
from jaxrl.backends.invariance import AttentionCase
from jaxrl.backends.tpu import mosaic
from jaxrl.backends.tpu.attention_backward import (
    BlockMask,
    build_block_mask,
    compute_attention_gradients,
)
from jaxrl.backends.tpu.cache import write_slot_runs
from jaxrl.backends.tpu.mosaic import SUBLANES, Ref
from jaxrl.backends.xla_attention import Gradients, KVBlock, TileBatch, XlaAttention
from jaxrl.ops.arithmetic import pad_to_multiple
from jaxrl.ops.attention_metadata import AttentionPasses
from jaxrl.ops.online_softmax import SoftmaxState

_MAX_QUERIES_PER_STEP = 1024  # over all heads of a grid step
_VMEM_BYTES_PER_QUERY = 32 * 1024  # for its state and scores, and its fraction of the keys
# More tokens than this are a prefill. A decode step writes one slot of each page.
_MAX_DECODE_TOKENS = 1023


class TpuMetadata(NamedTuple):
    passes: AttentionPasses
    block_mask: BlockMask  # Only the backward pass reads it, so XLA removes it from the sampler.


@dataclasses.dataclass(frozen=True)
class TpuAttention(XlaAttention):
    """`XlaAttention` with the loop over blocks in a kernel."""

    pages_per_block: int = 4
    interpret: bool = False  # Run in Pallas's interpreter, which needs no TPU.
    fixed_block_q: int = 0  # See `TpuMatmul.fixed_block_shape`.
    uses_pallas = True

    def get_block_size(self, is_causal: bool = True) -> int:
        return self.pages_per_block * self.page_size

    def list_check_cases(self, shape: AttentionShape) -> list[CheckCase]:
        reference = XlaAttention(self.precision, self.page_size, self.matmul, self.tiles_per_batch)
        return [AttentionCase.from_shape(self, reference, shape, self.pages_per_block + 1)]

    def build_metadata(self, passes: AttentionPasses, token_count: int) -> TpuMetadata:
        return TpuMetadata(passes, build_block_mask(passes, token_count, self.get_block_size()))

    def compute_forward(
        self, q: Array, cache: KVCache, layer_index: Array | int, metadata: Any, is_aligned: bool
    ) -> tuple[Array, Array]:
        return super().compute_forward(q, cache, layer_index, metadata.passes, is_aligned)

    def compute_backward(
        self,
        qkv: Sequence[Array],
        metadata: Any,
        output_grad: Array,
        logsumexp: Array,
        delta: Array,
    ) -> Gradients:
        inputs, mask = (*qkv, output_grad, logsumexp, delta), metadata.block_mask
        return compute_attention_gradients(
            self.precision, inputs, mask, self.get_block_size(), self.interpret
        )

    def write_cache(
        self, cache: KVCache, layer_index: Array | int, slot_mapping: Array, k: Array, v: Array
    ) -> KVCache:
        block_size = self.page_size if len(k) > _MAX_DECODE_TOKENS else SUBLANES
        kv = [self.precision.to_storage_dtype(x) for x in (k, v)]
        return write_slot_runs(cache, layer_index, slot_mapping, kv, block_size, self.interpret)

    def _run_forward_blocks(
        self,
        batch: TileBatch,
        queries: Array,
        cache: KVCache,
        layer_index: Array | int,
        is_aligned: bool,
        state: SoftmaxState,
    ) -> SoftmaxState:
        page_size, block_size = self.page_size, self.get_block_size()
        tile_count, kv_head_count, query_count, head_dim = queries.shape
        block_q, heads_per_step = self._select_step_shape(kv_head_count, query_count)
        table_width = batch.tiles.block_table.shape[1]
        # An unaligned block is sliced from the aligned pages that contain it.
        page_offsets = range(self.pages_per_block + (not is_aligned))

        def build_page_spec(page_offset: int) -> pl.BlockSpec:
            def get_page(head: Array, tile: Array, _: Array, block: Array, *refs: Ref) -> Any:
                layer_ref, kv_lengths_ref, table_ref = refs
                # The pipeline does not fetch a page again for the next step. A page past the end
                # of the keys is masked, so it repeats the previous step's, or else is page 0.
                first_slot = table_ref[tile * table_width]
                remainder = kv_lengths_ref[tile] - page_offset * page_size
                remainder += 0 if is_aligned else lax.rem(first_slot, page_size)
                block = jnp.minimum(block, lax.div(jnp.maximum(remainder - 1, 0), block_size))
                page = block * self.pages_per_block + page_offset
                if is_aligned:
                    slot = table_ref[tile * table_width + jnp.minimum(page, table_width - 1)]
                else:  # The pages of packed tokens are consecutive.
                    slot = first_slot + page * page_size
                return layer_ref[0], head, jnp.where(remainder > 0, lax.div(slot, page_size), 0), 0

            return pl.BlockSpec((None, heads_per_step, page_size, head_dim), get_page)

        def build_query_spec(x: Array) -> pl.BlockSpec:
            shape = (None, heads_per_step, block_q, x.shape[-1])
            return pl.BlockSpec(shape, lambda head, tile, query, *_: (tile, head, query, 0))

        def attention_kernel(_: Ref, kv_lengths_ref: Ref, table_ref: Ref, *refs: Any) -> None:
            key_refs, value_refs, limits_ref, q_ref, initial_refs, state_refs, *staging_refs = refs
            tile, block = pl.program_id(1), pl.program_id(3)

            def load_block(page_refs: Sequence[Ref], head: Array) -> Array:
                pages = [ref[head] for ref in page_refs]
                if is_aligned:
                    return jnp.concatenate(pages)
                offset = lax.rem(table_ref[tile * table_width], page_size)
                rows = mosaic.slice_unaligned_rows(staging_refs[0], pages, offset)
                return rows.astype(pages[0].dtype)

            @pl.when(block == 0)
            def initialize_state() -> None:
                for ref, initial_ref in zip(state_refs, initial_refs, strict=True):
                    ref[...] = initial_ref[...]

            @pl.when(block * block_size < kv_lengths_ref[tile])
            def run_block() -> None:
                # No `.at[head]`: Mosaic has no views of buffers that do not fill their lanes.
                @pl.loop(0, heads_per_step)
                def run_head(head: Array) -> None:
                    key_offset = lax.broadcasted_iota(jnp.int32, (block_q, block_size), 1)
                    mask = block * block_size + key_offset < limits_ref[...]
                    kv = KVBlock(load_block(key_refs, head), load_block(value_refs, head), mask)
                    previous = SoftmaxState(*(ref[head] for ref in state_refs))
                    matmul = self.precision.compute_fast_matmul
                    updated = self.add_block(matmul, q_ref[head], kv, previous)
                    for ref, value in zip(state_refs, updated, strict=True):
                        ref[head] = value

        limits, queries, state = jax.tree.map(
            lambda x: pad_to_multiple(x, block_q, -2), (batch.kv_lengths[..., None], queries, state)
        )
        page_specs = [build_page_spec(offset) for offset in page_offsets]
        state_specs = SoftmaxState(*map(build_query_spec, state))  # type: ignore[arg-type]
        staging = mosaic.build_staging_buffer(len(page_offsets) * page_size, head_dim)
        block_counts = pl.cdiv(query_count, block_q), jnp.maximum(batch.block_count, 1)
        [state] = mosaic.launch_kernel(
            "attention",
            attention_kernel,
            grid=(kv_head_count // heads_per_step, tile_count, *block_counts),
            parallel_axis_count=3,
            scalars=(layer_index, batch.kv_lengths.max(-1), batch.tiles.block_table),
            inputs=(*([x] * len(page_offsets) for x in cache), limits, queries, state),
            in_specs=(
                *(page_specs, page_specs),
                pl.BlockSpec((None, block_q, 1), lambda _, tile, query, *__: (tile, query, 0)),
                *(build_query_spec(queries), state_specs),
            ),
            outputs=[state],
            out_specs=[state_specs],
            scratch_shapes=[] if is_aligned else [staging],
            interpret=self.interpret,
        )
        return jax.tree.map(lambda x: x[:, :, :query_count], state)

    def _select_step_shape(self, kv_head_count: int, query_count: int) -> tuple[int, int]:
        """Returns the queries of one head, and the heads, in a grid step."""
        capacity = min(
            _MAX_QUERIES_PER_STEP, mosaic.get_vmem_limit_bytes() // _VMEM_BYTES_PER_QUERY
        )
        block_q = self.fixed_block_q or mosaic.get_balanced_block_size(
            query_count, capacity, SUBLANES
        )
        # A decode tile has few queries, so a step takes several heads to amortize its overhead.
        max_heads = max(1, capacity // max(block_q, self.page_size))
        return block_q, max(n for n in range(1, max_heads + 1) if kv_head_count % n == 0)
