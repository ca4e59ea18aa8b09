"""For the whole model, cached decoding is bitwise equal to the pass whose gradient is applied."""

import numpy as np
import optax
import pytest

from jaxrl.backends import registry
from jaxrl.backends.xla_matmul import TiledMatmul
from jaxrl.learner import batcher
from jaxrl.planning import shapes
from tests.support.backends import run_exact_steps, sample_lengths
from tests.support.helpers import (
    SAMPLING_OPTIONS,
    SMOLLM,
    assert_exact_update,
    episodes_to_bytes,
    get_train_state,
    make_trainer,
    to_bytes,
)
from tests.support.models import get_family_settings

slow, long = pytest.mark.slow, pytest.mark.long


def get_sampling_settings(*names):
    return {f"rollout.{name}": SAMPLING_OPTIONS[name] for name in names}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3", "bfloat16"),
        pytest.param("llama", "float32", marks=slow),
        pytest.param("qwen2", "bfloat16", marks=long),
        pytest.param("qwen3_moe", "float32", marks=slow),
        pytest.param("qwen3", "float32", marks=long),
        pytest.param("llama", "bfloat16", marks=long),
        pytest.param("qwen2", "float32", marks=long),
        pytest.param("qwen3_moe", "bfloat16", marks=long),
    ],
)
def test_updates_are_exact_at_every_length(family, dtype, monkeypatch):
    if family != "qwen3":  # One family covers the smaller buckets, which are slow to compile.
        monkeypatch.setattr(shapes, "build_bucket_sizes", lambda max_size, *_: (max_size,))
    settings, _ = get_family_settings(family, has_eos_token=False)
    sizes = {"rollout.max_new_tokens": 1000, "rollout.slots": 2}
    trainer = make_trainer(settings | sizes | {"model.dtype": dtype})
    for _ in range(2):
        episodes = sample_lengths(trainer, [1, 50, 300, 1000])
        assert sorted({len(episode.logprobs) for episode in episodes}) == [1, 50, 300, 1000]
        assert_exact_update(trainer, episodes)


# The next tests compile their own programs anyway, so each also checks some sampling options.
@slow
def test_updates_are_exact_with_few_slots_and_large_contraction():
    settings, _ = get_family_settings("qwen3", intermediate_size=3072, hidden_size=256)
    trainer = make_trainer(settings | {"rollout.slots": 4} | get_sampling_settings("temperature"))
    assert_exact_update(trainer, trainer.rollout())


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("tiled-attention", "bfloat16", ["top_p"]),
        ("portable", "bfloat16", ["repetition_penalty"]),
        ("portable", "float32", SAMPLING_OPTIONS),
    ],
)
def test_updates_are_exact_with_fallback_backend(name, dtype, options):
    settings = {"model.kernels": name, "model.dtype": dtype}
    trainer = make_trainer(settings | get_sampling_settings(*options))
    assert isinstance(trainer.plan.spec.backend.attention.matmul, TiledMatmul)
    run_exact_steps(trainer)


@slow
def test_update_is_exact_with_backends_for_opposite_cpu_bf16_support(monkeypatch):
    has_bf16 = registry._has_cpu_bf16_instructions()
    monkeypatch.setattr(registry, "_has_cpu_bf16_instructions", lambda: not has_bf16)
    trainer = make_trainer()
    assert trainer.plan.spec.backend.precision.upcast_operands == has_bf16
    assert_exact_update(trainer, trainer.rollout())


@pytest.mark.parametrize(
    ("algo", "sampling"),
    [
        ({}, SAMPLING_OPTIONS),  # the programs of `KL_SETTINGS`
        ({"preset": "gspo", "kl_estimator": "k2", "entropy_coef": 0.01, "epochs": 2}, {"top_k": 4}),
    ],
    ids=["grpo", "gspo"],
)
def test_first_minibatch_is_exact_with_kl_term_and_sampling_options(algo, sampling):
    settings = {f"rollout.{name}": value for name, value in sampling.items()}
    trainer = make_trainer(settings | {"algo": algo | {"kl_coef": 0.1, "minibatches": 2}})
    for _ in range(3):
        episodes = trainer.rollout()
        metrics = trainer.update(episodes)
        first_minibatch = [episode for episode in episodes if episode.group < 3]
        assert metrics["mismatch/tokens_checked"] == sum(len(e.logprobs) for e in first_minibatch)
        assert metrics["mismatch/tokens_differing"] == metrics["train/skipped"] == 0
        assert 0 < metrics["train/kl"] < np.inf
    update_count = optax.tree.get(get_train_state(trainer).optimizer, "count")
    assert update_count == 3 * 2 * algo.get("epochs", 1)


def test_scores_are_independent_of_batch_order_and_padding(monkeypatch):
    trainer = make_trainer()
    episodes = trainer.rollout()
    expected = to_bytes([episode.logprobs for episode in episodes])
    assert to_bytes(trainer.score(episodes)) == expected
    assert to_bytes([trainer.score([episode])[0] for episode in episodes]) == expected
    order = np.random.default_rng(0).permutation(len(episodes))
    assert to_bytes(trainer.score([episodes[i] for i in order])) == [expected[i] for i in order]

    pack_examples, padding_sizes = batcher.pack_examples, []

    def pack_with_nonzero_padding(*arguments):
        batch, images = pack_examples(*arguments)
        padding = batch.tokens.token_ids[batch.targets.logit_index.max() + 1 :]
        padding[:] = 77
        padding_sizes.append(len(padding))
        return batch, images

    monkeypatch.setattr(batcher, "pack_examples", pack_with_nonzero_padding)
    assert to_bytes(trainer.score(episodes)) == expected
    assert any(padding_sizes)


def test_rollout_uses_no_stale_weights_or_cache_after_update():
    trained = make_trainer({"optim.learning_rate": 0.05})
    first_episodes = trained.rollout()
    trained.update(first_episodes)
    new, untrained = make_trainer(), make_trainer()
    new.learner.policy.model = trained.learner.policy.model
    new.step = untrained.step = trained.step
    assert (
        episodes_to_bytes(trained.rollout())
        == episodes_to_bytes(new.rollout())
        != episodes_to_bytes(untrained.rollout())
    )


def test_update_is_exact_with_one_token_prompt():
    template = {"chat_template": "{{ messages[0].content }}"}
    # With the minimum cache, it shares its programs with a case in test_meshes.py.
    trainer = make_trainer({"data.template_kwargs": template, "rollout.cache_tokens": 1})
    episodes = trainer.rollout()
    assert episodes[0].prompt_length == 1
    assert_exact_update(trainer, episodes)


@slow
def test_updates_are_exact_with_pretrained_smollm2():
    rows = [{"prompt": "Why is the sky blue?"}, {"prompt": "What is 17 + 25?"}]
    settings = {"model.name": SMOLLM, "rollout.prompts": 2, "optim.learning_rate": 1e-5}
    sizes = {"rollout.group_size": 2, "rollout.max_new_tokens": 16, "optim.micro_batch_tokens": 160}
    run_exact_steps(make_trainer(settings | sizes, train_data=rows))
