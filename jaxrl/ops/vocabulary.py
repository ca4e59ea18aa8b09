"""Reductions over a vocabulary that may be sharded, bitwise equal on any device and mesh.

Maxima and integer sums are independent of their order, so weights are summed in fixed point. The
compiler may then reduce in any order, and the shards exchange only their partial results.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.ops.arithmetic import ceil_div, is_plain_arithmetic, sum_fixed_order

GRID_COLUMNS = 256  # Id `i` is in column `i % GRID_COLUMNS`. Columns are reduced first.


@dataclasses.dataclass(frozen=True)
class VocabularyShard:
    """The ids on the last axis of one device's logits."""

    size: int
    mesh_axis: str | None = None  # over which the vocabulary is sharded

    @property
    def total_size(self) -> int:
        return self.size * (lax.axis_size(self.mesh_axis) if self.mesh_axis else 1)

    @property
    def first_id(self) -> Array | int:
        return self.size * lax.axis_index(self.mesh_axis) if self.mesh_axis else 0

    @property
    def token_ids(self) -> Array:
        return self.first_id + jnp.arange(self.size)

    def sum_shards[Tree](self, x: Tree) -> Tree:
        return lax.psum(x, self.mesh_axis) if self.mesh_axis else x

    def max_shards(self, x: Array) -> Array:
        return lax.pmax(x, self.mesh_axis) if self.mesh_axis else x

    def gather_ids(self, x: Array, token_ids: Array) -> Array:
        """Returns `x` [tokens, size] at `token_ids` [tokens, n], or 0 beyond the vocabulary."""
        indices = token_ids - self.first_id
        values = jnp.take_along_axis(x, jnp.maximum(indices, 0), -1, mode="clip")
        # Only one shard's term is nonzero, so the sum is exact.
        return self.sum_shards(jnp.where((indices >= 0) & (indices < self.size), values, 0))

    def compute_column_maxima(self, x: Array) -> Array:
        """Reduces `x` [tokens, size] to [tokens, GRID_COLUMNS]."""
        # The barrier stops XLA from reading `x` again for the maximum of the result.
        maxima = lax.optimization_barrier(reshape_to_grid(x, -jnp.inf).max(-2))
        return self.max_shards(self._align_columns(maxima))

    def compute_column_sums(self, weights: Array) -> Array:
        """Reduces `weights` [tokens, size], each in [0, 1], to [tokens, GRID_COLUMNS]."""
        grid = reshape_to_grid(weights, 0)
        if is_plain_arithmetic():
            return self.sum_shards(self._align_columns(grid.sum(-2)))
        scale = _get_fixed_point_scale(self._row_count)
        sums = [self._align_columns(x) for x in sum_columns(*_to_fixed_point(grid, scale))]
        high, low = self.sum_shards(sums)
        return _from_fixed_point(high, low, scale)

    def sum_weights(self, weights: Array) -> Array:
        """Reduces `weights` [tokens, size], each in [0, 1], to [tokens]. It is differentiable."""
        return _sum_weights(self, weights)

    @property
    def _row_count(self) -> int:
        return ceil_div(self.total_size, GRID_COLUMNS)

    def _align_columns(self, columns: Array) -> Array:
        """Reorders the columns of this shard's grid like those of the complete vocabulary."""
        return jnp.roll(columns, self.first_id, -1) if self.mesh_axis else columns


def reshape_to_grid(x: Array, fill_value: float) -> Array:
    """[tokens, ids] to [tokens, rows, GRID_COLUMNS]."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % GRID_COLUMNS)), constant_values=fill_value)
    return x.reshape(len(x), -1, GRID_COLUMNS)


def sum_columns(*grids: Array) -> list[Array]:
    """Sums each of `grids` over its rows, in any order."""
    return lax.platform_dependent(
        list(grids),
        # XLA:CPU vectorizes additions, but not this reduction.
        cpu=lambda grids: [sum_fixed_order(x, 1) for x in grids],
        default=sum_together,
    )


def sum_together(arrays: list[Array]) -> list[Array]:
    """Sums each over axis 1, in one kernel. XLA:GPU would store the input of separate sums."""
    if len(arrays) == 1:  # Only this form has a derivative that can be transposed.
        return [arrays[0].sum(1)]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(arrays, zeros, functools.partial(jax.tree.map, jnp.add), (1,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_weights(shard: VocabularyShard, weights: Array) -> Array:
    columns = shard.compute_column_sums(weights)
    if is_plain_arithmetic():
        return columns.sum(-1)
    # A column's sum is at most its row count. Scaling by a power of two is exact.
    bound, scale = 2 ** shard._row_count.bit_length(), _get_fixed_point_scale(GRID_COLUMNS)
    high, low = (x.sum(-1) for x in _to_fixed_point(columns * (1 / bound), scale))
    return _from_fixed_point(high, low, scale) * bound


@_sum_weights.defjvp
def _sum_weights_jvp(
    shard: VocabularyShard, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _sum_weights(shard, *primals), shard.sum_shards(tangents[0].sum(-1))


def _get_fixed_point_scale(term_count: int) -> float:
    """Returns the largest power of two of which `term_count` multiples fit in an int32."""
    return 2.0 ** (30 - math.ceil(math.log2(term_count)))


def _to_fixed_point(x: Array, scale: float) -> tuple[Array, Array]:
    """Returns the two base-`scale` digits of `x` in [0, 1]. The error is below `scale**-2`."""
    high = jnp.floor(x * scale)
    return high.astype(jnp.int32), ((x * scale - high) * scale).astype(jnp.int32)


def _from_fixed_point(high: Array, low: Array, scale: float) -> Array:
    return (high.astype(jnp.float32) + low.astype(jnp.float32) * (1 / scale)) * (1 / scale)
