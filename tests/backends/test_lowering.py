"""A run's programs lower for accelerators. Without the hardware, they are not compiled."""

import re

import jax
import pytest

from jaxrl.models.pretrained import PretrainedModel
from jaxrl.ops.arithmetic import get_compiler_options
from jaxrl.planning.plan import plan_run
from tests.support.backends import get_backend, inject_backends
from tests.support.helpers import make_config
from tests.support.models import get_family_settings

ATTENTION, MATMUL = {"attention"}, {"fixed_order_matmul"}
ALL_KERNELS = ATTENTION | MATMUL | {"rms_norm", "rope", "swiglu"}
# By a substring of the traced function's name. The first match applies.
PROGRAM_NAMES = {
    "prefill": "prefill",
    "decode": "decode",
    "vision_gradient": "vision gradient",
    "vision": "vision",
    "accumulate": "gradient",
    "apply": "optimizer",
}
long = pytest.mark.long


def lower_programs(settings, backend, platform, monkeypatch):
    """Returns the StableHLO of each program of a step on a 2 x 2 mesh, at its first shape."""
    inject_backends(monkeypatch, backend, is_checked=False)
    dtype = backend.precision.compute_dtype
    config = make_config(settings | {"model.dtype": dtype, "mesh.fsdp": 2, "mesh.tensor": 2})
    pretrained = PretrainedModel.from_name(config.model.name, None).apply_data_settings(config.data)
    texts = {}
    for program in plan_run(config, pretrained, config.data.max_prompt_tokens).trace_programs():
        name = next(name for key, name in PROGRAM_NAMES.items() if key in program.fun_name)
        if name not in texts:
            texts[name] = program.lower(lowering_platforms=(platform,)).as_text()
    return texts


@pytest.mark.parametrize(
    ("platform", "name", "head_dim", "dtype", "forward_kernels"),
    [
        ("tpu", "pallas", 128, "bfloat16", ALL_KERNELS),
        ("tpu", "pallas-attention", 64, "bfloat16", ATTENTION),
        ("cuda", "untiled", 128, "bfloat16", set()),
        pytest.param("tpu", "pallas", 64, "float32", ALL_KERNELS, marks=long),
        pytest.param("tpu", "pallas-dot", 128, "bfloat16", MATMUL, marks=long),
        pytest.param("tpu", "portable", 128, "bfloat16", set(), marks=long),
        pytest.param("cuda", "portable", 64, "float32", set(), marks=long),
    ],
)
def test_programs_lower_with_expected_kernels(
    platform, name, head_dim, dtype, forward_kernels, monkeypatch
):
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": head_dim}
    settings, _ = get_family_settings("qwen3", hidden_size=256, **heads)
    texts = lower_programs(settings, get_backend(name, dtype, platform), platform, monkeypatch)
    sampler_kernels, backward_kernels = forward_kernels, set()
    if forward_kernels >= ATTENTION:
        sampler_kernels = forward_kernels | {"write_cache"}
        backward_kernels = {"attention_query_gradient", "attention_key_gradient"}
    kernels = {key: set(re.findall(r'kernel_name = "(\w+)"', text)) for key, text in texts.items()}
    assert kernels == {
        "prefill": sampler_kernels,
        "decode": sampler_kernels,
        "gradient": forward_kernels | backward_kernels,
        "optimizer": set(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "name"), [("tpu", "pallas"), pytest.param("cuda", "untiled", marks=long)]
)
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_moe", "lora"])
def test_programs_lower_for_each_family(family, platform, name, monkeypatch):
    options = {"vision": {"hidden_size": 144, "num_heads": 2}} if family == "qwen3_vl" else {}
    settings, _ = get_family_settings(family, **options)
    texts = lower_programs(settings, get_backend(name, "bfloat16", platform), platform, monkeypatch)
    assert ("vision gradient" in texts) == (family == "qwen3_vl")
    assert ("all_to_all" in texts["decode"]) == (family == "qwen3_moe")
    assert ("expert_gradient" in texts["gradient"]) == ((family, platform) == ("qwen3_moe", "tpu"))
    del texts["optimizer"]
    assert all(("fixed_order_matmul" in text) == (platform == "tpu") for text in texts.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_moe"])
def test_programs_lower_with_hopper_kernels(family, monkeypatch):
    settings, _ = get_family_settings(family)
    backend = get_backend("hopper", "bfloat16", "hopper")
    texts = lower_programs(settings, backend, "cuda", monkeypatch)
    del texts["optimizer"]
    assert all("mosaic_gpu" in text for text in texts.values())
    # XLA:GPU's deterministic scatter has mishandled dropped updates along a non-leading axis.
    pattern = r"scatter_dims_to_operand_dims = \[(\d)(?!.*unique_indices = true)"
    axes = set(re.findall(pattern, "".join(texts.values())))
    assert axes == ({"0"} if family == "qwen3_vl" else set())


def test_xla_accepts_gpu_compiler_options(monkeypatch):
    # XLA has one table of options for all platforms, and rejects a name that is not in it.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        options = get_compiler_options()
    assert options["xla_gpu_experimental_force_split_k"] == 1
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(lambda x: x + 2, compiler_options={"xla_gpu_no_such_option": 1})(1)
