"""The changes that a resume rejects. The jobs take no training steps."""

import shutil
from pathlib import Path

import pytest
import yaml

import jaxrl
from jaxrl.run import history, resume
from tests.support.helpers import write_model
from tests.support.runs import JOB_ROWS, RUN_DIR, make_scaled_reward, open_run, run_job

ACCEPT_CHANGES = {"accept_changes": True}


def read_files():
    return {file: file.read_bytes() for file in RUN_DIR.rglob("*") if file.is_file()}


def test_resume_rejects_directory_of_different_run_without_changing_it():
    run_job([1.0])
    expected_files = read_files()
    for options, message in [
        ({"overrides": {"seed": 1}}, "its seed is 0, not 1"),
        ({"rows": JOB_ROWS * 2}, "training data differs"),
        ({"reward": "digit_share"}, "reward differs"),
        ({"overrides": {"run_dir": "run/run.json"}}, "is a file"),
        ({"overrides": {"branch_from": "run@best"}}, "needs a new run_dir"),
    ]:
        with pytest.raises(jaxrl.UsageError, match=message):
            open_run(**options)
    assert read_files() == expected_files

    (RUN_DIR / "run.json").write_text('{"format": 3}')
    with pytest.raises(jaxrl.UsageError, match="newer jaxrl"):
        open_run()
    (RUN_DIR / "run.json").unlink()
    with pytest.raises(jaxrl.UsageError, match="no jaxrl run"):
        open_run()


def test_resume_rejects_changed_reward_code_until_accepted_once():
    run_job([1.0], reward=make_scaled_reward(1))
    with pytest.raises(jaxrl.UsageError, match=r"reward code .*accept_changes.*branch_from=.*run"):
        open_run(reward=make_scaled_reward(2))
    run_job([], reward=make_scaled_reward(2), overrides=ACCEPT_CHANGES)
    assert open_run(recipe="run/config.yaml", reward=make_scaled_reward(2))[0].manifest
    with pytest.raises(jaxrl.UsageError, match="reward code"):
        open_run(recipe="run/config.yaml", reward=make_scaled_reward(3))


def test_resume_rejects_only_columns_that_are_read():
    run_job([1.0])
    [row] = JOB_ROWS
    assert open_run(rows=[row | {"note": "edited"}])[0].manifest
    for edit, message in [({"limit": 1}, "column limit"), ({"answer": "2"}, "training data")]:
        with pytest.raises(jaxrl.UsageError, match=f"{message} differs.*accept_changes"):
            open_run(rows=[row | edit])
        assert open_run(ACCEPT_CHANGES, rows=[row | edit])[0].manifest
    with pytest.raises(jaxrl.UsageError, match="training data differs"):
        open_run(ACCEPT_CHANGES, rows=[row | {"prompt": "b"}])


def test_resume_rejects_edited_config_file():
    run_job([1.0])
    config = yaml.safe_load((RUN_DIR / "config.yaml").read_text())
    config["seed"], config["optim"]["learning_rate"], config["steps"] = 7, 0.5, 99
    (RUN_DIR / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(jaxrl.UsageError, match=r"seed is 0, not 7; .*rate is 0.003, not 0.5"):
        open_run(ACCEPT_CHANGES, recipe="run/config.yaml")
    recorded = history.load_run_config(RUN_DIR)
    assert (recorded.seed, recorded.steps) == (0, 99)


def test_resume_rejects_changed_local_model():
    write_model(Path("model"), "qwen3")
    overrides = {"model.name": "model", "algo.kl_coef": 0.1}
    run_job([1.0], overrides=overrides)
    resume.validate_model(RUN_DIR, open_run(overrides)[1])

    template = Path("model/chat_template.jinja")
    template.write_text("Be brief. " + template.read_text())
    with pytest.raises(jaxrl.UsageError, match="changed in its chat template"):
        resume.validate_model(RUN_DIR, open_run(overrides)[1])
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(jaxrl.UsageError, match="KL reference weights"):
        open_run(overrides)


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/1", "metrics.jsonl"])
def test_resume_changes_nothing_when_results_were_moved(name):
    run_job([1.0])
    shutil.move(RUN_DIR / name, "moved")
    expected_files = read_files()
    with pytest.raises(jaxrl.UsageError, match="Restore"):
        run_job([2.0])
    assert read_files() == expected_files
