"""Activation capture for the parity checks. It adds nothing to a program unless it is enabled."""

import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.ops.attention_metadata import QueryTiles


class CapturePoint(NamedTuple):
    """Sorts in execution order."""

    layer_index: int
    operation_index: int
    operation: str


# `with activation_recorder(function):` calls `function(phase, point, checksums)` for each point,
# with one checksum for each token. The phase is "prefill", "decode" or "training".
activation_recorder = jax.make_user_context(default_value=None)
# The phase, the layer index, the mask of valid tokens, and a counter of operations.
_CURRENT_LAYER = contextvars.ContextVar[tuple[str, Array, Array, Iterator[int]]]("current layer")


def enter_layer(layer_index: Array, tiles: QueryTiles, token_count: int, has_cache: bool) -> None:
    """Sets the location of the following captures. `tiles` is the causal attention pass."""
    if activation_recorder.value:
        offset = jnp.arange(token_count)[:, None] - tiles.query_start
        is_valid = ((offset >= 0) & (offset < tiles.query_length)).any(-1)
        phase = "training" if not has_cache else "decode" if tiles.tile_size == 1 else "prefill"
        _CURRENT_LAYER.set((phase, layer_index, is_valid, itertools.count()))


def capture_activation(operation: str, x: Array) -> Array:
    """Records `x` [tokens, ...], the output of `operation`, and returns it."""
    recorder: Callable[..., None] | None = activation_recorder.value
    if recorder:
        phase, layer_index, is_valid, counter = _CURRENT_LAYER.get()
        operation_index = next(counter)

        def record_on_host(layer_index: Any, is_valid: Any, checksums: Any) -> None:
            point = CapturePoint(int(layer_index), operation_index, operation)
            recorder(phase, point, np.asarray(checksums)[np.asarray(is_valid)])

        checksums = _compute_checksums(jax.lax.stop_gradient(x))
        jax.debug.callback(record_on_host, layer_index, is_valid, checksums)
    return x


def _compute_checksums(x: Array) -> Array:
    """Returns a weighted sum of each token's bits. Integer sums are independent of order."""
    bits = jax.lax.bitcast_convert_type(x.reshape(len(x), -1).astype(jnp.float32), jnp.uint32)
    odd_weights = jax.random.bits(jax.random.key(0), bits.shape[1:], jnp.uint32) | 1
    return ((bits ^ (bits >> 16)) * odd_weights).sum(-1)
