"""The throughput metrics of an update, compared with counts from the models' dimensions."""

import dataclasses

import pytest

from jaxrl.config.loader import build_config
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run.throughput import count_step_flops
from tests.support.abstract_plan import build_plan
from tests.support.helpers import make_trainer


def test_update_reports_tokens_per_second_and_mfu_of_the_computed_tokens():
    trainer, peak_flops = make_trainer(), 1e12
    assert "time/mfu" not in trainer.update(trainer.rollout())  # A CPU's peak rate is unknown.
    device = trainer.plan.memory.device._replace(peak_flops=peak_flops)
    memory = dataclasses.replace(trainer.plan.memory, device=device)
    trainer.plan = dataclasses.replace(trainer.plan, memory=memory)
    episodes = trainer.rollout()
    for episode in episodes[:3]:  # The first group is then sampled, but not trained on.
        episode.advantage = 0.0
    metrics = trainer.update(episodes)

    def count_tokens(episodes):
        prefix_tokens = sum(episode.prompt_length - 1 for episode in episodes[::3])
        return prefix_tokens + sum(len(episode.logprobs) for episode in episodes)

    # Each of 2 layers has q, k, v, o and three MLP matrices. The LM head has 320 rows.
    weight_count = 64 * (2 * (128 + 64 + 64 + 128 + 3 * 128) + 320)
    flops = 2 * weight_count * (count_tokens(episodes) + 3 * count_tokens(episodes[3:]))
    seconds, sampled_count = metrics["time/step"], sum(len(e.logprobs) for e in episodes)
    assert metrics["time/tokens_per_second"] == pytest.approx(sampled_count / seconds)
    assert metrics["time/mfu"] == pytest.approx(flops / seconds / peak_flops)


@pytest.mark.parametrize(
    ("name", "lora_rank", "weight_count", "pass_count"),
    [
        # The tied embedding counts once, as the LM head.
        ("Qwen/Qwen3-0.6B", 0, 1024 * (28 * (6144 + 3 * 3072) + 151936), 3),
        # The router counts, and 8 of the 128 experts.
        ("Qwen/Qwen3-30B-A3B", 0, 2048 * (48 * (9216 + 128 + 8 * 3 * 768) + 151936), 3),
        # The vision encoder does not count.
        ("Qwen/Qwen3-VL-2B-Instruct", 0, 2048 * (28 * (6144 + 3 * 6144) + 151936), 3),
        # An adapter has rank * (inputs + outputs) weights, and the base has no gradient.
        ("Qwen/Qwen3-0.6B", 8, 1024 * (28 * 15360 + 151936) + 28 * 8 * (15360 + 7 * 1024), 2),
    ],
)
def test_step_flops_count_only_active_decoder_weights(name, lora_rank, weight_count, pass_count):
    config = build_config({"model.lora_rank": lora_rank})
    model = build_plan(config, PretrainedModel.from_preset(name), 16).spec.abstract_model
    expected = (2 * weight_count * 10, 2 * weight_count * pass_count * 7)
    assert count_step_flops(model, sampled_tokens=10, trained_tokens=7) == expected
