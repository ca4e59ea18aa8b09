"""Batch-invariant reductions and elementwise operations, and the compiler options they need."""

import contextlib
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_IS_PLAIN = jax.make_user_context(default_value=False)  # part of every jit cache key
_IS_IN_KERNEL = jax.make_user_context(default_value=False)
_SUM_RADIX = 8
_PLATFORM_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {
        # Atomic scatter-adds make gradients nondeterministic.
        "xla_gpu_exclude_nondeterministic_ops": True,
        # The autotuner selects kernels by timing, so two compilations may select different ones.
        "xla_gpu_autotune_level": 0,
        # XLA otherwise uses split-K only for matmuls with few rows.
        "xla_gpu_experimental_force_split_k": 1,
        # Triton matmuls depend on the autotuner, and cuBLAS matmuls do not.
        "xla_gpu_enable_triton_gemm": False,
        # It counts a KV cache that a kernel updates in place twice, and recomputes to compensate.
        "xla_disable_hlo_passes": "rematerialization",
    },
    # At some sizes XLA otherwise fuses `exp` and a reduction with YNNPACK, whose `exp` differs.
    "cpu": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
}


def plain_arithmetic() -> contextlib.AbstractContextManager[Any]:
    """Disables batch invariance: programs use `jnp` reductions and XLA's default rounding.

    It measures the cost of exactness, and the sampler-trainer mismatch without it.
    """
    return _IS_PLAIN(True)


def is_plain_arithmetic() -> bool:
    return _IS_PLAIN.value


def kernel_arithmetic() -> contextlib.AbstractContextManager[Any]:
    """Restricts this module to what Mosaic GPU can lower. The results are not differentiable."""
    return _IS_IN_KERNEL(True)


def get_compiler_options() -> dict[str, Any]:
    """Returns the options for every outermost `jit` that computes a log-prob or an update."""
    if is_plain_arithmetic():
        return {}
    # Excess precision lets XLA skip a rounding to bf16 inside a fusion.
    return {"xla_allow_excess_precision": False} | _PLATFORM_OPTIONS.get(jax.default_backend(), {})


def ceil_div[Size: (int, Array)](size: Size, divisor: int) -> Size:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def pad_to_multiple(x: Array, multiple: int, axis: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x


def scatter_unique(target: Array, indices: Any, updates: Array) -> Array:
    """Sets `target[indices] = updates` for distinct `indices`, dropping those out of bounds.

    Without `unique_indices`, XLA:GPU sorts every element by a flattened index to be deterministic.
    That is slow, and some releases give a dropped update the flattened index of a valid one.
    """
    return target.at[indices].set(updates, mode="drop", unique_indices=True)


def gather_unique(x: Array, indices: Any) -> Array:
    """Returns `x[indices]` for distinct `indices`, or 0 out of bounds. Its VJP needs no sort."""
    return x.at[indices].get(mode="fill", fill_value=0, unique_indices=True)


def prevent_fma(product: Array) -> Array:
    """Rounds `product` before a following addition, instead of in a fused multiply-add.

    Whether `a * b + c` is fused varies between programs. No compiler fuses across a maximum, and
    this one preserves every finite value and NaN.
    """
    if is_plain_arithmetic():
        return product
    return _round_product.fun(product) if _IS_IN_KERNEL.value else _round_product(product)


@jax.custom_jvp
def _round_product(product: Array) -> Array:
    return jnp.maximum(product, jnp.finfo(product.dtype).min)


_round_product.defjvps(lambda tangent, _result, _product: tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_fixed_order(x: Array, axis: int = -1) -> Array:
    """Sums with an explicit tree of additions, whose order depends only on the size of `axis`."""
    if is_plain_arithmetic():
        return x.sum(axis)
    while x.shape[axis] > 1:
        part_count = min(_SUM_RADIX, x.shape[axis])
        parts = jnp.split(pad_to_multiple(x, part_count, axis), part_count, axis)
        x = functools.reduce(operator.add, parts)
    return x.squeeze(axis)


@sum_fixed_order.defjvp
def _sum_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sum_fixed_order(primals[0], axis), tangents[0].sum(axis)


def compute_inverse_rms(sum_of_squares: Array, size: int, epsilon: float) -> Array:
    return jax.lax.rsqrt(prevent_fma(sum_of_squares * (1 / size)) + epsilon)


def apply_rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    inverse_rms = compute_inverse_rms(sum_fixed_order(prevent_fma(x * x)), x.shape[-1], epsilon)
    return x * inverse_rms[..., None] * scale


def apply_swiglu(gate: Array, up: Array) -> Array:
    # Mosaic GPU has no `logistic`, but XLA needs it for a finite gradient at large `-gate`.
    sigmoid = 1 / (1 + jnp.exp(-gate)) if _IS_IN_KERNEL.value else jax.lax.logistic(gate)
    return gate * sigmoid * up


def apply_layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    mean = prevent_fma(sum_fixed_order(x) * (1 / x.shape[-1]))
    return prevent_fma(apply_rms_norm(x - mean[..., None], scale, epsilon)) + bias


def apply_gelu(x: Array) -> Array:
    return x * 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def apply_gelu_tanh(x: Array) -> Array:
    scale = math.sqrt(2 / math.pi)
    return x * 0.5 * (1 + jnp.tanh(scale * (x + prevent_fma(0.044715 * x * x * x))))


def apply_rope(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates `x` [..., head_dim] by `cos` and `sin` [..., head_dim / 2], in the NeoX layout."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate(rotate_pairs(first, second, cos, sin), axis=-1)


def rotate_pairs(first: Array, second: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    return (
        prevent_fma(first * cos) - prevent_fma(second * sin),
        prevent_fma(second * cos) + prevent_fma(first * sin),
    )
