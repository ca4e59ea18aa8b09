"""Array checksums that are computed on the devices and are equal on every mesh."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp


@jax.jit
def compute_checksums(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Returns one uint32 for each array, in key order."""
    return jnp.stack([_hash_array(arrays[name]) for name in sorted(arrays)])


@jax.jit
def compute_bit_sum(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Sums the bit patterns of all elements, modulo 2**32. Identifies the base model of LoRA."""
    return jnp.stack([_to_words(array).sum(dtype=jnp.uint32) for array in arrays.values()]).sum()


def _hash_array(array: jax.Array) -> jax.Array:
    """Sums a hash of each element and its index, modulo 2**32.

    Every operation is a bijection of the element's bits, so a change to one element always changes
    the sum. Integer addition is associative, so the sharding does not affect it. Stored checkpoints
    depend on these constants.
    """
    index = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    words = _to_words(array) + index * jnp.uint32(0x9E3779B1)
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    return (words ^ (words >> 15)).sum(dtype=jnp.uint32)


def _to_words(array: jax.Array) -> jax.Array:
    return array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
