"""Writes a model without weights: `python -m benchmarks.random_model WORKLOAD DIRECTORY`."""

import sys
from typing import Any

import tokenizers
import transformers

from benchmarks.workloads import WORKLOADS, Workload
from jaxrl.models import presets, tiny


def build_small_vision_model() -> tuple[Any, ...]:
    """Returns a Qwen3-VL with SmolLM2's decoder sizes, and a vision encoder of 12 blocks."""
    tokenizer = tiny.build_tokenizer(has_vision=True)
    config = tiny.build_config(tokenizer, has_vision=True)
    text = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    config.text_config.update(text | {"num_attention_heads": 9, "num_key_value_heads": 3})
    config.text_config.vocab_size = len(tokenizer)
    vision = {"depth": 12, "hidden_size": 384, "intermediate_size": 1536, "num_heads": 6}
    config.vision_config.update(vision | {"out_hidden_size": 576, "patch_size": 16})
    return tokenizer, config, transformers.Qwen2VLImageProcessorPil(patch_size=16)


def build_published_shape(name: str, layer_count: int) -> tuple[Any, ...]:
    """Returns a preset's config, and a byte-level tokenizer padded to its vocabulary size."""
    config = presets.build_config(name)
    text_config, has_vision = config.get_text_config(), "vision_config" in config.sub_configs
    tokenizer = tiny.build_tokenizer(has_vision)
    words = {f"w{index}": index for index in range(len(tokenizer), text_config.vocab_size)}
    tokenizer.backend_tokenizer.model = tokenizers.models.BPE(tokenizer.get_vocab() | words, [])
    text_config.eos_token_id = tokenizer.eos_token_id
    if layer_count:
        text_config.num_hidden_layers = layer_count
        if getattr(text_config, "layer_types", None):
            text_config.layer_types = text_config.layer_types[:layer_count]
    if not has_vision:
        return tokenizer, config
    byte_level_config = tiny.build_config(tokenizer, has_vision)
    for field in ("vision_start_token_id", "image_token_id", "vision_end_token_id"):
        setattr(config, field, getattr(byte_level_config, field))
    return tokenizer, config, transformers.Qwen2VLImageProcessorPil(patch_size=16)


def write_model(workload: Workload, output_directory: str) -> None:
    if workload.preset:
        parts = build_published_shape(workload.preset, workload.layer_count)
    else:
        parts = build_small_vision_model()
    parts[0].pad_token = "<|im_start|>"
    for part in parts:
        part.save_pretrained(output_directory)


if __name__ == "__main__":
    write_model(WORKLOADS[sys.argv[1]], sys.argv[2])
