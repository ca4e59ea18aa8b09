"""All-gathers for sharded activations and weights. They move values and never add them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax


def all_gather_outputs(x: Array, feature_count: int) -> Array:
    """Gathers the last axis of an activation over `tensor`, unless it is already complete."""
    if x.shape[-1] == feature_count:
        return x
    # A gather along the last axis makes `x` column-major. With few tokens, XLA:CPU then computes
    # it with narrow vectors, whose `exp` is bitwise different.
    return jnp.moveaxis(lax.all_gather(x, "tensor"), 0, -2).reshape(*x.shape[:-1], feature_count)


def all_gather_inputs(weight: Array, input_size: int) -> Array:
    """Gathers the last axis of a weight over `fsdp`, unless it is already complete."""
    if weight.shape[-1] == input_size:
        return weight
    return lax.all_gather(weight, "fsdp", axis=weight.ndim - 1, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def all_gather_master_weight(weight: Array, input_size: int, dtype: str) -> Array:
    """Gathers a float32 weight as `dtype`, and reduce-scatters its gradient as float32."""
    return all_gather_inputs(weight.astype(dtype), input_size).astype(jnp.float32)


def _gather_forward(weight: Array, input_size: int, dtype: str) -> tuple[Array, Array]:
    # The backward pass needs only the size of the shard's last axis.
    return all_gather_master_weight(weight, input_size, dtype), weight[:0]


def _gather_backward(input_size: int, _dtype: str, shard: Array, grad: Array) -> tuple[Array]:
    if shard.shape[-1] == input_size:
        return (grad,)
    return (lax.psum_scatter(grad, "fsdp", scatter_dimension=grad.ndim - 1, tiled=True),)


all_gather_master_weight.defvjp(_gather_forward, _gather_backward)
