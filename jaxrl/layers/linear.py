"""Column-parallel linear layers with optional LoRA adapters, and the token embedding."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrl.backends.autodiff import apply_matmul, cast_and_save_activation
from jaxrl.backends.base import Backend
from jaxrl.distributed.collectives import (
    all_gather_inputs,
    all_gather_master_weight,
    all_gather_outputs,
)
from jaxrl.layers.params import ParamFactory, Role
from jaxrl.ops.embedding import gather_embeddings


class Linear(nnx.Module):
    def __init__(
        self,
        factory: ParamFactory,
        input_size: int,
        output_size: int,
        has_bias: bool = False,
        is_lora_target: bool = False,
        fusion_key: tuple[str, int] | None = None,
        **weight_metadata: Any,
    ) -> None:
        rank = factory.finetune.lora_rank if is_lora_target else 0
        inputs, outputs = {"inputs": input_size}, {"outputs": output_size}
        self.has_epilogue = has_bias or rank > 0
        self.weight = factory.create_param(
            Role.MATRIX,
            outputs | inputs,
            has_epilogue=self.has_epilogue,
            fusion_key=fusion_key,
            **weight_metadata,
        )
        self.bias = factory.create_param(Role.BIAS, outputs) if has_bias else None
        axes, key = {"rank": rank} | inputs, fusion_key and (f"{fusion_key[0]} A", fusion_key[1])
        self.lora_A = factory.create_param(Role.LORA_A, axes, fusion_key=key) if rank else None
        self.lora_B = factory.create_param(Role.LORA_B, outputs | {"rank": rank}) if rank else None
        self.input_size, self.output_size = input_size, output_size
        self.lora_scale = factory.finetune.lora_scale if rank else 0

    def __call__(self, backend: Backend, x: Array) -> Array:
        """Maps `x` [tokens, inputs], complete or sharded, to this device's shard of the outputs."""
        return apply_fused_linear(backend, all_gather_activation(backend, x, self.input_size), self)

    @property
    def local_output_size(self) -> int:
        shard_count = lax.axis_size("tensor")
        return self.output_size // (1 if self.output_size % shard_count else shard_count)

    @property
    def is_fused(self) -> bool:
        """Whether the first layer of its fusion group holds its weight."""
        return self.weight.get_value() is None

    def gather_weight(self, backend: Backend) -> Any:
        return all_gather_weight(backend, self.weight.get_value(), self.input_size)

    def apply_epilogue(self, backend: Backend, output: Array, low_rank: Array | None) -> Array:
        """Adds the adapter and the bias to `output = x @ weight.T`. `low_rank` is `x @ A.T`."""
        if low_rank is not None and self.lora_B is not None:
            lora_b = backend.precision.from_storage_dtype(self.lora_B.get_value())
            output += apply_matmul(backend, low_rank, lora_b)
        return output if self.bias is None else output + self.bias[...]


class Embedding(Linear):
    """A [vocab, hidden] matrix, which can also serve as a tied LM head."""

    def embed_tokens(self, backend: Backend, token_ids: Array) -> Array:
        table = self.weight[...]
        if table.dtype == jnp.float32:
            table = self.gather_weight(backend)
        # A table in the storage dtype is converted only after the lookup, to avoid a copy.
        table = all_gather_inputs(table, self.input_size)
        is_sharded = len(table) < self.output_size
        local_ids = token_ids - lax.axis_index("tensor") * len(table) if is_sharded else token_ids
        x = backend.precision.from_storage_dtype(gather_embeddings(table, local_ids))
        # Only one term of the sum is nonzero, so it is exact.
        return lax.psum(x.astype(jnp.float32), "tensor") if is_sharded else x.astype(jnp.float32)


def apply_fused_linear(backend: Backend, x: Array, *linears: Linear) -> Array:
    """Returns the concatenated outputs of `linears`, from one matmul if their weights are fused."""
    has_epilogue = any(linear.has_epilogue for linear in linears)
    weights = [linear.gather_weight(backend) for linear in linears if not linear.is_fused]
    outputs = [apply_matmul(backend, x, weight, not has_epilogue) for weight in weights]
    if has_epilogue:
        if linears[-1].is_fused:
            outputs = [*lax.split(outputs[0], [each.local_output_size for each in linears], 1)]
        parts = zip(linears, outputs, _apply_lora_a(backend, x, linears), strict=True)
        outputs = [linear.apply_epilogue(backend, y, low_rank) for linear, y, low_rank in parts]
    if len(weights) > 1:  # Saved apart, they are not concatenated unless a kernel needs that.
        return jnp.concatenate([cast_and_save_activation(backend.precision, y) for y in outputs], 1)
    return cast_and_save_activation(backend.precision, jnp.concatenate(outputs, 1))


def _apply_lora_a(backend: Backend, x: Array, linears: Sequence[Linear]) -> Sequence[Array | None]:
    """Returns the scaled `x @ A.T` of each of `linears`. The first may hold all the matrices."""
    matrices = [each.lora_A.get_value() for each in linears if each.lora_A is not None]
    matrices = [matrix for matrix in matrices if matrix is not None]
    if not matrices:
        return [None] * len(linears)
    outputs = [
        apply_matmul(backend, x, all_gather_weight(backend, a, x.shape[1])) for a in matrices
    ]
    low_rank = jnp.concatenate(outputs, 1) * linears[0].lora_scale
    return jnp.split(cast_and_save_activation(backend.precision, low_rank), len(linears), 1)


def all_gather_weight(backend: Backend, weight: Any, input_size: int) -> Any:
    """Returns all input features of `weight`, rounded to the compute dtype."""
    weight = backend.precision.from_storage_dtype(weight)
    if weight.dtype == jnp.float32:
        return all_gather_master_weight(weight, input_size, backend.precision.compute_dtype)
    return all_gather_inputs(weight, input_size)


def all_gather_activation(backend: Backend, x: Array, feature_count: int) -> Array:
    """Returns all features of `x` in float32. They are transferred in the compute dtype."""
    if x.shape[-1] == feature_count:
        return x
    x = x.astype(backend.precision.compute_dtype)
    return all_gather_outputs(x, feature_count).astype(jnp.float32)
