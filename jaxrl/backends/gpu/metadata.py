"""The attention metadata of the GPU kernels, which is indexed by token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.gpu.mosaic import BLOCK_ROWS
from jaxrl.ops.arithmetic import round_up
from jaxrl.ops.attention_metadata import AttentionPasses, QueryTiles


class DecodeMetadata(NamedTuple):
    passes: AttentionPasses
    kv_lengths: list[Array]  # [tokens] for each pass

    @classmethod
    def from_passes(cls, passes: AttentionPasses, token_count: int) -> DecodeMetadata:
        return cls(passes, [_list_kv_lengths(tiles, token_count).max(-1) for tiles in passes])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVRange:
    """The keys that each token attends to in one pass."""

    kv_length: Array  # [tokens] 0 if the token is not in this pass
    tile_index: Array  # [tokens] row of `block_table`
    segment_end: Array  # [tokens] the next token with a different block table
    block_table: Array  # [tiles, pages]
    is_causal: bool = dataclasses.field(metadata={"static": True})


class BlockLists(NamedTuple):
    """For each block of packed tokens, the blocks with which it has unmasked scores."""

    counts: Array  # [blocks]
    indices: Array  # [blocks, blocks] ascending, up to the count

    @classmethod
    def from_mask(cls, mask: Array) -> BlockLists:
        return cls(mask.sum(-1), jnp.argsort(~mask, stable=True))


class PackedMetadata(NamedTuple):
    """For prefill and training, padded to whole blocks. Only the gradient reads the last three."""

    kv_ranges: tuple[KVRange, ...]
    query_range_by_key: tuple[Array, Array]  # [tokens] the start and end of a key's queries
    key_blocks: BlockLists  # by query block
    query_blocks: BlockLists  # by key block

    @classmethod
    def from_passes(cls, passes: AttentionPasses, token_count: int) -> PackedMetadata:
        token_count = round_up(token_count, BLOCK_ROWS)
        kv_ranges = tuple(_build_kv_range(tiles, token_count) for tiles in passes)
        token = jnp.arange(token_count)
        mask = jnp.zeros((token_count, token_count), bool)  # [keys, queries]
        for each in kv_ranges:
            offset = token[:, None] - each.block_table[each.tile_index, 0]
            mask |= (offset >= 0) & (offset < each.kv_length)
        starts = jnp.where(mask, token, token_count).min(-1)
        ends = jnp.where(mask, token + 1, 0).max(-1)
        first_query = token[::BLOCK_ROWS, None]
        overlaps = (starts < first_query + BLOCK_ROWS) & (first_query < ends)
        block_mask = overlaps.reshape(len(first_query), -1, BLOCK_ROWS).any(-1)
        return cls(
            kv_ranges, (starts, ends), *map(BlockLists.from_mask, (block_mask, block_mask.T))
        )


def _list_kv_lengths(tiles: QueryTiles, token_count: int) -> Array:
    """Returns [tokens, tiles]: a token's number of keys in its own tile, and 0 in the others."""
    offset = jnp.arange(token_count)[:, None] - tiles.query_start
    is_in_tile = (offset >= 0) & (offset < tiles.query_length)
    return jnp.where(is_in_tile, tiles.kv_length + offset * tiles.is_causal, 0)


def _build_kv_range(tiles: QueryTiles, token_count: int) -> KVRange:
    token, block_table = jnp.arange(token_count), jnp.asarray(tiles.block_table)
    kv_lengths = _list_kv_lengths(tiles, token_count)
    kv_length, tile_index = kv_lengths.max(-1), kv_lengths.argmax(-1)
    first_page = jnp.where(kv_length > 0, block_table[tile_index, 0], -1)
    boundaries = jnp.where(first_page == jnp.roll(first_page, -1), token_count, token + 1)
    segment_end = lax.cummin(boundaries, reverse=True)
    return KVRange(kv_length, tile_index, segment_end, block_table, tiles.is_causal)
