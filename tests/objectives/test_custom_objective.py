"""An `Objective` that is defined outside the package: supervised cross-entropy."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from jaxrl import MismatchError
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.objectives.base import LossOutputs, TrainingExample
from jaxrl.planning.plan import plan_run
from tests.support.helpers import make_config, make_trainer, to_bytes
from tests.support.reference import (
    assert_moment_is_gradient,
    load_reference_model,
    write_shared_model,
)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    # Only the host reads it, so both values share the compiled programs.
    skips_groups: bool = dataclasses.field(default=False, compare=False)
    needs_reference = False
    is_sequence_level = False

    def compute_loss(self, inputs):
        return LossOutputs(-inputs.unfiltered_logprobs, {"nll": -inputs.unfiltered_logprobs})

    def has_gradient(self, group):
        return not self.skips_groups


@pytest.mark.usefixtures("single_bucket", "unoptimized_programs")
def test_supervised_objective_matches_pytorch_without_a_sampler():
    config, rng = make_config(write_shared_model(Path("model"))), np.random.default_rng(0)
    plan = plan_run(config, PretrainedModel.from_name("model"), max_prompt_length=169)
    learner, model = plan.load_learner(None, CrossEntropy()), load_reference_model("model")
    examples, losses = [], []
    for group, length in enumerate((2, 33, 150, 300)):
        tokens, loss_mask = rng.integers(258, size=length, dtype=np.int32), rng.random(length) < 0.7
        loss_mask[[0, -1]] = False, True
        examples.append(TrainingExample(tokens, loss_mask, group))
        token_ids = torch.tensor(tokens, dtype=torch.long)
        logits = model(token_ids[None]).logits[0, :-1]
        token_losses = torch.nn.functional.cross_entropy(logits, token_ids[1:], reduction="none")
        losses.append(token_losses[torch.tensor(loss_mask[1:])])
    (loss := torch.cat(losses).mean()).backward()

    metrics = learner.update_policy(examples, learning_rate=1e-3)
    assert [metrics["train/loss"], metrics["train/nll"]] == pytest.approx([loss.item()] * 2, 1e-5)
    assert_moment_is_gradient(learner, model)
    assert not [name for name in metrics if name.startswith("mismatch/")]
    assert learner.update_policy(examples, learning_rate=1e-3)["train/loss"] < loss.item()
    assert "model_runner" not in vars(plan)  # A sampler would have filled this cached property.


@pytest.mark.parametrize("skips_groups", [False, True])
def test_custom_objective_cannot_bypass_mismatch_gate(skips_groups):
    trainer = make_trainer()
    examples = [TrainingExample.from_episode(episode) for episode in trainer.rollout()]
    examples[-1].sampler_logprobs = None  # An unsampled example does not disable the gate.
    learner = trainer.plan.load_learner(None, CrossEntropy(skips_groups))
    assert learner.update_policy(examples, learning_rate=0.0)["mismatch/tokens_differing"] == 0

    before, logprobs = to_bytes(learner.state), examples[1].sampler_logprobs
    logprobs[-1] = np.nextafter(logprobs[-1], np.float32(0))
    with pytest.raises(MismatchError, match=r"(?s)^1 of .* row 0, sample 1"):
        learner.update_policy(examples, learning_rate=1e-3)
    assert to_bytes(learner.state) == before
