import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.ops.moe_dispatch import sort_into_tiles

EXPERT_COUNT, TILE_SIZE = 4, 3
sort_tokens = jax.jit(sort_into_tiles, static_argnums=(1, 2))


@given(st.lists(st.integers(0, EXPERT_COUNT), min_size=14, max_size=14))
def test_each_token_has_its_own_row_in_a_tile_of_its_expert(expert_ids):
    expert_ids = np.int32(expert_ids)
    tiles, rows = jax.device_get(sort_tokens(expert_ids, EXPERT_COUNT, TILE_SIZE))
    is_valid = expert_ids < EXPERT_COUNT
    assert len(set(rows[is_valid])) == is_valid.sum()
    np.testing.assert_array_equal(
        tiles.expert_ids[rows[is_valid] // TILE_SIZE], expert_ids[is_valid]
    )
    assert (rows[~is_valid] >= len(tiles.expert_ids) * TILE_SIZE).all()
    tile_counts = -(-np.bincount(expert_ids[is_valid], minlength=EXPERT_COUNT) // TILE_SIZE)
    np.testing.assert_array_equal(np.diff(tiles.starts), tile_counts)
    assert (tiles.expert_ids[tiles.used_count :] == EXPERT_COUNT).all()
