"""Log-probs, gradients and exports of each family, compared with transformers and PEFT."""

from pathlib import Path

import peft
import pytest
import safetensors.numpy
import torch
import transformers

from jaxrl.backends.devices import Device
from tests.support.helpers import BF16, SMOLLM, make_trainer
from tests.support.models import get_family_settings
from tests.support.reference import (
    LINEAR_ROPE,
    NO_SPARE_IDS,
    NO_SPARE_TINY_IDS,
    RAW_GRADIENT_SETTINGS,
    assert_same_gradient,
    assert_same_logprobs,
    build_surrogate_loss,
    compute_reference_logprobs,
    load_reference_model,
    write_shared_model,
)
from tests.support.tool_user import ROWS as TOOL_ROWS
from tests.support.tool_user import roll

pytestmark = pytest.mark.usefixtures("single_bucket")
unoptimized = pytest.mark.usefixtures("unoptimized_programs")
slow = pytest.mark.slow

FULL_MESH = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
KL_COEF = 0.5
# Unoptimized decode steps are slow on a mesh. The cases on one device cross a page boundary.
SHORT_COMPLETIONS = {"rollout.max_new_tokens": 6}


@pytest.fixture
def portable_backend_if_slow(request):
    """Each family's default case covers the backend that the batch-invariance check selects."""
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("portable_backend")


def make_family_trainer(family, settings, **options):
    """Writes a random model to `model/`, and returns a float32 trainer of it."""
    family_settings, rows = get_family_settings(family, **options)
    return make_trainer(RAW_GRADIENT_SETTINGS | family_settings | settings, train_data=rows)


def build_loss_with_kl(model, reference, processors, kl_processors):
    def compute_token_losses(episode):
        log_ratio = compute_reference_logprobs(reference, episode, kl_processors).detach()
        log_ratio = log_ratio - compute_reference_logprobs(model, episode, kl_processors)
        kl = log_ratio.exp() - log_ratio - 1
        return build_surrogate_loss(model, processors)(episode) + KL_COEF * kl

    return compute_token_losses


