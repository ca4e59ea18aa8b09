"""Which configurations share compiled programs. Nothing here compiles."""

import contextlib

import jax
import pytest

from jaxrl.backends.devices import GIB, Device
from jaxrl.distributed.mesh import create_mesh
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.ops.arithmetic import plain_arithmetic
from tests.support.abstract_plan import build_plan
from tests.support.helpers import make_config

ALL_PROGRAMS = {"sampler", "gradient", "optimizer"}


def build_cpu_plan(settings):
    config = make_config(settings)
    pretrained, mesh = PretrainedModel.from_name(config.model.name), create_mesh(config.mesh)
    return build_plan(config, pretrained, 169, Device("cpu", 4 * GIB), mesh)


def get_program_owners(settings):
    plan = build_cpu_plan(settings)
    learner = plan.build_learner(plan.build_policy())
    return {
        "sampler": plan.model_runner,
        "gradient": learner._programs,
        "optimizer": learner._optimizer,
    }


def list_changed_programs(settings, context=contextlib.nullcontext):
    baseline = get_program_owners({})
    with context():
        return {n for n, owner in get_program_owners(settings).items() if owner is not baseline[n]}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, set()),
        ({"seed": 1, "run_dir": "other", "steps": 3, "optim.learning_rate": 0.5}, set()),
        ({"algo.average": "sequence", "algo.advantage": "rloo"}, set()),
        ({"rollout.slots": 2}, {"sampler"}),
        ({"algo.clip_high": 0.5}, {"gradient"}),
        ({"mismatch.max_weight": 7}, {"gradient"}),
        ({"mismatch.tolerance": 0.1}, {"optimizer"}),
        ({"optim.clip_norm": 3}, {"optimizer"}),
        ({"rollout.temperature": 0.5}, {"sampler", "gradient"}),
        ({"rollout.top_k": 5}, {"sampler", "gradient"}),
        ({"model.name": "tiny-vl"}, ALL_PROGRAMS),
        ({"model.dtype": "float32"}, ALL_PROGRAMS),
        ({"model.lora_rank": 4}, ALL_PROGRAMS),
        ({"mesh.tensor": 2}, ALL_PROGRAMS),
    ],
)
def test_programs_are_shared_unless_a_setting_changes_their_trace(settings, expected):
    assert list_changed_programs(settings) == expected


def test_programs_are_not_shared_with_plain_arithmetic():
    assert list_changed_programs({}, plain_arithmetic) == ALL_PROGRAMS


def test_shared_model_runner_accepts_the_abstract_model_of_an_equal_plan():
    first, second = build_cpu_plan({}), build_cpu_plan({})
    assert first.model_runner is second.model_runner
    outputs = second.model_runner.prepare_model(second.spec.abstract_model)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(outputs))
