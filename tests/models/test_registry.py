"""A family that is registered from outside the package, with a pattern of different layers."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxrl import UsageError
from jaxrl.layers.mlp import MLPSpec
from jaxrl.layers.moe import MoESpec
from jaxrl.models import registry
from jaxrl.models.families.base import ModelFamily, read_decoder
from jaxrl.models.families.qwen import read_qwen3_attention
from jaxrl.models.pretrained import PretrainedModel
from tests.support.helpers import make_trainer, save_tensors, write_model
from tests.support.reference import (
    RAW_GRADIENT_SETTINGS,
    assert_same_gradient,
    assert_same_logprobs,
    build_surrogate_loss,
    load_reference_model,
)


def read_alternating_config(config):
    top_k = config.num_experts_per_tok
    moe = MoESpec(config.moe_intermediate_size, config.num_experts, top_k, config.norm_topk_prob)
    mlp = MLPSpec(config.intermediate_size)
    return read_decoder(config, read_qwen3_attention(config), mlp, moe)


def load_tensors(directory):
    return safetensors.numpy.load_file(f"{directory}/model.safetensors")


def write_alternating_model(directory):
    """Writes a Qwen3-MoE with dense layers 0 and 2, and unnormalized routing weights in layer 1."""
    options = {"num_hidden_layers": 3, "decoder_sparse_step": 2, "norm_topk_prob": False}
    write_model(directory, "qwen3_moe", **options)
    sparse = load_tensors(directory)
    dense = load_tensors(write_model(Path("dense"), "qwen3", num_hidden_layers=3))
    prefixes = ("model.layers.0.mlp.", "model.layers.2.mlp.")
    tensors = {name: each for name, each in sparse.items() if not name.startswith(prefixes)}
    tensors |= {name: each for name, each in dense.items() if name.startswith(prefixes)}
    save_tensors(directory, tensors)


@pytest.mark.slow
def test_registered_family_matches_transformers_with_layer_pattern_and_remainder(monkeypatch):
    write_alternating_model(Path("model"))
    with pytest.raises(UsageError, match="decoder_sparse_step=2"):
        PretrainedModel.from_name("model")
    family = ModelFamily("qwen3_moe", "Qwen3MoeForCausalLM", read_alternating_config)
    monkeypatch.setitem(registry.FAMILIES, family.model_type, family)
    trainer = make_trainer(RAW_GRADIENT_SETTINGS | {"model.name": "model"})
    stacks = trainer.plan.spec.config.list_stacks()
    layout = [(type(layer.feed_forward), list(indices)) for layer, indices in stacks]
    assert layout == [(MLPSpec, [0, 2]), (MoESpec, [1])]
    trainer.export("initial")
    np.testing.assert_equal(load_tensors("initial"), load_tensors("model"))

    model, episodes = load_reference_model("model"), trainer.rollout()
    assert_same_logprobs(model, episodes)
    metrics = assert_same_gradient(trainer, model, episodes, build_surrogate_loss(model))
    assert metrics["mismatch/tokens_checked"] == sum(len(e.logprobs) for e in episodes)
    assert metrics["mismatch/tokens_differing"] == 0

    trainer.export("updated")
    assert_same_logprobs(load_reference_model("updated"), episodes := trainer.rollout())
    reloaded = make_trainer(RAW_GRADIENT_SETTINGS | {"model.name": "updated"})
    assert reloaded.update(episodes)["mismatch/tokens_differing"] == 0