@unoptimized
@pytest.mark.usefixtures("portable_backend_if_slow")
@pytest.mark.parametrize(
    ("family", "options", "settings"),
    [
        pytest.param(
            "llama",
            {"attention_bias": True, "mlp_bias": True},
            SHORT_COMPLETIONS | {"mesh.fsdp": 2, "mesh.tensor": 4},
            marks=slow,
        ),
        pytest.param(
            "qwen2", {"shards": 3, "dtype": BF16}, SHORT_COMPLETIONS | FULL_MESH, marks=slow
        ),
        ("qwen3", {"rope_parameters": LINEAR_ROPE}, {}),
        ("qwen3_moe", {}, SHORT_COMPLETIONS | FULL_MESH),
    ],
)
def test_text_family_matches_transformers_before_and_after_export(family, options, settings):
    trainer = make_family_trainer(family, settings, **options)
    model, episodes = load_reference_model("model"), trainer.rollout()
    for episode in episodes[:3]:  # A skipped group still counts in the denominator.
        episode.advantage = 0.0
    assert_same_logprobs(model, episodes)
    assert_same_gradient(trainer, model, episodes, build_surrogate_loss(model))

    trainer.export("export")
    exported = load_reference_model("export")
    assert_same_logprobs(exported, trainer.rollout())
    is_tied = "lm_head.weight" not in safetensors.numpy.load_file("export/model.safetensors")
    assert is_tied == exported.config.tie_word_embeddings == (family == "qwen2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    assert tokenizer.chat_template == trainer.tokenizer.chat_template


@slow
@unoptimized
def test_gradient_matches_transformers_with_sampling_filters_kl_and_full_remat(monkeypatch):
    without_memory = Device("cpu", memory_bytes=0, device_kinds=("cpu",))
    monkeypatch.setattr("jaxrl.planning.plan.detect_device", lambda _: without_memory)
    rollout = {"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 30, "top_p": 0.9}
    settings = {"rollout": rollout, "algo.kl_coef": KL_COEF, "rollout.slots": 15}
    trainer = make_trainer(write_shared_model(Path("model")) | settings)
    assert not trainer.plan.shapes.learner.saves_matmuls
    assert trainer.update(trainer.rollout())["train/kl"] == 0
    trainer.export("updated")

    model, reference = load_reference_model("updated"), load_reference_model("model")
    temperature = transformers.TemperatureLogitsWarper(0.7)
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        temperature,
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
    ]
    assert_same_logprobs(model, episodes := trainer.rollout(), processors)
    loss = build_loss_with_kl(model, reference, processors, [temperature])
    assert_same_gradient(trainer, model, episodes, loss)


def test_bf16_logprobs_and_gradients_are_close_to_float32():
    """It shares the sampler and the gradient pass of the default trainer."""
    trainer = make_trainer(RAW_GRADIENT_SETTINGS | {"model.dtype": "bfloat16"})
    trainer.export("model")
    model, episodes = load_reference_model("model"), trainer.rollout()
    assert_same_logprobs(model, episodes, NO_SPARE_TINY_IDS, tolerance=0.1)
    loss = build_surrogate_loss(model, NO_SPARE_TINY_IDS)
    assert_same_gradient(trainer, model, episodes, loss, tolerance=0.05)


@slow
@unoptimized
def test_smollm2_logprobs_and_greedy_text_match_transformers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    settings = {"model.name": SMOLLM, "model.dtype": "float32", "rollout.prompts": 1}
    trainer = make_trainer(settings, train_data=[{"prompt": question}])
    model = load_reference_model(SMOLLM)
    assert_same_logprobs(model, trainer.rollout())

    inputs = trainer.tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    assert trainer.generate(question) == trainer.tokenizer.decode(answer, skip_special_tokens=True)


@slow
@unoptimized
def test_gradient_matches_transformers_with_tool_results_between_turns(tool_user):
    settings = tool_user | RAW_GRADIENT_SETTINGS | {"rollout.group_size": 4}  # 16 slots
    trainer = make_trainer(settings, train_data=TOOL_ROWS, tools=[roll])
    model, episodes = load_reference_model(tool_user["model.name"]), trainer.rollout()
    assert max(len(episode.turns) for episode in episodes) > 3
    assert_same_logprobs(model, episodes, NO_SPARE_TINY_IDS)
    loss = build_surrogate_loss(model, NO_SPARE_TINY_IDS)
    assert_same_gradient(trainer, model, episodes, loss, tolerance=1e-3)


@unoptimized
@pytest.mark.usefixtures("portable_backend_if_slow")
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"mesh.fsdp": 2, "mesh.tensor": 2}),
        pytest.param(True, {"model.train_tower": False}, marks=slow),
    ],
)
def test_vision_family_matches_transformers_before_and_after_export(is_tied, settings):
    trainer = make_family_trainer("qwen3_vl", SHORT_COMPLETIONS | settings, tied=is_tied)
    model, episodes = load_reference_model("model"), trainer.rollout()
    model.model.visual.requires_grad_(trainer.config.model.train_tower)
    assert_same_logprobs(model, episodes, NO_SPARE_IDS)
    assert_same_gradient(trainer, model, episodes, build_surrogate_loss(model, NO_SPARE_IDS))

    trainer.export("export")
    exported = load_reference_model("export")
    assert_same_logprobs(exported, trainer.rollout(), NO_SPARE_IDS)
    before, after = (each.model.visual.merger.linear_fc2.weight for each in (model, exported))
    assert torch.equal(before, after) != trainer.config.model.train_tower


@unoptimized
@pytest.mark.usefixtures("portable_backend_if_slow")
@pytest.mark.parametrize(
    "family",
    ["qwen2", *(pytest.param(f, marks=slow) for f in ("qwen3_moe", "qwen3_vl"))],
)
def test_lora_matches_peft_with_its_base_as_kl_reference(family):
    settings = {"model.lora_rank": 4, "algo.kl_coef": KL_COEF, "mesh.fsdp": 2, "mesh.tensor": 2}
    trainer = make_family_trainer(family, SHORT_COMPLETIONS | settings)
    assert trainer.update(trainer.rollout())["train/kl"] == 0
    trainer.export("merged")
    trainer.export("adapter", adapter=True)

    base, episodes = load_reference_model("model"), trainer.rollout()
    model = peft.PeftModel.from_pretrained(
        load_reference_model("model"), "adapter", is_trainable=True
    )
    processors = NO_SPARE_IDS if family == "qwen3_vl" else []
    for each in (load_reference_model("merged"), model):
        assert_same_logprobs(each, episodes, processors)
    with pytest.raises(AssertionError):
        assert_same_logprobs(base, episodes, processors)
    loss = build_loss_with_kl(model, base, processors, processors)
    assert_same_gradient(trainer, model, episodes, loss)
