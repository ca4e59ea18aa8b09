"""The differentiable operations that layers call on a backend."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl.backends.base import AttentionBackend, Backend
from jaxrl.backends.precision import Precision

MATMUL_OUTPUT_NAME = "matmul_output"  # names the activations that selective remat saves


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def apply_matmul(backend: Backend, x: Array, weight: Any, may_round: bool = False) -> Array:
    """Returns `x[tokens, k] @ weight[n, k].T`: batch-invariant forward, and fast backward.

    With `may_round`, the caller rounds the result to the compute dtype, so the backend may too.
    """
    matmul = backend.matmul
    return (matmul.compute_activation if may_round else matmul.compute_matmul)(x, weight)


def _matmul_forward(
    backend: Backend, x: Array, weight: Array, may_round: bool
) -> tuple[Array, tuple[Array, Array]]:
    return apply_matmul(backend, x, weight, may_round), (x, weight)


def _matmul_backward(
    backend: Backend, _may_round: bool, residuals: tuple[Array, Array], output_grad: Array
) -> tuple[Array, Array]:
    x, weight = residuals
    x_grad = backend.matmul.compute_input_gradient(output_grad, weight)
    weight_grad = backend.precision.compute_weight_gradient(output_grad, x)
    return x_grad.astype(x.dtype), weight_grad.astype(weight.dtype)


apply_matmul.defvjp(_matmul_forward, _matmul_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_packed_attention(
    attention: AttentionBackend, q: Array, k: Array, v: Array, metadata: Any
) -> Array:
    """Differentiable attention among packed tokens, rounded to the compute dtype."""
    return _attention_forward(attention, q, k, v, metadata)[0]


def _attention_forward(
    attention: AttentionBackend, q: Array, k: Array, v: Array, metadata: Any
) -> tuple[Array, tuple[Any, ...]]:
    cache = attention.pack_cache(k, v)
    output, logsumexp = attention.compute_forward(q, cache, 0, metadata, is_aligned=False)
    output = _save_activation(attention.precision, output)
    return output, ((q, k, v), metadata, output, checkpoint_name(logsumexp, MATMUL_OUTPUT_NAME))


def _attention_backward(
    attention: AttentionBackend, residuals: tuple[Any, ...], output_grad: Array
) -> tuple[Array, Array, Array, None]:
    qkv, metadata, output, logsumexp = residuals
    delta = (output_grad * output).sum(-1, keepdims=True)
    return *attention.compute_backward(qkv, metadata, output_grad, logsumexp, delta), None


compute_packed_attention.defvjp(_attention_forward, _attention_backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def cast_and_save_activation(precision: Precision, x: Array) -> Array:
    """Rounds `x` to the compute dtype and marks it for selective remat. Returns float32."""
    return precision.from_storage_dtype(precision.to_storage_dtype(x)).astype(jnp.float32)


@cast_and_save_activation.defjvp
def _cast_and_save_jvp(
    precision: Precision, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _save_activation(precision, primals[0]), tangents[0].astype(jnp.float32)


def _save_activation(precision: Precision, x: Array) -> Array:
    saved = checkpoint_name(precision.to_storage_dtype(x), MATMUL_OUTPUT_NAME)
    return precision.from_storage_dtype(saved).astype(jnp.float32)
