"""Small models and trainers. Nothing here needs PyTorch or the network."""

import json
import zlib

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import transformers
from PIL import Image

import jaxrl
from jaxrl.config.loader import read_config
from jaxrl.models import tiny

BF16 = ml_dtypes.bfloat16
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {"num_attention_heads": 6, "num_key_value_heads": 3, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32},
    "qwen3_moe": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
}
# Prompts that end before, on and after a page boundary, and one that spans two prefills.
ROWS = [{"prompt": "x" * length, "answer": str(length)} for length in (1, 14, 15, 40, 150)]
SAMPLING_OPTIONS = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
# Tests that need a reference model use these, to share one gradient pass.
KL_SETTINGS = {"rollout": SAMPLING_OPTIONS, "algo.kl_coef": 0.1}


def mark_long(*values):
    """Returns parameters that only `make test-long` runs."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def write_model(directory, family, *, has_eos_token=True, shards=1, dtype=np.float32, **options):
    """Writes a random checkpoint with transformers' tensor names and shapes."""
    tokenizer = tiny.build_tokenizer()
    if not has_eos_token:
        tokenizer.eos_token = None
    sizes = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160, "vocab_size": 258}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | FAMILIES[family] | options)
    config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)

    save_tensors(directory, _make_random_tensors(_get_decoder_shapes(config), dtype), shards)
    return str(directory)


def write_vision_model(directory, tied=False, text=None, vision=None, min_pixels=256):
    """Writes a random Qwen3-VL checkpoint. By default, its vision `head_dim` is 20."""
    tokenizer = tiny.build_tokenizer(has_vision=True)
    config = tiny.build_config(tokenizer, has_vision=True)
    config.tie_word_embeddings = tied
    config.text_config.update({"vocab_size": 264, "num_hidden_layers": 3} | (text or {}))
    defaults = {"depth": 3, "deepstack_visual_indexes": [0, 1], "hidden_size": 80}
    config.vision_config.update(defaults | (vision or {}))
    config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    size = {"shortest_edge": min_pixels, "longest_edge": 2**24}
    processor = transformers.Qwen2VLImageProcessorPil
    processor(size=size, patch_size=config.vision_config.patch_size).save_pretrained(directory)

    config.text_config.tie_word_embeddings = tied
    shapes = {
        name.replace("model.", "model.language_model."): shape
        for name, shape in _get_decoder_shapes(config.text_config).items()
    }
    save_tensors(directory, _make_random_tensors(shapes | _get_vision_shapes(config.vision_config)))
    return str(directory)


def _make_random_tensors(shapes, dtype=np.float32):
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        std = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.2
        mean = "norm" in name and "bias" not in name
        tensors[name] = (rng.standard_normal(shape, np.float32) * std + mean).astype(dtype)
    return tensors


