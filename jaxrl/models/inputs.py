"""The input of the forward pass: token sequences packed end to end."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.episode import ImageInput
from jaxrl.ops.attention_metadata import (
    AttentionPasses,
    QuerySegment,
    QueryTiles,
    build_query_tiles,
)

PADDING_INDEX = np.iinfo(np.int32).max  # Out of bounds, so that a scatter drops it.


class PackedTokens(NamedTuple):
    token_ids: Any  # [tokens]
    positions: Any  # [tokens, 3] M-RoPE time, height and width, which differ only in images
    slot_mapping: Any  # [tokens] KV cache slot, or PADDING_INDEX
    attention_passes: AttentionPasses
    image_indices: Any = None  # [tokens] index in the image embedding buffer, or PADDING_INDEX


class ImagePlacement(NamedTuple):
    image: ImageInput
    buffer_indices: np.ndarray  # [image tokens] in the image embedding buffer


@dataclasses.dataclass(eq=False)
class BlockTable:
    """The KV pages of a group's shared prefix, or of the completion that follows `prefix`."""

    pages: np.ndarray  # the cache slot at which each page starts
    prefix: BlockTable | None = None
    length: int = 0  # tokens that are cached, or queued for prefill
    images: Sequence[ImagePlacement] = ()


class TokenSegment(NamedTuple):
    token_ids: np.ndarray
    table: BlockTable
    start: int = 0  # index of the first token within `table`


def place_images(images: Iterable[ImageInput], free_indices: Iterator[int]) -> list[ImagePlacement]:
    return [ImagePlacement(i, np.fromiter(free_indices, np.int32, i.token_count)) for i in images]


def get_max_tiles(token_count: int) -> int:
    """Returns the query tiles for `token_count` packed tokens. Padding tiles cost no FLOPs."""
    return token_count // 4


def pack_tokens(
    segments: Sequence[TokenSegment], token_count: int, max_pages: int, page_size: int
) -> PackedTokens:
    """Concatenates `segments`, padded to `token_count` tokens and to `max_pages` per table."""
    token_ids, positions = np.zeros(token_count, np.int32), np.zeros((token_count, 3), np.int32)
    slot_mapping, image_indices = np.full((2, token_count), PADDING_INDEX, np.int32)
    causal_segments, offset = [], 0
    for segment_ids, table, start in segments:
        index = start + np.arange(len(segment_ids))
        span = slice(offset, offset + len(index))
        token_ids[span] = segment_ids
        episode_index = index + (table.prefix.length if table.prefix else 0)
        positions[span] = episode_index[:, None]
        for placement in (table.prefix or table).images:
            _apply_image(placement, episode_index, positions[span], image_indices[span])
        slot_mapping[span] = table.pages[index // page_size] + index % page_size
        causal_segments.append(QuerySegment(offset, len(index), start + 1, table.pages))
        offset += len(index)
    prefix_segments = [(segment.table.prefix, len(segment.token_ids)) for segment in segments]
    max_tiles = get_max_tiles(token_count)
    passes = (
        build_prefix_tiles(prefix_segments, page_size, max_tiles, max_pages),
        build_query_tiles(causal_segments, page_size, max_tiles, max_pages, is_causal=True),
    )
    return PackedTokens(token_ids, positions, slot_mapping, passes, image_indices)


def _apply_image(
    placement: ImagePlacement, episode_index: np.ndarray, positions: np.ndarray, indices: np.ndarray
) -> None:
    """Updates the M-RoPE `positions` and image `indices` of the tokens in and after an image."""
    image, buffer_indices = placement
    offsets = episode_index - image.start
    is_image = (offsets >= 0) & (offsets < image.token_count)
    row, column = divmod(offsets[is_image], image.width)
    positions[is_image] += np.stack([0 * row, row, column], -1) - offsets[is_image, None]
    positions[offsets >= image.token_count] -= image.rope_delta
    indices[is_image] = buffer_indices[offsets[is_image]]


def build_prefix_tiles(
    prefix_segments: Iterable[tuple[BlockTable | None, int]],
    tile_size: int,
    max_tiles: int,
    max_pages: int,
) -> QueryTiles:
    """Takes each segment's prefix and token count. Adjacent ones with one prefix share tiles."""
    segments, offset = [], 0
    for prefix, adjacent in itertools.groupby(prefix_segments, key=lambda segment: segment[0]):
        token_count = sum(count for _, count in adjacent)
        if prefix and prefix.length:
            segments.append(QuerySegment(offset, token_count, prefix.length, prefix.pages))
        offset += token_count
    return build_query_tiles(segments, tile_size, max_tiles, max_pages, is_causal=False)
