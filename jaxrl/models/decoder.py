"""The decoder of every family. Prefill, decode and training all call the same forward pass.

Modules run under `shard_map` on one device's shards, and their attributes have the names of the
Hugging Face checkpoint. Each entry of the layer pattern has its layers stacked on a leading axis,
in `layers`, `layers_1` and so on.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxrl.backends.base import Backend, KVCache
from jaxrl.distributed.mesh import AnyMesh
from jaxrl.layers.attention import AttentionContext
from jaxrl.layers.capture import capture_activation, enter_layer
from jaxrl.layers.linear import Embedding, Linear, all_gather_activation
from jaxrl.layers.moe import Experts, MoESpec
from jaxrl.layers.norms import RMSNorm
from jaxrl.layers.params import Component, FinetuneConfig, FlatParams, ParamFactory, filter_params
from jaxrl.models.config import LayerSpec, ModelConfig
from jaxrl.models.inputs import PADDING_INDEX, PackedTokens
from jaxrl.models.layer_stack import apply_remat, fuse_layer, reference_stacked_weights, slice_layer
from jaxrl.models.vision_encoder import VisionEncoder
from jaxrl.ops.arithmetic import gather_unique
from jaxrl.ops.vocabulary import VocabularyShard

type Caches = tuple[KVCache, ...]  # one for each entry of the layer pattern
_MAX_UNROLLED_HIDDEN_SIZE = 1536  # Beside wider matmuls, copies of activations take little time.


class DecoderOutput(NamedTuple):
    hidden_states: Array  # [tokens, hidden]
    caches: Caches | None
    gradient_sums: FlatParams  # of the trainable weights in `Component.STACKS`


class ScanCarry(NamedTuple):
    residual: Array  # [tokens, hidden]
    addend: Array | None  # If present, a layer's output, which the next norm adds to `residual`.
    caches: Caches | None
    gradient_sums: FlatParams


class DecoderLayer(nnx.Module):
    def __init__(self, factory: ParamFactory, spec: LayerSpec, hidden_size: int) -> None:
        self.input_layernorm = RMSNorm(factory, spec.norm, hidden_size)
        self.self_attn = spec.mixer.build_module(factory, hidden_size)
        self.post_attention_layernorm = RMSNorm(factory, spec.norm, hidden_size)
        self.mlp: Any = spec.feed_forward.build_module(factory, hidden_size)


class Decoder(nnx.Module):
    """Constructed with abstract parameters, which `models/loading.py` replaces by arrays."""

    def __init__(self, config: ModelConfig, mesh: AnyMesh, finetune: FinetuneConfig) -> None:
        create_factory = functools.partial(ParamFactory, mesh, finetune)
        hidden_size, vocab_size = config.hidden_size, config.vocab_size
        self.visual = config.vision and VisionEncoder(
            create_factory(Component.VISION_BLOCKS), config.vision, hidden_size
        )
        self.embed_tokens = Embedding(create_factory(Component.EMBEDDING), hidden_size, vocab_size)
        for position, (spec, layer_indices) in enumerate(config.list_stacks()):
            layers_name, experts_name = _get_stack_names(position)
            factory = create_factory(Component.LAYERS).with_stack(
                f"{layers_name}.", "layers.{}.", layers=layer_indices
            )
            setattr(self, layers_name, DecoderLayer(factory, spec, hidden_size))
            if isinstance(moe := spec.feed_forward, MoESpec):
                axes = {"layers": layer_indices, "experts": range(moe.expert_count)}
                factory = create_factory(Component.EXPERTS).with_stack(
                    f"{experts_name}.", "layers.{}.mlp.experts.{}.", **axes
                )
                setattr(self, experts_name, Experts(factory, moe, hidden_size))
        factory, is_tied = create_factory(Component.HEAD), config.tie_word_embeddings
        self.norm = RMSNorm(factory, config.final_norm, hidden_size)
        self.lm_head = None if is_tied else Linear(factory, hidden_size, vocab_size)
        self.config, self.finetune = config, finetune
        self.gathers_weights = mesh.shape["fsdp"] > 1

    def __call__(
        self,
        backend: Backend,
        tokens: PackedTokens,
        image_embeddings: Array | None = None,
        caches: Caches | None = None,
        gradient_sums: FlatParams | None = None,
        saves_matmuls: bool = False,
    ) -> DecoderOutput:
        """Returns the final hidden states, and `caches` with the keys and values of `tokens`.

        Without `caches`, the tokens attend to each other. `image_embeddings` is the buffer of
        `models/vision_runner.py`. For `gradient_sums`, see `models/layer_stack.py`.
        """
        x, deepstack = self.embed_tokens.embed_tokens(backend, tokens.token_ids), None
        if image_embeddings is not None:
            embeddings = gather_unique(image_embeddings, np.s_[:, tokens.image_indices])
            x = jnp.where(tokens.image_indices[:, None] == PADDING_INDEX, x, embeddings[0])
            deepstack = embeddings[1:]

        is_decode = tokens.attention_passes[-1].tile_size == 1
        is_unrolled = backend.unrolls_layers and is_decode
        is_unrolled |= bool(gradient_sums) and self.unrolls_gradient_pass(backend)
        frozen, layer_functions = lax.stop_gradient(self), []
        for position, spec in enumerate(self.config.layer_pattern):
            context = spec.mixer.build_context(
                backend, tokens.positions, tokens.slot_mapping, tokens.attention_passes
            )
            run = functools.partial(
                frozen._run_layer, backend, tokens, deepstack, position, context
            )
            layer_functions.append(run if caches else apply_remat(run, saves_matmuls, is_unrolled))

        def run_pattern(index: Array, carry: ScanCarry, length: int | None = None) -> ScanCarry:
            for run_layer in layer_functions[:length]:
                carry = run_layer(carry, index)
            return carry

        repeat_count, remainder = divmod(self.config.layer_count, len(layer_functions))
        addend = None
        if (is_decode or is_unrolled) and deepstack is None:
            addend = backend.precision.to_compute_dtype(jnp.zeros_like(x))
        carry = ScanCarry(x, addend, caches, gradient_sums or {})
        carry = lax.fori_loop(0, repeat_count, run_pattern, carry, unroll=is_unrolled)
        carry = run_pattern(jnp.int32(repeat_count), carry, remainder)
        hidden_states, _ = self.norm(backend, carry.residual, carry.addend)
        return DecoderOutput(hidden_states, carry.caches, carry.gradient_sums)

    def _run_layer(
        self,
        backend: Backend,
        tokens: PackedTokens,
        deepstack: Array | None,
        position: int,
        context: AttentionContext,
        carry: ScanCarry,
        index: Array,
    ) -> ScanCarry:
        """Runs layer `index` of the stack for entry `position` of the layer pattern."""
        (x, addend, caches, sums), (layers_name, experts_name) = carry, _get_stack_names(position)
        layer_index = index * len(self.config.layer_pattern) + position
        enter_layer(layer_index, tokens.attention_passes[-1], len(x), has_cache=bool(caches))
        stack, experts = getattr(self, layers_name), getattr(self, experts_name, None)
        layer, sums = slice_layer(f"{layers_name}.", stack, sums, index)
        if caches:
            layer = reference_stacked_weights(backend, layer, stack, index, len(x))
        elif backend.matmul.fuses_in_training:
            layer = fuse_layer(layer)
        with jax.named_scope("attention"):
            normed, x = layer.input_layernorm(backend, x, addend)
            capture_activation("input_layernorm", normed)
            cache = caches and caches[position]
            output, cache = layer.self_attn(backend, normed, context, cache, index)
            caches = caches and (*caches[:position], cache, *caches[position + 1 :])
            output = all_gather_activation(backend, output, x.shape[-1])
        with jax.named_scope("mlp"):
            normed, x = layer.post_attention_layernorm(backend, x, output)
            capture_activation("post_attention_layernorm", normed)
            if experts:
                routing = layer.mlp(backend, normed, tokens.slot_mapping != PADDING_INDEX)
                output, sums = experts(backend, normed, routing, index, sums)
            else:
                output = layer.mlp(backend, normed)
            output = all_gather_activation(backend, output, x.shape[-1])
        if addend is not None:
            return ScanCarry(x, backend.precision.to_compute_dtype(output), caches, sums)
        x += output
        if deepstack is not None and len(deepstack):
            level = deepstack.at[layer_index].get(mode="clip")
            x += jnp.where(layer_index < len(deepstack), level, 0)
        return ScanCarry(x, None, caches, sums)

    def unrolls_gradient_pass(self, backend: Backend) -> bool:
        """Unrolling saves a copy of each activation, and overlaps weight gathers with matmuls.

        It multiplies the compilation time, most of all with the many kernels of LoRA and experts.
        """
        if not backend.unrolls_layers or self.finetune.lora_rank:
            return False
        is_dense = not any(isinstance(s.feed_forward, MoESpec) for s in self.config.layer_pattern)
        is_narrow = self.config.hidden_size <= _MAX_UNROLLED_HIDDEN_SIZE
        return is_dense and (is_narrow or self.gathers_weights)

    def create_caches(self, backend: Backend, slot_count: int) -> Caches:
        stacks = self.config.list_stacks()
        return tuple(spec.mixer.create_cache(backend, len(i), slot_count) for spec, i in stacks)

    def get_trainable_params(self, component: Component = Component.ALL) -> FlatParams:
        return filter_params(self, lambda info: info.is_trainable and info.component in component)

    def gather_head(self, backend: Backend) -> Array:
        """Returns the LM head for `vocabulary_shard`. A loop over chunks gathers it only once."""
        return (self.lm_head or self.embed_tokens).gather_weight(backend)

    @property
    def vocabulary_shard(self) -> VocabularyShard:
        size = self.embed_tokens.local_output_size
        return VocabularyShard(size, "tensor" if size < self.config.vocab_size else None)


def _get_stack_names(position: int) -> tuple[str, str]:
    suffix = f"_{position}" if position else ""
    return f"layers{suffix}", f"experts{suffix}"
