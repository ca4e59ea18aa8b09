"""Memory planning and backend selection. Nothing here compiles a model."""

import os
from unittest import mock

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.backends.base import Backend
from jaxrl.backends.devices import ACCELERATORS, GIB, Device
from jaxrl.backends.invariance import MatmulCase
from jaxrl.backends.registry import list_backends
from jaxrl.backends.xla_matmul import XlaMatmul
from jaxrl.config.loader import build_config
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.planning import backend_selection
from jaxrl.planning.plan import plan_inference
from jaxrl.utils import allocator
from tests.support.abstract_plan import build_plan

H100 = ACCELERATORS["h100"]


class SplitKMatmul(XlaMatmul):
    """Like split-K on a GPU, it sums in a different order if there are few rows."""

    def compute_matmul(self, x, weight, is_transposed=False):
        multiply, half = super().compute_matmul, x.shape[-1] // 2
        if len(x) > 64:
            return multiply(x, weight)
        return multiply(x[:, :half], weight[:, :half]) + multiply(x[:, half:], weight[:, half:])


def plan_qwen3_0_6b(rollout, device=H100):
    pretrained = PretrainedModel.from_preset("Qwen/Qwen3-0.6B")
    return build_plan(build_config({"rollout": rollout}), pretrained, 220, device)


def test_planner_uses_over_256_slots_and_80_percent_of_an_h100():
    plan = plan_qwen3_0_6b({"prompts": 512})
    shapes = plan.shapes.sampler
    assert shapes.max_slots > 256
    assert shapes.slot_buckets[0] <= 64
    assert 0.8 < plan.memory.estimate_rollout(shapes) / (80 * GIB) < 0.9


@settings(max_examples=15)
@given(st.integers(12, 140), st.integers(1, 16), st.integers(256, 8192))
def test_planner_selects_the_most_slots_that_fit(memory_gib, group_size, max_new_tokens):
    sizes = {"prompts": 4096, "group_size": group_size, "max_new_tokens": max_new_tokens}

    def plan_slots(slot_count):
        plan = plan_qwen3_0_6b(sizes | {"slots": slot_count}, Device("gpu", memory_gib * GIB))
        shapes, memory = plan.shapes.sampler, plan.memory
        return shapes.max_slots, memory.estimate_rollout(shapes) <= memory.budget_bytes

    slot_count, fits = plan_slots(0)
    assert fits
    assert slot_count == 2048 or not plan_slots(slot_count + 1)[1]


def test_inference_plan_reserves_no_optimizer_state_or_reference(monkeypatch):
    monkeypatch.setattr("jaxrl.planning.plan.detect_device", lambda _: H100)
    monkeypatch.setattr(backend_selection, "select_backend", lambda candidates, _: candidates[0])
    rollout = {"prompts": 64, "group_size": 1}
    config = build_config({"rollout": rollout, "mesh.fsdp": 1, "algo.kl_coef": 0.1})
    pretrained = PretrainedModel.from_preset("Qwen/Qwen2.5-7B-Instruct")
    plan = plan_inference(config, pretrained, 1024, checkpoint=None)
    assert plan.shapes.sampler.max_slots == 64
    weight_count = sum(weight.size for weight in jax.tree.leaves(plan.spec.abstract_model))
    assert plan.memory.state_bytes == 4 * weight_count


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"XLA_CLIENT_MEM_FRACTION": ".5"}),
    ],
)
def test_memory_fraction_is_set_unless_the_user_set_one(environment, expected):
    with mock.patch.dict(os.environ, environment, clear=True):
        allocator.set_default_memory_fraction()
        assert dict(os.environ) == expected


@pytest.mark.parametrize(
    ("dtype", "previous", "expected"),
    [
        ("bfloat16", None, "hopper"),
        ("bfloat16", "hopper-dot", "hopper-dot"),
        ("float32", "hopper", "untiled"),
    ],
)
def test_auto_starts_at_the_previous_backend_if_the_dtype_has_it(
    dtype, previous, expected, monkeypatch
):
    monkeypatch.setattr(backend_selection, "detect_platform", lambda: "hopper")
    assert backend_selection.list_candidates(dtype, "auto", previous)[0].name == expected


def test_named_backend_raises_if_it_fails_the_invariance_check(monkeypatch):
    portable = list_backends("cpu", "bfloat16")[-1]
    failing = Backend("untiled", SplitKMatmul(portable.precision, 64), portable.attention)
    monkeypatch.setattr(backend_selection, "list_backends", lambda *_: [failing, portable])
    candidates = backend_selection.list_candidates("bfloat16", "untiled", None)
    case = MatmulCase(failing.matmul, 576, ((32, 64), (128, 64)))
    with pytest.raises(jaxrl.UsageError, match=r"model\.kernels=untiled failed .* size 576"):
        backend_selection.select_backend(candidates, lambda _: [case])


@pytest.mark.parametrize(
    ("platform", "error", "is_propagated"),
    [
        ("hopper", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 55GiB"), True),
        ("hopper", ValueError("RESOURCE_EXHAUSTED: Out of memory"), True),
        ("hopper", AttributeError("no attribute 'wgmma'"), True),
        ("gpu", NotImplementedError("XLA's own matmul"), True),
        ("hopper", NotImplementedError("unsupported layout"), False),
        ("tpu", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: memory space vmem"), False),
    ],
)
def test_selection_falls_back_only_if_a_kernel_is_unsupported(platform, error, is_propagated):
    class RaisingCase(MatmulCase):  # Results are cached by case, and this type is new in each test.
        def find_error(self):
            raise error

    first, *_, portable = list_backends(platform, "bfloat16")
    cases = {first: [RaisingCase(first.matmul, 64, ())], portable: []}
    if is_propagated:
        with pytest.raises(type(error)):
            backend_selection.select_backend([first, portable], cases.get)
    else:
        assert backend_selection.select_backend([first, portable], cases.get) is portable
