"""Finds the images of a dataset row, and their positions in its messages and tokens."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jaxrl.data.nesting import LIST_TYPES, parse_object_text, to_list
from jaxrl.episode import ImageInput, Message
from jaxrl.errors import UsageError

IMAGE_PLACEHOLDER = "<image>"  # The position of an image in a message's text.
_SERIALIZED_CELL = re.compile(r"[\[{]")
_IMAGE_NAME = re.compile(r"\Adata:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)


def find_images(prompt: Any, column: Any, base_directory: str = "") -> tuple[Any, ...]:
    """The image sources in prompt order. `column` supplies those that `prompt` does not embed.

    Relative paths are resolved against `base_directory`, or else the working directory.
    """
    cells = to_list(parse_object_text(column, prefix=_SERIALIZED_CELL))
    unused = (source for source in map(_extract_source, cells) if source is not None)
    sources = [next(unused, None) if s is None else s for s in _iterate_inline_sources(prompt)]
    return tuple(_resolve_path(s, base_directory) for s in (*sources, *unused) if s is not None)


def count_placeholders(messages: Sequence[Message]) -> int:
    return sum(message["content"].count(IMAGE_PLACEHOLDER) for message in messages)


def is_image_source(source: Any) -> bool:
    return isinstance(source, bytes | Image.Image) or (
        isinstance(source, str) and bool(_IMAGE_NAME.search(source))
    )


def insert_missing_placeholders(messages: Sequence[Message], image_count: int) -> list[Message]:
    """Prepends placeholders to the first user message if `messages` has none, as TRL does."""
    messages, roles = list(messages), [message["role"] for message in messages]
    if "user" in roles and not count_placeholders(messages):
        index = roles.index("user")
        content = IMAGE_PLACEHOLDER * image_count + messages[index]["content"]
        messages[index] = {**messages[index], "content": content}
    return messages


def join_content_parts(content: Any) -> str:
    parts = [{"text": content}] if isinstance(content, str) else content
    return "".join(IMAGE_PLACEHOLDER if _is_image_part(part) else part["text"] for part in parts)


def split_content_parts(message: Message) -> Message:
    """Converts content with placeholders to the text and image parts that templates expect."""
    parts = [
        {"type": "image"} if piece == IMAGE_PLACEHOLDER else {"type": "text", "text": piece}
        for piece in re.split(f"({IMAGE_PLACEHOLDER})", message["content"])
        if piece
    ]
    return {**message, "content": parts} if {"type": "image"} in parts else message


def expand_image_tokens(
    tokens: np.ndarray, image_token_id: int, images: Sequence[ImageInput]
) -> tuple[np.ndarray, tuple[ImageInput, ...]]:
    """Repeats each image token `image.token_count` times, and sets each image's `start`."""
    indices = np.flatnonzero(tokens == image_token_id)
    if len(indices) != len(images) or tokens[-1] == image_token_id:
        raise UsageError(
            f"the rendered prompt has {len(indices)} image token(s) for {len(images)} image(s), or "
            "ends with one. Put images in user messages, and remove image tokens from the text."
        )
    repeats = np.ones(len(tokens), int)
    repeats[indices] = [image.token_count for image in images]
    starts = (repeats.cumsum() - repeats)[indices].tolist()
    return np.repeat(tokens, repeats), tuple(
        dataclasses.replace(image, start=start) for image, start in zip(images, starts, strict=True)
    )


def _is_image_part(part: Any) -> bool:
    return (
        part.get("type") in ("image", "image_url", "input_image") or part.get("image") is not None
    )


def _iterate_inline_sources(prompt: Any) -> Iterator[Any]:
    """Yields the source of each image in `prompt`, or None if it has only a placeholder."""
    for message in () if isinstance(prompt, str) else prompt:
        content = message.get("content")
        for part in content if isinstance(content, LIST_TYPES) else [{"text": content}]:
            if _is_image_part(part):
                yield _extract_source(part)
            else:
                yield from [None] * (part["text"] or "").count(IMAGE_PLACEHOLDER)


def _extract_source(value: Any) -> Any:
    """The image source in a cell or a content part. None for an empty cell, or pandas' NaN."""
    if isinstance(value, Mapping):
        fields = map(value.get, ("bytes", "image", "image_url", "url", "path"))
        return next((source for source in map(_extract_source, fields) if source is not None), None)
    if isinstance(value, str):
        return value.strip() or None
    return None if isinstance(value, float) else value


def _resolve_path(source: Any, base_directory: str) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(source)
    is_uri = path.startswith("data:") or "://" in path
    return path if is_uri else os.path.join(base_directory or os.getcwd(), path)
