"""A dropless mixture of experts. A token's routing depends only on that token."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrl.backends.autodiff import apply_matmul, cast_and_save_activation
from jaxrl.backends.base import Backend
from jaxrl.backends.experts import run_experts
from jaxrl.distributed.mesh import get_expert_axes
from jaxrl.layers.capture import capture_activation
from jaxrl.layers.linear import all_gather_weight
from jaxrl.layers.params import FlatParams, ParamFactory, Role, flatten_params
from jaxrl.ops.arithmetic import apply_swiglu, prevent_fma, sum_fixed_order
from jaxrl.ops.moe_dispatch import ExpertSharding


@dataclasses.dataclass(frozen=True)
class MoESpec:
    intermediate_size: int  # of each expert
    expert_count: int
    experts_per_token: int
    normalizes_top_k: bool

    def build_module(self, factory: ParamFactory, hidden_size: int) -> Router:
        """The `Experts` are a separate stack, so that only those in use are ever sliced."""
        return Router(factory, self, hidden_size)

    def count_activations(self, hidden_size: int, shard_count: int) -> float:
        """Every device holds the complete output of each selected expert, and their sum."""
        return (1 + self.experts_per_token) * hidden_size


class Routing(NamedTuple):
    expert_ids: Array  # [experts_per_token, tokens] best first; `expert_count` for padding
    routing_weights: Array  # [experts_per_token, tokens]


class _Weight(nnx.Module):
    def __init__(self, factory: ParamFactory, active_fraction: float, **axis_sizes: int) -> None:
        self.weight = factory.create_param(Role.MATRIX, axis_sizes, active_fraction=active_fraction)


class Router(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: MoESpec, hidden_size: int) -> None:
        self.gate = _Weight(factory, 1.0, logits=spec.expert_count, inputs=hidden_size)
        self.spec = spec

    def __call__(self, backend: Backend, x: Array, is_valid: Array) -> Routing:
        gate = all_gather_weight(backend, self.gate.weight.get_value(), x.shape[-1])
        logits = capture_activation("router", apply_matmul(backend, x, gate))
        top_logits, expert_ids = (
            x.T for x in lax.top_k(lax.stop_gradient(logits), self.spec.experts_per_token)
        )
        weights = jnp.exp(logits - top_logits[0][:, None])
        # Only one term is nonzero, so the sum is exact. The gradient of a gather needs a sort.
        is_selected = expert_ids[..., None] == jnp.arange(self.spec.expert_count)
        selected = jnp.where(is_selected, weights, 0).sum(-1)
        normalizes = self.spec.normalizes_top_k
        normalizer = sum_fixed_order(selected, 0) if normalizes else sum_fixed_order(weights)
        return Routing(
            jnp.where(is_valid, expert_ids, self.spec.expert_count), selected / normalizer
        )


class Experts(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: MoESpec, hidden_size: int) -> None:
        size, fraction = spec.intermediate_size, spec.experts_per_token / spec.expert_count
        self.gate_proj = _Weight(factory, fraction, intermediate=size, hidden=hidden_size)
        self.up_proj = _Weight(factory, fraction, intermediate=size, hidden=hidden_size)
        self.down_proj = _Weight(factory, fraction, hidden=hidden_size, intermediate=size)
        axes = get_expert_axes(factory.mesh, spec.expert_count)
        self.sharding = ExpertSharding(
            spec.expert_count, **{a: factory.mesh.shape[a] for a in axes}
        )
        self.spec, self.path = spec, factory.stack.path

    def get_mean_load(self, token_count: int) -> float:
        return self.sharding.get_mean_load(token_count * self.spec.experts_per_token)

    def __call__(
        self, backend: Backend, x: Array, routing: Routing, index: Array, gradient_sums: FlatParams
    ) -> tuple[Array, FlatParams]:
        """Returns the weighted sum of layer `index`'s experts. See `models/layer_stack.py`."""
        weights = flatten_params(self)
        sums = {n: gradient_sums[self.path + n] for n in weights if self.path + n in gradient_sums}
        copies, expert_ids = jnp.tile(x, (len(routing.expert_ids), 1)), routing.expert_ids.ravel()
        outputs, sums = run_experts(
            backend, self.sharding, _apply_expert, weights, sums, index, expert_ids, copies
        )
        if self.sharding.tensor > 1:
            outputs = lax.psum(outputs, "tensor")  # Only one term is nonzero, so it is exact.
        outputs = cast_and_save_activation(backend.precision, outputs)
        outputs = outputs.reshape(*routing.routing_weights.shape, -1)
        output = sum_fixed_order(prevent_fma(routing.routing_weights[..., None] * outputs), 0)
        output = capture_activation("experts", cast_and_save_activation(backend.precision, output))
        return output, gradient_sums | {self.path + name: value for name, value in sums.items()}


def _apply_expert(apply_linear: Callable[[str, Array], Array], x: Array) -> Array:
    gate, up = apply_linear("gate_proj.weight", x), apply_linear("up_proj.weight", x)
    return apply_linear("down_proj.weight", apply_swiglu(gate, up))
