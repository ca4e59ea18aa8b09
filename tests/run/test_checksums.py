import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.run.checksums import compute_checksums

ARRAY = np.arange(48, dtype=np.float32).reshape(2, 3, 8)


@given(st.integers(0, ARRAY.size - 1), st.integers(0, 31))
def test_checksum_changes_with_any_bit(index, bit):
    corrupt = ARRAY.copy()
    corrupt.reshape(-1).view(np.uint32)[index] ^= np.uint32(1 << bit)
    assert compute_checksums({"a": corrupt}) != compute_checksums({"a": ARRAY})


@settings(max_examples=20)
@given(st.permutations(range(ARRAY.size)))
def test_checksum_changes_with_element_order(order):
    permuted = ARRAY.reshape(-1)[order].reshape(ARRAY.shape)
    is_equal = compute_checksums({"a": permuted}) == compute_checksums({"a": ARRAY})
    assert is_equal == np.array_equal(permuted, ARRAY)


def test_checksum_matches_stored_definition_on_any_mesh():
    words = ARRAY.reshape(-1).view(np.uint32) + np.arange(48, dtype=np.uint32) * 0x9E3779B1
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    expected = (words ^ (words >> 15)).sum(dtype=np.uint32)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(None, None, "x"))
    assert compute_checksums({"a": jax.device_put(ARRAY, sharding)}) == expected
