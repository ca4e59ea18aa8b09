import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.backends.devices import detect_device
from jaxrl.distributed.mesh import create_mesh
from jaxrl.learner.mismatch import is_bitwise_different
from jaxrl.models.pretrained import PretrainedModel
from tests.support.abstract_plan import build_plan
from tests.support.helpers import make_config, make_trainer, to_bytes, write_model


def test_bitwise_comparison_flags_signed_zero_and_nan():
    trainer, sampler = np.float32([0.0, np.nan, -1]), np.float32([-0.0, np.nan, -1])
    assert is_bitwise_different(trainer, sampler).tolist() == [True, True, False]


def test_nonfinite_gradient_is_skipped_and_stops_the_run_after_three_steps(monkeypatch):
    trainer = make_trainer()
    trainer.update(trainer.rollout())
    before, episodes = to_bytes(trainer.learner.state), trainer.rollout()
    episodes[0].advantage = float("nan")
    assert trainer.update(episodes)["train/skipped"] == 1
    monkeypatch.setattr(trainer, "rollout", lambda: episodes)
    with pytest.raises(jaxrl.TrainingError, match="not finite for 3"):
        trainer.fit()
    assert to_bytes(trainer.learner.state) == before
    assert to_bytes(make_trainer().learner.state) == before  # It was saved before the error.


def test_step_is_not_checkpointed_if_it_fails_between_minibatches(monkeypatch):
    settings = {"algo.minibatches": 2, "steps": 3, "checkpoint.every": 0}
    trainer = make_trainer(settings)
    run_minibatch, call_counter = trainer.learner._run_minibatch, itertools.count(1)

    def fail_on_fourth_call(*arguments):
        if next(call_counter) == 4:
            raise jaxrl.UsageError("a.png has changed")
        return run_minibatch(*arguments)

    monkeypatch.setattr(trainer.learner, "_run_minibatch", fail_on_fourth_call)
    with pytest.raises(jaxrl.UsageError, match="has changed"):
        trainer.fit()
    assert trainer.step == 1
    assert make_trainer(settings).step == 0


def test_episodes_without_reward_are_excluded_from_loss_and_denominator():
    trainer = make_trainer({"optim.learning_rate": 0})
    episodes = trainer.rollout()
    expected = trainer.update(episodes[:3])["train/grad_norm"]
    for episode in episodes[3:]:
        episode.reward = None
    assert trainer.update(episodes)["train/grad_norm"] == expected > 0
    metrics = trainer.update(episodes[3:])
    assert metrics["train/grad_norm"] == 0
    assert [name for name, value in metrics.items() if not np.isfinite(value)] == ["reward/mean"]


def test_update_rejects_malformed_episode_and_empty_batch():
    trainer = make_trainer()
    episode = trainer.rollout()[0]
    with pytest.raises(jaxrl.UsageError, match="malformed"):
        trainer.score([dataclasses.replace(episode, logprobs=episode.logprobs[1:])])
    with pytest.raises(jaxrl.UsageError, match="no episodes"):
        trainer.update([])


@pytest.mark.usefixtures("unoptimized_programs")  # Buffers are assigned before LLVM runs.
def test_gradient_pass_memory_is_below_a_third_of_the_complete_logits():
    vocab_size, token_count = 32768, 8192
    name = write_model(Path("model"), "qwen3", vocab_size=vocab_size)
    config = make_config({"rollout.prompts": 64, "optim.micro_batch_tokens": token_count})
    mesh = create_mesh(config.mesh)
    plan = build_plan(config, PretrainedModel.from_name(name), 192, detect_device(mesh), mesh)
    shapes = dataclasses.replace(plan.shapes.learner, token_buckets=(token_count,))
    plan = dataclasses.replace(plan, shapes=plan.shapes._replace(learner=shapes))
    memory = next(plan.trace_programs()).lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < token_count * vocab_size * 4 / 3
