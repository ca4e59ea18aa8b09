"""Matmuls that XLA compiles, padded or tiled so that they can be batch-invariant."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.base import MatmulBackend
from jaxrl.ops.arithmetic import is_plain_arithmetic, pad_to_multiple

_MAX_SWAPPED_ROWS = 128
# With only 16 columns, XLA:CPU sums contractions of other sizes in a different order.
_SAFE_CONTRACTION_SIZES = range(65, 2049)


@dataclasses.dataclass(frozen=True)
class XlaMatmul(MatmulBackend):
    """One matmul for all rows. It is batch-invariant only where XLA's kernels are."""

    column_multiple: int
    # Fewer rows would select a matrix-vector kernel, which sums in a different order.
    row_multiple: int = 8

    def compute_matmul(self, x: Array, weight: Array, is_transposed: bool = False) -> Array:
        x, weight = self.precision.to_compute_dtype(x), self.precision.to_compute_dtype(weight)
        if is_plain_arithmetic() and x.ndim > 2:
            return self.precision.compute_fast_matmul(x, weight, is_transposed)
        row_count, column_count = x.shape[-2], weight.shape[-1 if is_transposed else -2]
        return self._multiply_padded(x, weight, is_transposed)[..., :row_count, :column_count]

    def _multiply_padded(self, x: Array, weight: Array, is_transposed: bool) -> Array:
        weight = pad_to_multiple(weight, self.column_multiple, -1 if is_transposed else -2)
        x = pad_to_multiple(x, self.row_multiple, -2)
        return self.precision.compute_fast_matmul(x, weight, is_transposed)


@dataclasses.dataclass(frozen=True)
class TiledMatmul(XlaMatmul):
    """Loops over tiles of `row_multiple` rows, so that every batch size runs the same kernel."""

    def _multiply_padded(self, x: Array, weight: Array, is_transposed: bool) -> Array:
        weight = pad_to_multiple(weight, self.column_multiple, -1 if is_transposed else -2)
        tiles = pad_to_multiple(x, self.row_multiple, -2).reshape(
            *x.shape[:-2], -1, self.row_multiple, x.shape[-1]
        )
        output = lax.map(
            lambda tile: self.precision.compute_fast_matmul(tile, weight, is_transposed),
            jnp.moveaxis(tiles, -3, 0),
        )
        return jnp.moveaxis(output, 0, -3).reshape(*x.shape[:-2], -1, output.shape[-1])


@dataclasses.dataclass(frozen=True)
class CpuMatmul(XlaMatmul):
    fuses_in_training = False  # The concatenations take longer than the matmuls gain.

    def _multiply_padded(self, x: Array, weight: Array, is_transposed: bool) -> Array:
        min_multiple = 1 if x.shape[-1] in _SAFE_CONTRACTION_SIZES else 32
        base = XlaMatmul(self.precision, max(self.column_multiple, min_multiple), self.row_multiple)
        if x.ndim > 2 or len(x) > _MAX_SWAPPED_ROWS or is_transposed:
            return base._multiply_padded(x, weight, is_transposed)
        # XLA:CPU repacks the right operand in every call, so that should be the smaller one.
        return lax.optimization_barrier(base._multiply_padded(weight, x, False)).T
