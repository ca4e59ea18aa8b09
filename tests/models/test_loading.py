import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

from jaxrl import UsageError
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import create_mesh
from jaxrl.layers.params import FinetuneConfig
from jaxrl.models.decoder import Decoder
from jaxrl.models.loading import load_weights
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.registry import read_model_config
from tests.support.helpers import save_tensors, write_model
from tests.support.models import DATA, needs_data

MODEL = Path("model")


def build_abstract_model(config, fsdp=1, tensor=1):
    return Decoder(config, create_mesh(MeshConfig(fsdp=fsdp, tensor=tensor)), FinetuneConfig())


def load_model(**axis_sizes):
    pretrained = PretrainedModel.from_name(str(MODEL))
    abstract_model = build_abstract_model(pretrained.model_config, **axis_sizes)
    return load_weights(abstract_model, pretrained.download_weights())


def edit_config(**changes):
    config = json.loads((MODEL / "config.json").read_text())
    config.pop("layer_types", None)
    (MODEL / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": "unknown_type"}, "unknown_type"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "ForSequenceClassification"),
        ({"architectures": ["FSDPQwen2ForTokenClassification"]}, "ForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_config_error_names_the_unsupported_option(changes, name):
    write_model(MODEL, "qwen2")
    edit_config(**changes)
    with pytest.raises(UsageError, match=name):
        PretrainedModel.from_name(str(MODEL))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", np.ones(3, np.float32), "requires floats of shape (96,)"),
        ("model.norm.weight", np.ones(96, np.int8), "is I8"),
        ("model.extra.weight", np.ones(3, np.float32), "not implemented: model.extra.weight"),
        ("lm_head.weight", np.ones((258, 96), np.float32), "sets tie_word_embeddings"),
    ],
)
def test_load_weights_error_names_the_invalid_tensor(name, value, message):
    write_model(MODEL, "qwen2")
    tensors = safetensors.numpy.load_file(MODEL / "model.safetensors") | {name: value}
    save_tensors(MODEL, {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(UsageError, match=re.escape(message)):
        load_model()


def test_pretrained_model_accepts_fsdp_class_name_and_saves_plain_name():
    write_model(MODEL, "qwen2", architectures=["FSDPQwen2ForCausalLM"])
    PretrainedModel.from_name(str(MODEL)).save(Path("out"))
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["Qwen2ForCausalLM"]


def test_load_weights_splits_fused_experts_saved_by_transformers():
    write_model(MODEL, "qwen3_moe")
    expected = load_model()
    tensors = transformers.AutoModelForCausalLM.from_pretrained(MODEL).state_dict()
    tensors = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
    fused_name = "model.layers.0.mlp.experts.gate_up_proj"
    assert tensors[fused_name].shape == (8, 96, 96)
    save_tensors(MODEL, tensors)
    for actual in (load_model(), load_model(fsdp=4, tensor=2)):
        np.testing.assert_equal(*jax.device_get([*map(jax.tree.leaves, (actual, expected))]))

    save_tensors(MODEL, tensors | {fused_name: tensors[fused_name][:, :-2].copy()})
    with pytest.raises(UsageError, match="requires floats of shape"):
        load_model()


def test_load_weights_accepts_tied_head_that_duplicates_the_embedding():
    write_model(MODEL, "qwen2")
    tensors = safetensors.numpy.load_file(MODEL / "model.safetensors")
    save_tensors(MODEL, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()})
    assert load_model().lm_head is None


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("config.json", "no config.json"), ("tok*", "no tokenizer"), ("*-1.safe*", "model-1")],
)
def test_load_error_names_the_missing_file(pattern, message):
    write_model(MODEL, "llama", shards=2)
    for file in MODEL.glob(pattern):
        file.unlink()
    with pytest.raises(UsageError, match=message):
        load_model()


def test_load_error_names_the_missing_directory():
    with pytest.raises(UsageError, match=r"model\.name: \./no/such/model is not a directory"):
        PretrainedModel.from_name("./no/such/model")


@pytest.mark.parametrize(("data", "fsdp"), [(3, -1), (4, 4)])
def test_create_mesh_rejects_sizes_that_do_not_fit_the_devices(data, fsdp):
    with pytest.raises(UsageError, match=r"mesh\.data="):
        create_mesh(MeshConfig(data=data, fsdp=fsdp))


@needs_data
@pytest.mark.parametrize(
    "name",
    ["Llama-3.2-1B-Instruct", "Qwen2.5-0.5B", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-8B"],
)
def test_published_config_has_the_weight_count_and_rope_of_transformers(name):
    import torch

    config = transformers.AutoConfig.from_pretrained(DATA / "models" / name)
    actual = build_abstract_model(read_model_config(config))
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(weight.size for weight in jax.tree.leaves(actual)) == expected.num_parameters()
    [layer], rotary = actual.config.layer_pattern, type(expected.model.rotary_emb)(config)
    np.testing.assert_allclose(layer.mixer.rope.inverse_frequencies, rotary.inv_freq, rtol=1e-5)
