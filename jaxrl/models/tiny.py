"""The built-in models: random weights and a byte vocabulary, so they need no network."""

from typing import Any

import tokenizers
import transformers

VISION_NAME = "tiny-vl"
NAMES = ("tiny", VISION_NAME)
MIN_PIXELS = 16 * 16
_IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_TURN_TOKENS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def build_tokenizer(has_vision: bool = False) -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {symbol: index for index, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_TURN_TOKENS + _IMAGE_TOKENS * has_vision)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_TURN_TOKENS[1], chat_template=_TEMPLATE
    )


def build_config(tokenizer: Any, has_vision: bool = False) -> Any:
    text = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "vocab_size": 320,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not has_vision:
        return transformers.AutoConfig.for_model("qwen3", **text)
    start_id, image_id, end_id = tokenizer.convert_tokens_to_ids(_IMAGE_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    return transformers.AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_heads": 4,
            "patch_size": 8,
            "out_hidden_size": text["hidden_size"],
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0],
        },
        vision_start_token_id=start_id,
        image_token_id=image_id,
        vision_end_token_id=end_id,
    )
