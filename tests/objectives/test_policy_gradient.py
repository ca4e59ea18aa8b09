"""Each loss against its paper's formula in NumPy, and a few whole-model gradients."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
import torch

from jaxrl import Stop
from jaxrl.config.loader import build_config
from jaxrl.learner.packing import compute_loss_weights
from jaxrl.objectives.base import LossInputs, TrainingExample
from jaxrl.objectives.policy_gradient import PolicyGradientObjective
from tests.support.helpers import ROWS, make_trainer
from tests.support.reference import (
    assert_moment_is_gradient,
    compute_reference_logits,
    compute_reference_logprobs,
    load_reference_model,
    write_shared_model,
)

pytestmark = pytest.mark.usefixtures("single_bucket", "unoptimized_programs")

MAX_NEW_TOKENS = 40
GSPO = {"preset": "gspo", "clip_low": 0.05, "clip_high": 0.06, "minibatches": 2}


class Completion(NamedTuple):
    logprobs: np.ndarray  # float64; the variable of differentiation
    detached: np.ndarray  # a constant copy of `logprobs`
    old_logprobs: np.ndarray
    advantage: float

    @property
    def ratio(self):
        return np.exp(self.logprobs - self.old_logprobs)


def clip_surrogate(ratio, advantage, low=0.2, high=0.2):
    return np.minimum(ratio * advantage, np.clip(ratio, 1 - low, 1 + high) * advantage)


def compute_grpo(batch):
    return np.mean([clip_surrogate(c.ratio, c.advantage).mean() for c in batch])


def compute_dr_grpo(batch):
    return np.mean([clip_surrogate(c.ratio, c.advantage).sum() / MAX_NEW_TOKENS for c in batch])


def compute_rloo(batch):
    """On policy, the ratio has the gradient of the log-prob."""
    return np.mean([c.advantage * np.exp(c.logprobs - c.detached).sum() for c in batch])


def compute_dapo(batch):
    return np.concatenate([clip_surrogate(c.ratio, c.advantage, high=0.28) for c in batch]).mean()


def compute_gspo(batch):
    ratios = np.exp([np.log(c.ratio).mean() for c in batch])
    return clip_surrogate(ratios, np.array([c.advantage for c in batch]), 0.05, 0.06).mean()


def compute_cispo(batch):
    terms = [
        np.clip(np.exp(c.detached - c.old_logprobs), 0, 1.3) * c.advantage * c.logprobs
        for c in batch
    ]
    return np.concatenate(terms).mean()


def differentiate_loss(formula, batch):
    """Returns the gradient of `-formula` for each completion, by central differences."""
    gradients = [np.zeros_like(completion.logprobs) for completion in batch]
    for completion, gradient in zip(batch, gradients, strict=True):
        for index, value in enumerate(completion.detached):
            for sign in (1, -1):
                completion.logprobs[index] = value + sign * 1e-6
                gradient[index] -= sign * formula(batch) / 2e-6
            completion.logprobs[index] = value
    return gradients


def build_objective(algo, max_importance_weight=2.0):
    algo_config = build_config({"algo": algo}).algo
    return PolicyGradientObjective.from_config(algo_config, max_importance_weight)


def build_inputs(logprobs, **fields):
    """By default, one off-policy sequence with an advantage of 1 and a ratio of 1."""
    values = np.float32(logprobs)
    defaults = LossInputs(
        *(values, values, np.zeros_like(values), values, None, np.ones_like(values)),
        sequence_ids=np.zeros(len(values), np.int32),
        loss_mask=np.ones(len(values), bool),
        is_on_policy=np.False_,
    )
    return defaults._replace(**fields)


def evaluate_loss(objective, inputs, weights=1.0, wrt=("logprobs",)):
    """Returns the weighted loss, its metrics, and its gradient for each field in `wrt`."""

    def compute_total(variables):
        losses, metrics = objective.compute_loss(inputs._replace(**variables))
        return (losses * weights).sum(), metrics

    variables = {name: getattr(inputs, name) for name in wrt}
    outputs = jax.jit(jax.value_and_grad(compute_total, has_aux=True))(variables)
    (loss, metrics), gradients = jax.device_get(outputs)
    return loss, metrics, gradients


@pytest.mark.parametrize(
    ("formula", "algo"),
    [
        (compute_grpo, {"preset": "grpo", "average": "sequence"}),
        (compute_dr_grpo, {"preset": "dr_grpo"}),
        (compute_rloo, {"preset": "rloo"}),
        (compute_dapo, {"preset": "dapo"}),
        (compute_gspo, GSPO),
        (compute_cispo, {"preset": "cispo", "clip_high": 0.3}),
    ],
)
def test_preset_loss_and_gradient_match_formula(formula, algo):
    rng, is_on_policy, batch = np.random.default_rng(0), formula is compute_rloo, []
    for length in (lengths := rng.integers(1, MAX_NEW_TOKENS + 1, 15)):
        logprobs = -rng.exponential(2, length)
        old_logprobs = logprobs + rng.normal(0, 0 if is_on_policy else 0.3, length)
        batch.append(Completion(logprobs, logprobs.copy(), old_logprobs, rng.normal()))
    examples = [TrainingExample(np.arange(n + 1), np.arange(n + 1) > 0, 0) for n in lengths]
    aggregation = build_config({"algo": algo}).algo.average
    weights = compute_loss_weights(examples, aggregation, MAX_NEW_TOKENS)

    def pad_targets(values, dtype=np.float32):
        return np.pad(values, (0, 7)).astype(dtype)

    inputs = build_inputs(
        pad_targets(np.concatenate([c.logprobs for c in batch])),
        sampler_logprobs=pad_targets(np.concatenate([c.old_logprobs for c in batch])),
        advantages=pad_targets(np.repeat([c.advantage for c in batch], lengths)),
        sequence_ids=pad_targets(np.repeat(np.arange(len(batch)), lengths), np.int32),
        loss_mask=pad_targets(np.ones(lengths.sum()), bool),
        is_on_policy=np.bool_(is_on_policy),
    )
    token_weights = pad_targets(np.repeat([*weights.values()], lengths))
    loss, metrics, gradients = evaluate_loss(build_objective(algo), inputs, token_weights)
    assert loss == pytest.approx(-formula(batch), abs=1e-5)
    expected = pad_targets(np.concatenate(differentiate_loss(formula, batch)))
    np.testing.assert_allclose(gradients["logprobs"], expected, rtol=1e-4, atol=1e-7)
    assert (0 < metrics["clipped"].mean() < 1) != is_on_policy


@pytest.mark.parametrize(
    ("estimator", "formula", "derivative"),
    [("k2", lambda x: x**2 / 2, lambda x: x), ("low_var_kl", lambda x: np.expm1(x) - x, np.expm1)],
)
def test_kl_and_entropy_terms_use_the_unfiltered_distribution(estimator, formula, derivative):
    unfiltered, reference = np.float32([-1, -2, -3]), np.float32([-1, -0.5, -4])
    inputs = build_inputs(
        [-0.1] * 3,
        unfiltered_logprobs=unfiltered,
        reference_logprobs=reference,
        entropy=np.float32([1, 2, 3]),
        advantages=np.zeros(3, np.float32),
    )
    objective = build_objective({"kl_coef": 0.5, "kl_estimator": estimator, "entropy_coef": 0.3})
    loss, metrics, gradients = evaluate_loss(
        objective, inputs, wrt=("unfiltered_logprobs", "entropy")
    )
    log_ratio = reference - unfiltered
    assert metrics["kl"] == pytest.approx(formula(log_ratio), rel=1e-5)
    assert loss == pytest.approx(0.5 * formula(log_ratio).sum() - 0.3 * 6, rel=1e-5)
    assert gradients["unfiltered_logprobs"] == pytest.approx(-0.5 * derivative(log_ratio), rel=1e-5)
    assert gradients["entropy"] == pytest.approx([-0.3] * 3)


def test_on_policy_mismatch_becomes_truncated_importance_weight():
    sampler_logprobs = np.float32([-2, -1.5, -2.5, -9])
    inputs = build_inputs([-2] * 4, sampler_logprobs=sampler_logprobs, is_on_policy=np.True_)
    _, metrics, gradients = evaluate_loss(build_objective({}, max_importance_weight=2.0), inputs)
    assert -gradients["logprobs"] == pytest.approx([1, np.exp(-0.5), np.exp(0.5), 2], rel=1e-5)
    assert not metrics["clipped"].any()


@pytest.mark.parametrize("weight", [1.0, 0.0])
def test_loss_and_gradient_are_finite_for_extreme_log_ratio(weight):
    other = np.float32([-1, -101])
    inputs = build_inputs(
        [-101, -1], sampler_logprobs=other, reference_logprobs=other, advantages=np.float32(-1)
    )
    objective = build_objective({"kl_coef": 1, "kl_estimator": "low_var_kl"})
    outputs = evaluate_loss(objective, inputs, weight, ("logprobs", "unfiltered_logprobs"))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs))


@pytest.mark.parametrize(
    ("token_count", "replica_count"), [(384, 1), pytest.param(224, 2, marks=pytest.mark.slow)]
)
def test_gspo_gradient_matches_pytorch_if_sequences_span_logits_chunks(token_count, replica_count):
    settings, rng = write_shared_model(Path("model")), np.random.default_rng(0)
    model, episodes = load_reference_model("model"), make_trainer(settings).rollout()
    # The first minibatch has three groups and is on policy. The second gets an older policy.
    for index, episode in enumerate(episodes):
        length = rng.integers(1, len(episode.logprobs) + 1)
        end = episode.prompt_length + length
        episode.tokens, episode.sampled = episode.tokens[:end], episode.sampled[:end]
        offsets = rng.normal(0, 0.3 * (index >= 9), length)
        episode.logprobs = episode.logprobs[:length] + offsets.astype(np.float32)
    plan = make_trainer(settings | {"algo": GSPO, "mesh.data": replica_count}).plan
    shapes = dataclasses.replace(
        plan.shapes.learner, token_buckets=(token_count,), logits_chunk_size=16
    )
    assert max(len(episode.logprobs) for episode in episodes[9:]) > shapes.logits_chunk_size
    plan = dataclasses.replace(plan, shapes=plan.shapes._replace(learner=shapes))
    learner = plan.load_learner(None)
    metrics = learner.update_policy([*map(TrainingExample.from_episode, episodes)], 0.0)

    logprobs = [compute_reference_logprobs(model, episode) for episode in episodes]
    batch = [
        Completion(*(x.detach().double().numpy() for _ in range(2)), e.logprobs, e.advantage)
        for x, e in zip(logprobs, episodes, strict=True)
    ]
    expected_loss = -(compute_gspo(batch[:9]) + compute_gspo(batch[9:])) / 2
    assert metrics["train/loss"] == pytest.approx(expected_loss, abs=1e-4)
    assert 0 < metrics["train/clipped"] < 0.5
    gradients = differentiate_loss(compute_gspo, batch[9:])
    torch.autograd.backward(logprobs[9:], [*map(torch.tensor, gradients)])
    assert_moment_is_gradient(learner, model)


def test_gradient_matches_pytorch_with_k2_entropy_bonus_and_dropped_truncations():
    algo = {"kl_coef": 0.5, "kl_estimator": "k2", "entropy_coef": 0.3, "drop_truncated": True}
    trainer = make_trainer(write_shared_model(Path("model")) | {"algo": algo})
    trainer.update([dataclasses.replace(e, stop=Stop.EOS) for e in trainer.rollout()])
    trainer.export("updated")
    model, reference = load_reference_model("updated"), load_reference_model("model")
    episodes, losses = trainer.rollout(), []
    for index, episode in enumerate(episodes):
        episode.stop = Stop.EOS if index % 2 else Stop.LENGTH
    for episode in episodes[1::2]:
        logprobs = compute_reference_logprobs(model, episode)
        logits = compute_reference_logits(model, episode)
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        kl = (logprobs - compute_reference_logprobs(reference, episode).detach()) ** 2 / 2
        surrogate = episode.advantage * (logprobs - logprobs.detach()).exp()
        losses.append(-surrogate + 0.5 * kl - 0.3 * entropy)
    (loss := torch.cat(losses).mean()).backward()
    assert trainer.update(episodes)["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_moment_is_gradient(trainer.learner, model)

    metrics = trainer.update([dataclasses.replace(e, stop=Stop.LENGTH) for e in trainer.rollout()])
    assert metrics["train/grad_norm"] == 0
    assert np.isfinite(list(metrics.values())).all()


def test_k1_and_overlong_penalties_are_subtracted_from_the_reward():
    algo = {"kl_coef": 0.1, "kl_estimator": "k1", "overlong_share": 0.5, "advantage": "dr_grpo"}
    trainer = make_trainer(write_shared_model(Path("model")) | {"algo": algo, "rollout.top_k": 50})
    assert trainer.update(trainer.rollout())["train/kl"] == 0
    trainer.export("updated")
    model, reference = load_reference_model("updated"), load_reference_model("model")
    episodes = trainer.rollout()
    log_ratios = (
        compute_reference_logprobs(model, e) - compute_reference_logprobs(reference, e)
        for e in episodes
    )
    kl = np.array([log_ratio.sum().item() for log_ratio in log_ratios])
    lengths = np.array([len(episode.logprobs) for episode in episodes])
    returns = [e.reward for e in episodes] - 0.1 * kl - np.maximum(0, lengths - 20) / 20
    returns = returns.reshape(len(ROWS), -1)
    expected = (returns - returns.mean(1, keepdims=True)).ravel()
    assert [episode.advantage for episode in episodes] == pytest.approx(expected, abs=1e-3)
    assert trainer.update(episodes)["train/kl"] == pytest.approx(kl.sum() / lengths.sum(), rel=1e-3)
