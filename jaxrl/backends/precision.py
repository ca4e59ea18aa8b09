"""Compute and storage dtypes, and the matmuls that need not be batch-invariant."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint


@dataclasses.dataclass(frozen=True)
class Precision:
    """Matmul operands are rounded to `compute_dtype`, and results are float32."""

    compute_dtype: str

    @property
    def storage_dtype(self) -> str:
        """The dtype in which arrays of `compute_dtype` are kept in memory."""
        return self.compute_dtype

    def to_compute_dtype(self, x: Array) -> Array:
        return x.astype(self.compute_dtype)

    def to_storage_dtype(self, x: Array) -> Array:
        x = x.astype(self.compute_dtype)
        return x if x.dtype == self.storage_dtype else lax.bitcast_convert_type(x, jnp.uint16)

    def from_storage_dtype(self, x: Array) -> Array:
        """Reverses `to_storage_dtype`. Float32 master weights pass through unchanged."""
        return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x

    def materialize_operand(self, x: Array) -> Array:
        """Converts `x` once. XLA would repeat that for each matmul or iteration that reads it."""
        return lax.optimization_barrier(self.to_compute_dtype(x))

    def compute_fast_matmul(self, x: Array, weight: Array, is_transposed: bool = False) -> Array:
        """Like `MatmulBackend.compute_matmul`, in any summation order."""
        subscripts = "...mk,...kn->...mn" if is_transposed else "...mk,...nk->...mn"
        return self._compute_einsum(subscripts, x, weight)

    def compute_weight_gradient(self, left: Array, right: Array) -> Array:
        """Returns `left[..., tokens, m].T @ right[..., tokens, n]`, in any summation order."""
        return self._compute_einsum("...tm,...tn->...mn", left, right)

    def _prepare_operand(self, x: Array) -> Array:
        return x.astype(self.compute_dtype)

    def _compute_einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        operands = self._prepare_operand(left), self._prepare_operand(right)
        precision = lax.Precision.HIGHEST if operands[0].dtype == jnp.float32 else None
        return jnp.einsum(
            subscripts, *operands, precision=precision, preferred_element_type=jnp.float32
        )


@dataclasses.dataclass(frozen=True)
class CpuPrecision(Precision):
    upcast_operands: bool  # Multiply in float32, which is faster without bf16 instructions.

    @property
    def storage_dtype(self) -> str:
        # XLA:CPU converts a whole bf16 array to float32 to slice or update it, but not integers.
        return "uint16" if self.compute_dtype == "bfloat16" else self.compute_dtype

    def to_compute_dtype(self, x: Array) -> Array:
        x = x.astype(self.compute_dtype)
        return x.astype(jnp.float32) if self.upcast_operands else x

    def materialize_operand(self, x: Array) -> Array:
        return x  # XLA:CPU shares the conversion, so a barrier would only add a copy.

    def compute_weight_gradient(self, left: Array, right: Array) -> Array:
        if self.upcast_operands:
            return super().compute_weight_gradient(left, right)
        # The bf16 kernel cannot read a transposed left operand, and falls back to float32.
        return self.compute_fast_matmul(self._prepare_operand(left).mT, right, is_transposed=True)

    def _prepare_operand(self, x: Array) -> Array:
        x = x.astype(jnp.float32 if self.upcast_operands else self.compute_dtype)
        # With any other layout, XLA multiplies in float32 and in a different order.
        return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))
