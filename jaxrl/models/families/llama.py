"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from jaxrl.layers.mlp import MLPSpec
from jaxrl.models.config import ModelConfig
from jaxrl.models.families.base import ModelFamily, read_attention, read_decoder


def read_llama_config(config: Any) -> ModelConfig:
    has_bias = config.attention_bias
    attention = read_attention(config, has_qkv_bias=has_bias, has_output_bias=has_bias)
    return read_decoder(config, attention, MLPSpec(config.intermediate_size, config.mlp_bias))


LLAMA = ModelFamily("llama", "LlamaForCausalLM", read_llama_config)
