import jax
import numpy as np
import optax
import pytest

from jaxrl.config.schema import OptimizerConfig
from jaxrl.learner.optimizer import compute_learning_rate
from tests.support.helpers import make_trainer


def copy_lm_head(trainer):
    return np.array(trainer.learner.policy.model.lm_head.weight[...])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_steps": 2}, [0.5, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5]),
        ({"warmup_steps": 1, "schedule": "linear"}, [1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "final_rate_share": 0.2}, [1, 0.8, 0.4]),
    ],
)
def test_learning_rate_follows_warmup_and_schedule(settings, expected):
    config, step_count = OptimizerConfig(learning_rate=1, **settings), len(expected)
    actual = [compute_learning_rate(config, step, step_count) for step in range(step_count)]
    assert actual == pytest.approx(expected)


def test_logged_learning_rate_equals_applied_rate():
    trainer = make_trainer({"steps": 2, "optim.warmup_steps": 2, "optim.learning_rate": 1e-3})
    before = copy_lm_head(trainer)
    assert trainer.update(trainer.rollout())["train/learning_rate"] == 5e-4
    # Adam's first step has the size of the learning rate.
    assert np.abs(copy_lm_head(trainer) - before).max() == pytest.approx(5e-4, rel=1e-3)


def test_master_weights_accumulate_updates_below_bf16_resolution():
    trainer = make_trainer({"optim.learning_rate": 1e-6, "mismatch.tolerance": 1.0})
    before, episodes = copy_lm_head(trainer), trainer.rollout()[:3]
    for _ in range(20):
        trainer.update(episodes)
    assert np.median(np.abs(copy_lm_head(trainer) - before)[:258]) == pytest.approx(2e-5, rel=0.05)


def test_gradient_is_clipped_to_global_norm():
    trainer = make_trainer({"optim.clip_norm": 0.01, "optim.b1": 0})
    assert trainer.update(trainer.rollout())["train/grad_norm"] > 0.1
    moments = jax.tree.leaves(optax.tree.get(trainer.learner.optimizer_state, "mu"))
    assert np.linalg.norm([*map(np.linalg.norm, moments)]) == pytest.approx(0.01)
