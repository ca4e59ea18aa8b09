"""Sharding, checkpoints and exports of runs with experts, a vision encoder or adapters."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from jaxrl import UsageError, export
from jaxrl.backends.devices import detect_device
from jaxrl.distributed.mesh import create_mesh
from jaxrl.layers.params import flatten_params
from jaxrl.models.export import export_model
from jaxrl.models.pretrained import PretrainedModel
from tests.support.abstract_plan import build_plan
from tests.support.helpers import make_config, make_trainer, save_tensors, to_bytes, write_model
from tests.support.models import get_family_settings

pytestmark = pytest.mark.usefixtures("single_bucket")


def load_tensors(directory):
    return safetensors.numpy.load_file(f"{directory}/model.safetensors")


def load_sharded_model(family):
    config = make_config(get_family_settings(family)[0] | {"mesh.fsdp": 4, "mesh.tensor": 2})
    pretrained, mesh = PretrainedModel.from_name("model"), create_mesh(config.mesh)
    plan = build_plan(config, pretrained, 192, detect_device(mesh), mesh)
    return pretrained, plan.load_policy(None).model


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_moe"])
def test_export_equals_source_checkpoint_before_training(family):
    export_model(*load_sharded_model(family), "export", "float32")
    np.testing.assert_equal(load_tensors("export"), load_tensors("model"))


def test_experts_are_sharded_over_fsdp_and_tensor_axes():
    _, model = load_sharded_model("qwen3_moe")
    assert {w.addressable_shards[0].data.shape[1] for w in jax.tree.leaves(model.experts)} == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3_vl", {"model.train_tower": False}), ("qwen3_moe", {}), ("lora", {})],
)
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(family, overrides):
    settings, rows = get_family_settings(family)

    def train_to_step(run_dir, step):
        run_settings = {"run_dir": run_dir, "steps": step, "algo.kl_coef": 0.1}
        (trainer := make_trainer(settings | overrides | run_settings, train_data=rows)).fit()
        return to_bytes(trainer.learner.state)

    assert train_to_step("resumed", 1) != train_to_step("resumed", 2) == train_to_step("single", 2)


@pytest.mark.slow
def test_lora_shares_its_base_with_the_reference_and_checkpoints_only_adapters():
    settings = get_family_settings("lora")[0] | {"algo.kl_coef": 0.1}
    trainer = make_trainer(settings | {"steps": 1})
    weights = flatten_params(trainer.learner.policy.model)
    reference = flatten_params(trainer.learner.reference)
    assert all(weight is weights[name] for name, weight in reference.items())
    assert weights["layers.mlp.up_proj.weight"].dtype.itemsize == 2

    trainer.fit()
    with ocp.CheckpointManager(Path("runs/tiny/checkpoints").absolute()) as manager:
        stored = manager.restore(1, args=ocp.args.PyTreeRestore())
    assert stored["weights"].keys() == stored["mu"].keys() == {n for n in weights if "lora" in n}

    trainer.export("direct")
    shutil.move("model", "moved")
    export.main(["runs/tiny", "merged", "--base=moved"])
    np.testing.assert_equal(load_tensors("merged"), load_tensors("direct"))
    export.main(["runs/tiny", "adapter", "--adapter", "--base=moved"])
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 8

    write_model(Path("model"), "llama")
    save_tensors(Path("model"), {name: 2 * each for name, each in load_tensors("model").items()})
    with pytest.raises(UsageError, match="differ from those that the adapters"):
        make_trainer(settings | {"steps": 2})
    with pytest.raises(UsageError, match=r"has model\.lora_rank=8"):
        make_trainer({"model.name": "moved", "branch_from": "runs/tiny", "run_dir": "other"})
    with pytest.raises(UsageError, match="no adapters"):
        make_trainer({"run_dir": "other"}).export("none", adapter=True)
