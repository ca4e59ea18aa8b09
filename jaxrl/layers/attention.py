"""Grouped-query attention with rotary embeddings."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrl.backends.autodiff import compute_packed_attention
from jaxrl.backends.base import Backend, KVCache, RopeInputs
from jaxrl.layers.capture import capture_activation
from jaxrl.layers.linear import Linear, all_gather_activation, apply_fused_linear
from jaxrl.layers.norms import NormSpec, RMSNorm
from jaxrl.layers.params import ParamFactory
from jaxrl.layers.rope import RopeSpec
from jaxrl.ops.attention_metadata import AttentionPasses


class AttentionContext(NamedTuple):
    """The inputs that all layers with one `AttentionSpec` share in a forward pass."""

    cos: Array
    sin: Array
    slot_mapping: Array
    metadata: Any


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    head_count: int
    kv_head_count: int
    head_dim: int
    rope: RopeSpec
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    qk_norm: NormSpec | None = None

    def build_module(self, factory: ParamFactory, hidden_size: int) -> Attention:
        return Attention(factory, self, hidden_size)

    def build_context(
        self, backend: Backend, positions: Array, slot_mapping: Array, passes: AttentionPasses
    ) -> AttentionContext:
        # A block table can address a complete episode, so its width bounds the positions.
        max_position = passes[-1].block_table.shape[-1] * backend.page_size
        cos, sin = self.rope.compute_cos_sin(positions, max_position)
        metadata = backend.attention.build_metadata(passes, len(positions))
        return AttentionContext(cos, sin, slot_mapping, metadata)

    def create_cache(self, backend: Backend, layer_count: int, slot_count: int) -> KVCache:
        _, kv_head_count = self.get_local_head_counts(lax.axis_size("tensor"))
        shape = (layer_count, kv_head_count, slot_count, self.head_dim)
        zeros = backend.precision.to_storage_dtype(jnp.zeros(shape))
        return KVCache(zeros, zeros)

    def get_local_head_counts(self, shard_count: int) -> tuple[int, int]:
        """Returns the query heads and the KV heads on each of `shard_count` devices."""
        if self.kv_head_count % shard_count == 0:
            return self.head_count // shard_count, self.kv_head_count // shard_count
        if self.head_count % shard_count == 0 and shard_count % self.kv_head_count == 0:
            return self.head_count // shard_count, 1  # KV heads are replicated.
        return self.head_count, self.kv_head_count  # All heads are replicated.

    def count_cache_values(self, shard_count: int) -> int:
        """Returns the values that one layer caches for a token on one device."""
        return 2 * self.get_local_head_counts(shard_count)[1] * self.head_dim

    def count_activations(self, hidden_size: int, shard_count: int) -> float:
        """Returns the matmul and attention outputs of one layer for a token on one device."""
        head_values = 2 * (self.head_count + self.kv_head_count) * self.head_dim
        return (head_values + hidden_size) / shard_count


class Attention(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: AttentionSpec, hidden_size: int) -> None:
        q_size, kv_size = spec.head_count * spec.head_dim, spec.kv_head_count * spec.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(factory, hidden_size, size, spec.has_qkv_bias, True, fusion_key=("qkv", index))
            for index, size in enumerate((q_size, kv_size, kv_size))
        )
        self.o_proj = Linear(factory, q_size, hidden_size, spec.has_output_bias, True)
        self.q_norm = spec.qk_norm and RMSNorm(factory, spec.qk_norm, spec.head_dim)
        self.k_norm = spec.qk_norm and RMSNorm(factory, spec.qk_norm, spec.head_dim)
        self.spec = spec

    def __call__(
        self,
        backend: Backend,
        x: Array,
        context: AttentionContext,
        cache: KVCache | None,
        cache_index: Array,
    ) -> tuple[Array, KVCache | None]:
        """Returns the output for `x` [tokens, hidden], and `cache` with the new keys and values.

        Without a cache, the packed tokens attend to each other.
        """
        cos, sin, slot_mapping, metadata = context
        attention, tokenwise, spec = backend.attention, backend.tokenwise, self.spec
        _, kv_head_count = spec.get_local_head_counts(lax.axis_size("tensor"))
        qkv = capture_activation("q_proj, k_proj and v_proj", self._project_heads(backend, x))
        scales = tuple(norm.weight.get_value() for norm in (self.q_norm, self.k_norm) if norm)
        inputs, epsilon = (
            RopeInputs(qkv, cos, sin, scales),
            spec.qk_norm.epsilon if spec.qk_norm else 0,
        )
        grouped_shape = (len(x), kv_head_count, -1, spec.head_dim)
        if cache is None:
            q, k, v = tokenwise.compute_rope(kv_head_count, epsilon, inputs)
            output = compute_packed_attention(attention, q.reshape(grouped_shape), k, v, metadata)
        else:
            q, cache = tokenwise.compute_rope_into_cache(
                attention, epsilon, inputs, cache, cache_index, slot_mapping
            )
            output, _ = attention.compute_forward(
                q.reshape(grouped_shape), cache, cache_index, metadata, is_aligned=True
            )
        capture_activation("q_norm and RoPE", q)
        # Captured with the rounding that o_proj applies to its input.
        capture_activation("attention", output.astype(backend.precision.compute_dtype))
        return capture_activation("o_proj", self.o_proj(backend, output.reshape(len(x), -1))), cache

    def _project_heads(self, backend: Backend, x: Array) -> Array:
        """Returns this device's query, key and value heads as [tokens, heads, head_dim]."""
        linears, shard_count = (self.q_proj, self.k_proj, self.v_proj), lax.axis_size("tensor")
        head_count, kv_head_count = self.spec.get_local_head_counts(shard_count)
        sizes = [count * self.spec.head_dim for count in (head_count, kv_head_count, kv_head_count)]
        qkv = apply_fused_linear(backend, x, *linears)
        if qkv.shape[-1] != sum(sizes):  # Some heads are replicated.
            parts = lax.split(qkv, [linear.local_output_size for linear in linears], 1)
            selected = []
            for part, linear, size in zip(parts, linears, sizes, strict=True):
                if part.shape[-1] != size:
                    shard = lax.axis_index("tensor") * (linear.output_size // size) // shard_count
                    gathered = all_gather_activation(backend, part, linear.output_size)
                    part = lax.dynamic_slice_in_dim(gathered, shard * size, size, 1)
                selected.append(part)
            qkv = jnp.concatenate(selected, 1)
        return qkv.reshape(len(x), -1, self.spec.head_dim)
