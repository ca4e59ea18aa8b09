"""Backend-independent attention metadata: which queries attend to which pages of keys."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryTiles:
    """One attention pass, as tiles of consecutive queries. Padding tiles have length 0."""

    query_start: Any  # [tiles] token index of the first query
    query_length: Any  # [tiles] at most `tile_size`
    kv_length: Any  # [tiles] number of keys that the first query attends to
    block_table: Any  # [tiles, pages] KV cache slot at which each page starts
    tile_size: int = dataclasses.field(metadata={"static": True})
    # Whether each query attends to one more key than the previous one.
    is_causal: bool = dataclasses.field(metadata={"static": True})


# Passes that accumulate into one online softmax: the shared prefix, then the completion.
type AttentionPasses = tuple[QueryTiles, ...]


class QuerySegment(NamedTuple):
    """Any number of consecutive queries with one block table. Fields are as in `QueryTiles`."""

    query_start: int
    query_length: int
    kv_length: int
    block_table: np.ndarray


def build_query_tiles(
    segments: Iterable[QuerySegment],
    tile_size: int,
    max_tiles: int,
    max_pages: int,
    is_causal: bool,
) -> QueryTiles:
    """Splits `segments` into tiles, padded to `max_tiles` block tables of `max_pages` entries."""
    tiles = [
        (start + offset, min(tile_size, length - offset), kv_length + offset * is_causal, pages)
        for start, length, kv_length, pages in segments
        for offset in range(0, length, tile_size)
    ]
    # A tile batch runs as long as its longest tile, so tiles are sorted by KV length.
    tiles.sort(key=lambda tile: -tile[2])
    starts, lengths, kv_lengths = np.zeros((3, max_tiles), np.int32)
    table = np.zeros((max_tiles, max_pages), np.int32)
    for index, tile in enumerate(tiles):
        starts[index], lengths[index], kv_lengths[index], table[index, : len(tile[3])] = tile
    return QueryTiles(starts, lengths, kv_lengths, table, tile_size, is_causal)
