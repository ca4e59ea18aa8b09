"""Qwen2 and Qwen2.5, Qwen3, and Qwen3-MoE."""

from typing import Any

from jaxrl.errors import UsageError
from jaxrl.layers.attention import AttentionSpec
from jaxrl.layers.mlp import MLPSpec
from jaxrl.layers.moe import MoESpec
from jaxrl.layers.norms import NormSpec
from jaxrl.models.config import ModelConfig
from jaxrl.models.families.base import ModelFamily, read_attention, read_decoder, validate_options


def read_qwen2_config(config: Any) -> ModelConfig:
    attention = read_attention(config, has_qkv_bias=True)
    return read_decoder(config, attention, MLPSpec(config.intermediate_size))


def read_qwen3_attention(config: Any, is_multimodal: bool = False) -> AttentionSpec:
    return read_attention(
        config,
        is_multimodal,
        has_qkv_bias=config.attention_bias,
        has_output_bias=config.attention_bias,
        qk_norm=NormSpec(config.rms_norm_eps),
    )


def read_qwen3_config(config: Any) -> ModelConfig:
    return read_decoder(config, read_qwen3_attention(config), MLPSpec(config.intermediate_size))


def read_qwen3_moe_config(config: Any) -> ModelConfig:
    validate_options(config.to_dict(), {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)})
    expert_count, top_k = config.num_experts, config.num_experts_per_tok
    if not 0 < top_k <= expert_count:
        raise UsageError(
            f"model.name: num_experts_per_tok={top_k} must be from 1 to num_experts={expert_count}."
        )
    experts = MoESpec(config.moe_intermediate_size, expert_count, top_k, config.norm_topk_prob)
    return read_decoder(config, read_qwen3_attention(config), experts)


QWEN2 = ModelFamily("qwen2", "Qwen2ForCausalLM", read_qwen2_config)
QWEN3 = ModelFamily("qwen3", "Qwen3ForCausalLM", read_qwen3_config)
QWEN3_MOE = ModelFamily(
    "qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe_config, legacy_config_keys=("num_experts",)
)
