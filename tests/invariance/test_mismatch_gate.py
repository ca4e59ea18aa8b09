"""The mismatch gate rejects an update whose log-probs differ from the sampler's."""

import numpy as np
import pytest

import jaxrl
from tests.support.backends import FULL_MESH, build_split_k_backend, inject_backends
from tests.support.helpers import assert_exact_update, get_train_state, make_trainer, to_bytes


def assert_update_is_rejected(trainer, episodes):
    """Exactly one log-prob differs, and the state is unchanged. Returns the error message."""
    state, step = to_bytes(get_train_state(trainer)), trainer.step
    with pytest.raises(jaxrl.MismatchError, match=r"^1 of ") as raised:
        trainer.update(episodes)
    assert (to_bytes(get_train_state(trainer)), trainer.step) == (state, step)
    return str(raised.value)


def test_gate_rejects_one_flipped_bit_and_reports_its_token():
    trainer = make_trainer()
    trainer.update(trainer.rollout())  # so that the optimizer state is nonzero
    episodes, state = trainer.rollout(), to_bytes(get_train_state(trainer))
    episode = episodes[-2]
    original = episode.logprobs[3]
    episode.logprobs.view(np.int32)[3] ^= 1

    message = assert_update_is_rejected(trainer, episodes)
    for expected in (
        f"row {episode.row}, sample {episode.sample}",
        f"position {episode.prompt_length + 3} ",
        f"sampler {episode.logprobs[3]!s}",
        f"trainer {original!s}",
        "mismatch.tolerance",
    ):
        assert expected in message

    episode.logprobs[3] = original
    assert_exact_update(trainer, episodes)
    assert to_bytes(get_train_state(trainer)) != state
    with pytest.raises(jaxrl.MismatchError, match="before the last update"):
        trainer.update(episodes)


def test_gate_rejects_update_on_all_replicas_when_one_differs():
    trainer = make_trainer(FULL_MESH)
    episodes = trainer.rollout()
    episodes[-1].logprobs.view(np.int32)[-1] ^= 1
    assert_update_is_rejected(trainer, episodes)


def test_gate_checks_step_without_reward_variance():
    trainer = make_trainer(reward=lambda: 1.0)
    episodes = trainer.rollout()
    episodes[0].logprobs[0] = np.nan
    assert "not finite" in assert_update_is_rejected(trainer, episodes)


def test_gate_detects_batch_variant_backend(monkeypatch):
    # Without the batch-invariance check, only the gate can detect it.
    inject_backends(monkeypatch, build_split_k_backend("float32"), is_checked=False)
    trainer = make_trainer({"model.dtype": "float32"})
    with pytest.raises(jaxrl.MismatchError, match=r"model\.kernels=portable"):
        trainer.fit()
    assert trainer.step == 0


def test_gate_accepts_difference_below_tolerance_and_rejects_above():
    trainer = make_trainer({"mismatch.tolerance": 0.1, "optim.learning_rate": 0})
    episodes = trainer.rollout()
    exact_metrics = trainer.update(episodes)
    probabilities = np.exp(np.concatenate([episode.logprobs for episode in episodes]))

    for episode in episodes:
        episode.logprobs -= 0.05
    metrics = trainer.update(episodes)
    differences = probabilities * -np.expm1(-0.05)
    assert metrics["mismatch/tokens_differing"] == len(differences)
    expected = {
        # The importance weight is applied once, not squared.
        "train/grad_norm": exact_metrics["train/grad_norm"] * np.exp(0.05),
        "train/train_rollout_logprob_abs_diff": 0.05,
        "training/rollout_probs_diff_max": differences.max(),
        "training/rollout_probs_diff_mean": differences.mean(),
        "training/rollout_probs_diff_std": differences.std(ddof=1),
        "training/rollout_actor_probs_pearson_corr": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=5e-3)

    for episode in episodes:
        episode.logprobs -= 0.1
    with pytest.raises(jaxrl.MismatchError, match=r"above mismatch\.tolerance"):
        trainer.update(episodes)


def test_gate_checks_later_minibatch_before_first_update_with_check_all():
    trainer = make_trainer({"algo.minibatches": 2, "mismatch.check_all": True})
    episodes = trainer.rollout()
    episodes[-1].logprobs.view(np.int32)[0] ^= 1
    assert_update_is_rejected(trainer, episodes)
