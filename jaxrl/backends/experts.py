"""The forward and backward pass of routed experts, as grouped matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.backends.autodiff import cast_and_save_activation
from jaxrl.backends.base import Backend, StackedWeight
from jaxrl.ops.moe_dispatch import ExpertSharding, ExpertTiles, dispatch_tokens

type ExpertWeights = dict[str, Array]  # each [layers, local experts, outputs, inputs]
# An expert's MLP of its input, given a function that applies the weight of a name.
type ExpertMLP = Callable[[Callable[[str, Array], Array], Array], Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def run_experts(
    backend: Backend,
    sharding: ExpertSharding,
    apply_mlp: ExpertMLP,
    weights: ExpertWeights,
    gradient_sums: ExpertWeights,
    layer_index: Array,
    expert_ids: Array,
    x: Array,
) -> tuple[Array, ExpertWeights]:
    """Applies expert `expert_ids[i]` to `x[i]`, and returns `gradient_sums` unchanged.

    The backward pass adds the gradients of `weights` to the cotangent of `gradient_sums`.
    """

    def run_forward(tiles: ExpertTiles, sums: ExpertWeights, x: Array) -> Any:
        return _apply_tiles(backend, apply_mlp, weights, layer_index, tiles, x, sums)

    return _run_at_experts(backend, sharding, run_forward, expert_ids, {}, x)[0], gradient_sums


def _experts_forward(*arguments: Any) -> tuple[Any, Any]:
    *_, weights, _, layer_index, expert_ids, x = arguments
    return run_experts(*arguments), (weights, layer_index, expert_ids, x)


def _experts_backward(
    backend: Backend,
    sharding: ExpertSharding,
    apply_mlp: ExpertMLP,
    residuals: Any,
    cotangents: Any,
) -> tuple[Any, ...]:
    (weights, layer_index, expert_ids, x), (output_grad, sums) = residuals, cotangents

    def run_backward(tiles: ExpertTiles, sums: ExpertWeights, x: Array, output_grad: Array) -> Any:
        apply = functools.partial(_apply_tiles, backend, apply_mlp, weights, layer_index, tiles)
        return jax.vjp(apply, x, sums)[1]((output_grad, sums))

    x_grad, sums = _run_at_experts(
        backend, sharding, run_backward, expert_ids, sums, x, output_grad
    )
    return None, sums, None, None, x_grad


run_experts.defvjp(_experts_forward, _experts_backward)


def _run_at_experts(
    backend: Backend,
    sharding: ExpertSharding,
    function: Callable[..., tuple[Array, ExpertWeights]],
    expert_ids: Array,
    sums: ExpertWeights,
    *inputs: Array,
) -> tuple[Array, ExpertWeights]:
    """Calls `function(tiles, sums, *inputs)` at the experts. Tokens move in the storage dtype."""
    precision = backend.precision

    def to_float32(x: Array) -> Array:
        return precision.from_storage_dtype(x).astype(jnp.float32)

    def apply_experts(tiles: ExpertTiles, inputs: list[Array], sums: ExpertWeights) -> Any:
        output, sums = function(tiles, sums, *map(to_float32, inputs))
        return precision.to_storage_dtype(output), sums

    tile_size = backend.matmul.get_expert_tile_size(sharding.get_mean_load(len(expert_ids)))
    stored = [precision.to_storage_dtype(x) for x in inputs]
    output, sums = dispatch_tokens(sharding, apply_experts, tile_size, expert_ids, stored, sums)
    return to_float32(output), sums


def _apply_tiles(
    backend: Backend,
    apply_mlp: ExpertMLP,
    weights: ExpertWeights,
    layer_index: Array,
    tiles: ExpertTiles,
    x: Array,
    gradient_sums: ExpertWeights,
) -> tuple[Array, ExpertWeights]:
    sums = dict(gradient_sums)

    def apply_linear(name: str, x: Array) -> Array:
        weight = StackedWeight(weights[name], layer_index)
        output, gradient_sum = _apply_grouped_matmul(backend, x, weight, tiles, sums.get(name))
        if name in sums:
            sums[name] = gradient_sum
        return cast_and_save_activation(backend.precision, output)

    return apply_mlp(apply_linear, x), sums


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_grouped_matmul(
    backend: Backend, x: Array, weight: StackedWeight, tiles: ExpertTiles, gradient_sum: Any
) -> tuple[Array, Any]:
    return backend.matmul.compute_grouped_matmul(x, weight, tiles), gradient_sum


def _grouped_forward(*arguments: Any) -> tuple[Any, Any]:
    return _apply_grouped_matmul(*arguments), arguments[1:4]


def _grouped_backward(backend: Backend, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    (x, weight, tiles), (output_grad, gradient_sum) = residuals, cotangents
    if gradient_sum is not None:
        sums = StackedWeight(gradient_sum, weight.layer_index)
        gradient_sum = backend.matmul.add_grouped_weight_gradient(sums, output_grad, x, tiles)
    x_grad = backend.matmul.compute_grouped_matmul(output_grad, weight, tiles, is_backward=True)
    return x_grad, None, None, gradient_sum


_apply_grouped_matmul.defvjp(_grouped_forward, _grouped_backward)
