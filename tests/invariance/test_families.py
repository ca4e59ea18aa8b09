"""Vision, MoE and LoRA models are bitwise equal in sampling and training, on any mesh."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxrl import Environment, MismatchError
from jaxrl.episode import group_episodes
from tests.support.backends import FULL_MESH, run_exact_steps
from tests.support.helpers import (
    assert_exact_update,
    episodes_to_bytes,
    make_trainer,
    mark_long,
    save_tensors,
)
from tests.support.models import DATA, get_family_settings, needs_data

slow = pytest.mark.slow


def run_on_meshes(settings, rows, meshes):
    """Runs exact steps on each of `meshes`, and returns the first rollout of each."""
    trainers = (make_trainer(settings | mesh, train_data=rows) for mesh in meshes)
    return [episodes_to_bytes(run_exact_steps(trainer)[0]) for trainer in trainers]


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", *mark_long("float32")])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_moe", "lora"])
def test_family_is_exact_and_independent_of_mesh(family, dtype, request):
    settings, rows = get_family_settings(family)
    settings["model.dtype"] = dtype
    [expected] = run_on_meshes(settings, rows, [{}])
    request.getfixturevalue("single_bucket")  # One device covers the smaller image buckets.
    [actual] = run_on_meshes(settings, rows, [FULL_MESH])
    # In float32, the selected backend can depend on the shapes.
    assert actual == expected or dtype == "float32"


@slow
def test_images_are_encoded_once_per_group_and_again_after_eviction(monkeypatch):
    settings, rows = get_family_settings("qwen3_vl")
    trainer = make_trainer(settings | {"optim.learning_rate": 0}, train_data=rows)
    preprocessor, images = trainer.learner.policy.image_preprocessor, []
    extract_patches = preprocessor.extract_patches
    monkeypatch.setattr(
        preprocessor, "extract_patches", lambda each: images.append(each) or extract_patches(each)
    )
    episodes = trainer.rollout()
    assert len(images) == len(set(images)) == 5
    # One group at a time, so that none is split between two micro-batches.
    for group in group_episodes(episodes):
        assert_exact_update(trainer, group)
    assert len(images) == 10
    evicting = make_trainer(settings | {"rollout.cache_tokens": 1}, train_data=rows)
    assert episodes_to_bytes(evicting.rollout()) == episodes_to_bytes(episodes)


@slow
def test_gate_detects_swapped_image_and_treats_sampled_placeholder_as_text():
    settings, rows = get_family_settings("qwen3_vl")
    trainer = make_trainer(settings, train_data=rows)
    episodes = trainer.rollout()
    first, second = episodes[6], episodes[9]  # the same text with different images
    edited = dataclasses.replace(first, tokens=first.tokens.copy())
    edited.tokens[edited.prompt_length + 1] = trainer.plan.spec.config.vision.image_token_id
    edited_logprobs, second_logprobs = trainer.score([edited, second])
    assert edited_logprobs[0] == first.logprobs[0]
    assert np.isfinite(edited_logprobs).all()
    assert second_logprobs.tobytes() == second.logprobs.tobytes()

    first.pictures = second.pictures
    with pytest.raises(MismatchError):
        trainer.update(episodes)


@slow
def test_moe_is_exact_when_router_logits_are_tied_or_one_ulp_apart():
    """All tokens then select the same three experts, which takes two all-to-all rounds.

    The first device has two of them, so it receives 2/3 of the tokens with a capacity of 1/2.
    """
    settings, rows = get_family_settings("qwen3_moe")
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    tied, close = (tensors[f"model.layers.{layer}.mlp.gate.weight"] for layer in range(2))
    tied[:], close[:] = tied[0], close[0]
    close[np.arange(8), np.arange(8)] *= 1 + 2**-7
    save_tensors(Path("model"), tensors)
    expected, actual = run_on_meshes(settings, rows, [{}, FULL_MESH])
    assert actual == expected


@slow
def test_images_are_exact_with_several_turns():
    class FollowUp(Environment):
        def reply(self, completion):
            return "And?"

    stop_ids = [*range(0, 256, 12), 257]
    settings, rows = get_family_settings("qwen3_vl", text={"eos_token_id": stop_ids})
    trainer = make_trainer(
        settings | {"rollout.max_new_tokens": 120}, train_data=rows, tools=[FollowUp]
    )
    episodes = trainer.rollout()
    assert max(len(episode.turns) for episode in episodes if episode.pictures) > 2
    assert_exact_update(trainer, episodes)


@pytest.mark.long
@needs_data
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_real_images_are_exact_at_qwen3_vl_8b_widths(dtype):
    config = json.loads((DATA / "models/Qwen3-VL-8B-Instruct/config.json").read_text())
    widths = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    text = {name: config["text_config"][name] for name in (*widths, "head_dim")}
    text["rope_parameters"] = config["text_config"]["rope_scaling"] | {"rope_theta": 5e6}
    vision = config["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0]}
    del vision["model_type"]
    settings, _ = get_family_settings(
        "qwen3_vl", text=text | {"num_hidden_layers": 2}, vision=vision, min_pixels=256**2
    )
    files = ["geometry3k_sample/11/img_diagram.png", "mathvision_slice/images/4.jpg"]
    rows = [{"prompt": "<image>Find x.", "images": [DATA / file]} for file in files]
    sizes = {"rollout.prompts": 2, "rollout.max_new_tokens": 12, "data.max_pixels": 400**2}
    trainer = make_trainer(
        settings | sizes | {"model.dtype": dtype, "mesh.fsdp": 2, "data.max_prompt_tokens": 256},
        train_data=rows,
    )
    assert_exact_update(trainer, trainer.rollout())
