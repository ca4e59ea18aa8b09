"""Slices one layer from stacked weights, and accumulates its gradient in place.

Differentiating a scan over stacked weights allocates a model-sized gradient for each micro-batch.
Instead, the running sums pass through the forward pass unchanged. When their cotangent is seeded
with their own values, the backward pass returns them with each layer's gradient added.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxrl.backends.autodiff import MATMUL_OUTPUT_NAME
from jaxrl.backends.base import Backend
from jaxrl.layers.params import (
    FlatParams,
    Role,
    filter_params,
    flatten_params,
    fuse_matrices,
    list_fusion_groups,
    replace_params,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def slice_layer(
    path: str, stack: Any, gradient_sums: FlatParams, index: Array
) -> tuple[Any, FlatParams]:
    """Returns layer `index` of the module `stack` at `path`, and `gradient_sums` unchanged."""
    layer = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)
    return layer, gradient_sums


def _slice_forward(path: str, stack: Any, sums: FlatParams, index: Array) -> tuple[Any, Array]:
    return slice_layer(path, stack, sums, index), index


def _slice_backward(path: str, index: Array, cotangents: Any) -> tuple[None, FlatParams, None]:
    layer_grad, sums = cotangents[0], dict(cotangents[1])
    for name, grad in flatten_params(layer_grad).items():
        if (stacked_sum := sums.get(path + name)) is not None:
            layer_sum = lax.dynamic_index_in_dim(stacked_sum, index, keepdims=False) + grad
            sums[path + name] = lax.dynamic_update_index_in_dim(stacked_sum, layer_sum, index, 0)
    return None, sums, None


slice_layer.defvjp(_slice_forward, _slice_backward)


def reference_stacked_weights(
    backend: Backend, layer: Any, stack: Any, index: Array, token_count: int
) -> Any:
    """Lets the backend read the weights of `layer` in place from `stack`. It has no gradient."""
    matrices = filter_params(stack, lambda info: info.is_matmul_operand)
    scales = filter_params(stack, lambda info: info.role is Role.SCALE)
    params = {n: backend.matmul.prepare_weight(w, index, token_count) for n, w in matrices.items()}
    params |= {name: backend.tokenwise.prepare_scale(w, index) for name, w in scales.items()}
    return replace_params(layer, params)


def fuse_layer(layer: Any) -> Any:
    """Concatenates the matrices that share an input, as the sampler does once for a rollout."""
    return replace_params(layer, fuse_matrices(flatten_params(layer), list_fusion_groups(layer)))


def apply_remat(
    function: Callable[..., Any], saves_matmuls: bool, is_unrolled: bool = False
) -> Callable[..., Any]:
    """Recomputes `function` in the backward pass, except for its matmuls if `saves_matmuls`."""
    names = [MATMUL_OUTPUT_NAME] if saves_matmuls else []
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    # Outside a loop, XLA would replace the recomputation by the forward pass's results.
    return jax.checkpoint(function, policy=policy, prevent_cse=is_unrolled)
