"""Builds jaxrl's config and trainer for a workload."""

import contextlib
import math
from typing import Any
from unittest import mock

import jaxrl
from benchmarks import workloads
from benchmarks.workloads import Workload
from jaxrl.config.loader import build_config
from jaxrl.config.schema import Config
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.sampler.scheduler import Scheduler, SequenceState

PIXELS_PER_IMAGE_TOKEN = 32 * 32


class FixedReplyEnvironment(jaxrl.Environment):
    def reply(self, completion: str) -> str:
        return workloads.REPLY


def build_workload_config(workload: Workload, model_name: str, overrides: dict[str, Any]) -> Config:
    settings = {
        "model.name": model_name,
        "model.lora_rank": workload.lora_rank,
        "model.random_weights": workload.is_random,
        "model.kernels": workload.kernels,
        "mesh.fsdp": workload.device_count,
        "data.shuffle": False,
        "rollout.prompts": workload.prompt_count,
        "rollout.group_size": workload.group_size,
        "rollout.max_new_tokens": workload.max_new_tokens,
        "rollout.max_turns": workload.max_turns,
        "rollout.top_k": workload.top_k,
        "rollout.top_p": workload.top_p,
        "algo.kl_coef": workload.kl_coef,
        "optim.learning_rate": workloads.LEARNING_RATE,
    }
    return build_config(settings, overrides)


def build_trainer(
    workload: Workload, model_name: str, questions: list[str], overrides: dict[str, Any]
) -> jaxrl.Trainer:
    rows = [{"prompt": question} for question in questions]
    if workload.image_size:
        texts = questions if workload.preset else ["What?"] * len(questions)
        images = zip(texts, workload.create_images(len(texts)), strict=True)
        rows = [{"prompt": f"<image>{text}", "image": image} for text, image in images]
    if tools := [FixedReplyEnvironment] * (workload.max_turns > 1):
        pretrained = PretrainedModel.from_name(model_name)
        period_id = pretrained.tokenizer.convert_tokens_to_ids(".")
        PretrainedModel.stop_ids = (*pretrained.stop_ids, period_id)
    config = build_workload_config(workload, model_name, overrides)
    return jaxrl.Trainer(config, reward=workloads.compute_reward, train_data=rows, tools=tools)


def load_pretrained(workload: Workload, model_name: str) -> PretrainedModel:
    if workload.request_lengths:  # A preset has no stop ids, so requests ignore EOS.
        return PretrainedModel.from_preset(workload.preset)
    return PretrainedModel.from_name(model_name)


def get_max_prompt_length(workload: Workload) -> int:
    """Returns the tokens of the longest prompt of a `preset` workload, including its image."""
    image_token_count = math.prod(workload.image_size or [0]) // PIXELS_PER_IMAGE_TOKEN
    return max(workload.list_prompt_lengths(1)) + image_token_count


def limit_new_tokens(workload: Workload) -> contextlib.AbstractContextManager[Any]:
    """Applies `workload.get_token_limit` to each episode."""
    add_group = Scheduler.add_group

    def add_group_with_limits(*arguments: Any) -> list[SequenceState]:
        for sequence in (sequences := add_group(*arguments)):
            index = sequence.episode.group * workload.group_size + sequence.episode.sample
            sequence.max_new_tokens = workload.get_token_limit(index)
        return sequences

    return mock.patch.object(Scheduler, "add_group", add_group_with_limits)
