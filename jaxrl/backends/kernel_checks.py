"""Checks of fused and grouped kernels, which run on the actual device before a backend is used."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.backends.base import (
    Backend,
    KVCache,
    MatmulBackend,
    RopeInputs,
    StackedWeight,
    TokenwiseBackend,
)
from jaxrl.backends.invariance import find_inaccurate_result, run_compiled
from jaxrl.backends.xla_matmul import XlaMatmul
from jaxrl.ops.arithmetic import gather_unique, scatter_unique
from jaxrl.ops.moe_dispatch import sort_into_tiles

_EPSILON = 1e-6
_TOKEN_COUNT = 64
_EXPERT_COUNT = 4


@dataclasses.dataclass(frozen=True)
class FusedLayerCase:
    """Checks a layer's tokenwise kernels: inference against training, and that against XLA."""

    backend: Backend
    hidden_size: int
    intermediate_size: int
    head_shape: tuple[int, int, int]  # KV heads, query heads for each, head_dim
    has_qk_norm: bool

    @property
    def uses_pallas(self) -> bool:
        return self.backend.tokenwise.uses_pallas

    def find_error(self) -> str | None:
        kv_head_count, group_size, head_dim = self.head_shape
        inputs = _create_inputs(
            x=(_TOKEN_COUNT, self.hidden_size),
            addend=(_TOKEN_COUNT, self.hidden_size),
            scale=(2, self.hidden_size),
            features=(_TOKEN_COUNT, 64),
            gate_up=(2, 2 * self.intermediate_size, 64),
            qkv=(_TOKEN_COUNT, kv_head_count * (group_size + 2), head_dim),
            cos=(_TOKEN_COUNT, 1, head_dim // 2),
            sin=(_TOKEN_COUNT, 1, head_dim // 2),
            head_scales=(2 * self.has_qk_norm, 2, head_dim),
        )
        actual, expected = (
            run_compiled(functools.partial(self._differentiate_training, tokenwise), inputs)
            for tokenwise in (self.backend.tokenwise, TokenwiseBackend())
        )
        for name, result in run_compiled(self._run_inference, inputs).items():
            if result.tobytes() != actual[name].tobytes():
                return f"{name} is bitwise different in inference and in training"
        return find_inaccurate_result(actual, expected, self.backend.precision)

    def _differentiate_training(
        self, tokenwise: TokenwiseBackend, inputs: dict[str, Array]
    ) -> dict[str, Array]:
        """Returns the results, and the gradients of an arbitrary linear function of them."""
        names = ["x", "addend", "scale", "qkv", *["head_scales"] * self.has_qk_norm]
        results, pullback = jax.vjp(
            lambda x: self._run_training(tokenwise, inputs | x), {n: inputs[n] for n in names}
        )
        [grads] = pullback({name: jnp.roll(x, 1, 0) for name, x in results.items()})
        results["SwiGLU"] = self._compute_swiglu(tokenwise, inputs)
        return results | {f"the gradient of {name}": grad for name, grad in grads.items()}

    def _run_training(self, tokenwise: TokenwiseBackend, x: dict[str, Array]) -> dict[str, Array]:
        normed, residual = tokenwise.compute_rms_norm(_EPSILON, x["x"], x["addend"], x["scale"][1])
        inputs = RopeInputs(x["qkv"], x["cos"], x["sin"], tuple(x["head_scales"][:, 1]))
        qkv = tokenwise.compute_rope(self.head_shape[0], _EPSILON, inputs)
        return self._name_results(normed, residual, *qkv)

    def _run_inference(self, x: dict[str, Array]) -> dict[str, Array]:
        backend, layer, slots = self.backend, jnp.int32(1), 2 * jnp.arange(_TOKEN_COUNT)[::-1]
        tokenwise, precision = backend.tokenwise, backend.precision
        scale, *head_scales = (
            tokenwise.prepare_scale(stack, layer) for stack in (x["scale"], *x["head_scales"])
        )
        normed, residual = tokenwise.compute_rms_norm(_EPSILON, x["x"] + x["addend"], None, scale)
        stack = precision.to_compute_dtype(x["gate_up"])
        weight = backend.matmul.prepare_weight(stack, layer, _TOKEN_COUNT)
        if backend.matmul.fuses_swiglu(weight):
            swiglu = precision.to_compute_dtype(
                backend.matmul.compute_swiglu_matmul(x["features"], weight)
            )
        else:
            swiglu = self._compute_swiglu(tokenwise, x)
        shape = (2, self.head_shape[0], 2 * _TOKEN_COUNT, self.head_shape[2])
        empty = precision.to_storage_dtype(jnp.zeros(shape))
        inputs = RopeInputs(x["qkv"], x["cos"], x["sin"], tuple(head_scales))
        q, cache = tokenwise.compute_rope_into_cache(
            backend.attention, _EPSILON, inputs, KVCache(empty, empty), layer, slots
        )
        k, v = (precision.from_storage_dtype(each[1])[:, slots].swapaxes(0, 1) for each in cache)
        return self._name_results(normed, residual, q, k, v) | {"SwiGLU": swiglu}

    def _compute_swiglu(self, tokenwise: TokenwiseBackend, x: dict[str, Array]) -> Array:
        gate_up = self.backend.matmul.compute_activation(x["features"], x["gate_up"][1])
        gate_up = self.backend.precision.to_compute_dtype(gate_up).astype(jnp.float32)
        return self.backend.precision.to_compute_dtype(tokenwise.compute_swiglu(gate_up))

    def _name_results(self, normed: Array, residual: Array, *others: Array) -> dict[str, Array]:
        """Rounds all but `residual`, as the matmuls and attention do when they read them."""
        names = ("RMSNorm", "RoPE's query", "RoPE's key", "RoPE's value")
        rounded = map(self.backend.precision.to_compute_dtype, (normed, *others))
        return {"the residual sum": residual, **dict(zip(names, rounded, strict=True))}


@dataclasses.dataclass(frozen=True)
class GroupedMatmulCase:
    """Checks that experts are bitwise equal at each tile size, and that they agree with XLA."""

    kernel: MatmulBackend
    weight_shape: tuple[int, ...]  # of one expert
    tile_sizes: tuple[int, ...]

    @property
    def uses_pallas(self) -> bool:
        return self.kernel.uses_pallas

    def find_error(self) -> str | None:
        # Expert 0 has several tiles, expert 1 has none, and some tokens have no expert.
        expert_ids = np.resize([0, 2, 0, _EXPERT_COUNT, 0, 3, 0], 2 * max(self.tile_sizes) + 3)
        inputs = _create_inputs(
            x=(len(expert_ids), self.weight_shape[1]),
            output_grad=(len(expert_ids), self.weight_shape[0]),
            stack=(2, _EXPERT_COUNT, *self.weight_shape),
        )

        def run_experts(matmul: MatmulBackend, tile_size: int) -> dict[str, Any]:
            return run_compiled(
                lambda *arrays: _run_grouped(matmul, tile_size, *arrays), inputs, expert_ids
            )

        first, *others = (run_experts(self.kernel, size) for size in self.tile_sizes)
        name = "the grouped matmul"
        if any(other[name].tobytes() != first[name].tobytes() for other in others):
            return f"{name} is bitwise different at tile sizes {self.tile_sizes}"
        expected = run_experts(XlaMatmul(self.kernel.precision, 8), self.tile_sizes[0])
        return find_inaccurate_result(first, expected, self.kernel.precision)


def _run_grouped(
    matmul: MatmulBackend, tile_size: int, inputs: dict[str, Array], expert_ids: Array
) -> dict[str, Array]:
    tiles, rows = sort_into_tiles(expert_ids, _EXPERT_COUNT, tile_size)
    x, output_grad = (
        scatter_unique(jnp.zeros((len(tiles.expert_ids) * tile_size, x.shape[1])), rows, x)
        for x in (inputs["x"], inputs["output_grad"])
    )
    weights = StackedWeight(inputs["stack"], jnp.int32(1))
    output = matmul.compute_grouped_matmul(x, weights, tiles)
    x_grad = matmul.compute_grouped_matmul(output_grad, weights, tiles, is_backward=True)
    return {
        "the grouped matmul": gather_unique(output, rows),
        "its input gradient": gather_unique(x_grad, rows),
        "its weight gradient": matmul.add_grouped_weight_gradient(weights, output_grad, x, tiles),
    }


def _create_inputs(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Returns float32 normal values that are representable in bf16."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32).astype(jnp.bfloat16).astype(np.float32)
        for name, shape in shapes.items()
    }
