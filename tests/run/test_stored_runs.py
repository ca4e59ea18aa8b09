"""Run directories that earlier releases wrote. See tests/fixtures/README.md."""

import hashlib
import json
from pathlib import Path

import pytest

import jaxrl
from jaxrl import evaluate
from jaxrl.run import history
from tests.support.runs import copy_stored_runs, export_weights, get_state_bytes, open_run


@pytest.fixture(autouse=True)
def _copy_fixtures():
    copy_stored_runs("format_1")
    copy_stored_runs("format_2")


# The digests are those of exports by the releases that wrote the runs.
@pytest.mark.parametrize(
    ("arguments", "expected_digest"),
    [
        (["full"], "23acfb790555dfc4"),
        (["lora", "--adapter"], "ad630642519a35b7"),
        (["tools", "--adapter"], "733780bce8effc6b"),
    ],
    ids=["full", "lora", "tools"],
)
def test_export_writes_same_weights_for_stored_run(arguments, expected_digest):
    tensors = export_weights(*arguments)
    digest = hashlib.sha256(b"".join(tensors[name] for name in sorted(tensors)))
    assert digest.hexdigest()[:16] == expected_digest


def test_fingerprints_equal_those_of_format_2_run():
    config = jaxrl.load_config("tools/config.yaml")
    directory, _ = open_run(
        {"run_dir": "tools"},
        "tools/config.yaml",
        reward=config.reward.fn,
        rows=config.data.train,
        eval_rows=config.data.eval,
    )
    assert directory.fingerprints.inputs == directory.manifest["fingerprints"]
    assert directory.fingerprints.evaluation == directory.manifest["evaluation"]["fingerprint"]


@pytest.mark.parametrize(
    "name", ["full", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lora", "tools"))]
)
def test_stored_run_evaluates_branches_and_resumes(name, capsys, request):
    if name != "full":  # That run shares the programs of the `tiny` recipe.
        for fixture in ("single_bucket", "unoptimized_programs", "portable_backend"):
            request.getfixturevalue(fixture)
    directory, config_file = Path(name), f"{name}/config.yaml"
    original_metrics = history.read_metrics(directory)
    original_manifest = (directory / "run.json").read_bytes()
    evaluate.main([f"--config={config_file}", "--step=best"])
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], report["eval/rows"]) == (2, 12)

    overrides = {"steps": 3, "run_dir": "branch", "branch_from": f"{name}@best"}
    branch = jaxrl.Trainer(jaxrl.load_config(config_file, overrides))
    assert (directory / "run.json").read_bytes() == original_manifest
    resumed = jaxrl.Trainer(jaxrl.load_config(config_file, {"steps": 3}))
    assert resumed.step == branch.step == 2
    assert get_state_bytes(resumed) == get_state_bytes(branch)

    resumed.fit()
    metrics, manifest = history.read_metrics(directory), history.read_manifest(directory)
    assert metrics == original_metrics | {3: metrics[3]}
    assert metrics[3]["train/epoch"] == pytest.approx(1.5 * metrics[2]["train/epoch"])
    assert (manifest["format"], manifest["first_ranked_step"]) == (2, 0)
    assert manifest["id"] == json.loads(original_manifest)["id"]
    assert export_weights(name)
