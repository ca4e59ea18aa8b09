"""Normalization layers."""

import dataclasses

from flax import nnx
from jax import Array

from jaxrl.backends.base import Backend
from jaxrl.layers.params import ParamFactory, Role
from jaxrl.ops.arithmetic import apply_layer_norm


@dataclasses.dataclass(frozen=True)
class NormSpec:
    epsilon: float


class RMSNorm(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: NormSpec, feature_count: int) -> None:
        self.weight = factory.create_param(Role.SCALE, {"features": feature_count})
        self.spec = spec

    def __call__(self, backend: Backend, x: Array, addend: Array | None) -> tuple[Array, Array]:
        """Returns the norm of `x + addend` [tokens, hidden], and that sum."""
        scale = self.weight.get_value()
        return backend.tokenwise.compute_rms_norm(self.spec.epsilon, x, addend, scale)


class LayerNorm(nnx.Module):
    def __init__(self, factory: ParamFactory, feature_count: int) -> None:
        self.weight = factory.create_param(Role.SCALE, {"features": feature_count})
        self.bias = factory.create_param(Role.BIAS, {"features": feature_count})

    def __call__(self, x: Array) -> Array:
        return apply_layer_norm(x, self.weight[...], self.bias[...], epsilon=1e-6)
