"""Writes the KV cache on TPUs, one run of consecutive slots in each grid step.

Slots are the second-to-last axis of the cache, where Mosaic copies only aligned blocks. A step
therefore reads the block that contains its run, replaces those rows, and writes the block in place.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxrl.backends.base import KVCache
from jaxrl.backends.tpu import mosaic
from jaxrl.backends.tpu.mosaic import Ref


def write_slot_runs(
    cache: KVCache,
    layer_index: Array | int,
    slot_mapping: Array,
    kv: Sequence[Array],
    block_size: int,
    interpret: bool,
) -> KVCache:
    """Stores `kv`, each [tokens, kv_heads, head_dim]. Out-of-range slots are dropped."""
    _, kv_head_count, slot_count, head_dim = cache.keys.shape
    slots, tokens, lengths = _find_runs(slot_mapping, slot_count, block_size)
    # For each run, the source row that lines up with the first slot of the run's block.
    rows = block_size + tokens - slots % block_size
    padding = ((0, 0), (block_size, block_size + -len(slot_mapping) % block_size), (0, 0))
    sources = [jnp.pad(x.swapaxes(0, 1), padding) for x in kv]
    block_shape = (kv_head_count, block_size, head_dim)

    def write_kernel(_: Ref, slots_ref: Ref, rows_ref: Ref, lengths_ref: Ref, *refs: Any) -> None:
        source_refs, initial_refs, cache_refs, staging_ref = refs
        run = pl.program_id(0)
        start, offset = lax.rem(slots_ref[run], block_size), lax.rem(rows_ref[run], block_size)

        @pl.when((run == 0) | (slots_ref[jnp.maximum(run - 1, 0)] < slots_ref[run] - start))
        def initialize_block() -> None:
            for ref, initial_ref in zip(cache_refs, initial_refs, strict=True):
                ref[...] = initial_ref[...]

        index = lax.broadcasted_iota(jnp.int32, block_shape, 1)
        is_in_run = (start <= index) & (index < start + lengths_ref[run])
        for ref, block_refs in zip(cache_refs, source_refs, strict=True):
            update = mosaic.slice_unaligned_rows(staging_ref, [x[...] for x in block_refs], offset)
            ref[...] = jnp.where(is_in_run, update, ref[...].astype(jnp.float32)).astype(ref.dtype)

    def build_source_spec(block_offset: int) -> pl.BlockSpec:
        def get_source_block(run: Array, _: Ref, __: Ref, rows_ref: Ref, ___: Ref) -> Any:
            return 0, lax.div(rows_ref[run], block_size) + block_offset, 0

        return pl.BlockSpec(block_shape, get_source_block)

    def get_cache_block(run: Array, layer_ref: Ref, slots_ref: Ref, *_: Ref) -> Any:
        return layer_ref[0], 0, lax.div(slots_ref[run], block_size), 0

    cache_specs = [pl.BlockSpec((None, *block_shape), get_cache_block)] * 2
    [updated] = mosaic.launch_kernel(
        "write_cache",
        write_kernel,
        grid=[jnp.maximum(jnp.count_nonzero(lengths), 1)],
        parallel_axis_count=0,
        scalars=(layer_index, slots, rows, lengths),
        inputs=([[x, x] for x in sources], [*cache]),
        in_specs=([[build_source_spec(0), build_source_spec(1)]] * 2, cache_specs),
        outputs=[[*cache]],
        out_specs=[cache_specs],
        scratch_shapes=[mosaic.build_staging_buffer(kv_head_count, 2 * block_size, head_dim)],
        is_in_place=True,
        interpret=interpret,
    )
    return KVCache(*updated)


def _find_runs(slots: Array, slot_count: int, block_size: int) -> tuple[Array, Array, Array]:
    """Returns the first slot, first token and length of each run, followed by runs of length 0.

    A run stays within one block. Runs are sorted by slot, so those of one block are consecutive:
    the pipeline would otherwise read a block while an earlier write of it is in flight.
    """
    tokens, is_valid = jnp.arange(len(slots)), (slots >= 0) & (slots < slot_count)
    is_break = (tokens == 0) | (slots % block_size == 0) | (slots - 1 != jnp.roll(slots, 1))
    is_last = jnp.roll(is_break, -1)
    ends = lax.cummin(jnp.where(is_last, tokens + 1, len(slots)), reverse=True)
    is_first = is_break & is_valid
    runs = jnp.where(is_first, slots, slot_count), tokens, jnp.where(is_first, ends - tokens, 0)
    slots, tokens, lengths = lax.sort(runs)
    return jnp.minimum(slots, slot_count - 1), tokens, lengths
