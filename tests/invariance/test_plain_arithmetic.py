"""`plain_arithmetic` applies only inside its context, although programs are cached per process."""

import contextlib

import jax
import numpy as np
import pytest

from jaxrl.distributed.mesh import get_programs
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.ops.arithmetic import get_compiler_options, plain_arithmetic, sum_fixed_order
from jaxrl.planning.plan import plan_run
from jaxrl.sampler.sampler import GenerationOptions
from tests.support.backends import get_backend, inject_backends
from tests.support.helpers import make_config

each_order = pytest.mark.parametrize(
    "modes", [(False, True, False), (True, False, True)], ids=["exact first", "plain first"]
)


def enter_mode(is_plain):
    return plain_arithmetic() if is_plain else contextlib.nullcontext()


@each_order
def test_program_cache_separates_modes(modes):
    def build_program():
        options = get_compiler_options()
        return jax.jit(sum_fixed_order, compiler_options=options), options

    x, results = np.random.default_rng(0).standard_normal((8, 4099), np.float32), {}
    for is_plain in modes:
        with enter_mode(is_plain):
            program, options = get_programs(build_program)
            output = np.asarray(program(x)).tobytes()
        assert bool(options) != is_plain
        assert (output == np.asarray(jax.jit(lambda x: x.sum(-1))(x)).tobytes()) == is_plain
        assert results.setdefault(is_plain, program) is program


@each_order
def test_run_plan_traces_programs_in_current_mode(modes, monkeypatch):
    inject_backends(monkeypatch, get_backend("portable", "bfloat16"), is_checked=False)
    # With this `top_k`, no other test or order has put the sampler's programs in the cache.
    config = make_config({"rollout.top_k": 101 + modes[0]})
    pretrained, runners = PretrainedModel.from_name("tiny", None), {}
    for is_plain in modes:
        with enter_mode(is_plain):
            plan = plan_run(config, pretrained, config.data.max_prompt_tokens)
            sampler = plan.build_sampler(plan.build_policy(), GenerationOptions(1, 1.0, (0, 0, 0)))
            texts = [program.lower().as_text() for program in sampler.trace_programs()]
            assert runners.setdefault(is_plain, plan.model_runner) is plan.model_runner
        # `prevent_fma` takes the maximum with the lowest float32.
        assert {"-3.40282347E+38" in text for text in texts} == {not is_plain}
    assert runners[True] is not runners[False]
