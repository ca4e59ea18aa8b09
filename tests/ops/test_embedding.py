import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.ops.embedding import gather_embeddings, sum_sorted_rows

ROW_COUNT = 5
ROWS = np.arange(26, dtype=np.float32).reshape(13, 2) ** 2
sum_rows = jax.jit(sum_sorted_rows, static_argnums=0)


@given(st.lists(st.integers(0, ROW_COUNT + 1), min_size=len(ROWS), max_size=len(ROWS)))
def test_sum_sorted_rows_equals_scatter_add_and_drops_indices_out_of_bounds(indices):
    expected = np.zeros((ROW_COUNT + 2, 2))
    np.add.at(expected, indices, ROWS)
    np.testing.assert_array_equal(
        sum_rows(ROW_COUNT, ROWS, np.int32(indices)), expected[:ROW_COUNT]
    )


def test_ids_of_other_shards_have_zero_embeddings_and_no_gradient():
    token_ids, table = np.int32([-1, 1, 3, 1]), jax.numpy.asarray(ROWS[:3])
    output, pullback = jax.vjp(lambda table: gather_embeddings(table, token_ids), table)
    np.testing.assert_array_equal(output, [[0, 0], table[1], [0, 0], table[1]])
    np.testing.assert_array_equal(
        pullback(np.ones((4, 2), np.float32))[0], [[0, 0], [2, 2], [0, 0]]
    )
