"""Decodes images, and splits them into patches with the model's image processor."""

import io
import os
import threading
import zlib
from typing import Any

import fsspec
import numpy as np
from PIL import Image, ImageOps

from jaxrl.episode import ImageInput
from jaxrl.errors import UsageError

MAX_PIXELS = 80_000_000
_LOAD_LOCK = threading.Lock()
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImagePreprocessor:
    def __init__(self, processor: Any, max_pixels: int, image_token_id: int) -> None:
        """Wraps transformers' image `processor`. A nonzero `max_pixels` lowers its size limit."""
        self._processor, self.image_token_id = processor, image_token_id
        self._size = compute_size_limits(processor, max_pixels)

    def inspect_image(self, source: Any) -> ImageInput:
        """Decodes `source` completely, and returns its checksum and its size in tokens."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        image, stride = open_image(source), self._processor.patch_size * self._processor.merge_size
        try:
            height, width = smart_resize(
                image.height,
                image.width,
                stride,
                self._size["shortest_edge"],
                self._size["longest_edge"],
            )
        except ValueError as error:
            raise UsageError(f"cannot resize {_describe_source(source)}: {error}.") from error
        return ImageInput(source, zlib.crc32(image.tobytes()), height // stride, width // stride)

    def extract_patches(self, image: ImageInput) -> np.ndarray:
        """The normalized pixels, of shape [patch_count, values per patch]."""
        decoded = open_image(image.source)
        if zlib.crc32(decoded.tobytes()) != image.digest:
            raise UsageError(f"{_describe_source(image.source)} has changed since the run started.")
        return self._processor(decoded, size=self._size, return_tensors="np")["pixel_values"]


def compute_size_limits(processor: Any, max_pixels: int) -> dict[str, int]:
    """The `size` of `processor`, lowered to `max_pixels` unless that is 0."""
    limit = min(processor.size.longest_edge, max_pixels or np.inf)
    return {"longest_edge": limit, "shortest_edge": min(processor.size.shortest_edge, limit)}


def open_image(source: Any) -> Image.Image:
    """Decodes a path, bytes, a `data:` URI or a PIL image to RGB, in its EXIF orientation."""
    try:
        image = source if isinstance(source, Image.Image) else _open_file(source)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image is source:
            with _LOAD_LOCK:  # Rows may share a PIL image, and its lazy load is not thread-safe.
                image.load()
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # `convert` would clip 16-bit values instead of scaling.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except Image.DecompressionBombError as error:
        raise UsageError(
            f"{_describe_source(source)} has more than {MAX_PIXELS:,} pixels."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise UsageError(
            f"{_describe_source(source)} is not one of {', '.join(_FORMATS)}."
        ) from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises all three for corrupt data.
        raise UsageError(f"cannot read {_describe_source(source)}: {error}") from error


def _open_file(source: Any) -> Image.Image:
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        if "://" in path and not path.startswith(("gs://", "file://")):
            raise ValueError("only local and gs:// paths are supported, so download it first")
        source = fsspec.url_to_fs(path)[0].cat_file(path)  # fsspec also decodes data: URIs.
    if not isinstance(source, bytes | bytearray | memoryview):
        raise ValueError("it is not a path, bytes, a data: URI or a PIL image")
    return Image.open(io.BytesIO(source), formats=_FORMATS)


def _describe_source(source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike) and not os.fspath(source).startswith("data:")
    return f"the image {os.fspath(source):.200}" if is_path else "the image"
