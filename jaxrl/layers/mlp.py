"""The dense SwiGLU feed-forward layer."""

import dataclasses

from flax import nnx
from jax import Array

from jaxrl.backends.base import Backend
from jaxrl.layers.capture import capture_activation
from jaxrl.layers.linear import Linear, apply_fused_linear
from jaxrl.layers.params import ParamFactory


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    intermediate_size: int
    has_bias: bool = False

    def build_module(self, factory: ParamFactory, hidden_size: int) -> MLP:
        return MLP(factory, self, hidden_size)

    def count_activations(self, hidden_size: int, shard_count: int) -> float:
        """Returns the matmul outputs that one layer saves for a token on one device."""
        return 2 * self.intermediate_size / shard_count


class MLP(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: MLPSpec, hidden_size: int) -> None:
        size, has_bias = spec.intermediate_size, spec.has_bias
        self.gate_proj, self.up_proj = (
            Linear(factory, hidden_size, size, has_bias, True, fusion_key=("gate_up", index))
            for index in range(2)
        )
        self.down_proj = Linear(factory, size, hidden_size, has_bias, is_lora_target=True)

    def __call__(self, backend: Backend, x: Array) -> Array:
        weight, matmul = self.gate_proj.weight.get_value(), backend.matmul
        if self.up_proj.is_fused and not self.up_proj.has_epilogue and matmul.fuses_swiglu(weight):
            x = matmul.compute_swiglu_matmul(x, weight)
        else:
            gate_up = apply_fused_linear(backend, x, self.gate_proj, self.up_proj)
            x = backend.tokenwise.compute_swiglu(gate_up)
        capture_activation("gate_proj, up_proj and SwiGLU", x)
        return capture_activation("down_proj", self.down_proj(backend, x))
