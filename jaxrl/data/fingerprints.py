"""Hashes of dataset columns that are equal in every process."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from PIL import Image

_CHUNK_ROW_COUNT = 1024
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def compute_fingerprint(values: Iterable[Any]) -> str:
    """Hashes `values` in order. The key order of mappings does not affect the result."""
    digest = hashlib.sha256()
    for chunk in itertools.batched(values, _CHUNK_ROW_COUNT):
        digest.update(_serialize_value(chunk).encode())
    return digest.hexdigest()[:16]


def _serialize_value(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=_convert_to_json)
    except TypeError:  # A mapping has keys that JSON cannot sort or represent.
        return json.dumps(_serialize_keys(value), sort_keys=True, default=_convert_to_json)


def _serialize_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_serialize_value(key): _serialize_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_keys(item) for item in value]
    return _serialize_keys(value.tolist()) if isinstance(value, np.ndarray) else value


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Image.Image):
        return [value.mode, value.size, value.tobytes()]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(map(_serialize_value, value))
    return _OBJECT_ADDRESS.sub("", repr(value))
