"""The embedding lookup, and a deterministic gradient for it that is fast on GPUs."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.ops.arithmetic import scatter_unique


def gather_embeddings(table: Array, token_ids: Array) -> Array:
    """Returns `table[token_ids]`, or zeros for ids that are negative or out of bounds."""
    return _gather_rows(len(table), table, jnp.where(token_ids < 0, len(table), token_ids))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_rows(_row_count: int, table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="fill", fill_value=0)


def _gather_forward(row_count: int, table: Array, indices: Array) -> tuple[Array, Array]:
    return _gather_rows(row_count, table, indices), indices


def _gather_backward(row_count: int, indices: Array, grad: Array) -> tuple[Array, None]:
    # To be deterministic, XLA:GPU sorts every element of a scatter-add, and not only the rows.
    return lax.platform_dependent(
        grad,
        indices,
        cuda=functools.partial(sum_sorted_rows, row_count),
        default=functools.partial(jax.ops.segment_sum, num_segments=row_count),
    ), None


_gather_rows.defvjp(_gather_forward, _gather_backward)


def sum_sorted_rows(row_count: int, rows: Array, indices: Array) -> Array:
    """Returns [row_count, width]: the sum of the `rows` with each index, by a segmented scan."""

    def add_runs(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], right[1] + jnp.where((left[0] == right[0])[:, None], left[1], 0)

    order = jnp.argsort(indices, stable=True)
    indices = indices[order]
    _, sums = lax.associative_scan(add_runs, (indices, rows[order]))
    last_indices = jnp.where(indices == jnp.append(indices[1:], -1), row_count, indices)
    return scatter_unique(jnp.zeros((row_count, rows.shape[1]), rows.dtype), last_indices, sums)
