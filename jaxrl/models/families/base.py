"""The `ModelFamily` interface, and config readers for decoders in the style of Llama."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.errors import UsageError
from jaxrl.layers.attention import AttentionSpec
from jaxrl.layers.mlp import MLPSpec
from jaxrl.layers.moe import MoESpec
from jaxrl.layers.norms import NormSpec
from jaxrl.layers.rope import ROPE_TYPES, RopeSpec
from jaxrl.models.config import LayerSpec, ModelConfig

# Config options that change the computation, with the values that are implemented.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "quantization_config": (),
    "use_mrope": (False,),
    "mrope_interleaved": (True,),
    "rope_interleaved": (False,),
    "rope_type": ROPE_TYPES,
    "partial_rotary_factor": (1,),
    "dual_chunk_attention_config": (),
    "is_causal": (True,),
}


def add_model_prefix(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"


@dataclasses.dataclass(frozen=True)
class ModelFamily:
    model_type: str  # as in config.json
    class_name: str  # transformers' model class
    # Converts a transformers config, and raises `UsageError` for an unsupported option.
    read_config: Callable[[Any], ModelConfig]
    # Maps a name such as `layers.3.mlp.up_proj.weight` to the checkpoint's, for load and export.
    get_tensor_name: Callable[[str], str] = add_model_prefix
    # Config attributes that transformers 4 reads, but version 5 saves under another name.
    legacy_config_keys: tuple[str, ...] = ()


def validate_options(options: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Rejects an option that is set to a value which `supported` does not list."""
    for name, values in supported.items():
        if options.get(name) is not None and options[name] not in values:
            raise UsageError(
                f"model.name: its config sets {name}={options[name]!r}, which is not implemented."
            )


def read_attention(config: Any, is_multimodal: bool = False, **options: Any) -> AttentionSpec:
    """Reads the heads and RoPE of a text config. `options` are further fields of the result."""
    head_count, kv_head_count = config.num_attention_heads, config.num_key_value_heads
    if head_count % kv_head_count:
        raise UsageError(
            f"model.name: num_key_value_heads={kv_head_count} does not divide "
            f"num_attention_heads={head_count}."
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // head_count
    rope = RopeSpec.from_parameters(config.rope_parameters, head_dim, is_multimodal)
    return AttentionSpec(head_count, kv_head_count, head_dim, rope, **options)


def read_decoder(
    config: Any, mixer: AttentionSpec, *feed_forwards: MLPSpec | MoESpec
) -> ModelConfig:
    """Reads a full-attention decoder whose layers cycle through `feed_forwards`."""
    text = config.get_text_config()
    options = config.to_dict() | text.to_dict() | text.rope_parameters
    validate_options(options, _SUPPORTED_VALUES)
    # Qwen configs have a sliding window that no layer uses, unless `layer_types` says so.
    if set(options.get("layer_types") or ["unknown"]) != {"full_attention"}:
        no_window = {"use_sliding_window": (False,), "sliding_window": (), "layer_types": ()}
        validate_options(options, no_window)
    norm = NormSpec(text.rms_norm_eps)
    return ModelConfig(
        model_type=config.model_type,
        layer_count=text.num_hidden_layers,
        layer_pattern=tuple(LayerSpec(mixer, each, norm) for each in feed_forwards),
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        final_norm=norm,
        tie_word_embeddings=config.tie_word_embeddings,
    )
