"""The input of the vision encoder: the patches of complete images, packed end to end."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.data.image_processor import ImagePreprocessor
from jaxrl.episode import ImageInput
from jaxrl.models.config import VisionConfig
from jaxrl.models.inputs import PADDING_INDEX, ImagePlacement
from jaxrl.ops.arithmetic import ceil_div
from jaxrl.ops.attention_metadata import QuerySegment, QueryTiles, build_query_tiles

PATCH_TILE_SIZE = 128
_MIN_PATCHES_PER_TILE = 16  # on average; it sets the number of query tiles in a batch


class PackedPatches(NamedTuple):
    pixel_values: Any  # [patches, patch_size]
    position_indices: Any  # [patches, 4] the nearest entries of the learned position table
    position_weights: Any  # [patches, 4] their bilinear weights
    cos: Any  # [patches, head_dim / 2]
    sin: Any
    tiles: QueryTiles
    buffer_indices: Any  # [image tokens] in the image embedding buffer, or PADDING_INDEX


def count_padded_patches(config: VisionConfig, images: Iterable[ImageInput]) -> int:
    """Returns the smallest batch size that has enough patches and query tiles for `images`."""
    counts = [image.token_count * config.patches_per_token for image in images]
    tile_count = sum(ceil_div(count, PATCH_TILE_SIZE) for count in counts)
    return max(sum(counts), _MIN_PATCHES_PER_TILE * tile_count)


def pack_patches(
    config: VisionConfig,
    preprocessor: ImagePreprocessor | None,
    placements: Sequence[ImagePlacement],
    patch_count: int,
    page_size: int,
) -> PackedPatches:
    pixel_values = np.zeros((patch_count, config.patch_size), np.float32)
    indices, weights = np.zeros((patch_count, 4), np.int32), np.zeros((patch_count, 4), np.float32)
    cos, sin = np.zeros((2, patch_count, config.head_dim // 2), np.float32)
    buffer_indices = np.full(patch_count // config.patches_per_token, PADDING_INDEX, np.int32)
    segments, start = [], 0
    for image, image_indices in placements:
        assert preprocessor
        count = image.token_count * config.patches_per_token
        span, coordinates = slice(start, start + count), _list_coordinates(image, config.merge_size)
        pixel_values[span] = preprocessor.extract_patches(image)
        indices[span], weights[span] = _interpolate_positions(
            coordinates, config.position_grid_size
        )
        angles = coordinates[..., None] * np.array(config.rope.inverse_frequencies)
        cos[span], sin[span] = np.cos(angles).reshape(count, -1), np.sin(angles).reshape(count, -1)
        buffer_indices[start // config.patches_per_token :][: image.token_count] = image_indices
        segments.append(QuerySegment(start, count, count, np.arange(start, span.stop, page_size)))
        start += count
    max_tiles, max_pages = patch_count // _MIN_PATCHES_PER_TILE, ceil_div(patch_count, page_size)
    tiles = build_query_tiles(segments, PATCH_TILE_SIZE, max_tiles, max_pages, is_causal=False)
    return PackedPatches(pixel_values, indices, weights, cos, sin, tiles, buffer_indices)


def _list_coordinates(image: ImageInput, merge_size: int) -> np.ndarray:
    """Returns each patch's row and column as [patches, 2]. A token's patches are adjacent."""
    row, column, *offsets = np.indices((image.height, image.width, merge_size, merge_size))
    coordinates = [row * merge_size + offsets[0], column * merge_size + offsets[1]]
    return np.stack(coordinates, -1).reshape(-1, 2)


def _interpolate_positions(coordinates: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns bilinear indices and weights into a `size` x `size` table, with aligned corners."""
    scaled = coordinates * (size - 1) / np.maximum(coordinates.max(0), 1)
    corners = np.floor(scaled)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    weights = (1 - np.abs(scaled[:, None] - corners)).prod(-1)
    return np.minimum(corners, size - 1) @ [size, 1], weights
