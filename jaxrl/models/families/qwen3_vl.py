"""Qwen3-VL: a Qwen3 decoder with M-RoPE, and a vision encoder with DeepStack."""

import dataclasses
import math
from typing import Any

from jaxrl.layers.mlp import MLPSpec
from jaxrl.layers.rope import RopeSpec
from jaxrl.models.config import ModelConfig, VisionConfig
from jaxrl.models.families.base import ModelFamily, add_model_prefix, read_decoder, validate_options
from jaxrl.models.families.qwen import read_qwen3_attention


def read_qwen3_vl_config(config: Any) -> ModelConfig:
    attention = read_qwen3_attention(config.text_config, is_multimodal=True)
    decoder = read_decoder(config, attention, MLPSpec(config.text_config.intermediate_size))
    return dataclasses.replace(decoder, vision=_read_vision_config(config))


def _read_vision_config(config: Any) -> VisionConfig:
    vision = config.vision_config
    layers, head_dim = [*vision.deepstack_visual_indexes], vision.hidden_size // vision.num_heads
    supported = {
        "hidden_act": ("gelu_pytorch_tanh",),
        "in_channels": (3,),
        "out_hidden_size": (config.text_config.hidden_size,),
        "deepstack_visual_indexes": (sorted({*layers} & {*range(vision.depth)}) or None,),
    }
    validate_options(vision.to_dict() | {"deepstack_visual_indexes": layers}, supported)
    return VisionConfig(
        layer_count=vision.depth,
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        head_count=vision.num_heads,
        patch_shape=(vision.in_channels, vision.temporal_patch_size, *[vision.patch_size] * 2),
        merge_size=vision.spatial_merge_size,
        position_grid_size=math.isqrt(vision.num_position_embeddings),
        deepstack_layers=tuple(layers),
        image_token_id=config.image_token_id,
        rope=RopeSpec.from_parameters(vision.rope_parameters, head_dim // 2),
    )


def _get_tensor_name(name: str) -> str:
    is_text = not name.startswith(("visual.", "lm_head."))
    return add_model_prefix(f"language_model.{name}" if is_text else name)


QWEN3_VL = ModelFamily(
    "qwen3_vl", "Qwen3VLForConditionalGeneration", read_qwen3_vl_config, _get_tensor_name
)
