"""Qwen3-VL's vision encoder. An image's embeddings depend only on its own patches."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrl.backends.autodiff import compute_packed_attention
from jaxrl.backends.base import Backend
from jaxrl.layers.linear import Linear, all_gather_activation
from jaxrl.layers.norms import LayerNorm
from jaxrl.layers.params import Component, ParamFactory, Role
from jaxrl.models.config import VisionConfig
from jaxrl.models.layer_stack import apply_remat
from jaxrl.models.vision_inputs import PackedPatches
from jaxrl.ops.arithmetic import (
    apply_gelu,
    apply_gelu_tanh,
    apply_rope,
    prevent_fma,
    sum_fixed_order,
)


class GatheredLinear(Linear):
    """A linear layer with a bias, whose output is complete on every device."""

    def __init__(self, factory: ParamFactory, input_size: int, output_size: int, **metadata: Any):
        super().__init__(factory, input_size, output_size, has_bias=True, **metadata)

    def __call__(self, backend: Backend, x: Array) -> Array:
        return all_gather_activation(backend, super().__call__(backend, x), self.output_size)


class PatchEmbedding(nnx.Module):
    def __init__(self, factory: ParamFactory, config: VisionConfig) -> None:
        size = config.hidden_size
        # The checkpoint stores it as a convolution.
        shape = (size, *config.patch_shape)
        self.proj = GatheredLinear(factory, config.patch_size, size, checkpoint_shape=shape)


class PositionEmbedding(nnx.Module):
    def __init__(self, factory: ParamFactory, config: VisionConfig) -> None:
        axis_sizes = {"positions": config.position_grid_size**2, "features": config.hidden_size}
        self.weight = factory.create_param(Role.POSITION_TABLE, axis_sizes)

    def __call__(self, patches: PackedPatches) -> Array:
        corners = self.weight[...][patches.position_indices]
        return sum_fixed_order(prevent_fma(corners * patches.position_weights[..., None]), 1)


class VisionAttention(nnx.Module):
    def __init__(self, factory: ParamFactory, config: VisionConfig) -> None:
        self.qkv = GatheredLinear(factory, config.hidden_size, 3 * config.hidden_size)
        self.proj = GatheredLinear(factory, config.hidden_size, config.hidden_size)
        self.config = config

    def __call__(self, backend: Backend, x: Array, patches: PackedPatches, metadata: Any) -> Array:
        config = self.config
        head_count = config.get_local_head_count(lax.axis_size("tensor"))
        qkv = self.qkv(backend, x).reshape(len(x), 3, config.head_count, config.head_dim)
        if head_count < config.head_count:
            qkv = lax.dynamic_slice_in_dim(
                qkv, lax.axis_index("tensor") * head_count, head_count, 2
            )
        q, k, v = jnp.unstack(qkv, axis=1)
        cos, sin = patches.cos[:, None], patches.sin[:, None]
        q, k = apply_rope(q * config.head_dim**-0.5, cos, sin), apply_rope(k, cos, sin)
        output = compute_packed_attention(backend.attention, q[:, :, None], k, v, metadata)
        return self.proj(backend, output.reshape(len(x), -1))


class VisionMLP(nnx.Module):
    def __init__(self, factory: ParamFactory, input_size: int, size: int, output_size: int) -> None:
        self.linear_fc1 = Linear(factory, input_size, size, has_bias=True)
        self.linear_fc2 = GatheredLinear(factory, size, output_size)

    def __call__(self, backend: Backend, x: Array, activation: Callable[[Array], Array]) -> Array:
        return self.linear_fc2(backend, activation(self.linear_fc1(backend, x)))


class PatchMerger(VisionMLP):
    """Merges each square of patches into one token embedding."""

    def __init__(
        self, factory: ParamFactory, config: VisionConfig, output_size: int, norms_merged: bool
    ) -> None:
        size = config.hidden_size * config.patches_per_token
        super().__init__(factory, size, size, output_size)
        self.norm = LayerNorm(factory, size if norms_merged else config.hidden_size)

    def merge_patches(self, backend: Backend, x: Array) -> Array:
        normed = self.norm(x.reshape(-1, len(self.norm.weight)))
        return self(backend, normed.reshape(-1, self.linear_fc1.input_size), apply_gelu)


class VisionBlock(nnx.Module):
    def __init__(self, factory: ParamFactory, config: VisionConfig) -> None:
        size = config.hidden_size
        self.norm1, self.norm2 = LayerNorm(factory, size), LayerNorm(factory, size)
        self.attn = VisionAttention(factory, config)
        self.mlp = VisionMLP(factory, size, config.intermediate_size, size)

    def __call__(self, backend: Backend, x: Array, patches: PackedPatches, metadata: Any) -> Array:
        x += self.attn(backend, self.norm1(x), patches, metadata)
        return x + self.mlp(backend, self.norm2(x), apply_gelu_tanh)


class VisionEncoder(nnx.Module):
    def __init__(self, factory: ParamFactory, config: VisionConfig, output_size: int) -> None:
        self.patch_embed = PatchEmbedding(factory, config)
        self.pos_embed = PositionEmbedding(factory, config)
        path, layers = "visual.blocks.", range(config.layer_count)
        self.blocks = VisionBlock(factory.with_stack(path, path + "{}.", layers=layers), config)
        factory = factory.with_component(Component.VISION_MERGERS)
        self.merger = PatchMerger(factory, config, output_size, norms_merged=False)
        path, levels = "visual.deepstack_merger_list.", range(len(config.deepstack_layers))
        factory = factory.with_stack(path, path + "{}.", layers=levels)
        self.deepstack_merger_list = PatchMerger(factory, config, output_size, norms_merged=True)
        self.config = config

    def __call__(self, backend: Backend, patches: PackedPatches, saves_matmuls: bool) -> Array:
        """Returns [1 + DeepStack levels, image tokens, hidden], with the input embeddings first."""
        x = self.patch_embed.proj(backend, patches.pixel_values) + self.pos_embed(patches)
        deepstack_layers = jnp.array(self.config.deepstack_layers)[:, None, None]
        metadata = backend.attention.build_metadata((patches.tiles,), len(x))

        def run_block(carry: tuple[Array, Array], inputs: tuple[VisionBlock, Array]) -> Any:
            (x, deepstack), (block, index) = carry, inputs
            x = block(backend, x, patches, metadata)
            return (x, jnp.where(deepstack_layers == index, x, deepstack)), None

        (x, deepstack), _ = lax.scan(
            apply_remat(run_block, saves_matmuls),
            (x, jnp.zeros((len(deepstack_layers), *x.shape))),
            (self.blocks, jnp.arange(self.config.layer_count)),
        )
        deepstack = lax.map(
            lambda level: level[0].merge_patches(backend, level[1]),
            (self.deepstack_merger_list, deepstack),
        )
        return jnp.concatenate([self.merger.merge_patches(backend, x)[None], deepstack])