def save_tensors(directory, tensors, shards=1):
    if shards == 1:
        return safetensors.numpy.save_file(
            tensors, directory / "model.safetensors", {"format": "pt"}
        )
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(part, directory / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def _get_decoder_shapes(config):
    hidden_size, mlp_size, family = config.hidden_size, config.intermediate_size, config.model_type
    head_dim = getattr(config, "head_dim", None) or hidden_size // config.num_attention_heads
    q_size, kv_size = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    has_bias = getattr(config, "attention_bias", False)
    linears = {
        "self_attn.q_proj": (q_size, hidden_size, has_bias or family == "qwen2"),
        "self_attn.k_proj": (kv_size, hidden_size, has_bias or family == "qwen2"),
        "self_attn.v_proj": (kv_size, hidden_size, has_bias or family == "qwen2"),
        "self_attn.o_proj": (hidden_size, q_size, has_bias),
        "mlp.gate_proj": (mlp_size, hidden_size, getattr(config, "mlp_bias", False)),
        "mlp.up_proj": (mlp_size, hidden_size, getattr(config, "mlp_bias", False)),
        "mlp.down_proj": (hidden_size, mlp_size, getattr(config, "mlp_bias", False)),
    }
    norms = {"input_layernorm": hidden_size, "post_attention_layernorm": hidden_size}
    if family == "qwen3_moe":
        mlp_size, dense = config.moe_intermediate_size, linears
        linears = {name: sizes for name, sizes in dense.items() if "attn" in name}
        linears["mlp.gate"] = (config.num_experts, hidden_size, False)
        for expert in range(config.num_experts):
            linears |= {
                f"mlp.experts.{expert}.gate_proj": (mlp_size, hidden_size, False),
                f"mlp.experts.{expert}.up_proj": (mlp_size, hidden_size, False),
                f"mlp.experts.{expert}.down_proj": (hidden_size, mlp_size, False),
            }
    if family.startswith("qwen3"):
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    shapes = {
        "model.embed_tokens.weight": (config.vocab_size, hidden_size),
        "model.norm.weight": (hidden_size,),
    }
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden_size)
    for layer in range(config.num_hidden_layers):
        for name, (outputs, inputs, bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
    return shapes


def _get_vision_shapes(config):
    hidden_size, mlp_size = config.hidden_size, config.intermediate_size
    patch_size = config.patch_size
    weights = {"patch_embed.proj": (hidden_size, 3, 2, patch_size, patch_size)}
    for block in range(config.depth):
        block_shapes = {
            "norm1": (hidden_size,),
            "norm2": (hidden_size,),
            "attn.qkv": (3 * hidden_size, hidden_size),
            "attn.proj": (hidden_size, hidden_size),
            "mlp.linear_fc1": (mlp_size, hidden_size),
            "mlp.linear_fc2": (hidden_size, mlp_size),
        }
        weights |= {f"blocks.{block}.{name}": shape for name, shape in block_shapes.items()}
    levels = [f"deepstack_merger_list.{n}" for n in range(len(config.deepstack_visual_indexes))]
    for merger in ("merger", *levels):
        weights[f"{merger}.norm"] = (hidden_size if merger == "merger" else 4 * hidden_size,)
        weights[f"{merger}.linear_fc1"] = (4 * hidden_size, 4 * hidden_size)
        weights[f"{merger}.linear_fc2"] = (config.out_hidden_size, 4 * hidden_size)
    shapes = {"model.visual.pos_embed.weight": (config.num_position_embeddings, hidden_size)}
    for name, shape in weights.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return shapes


def make_random_image(height, width, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


# Text only, two images, equal texts with different images, and a prompt that spans two prefills.
IMAGE_ROWS = [
    {"prompt": "x" * 14},
    {
        "prompt": "<image>or<image>?",
        "images": [make_random_image(40, 90), make_random_image(70, 20)],
    },
    {"prompt": "<image>what", "images": [make_random_image(32, 48, seed=1)]},
    {"prompt": "<image>what", "images": [make_random_image(32, 48, seed=2)]},
    {"prompt": "look<image>", "images": [make_random_image(150, 240)]},
]


def compute_hash_reward(episode):
    """Returns a pseudorandom reward, so that nearly every group has a gradient."""
    return zlib.crc32(episode.tokens.tobytes()) / 2**32


def make_config(settings=None):
    base = {
        "mesh.fsdp": 1,
        "reward.workers": 0,
        "data.eval": "",
        "data.shuffle": False,
        "data.max_prompt_tokens": 192,
        "rollout.prompts": len(ROWS),
        "rollout.group_size": 3,
        "rollout.max_new_tokens": 40,
        "optim.micro_batch_tokens": 384,
    }
    config = read_config("tiny", base | (settings or {}))
    if np.prod([abs(size) for _, size in config.mesh]) > jax.device_count():
        pytest.skip("needs more devices")
    return config


def make_trainer(settings=None, **keywords):
    defaults = {"reward": compute_hash_reward, "train_data": ROWS}
    return jaxrl.Trainer(make_config(settings), **defaults | keywords)


def get_train_state(trainer):
    return trainer.learner.state


def to_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def episodes_to_bytes(episodes):
    return [(e.row, e.sample, e.tokens.tobytes(), e.logprobs.tobytes(), e.stop) for e in episodes]


def assert_exact_update(trainer, episodes):
    """Asserts that the gradient pass checks every sampled token, and that none differs."""
    for episode in episodes:
        episode.advantage = episode.advantage or 0.5  # so that no group is skipped
    metrics = trainer.update(episodes)
    assert metrics["mismatch/tokens_checked"] == sum(len(e.logprobs) for e in episodes)
    assert metrics["mismatch/tokens_differing"] == metrics["mismatch/max_abs"] == 0
    assert metrics["train/grad_norm"] > 0
    assert metrics["train/skipped"] == 0
    return metrics
