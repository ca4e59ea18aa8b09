import json

import jax.numpy as jnp
import pytest
import transformers

from jaxrl import UsageError, check
from jaxrl.config.loader import read_config
from jaxrl.models import presets, vision_runner
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.registry import read_model_config
from jaxrl.ops.arithmetic import apply_rms_norm
from jaxrl.planning import backend_selection, parity, plan
from tests.support.helpers import mark_long
from tests.support.models import DATA, get_family_settings, needs_data

SMALL_SETTINGS = {"check.tokens": 500, "mesh.fsdp": 1, "data.max_prompt_tokens": 150}


def run_check(capsys, settings, *arguments, recipe="tiny"):
    """Returns the JSON report, and asserts that the exit status agrees with it."""
    flags, exit_status = [f"--config.{key}={value}" for key, value in settings.items()], 0
    try:
        check.main([f"--config={recipe}", *flags, *arguments, "--json"])
    except SystemExit as error:
        exit_status = error.code
    report = json.loads(capsys.readouterr().out)
    assert exit_status == (not report["passed"])
    return report


@pytest.mark.slow
def test_check_passes_all_parity_checks_with_tensor_parallelism(capsys):
    report = run_check(capsys, SMALL_SETTINGS | {"mesh.tensor": 2})
    assert list(report["checks"].values()) == ["equal"] * 4
    assert report["passed"]
    assert report["tokens_equal"] >= 500
    assert report["kernels"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", *mark_long("qwen3_moe", "lora")])
def test_check_passes_all_parity_checks_for_each_family(family, capsys):
    report = run_check(capsys, SMALL_SETTINGS | get_family_settings(family)[0])
    assert list(report["checks"].values()) == ["equal"] * 4


@pytest.mark.slow
def test_check_names_an_operation_whose_summation_order_depends_on_the_batch(capsys, monkeypatch):
    def apply_variant_norm(x, scale, epsilon):
        """With few tokens, as in decode, the norm of each head sums in a different order."""
        if x.ndim == 2 or len(x) > 16:
            return apply_rms_norm(x, scale, epsilon)
        return x / jnp.sqrt((x[..., ::-1] ** 2).mean(-1, keepdims=True) + epsilon) * scale

    monkeypatch.setattr("jaxrl.backends.base.apply_rms_norm", apply_variant_norm)
    # No other test has this epsilon, so none reuses the faulty programs.
    settings, _ = get_family_settings("qwen3", num_hidden_layers=1, rms_norm_eps=1.25e-6)
    report = run_check(capsys, SMALL_SETTINGS | settings | {"model.dtype": "float32"})
    *results, whole_model_result = report["checks"].values()
    assert results == ["equal", "equal", "layer 0, q_norm and RoPE"]
    assert "log-probs differ" in whole_model_result


def test_check_detects_image_embeddings_that_depend_on_the_buffer_offset(monkeypatch):
    def drop_first_deepstack_embedding(buffer, indices, values):
        return buffer.at[indices].set(values, mode="drop").at[1, 0].set(0)

    monkeypatch.setattr(vision_runner, "scatter_unique", drop_first_deepstack_embedding)
    monkeypatch.setattr(plan, "get_programs", lambda build, *arguments: build(*arguments))
    for module in (backend_selection, parity):
        monkeypatch.setattr(module, "check_batch_invariance", lambda _: None)
    overrides = {"mesh.fsdp": 1, "data.max_prompt_tokens": 32, "model.kernels": "portable"}
    pretrained = PretrainedModel.from_name("tiny-vl")
    run_plan = plan.plan_run(read_config("colours", overrides), pretrained, 32)
    _, error = next(parity.ParityChecker(run_plan).run_checks())
    assert "image differ at buffer index" in error


def test_check_estimates_memory_for_a_named_slice_without_network(capsys, monkeypatch):
    monkeypatch.delattr(PretrainedModel, "from_name")

    def estimate_memory(name, settings=None):
        report = run_check(capsys, settings or {}, f"--slice={name}", recipe="gsm8k_qwen2_5_7b")
        return report["memory"]

    assert estimate_memory("h100-8")["suggested"]["mesh"] == {"data": 1, "fsdp": 4, "tensor": 2}
    assert estimate_memory("v5e-4")["suggested"] is None
    memory = estimate_memory("v5e-32", {"mesh.tensor": 1})
    assert not memory["fits"]
    assert memory["suggested"]["mesh"]["tensor"] > 1
    with pytest.raises(UsageError, match="like v5e-16"):
        estimate_memory("v9")


@needs_data
@pytest.mark.parametrize(
    "name",
    [
        *["Qwen2.5-3B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-8B", "Qwen3-30B-A3B"],
        *(f"Qwen3-VL-{n}B-Instruct" for n in (2, 4, 8)),
    ],
)
def test_preset_equals_published_config_except_for_rope_frequencies(name):
    published = transformers.AutoConfig.from_pretrained(DATA / "models" / name)
    configs = [presets.build_config(f"Qwen/{name}"), published]
    for config in configs:
        config.get_text_config().rope_parameters["rope_theta"] = 1e4
    assert read_model_config(configs[0]) == read_model_config(configs[1])
