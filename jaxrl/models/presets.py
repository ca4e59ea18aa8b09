"""The configs of published models, for memory estimates and parity checks without a network."""

from typing import Any

import transformers

MIN_PIXELS = 256 * 256
_TEXT_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
_VISION_FIELDS = ("depth", "hidden_size", "intermediate_size", "deepstack_visual_indexes")
_SMALL_VISION, _LARGE_VISION = (24, 1024, 4096, [5, 11, 17]), (27, 1152, 4304, [8, 16, 24])


def _describe_text(model_type: str, *sizes: Any, **fields: Any) -> dict[str, Any]:
    return dict(
        zip(_TEXT_FIELDS, sizes, strict=True), model_type=model_type, eos_token_id=None, **fields
    )


def _describe_qwen3_vl(vision_sizes: tuple[Any, ...], *sizes: Any) -> dict[str, Any]:
    text = _describe_text("qwen3_vl_text", *sizes)
    vision = dict(
        zip(_VISION_FIELDS, vision_sizes, strict=True), out_hidden_size=text["hidden_size"]
    )
    tying = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return {"model_type": "qwen3_vl", "text_config": text, "vision_config": vision} | tying


# fmt: off
MODEL_PRESETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct":
        _describe_text("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "Qwen/Qwen2.5-0.5B-Instruct": _describe_text("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True),
    "Qwen/Qwen2.5-3B-Instruct": _describe_text("qwen2", 36, 2048, 11008, 16, 2, 128, 151936, True),
    "Qwen/Qwen2.5-7B-Instruct": _describe_text("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "Qwen/Qwen2.5-32B-Instruct":
        _describe_text("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, False),
    "Qwen/Qwen3-0.6B": _describe_text("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "Qwen/Qwen3-8B": _describe_text("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "Qwen/Qwen3-30B-A3B": _describe_text(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "Qwen/Qwen3-VL-2B-Instruct":
        _describe_qwen3_vl(_SMALL_VISION, 28, 2048, 6144, 16, 8, 128, 151936, True),
    "Qwen/Qwen3-VL-4B-Instruct":
        _describe_qwen3_vl(_SMALL_VISION, 36, 2560, 9728, 32, 8, 128, 151936, True),
    "Qwen/Qwen3-VL-8B-Instruct":
        _describe_qwen3_vl(_LARGE_VISION, 36, 4096, 12288, 32, 8, 128, 151936, False),
}
# fmt: on


def build_config(name: str) -> Any:
    return transformers.AutoConfig.for_model(**MODEL_PRESETS[name])
