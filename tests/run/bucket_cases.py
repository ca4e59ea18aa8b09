"""The tests that test_bucket.py runs against its emulator."""

import json
import os
from pathlib import Path

import pytest

if "JAXRL_TEST_BUCKET" not in os.environ:
    pytest.skip("needs the emulator of test_bucket.py", allow_module_level=True)

import tensorstore
from gcsfs.retry import HttpError

import jaxrl
from jaxrl import evaluate, export
from jaxrl.run import history, storage
from jaxrl.run.checkpoints import list_checkpoint_steps
from tests.support.helpers import to_bytes
from tests.support.runs import (
    JOB_ROWS,
    export_weights,
    flip_bit,
    get_state_bytes,
    make_job_config,
    make_run_trainer,
    open_run,
    read_results,
    run_job,
    score_length,
)


@pytest.fixture(autouse=True)
def _shorten_renewal_interval(monkeypatch):
    monkeypatch.setattr(storage, "_RENEWAL_INTERVAL_SECONDS", 0.1)


def write_as_another_job(url, data):
    """Bypasses gcsfs, and any listing that it has cached."""
    tensorstore.KvStore.open(url).result().write("", data).result()


def read_model_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("model_files/*")}


def test_run_in_bucket_resumes_and_exports_like_local_run(state, monkeypatch):
    url = "gs://runs/team/a"
    directory, overrides = storage.resolve_path(url), {"run_dir": url, "checkpoint.keep": 1}

    def resume_run():
        options = {"reward": score_length, "train_data": JOB_ROWS, "eval_data": JOB_ROWS}
        return jaxrl.Trainer(make_job_config(overrides), **options)

    with storage.lock_directory(directory), pytest.raises(jaxrl.UsageError, match="another job"):
        run_job([], overrides=overrides)
    run_job([1.0, 2.0], state, overrides=overrides)
    assert not (directory / ".lock").exists()
    assert list_checkpoint_steps(directory) == [2]

    # A killed job leaves its lease, later results, and uncommitted checkpoints.
    for name in (".lock", "episodes/000009.jsonl", "checkpoints/3/a", "checkpoints/5/a"):
        write_as_another_job(f"{url}/{name}", b"stale")
    storage.append_to_file(directory / "metrics.jsonl", b'{"step": 3}\n')
    monkeypatch.setattr(storage, "_LEASE_TIMEOUT_SECONDS", 0.5)
    run_job([0.0], state, overrides=overrides)
    resumed = resume_run()
    assert (resumed.step, get_state_bytes(resumed)) == (3, to_bytes(state))
    assert sorted(path.name for path in (directory / "checkpoints").iterdir()) == ["2", "3"]
    assert b'{"step": 3}' in (directory / "superseded/1/metrics.jsonl").read_bytes()
    assert (directory / "superseded/1/episodes/000009.jsonl").read_bytes() == b"stale"
    events = [file.read_bytes() for file in (directory / "tensorboard").iterdir()]
    assert sum(data.count(b"eval/reward") for data in events) == 3
    assert not Path("gs:").exists()

    run_job([1.0, 2.0, 0.0], state)
    assert read_results(url) == read_results("run")
    assert read_model_files(directory) == read_model_files(Path("run"))
    assert export_weights(url, "--step=best") == export_weights("run", "--step=2")
    assert jaxrl.load_config(f"{url}/config.yaml").to_dict() == resumed.config.to_dict()
    with pytest.raises(jaxrl.UsageError, match="its seed is 0, not 1"):
        open_run(overrides | {"seed": 1})

    flip_bit(directory / "checkpoints/3")
    with pytest.raises(jaxrl.UsageError, match=r"checkpoints/3 is corrupt.* Step 2 is intact"):
        resume_run()
    for step in (2, 3):
        (directory / f"checkpoints/{step}/commit_success.txt").unlink()
    with pytest.raises(jaxrl.UsageError, match="its checkpoints are missing"):
        open_run(overrides)


@pytest.mark.long
def test_run_in_bucket_branches_evaluates_and_logs_to_wandb(capsys):
    url = "gs://runs/parent"
    parent = make_run_trainer(url, {"steps": 2, "log.wandb": "project"})
    parent.fit()
    assert list(Path("wandb").glob("offline-run-*/*.wandb"))
    branch = make_run_trainer("branch", {"branch_from": f"{url}@2", "steps": 3})
    assert get_state_bytes(branch) == get_state_bytes(parent)
    branch.fit()
    remote_branch = make_run_trainer("gs://runs/branch", {"branch_from": "branch"})
    assert get_state_bytes(remote_branch) == get_state_bytes(branch)
    capsys.readouterr()
    evaluate.main([f"--config={url}/config.yaml", "--config.data.eval=counting_eval"])
    assert json.loads(capsys.readouterr().out)["step"] == 2

    # A directory that is uploaded from a local disk is the same run.
    staging = storage.StagingDirectory(storage.resolve_path("gs://runs/copy"))
    staging.local_path = Path("branch")
    staging.upload_files()
    uploaded = make_run_trainer("gs://runs/copy", {"branch_from": f"{url}@2"})
    assert get_state_bytes(uploaded) == get_state_bytes(branch)


@pytest.mark.long
def test_job_stops_writing_after_losing_its_lease(monkeypatch):
    monkeypatch.setattr(storage, "_LEASE_TIMEOUT_SECONDS", 0)  # As after a long pause.
    url = "gs://runs/lost"

    def acquire_lease(trainer, is_evaluation):
        if trainer.step == 1 and not is_evaluation:
            write_as_another_job(f"{url}/.lock", b"another")

    with pytest.raises(jaxrl.TrainingError, match="Another job has locked"):
        make_run_trainer(url, on_reward=acquire_lease).fit()
    directory = storage.resolve_path(url)
    assert list(history.read_metrics(directory)) == [0, 1]
    assert list_checkpoint_steps(directory) == [1]
    assert (directory / ".lock").read_bytes() == b"another"


def test_lease_is_kept_when_renewal_response_is_lost(monkeypatch):
    monkeypatch.setattr(storage, "_LEASE_TIMEOUT_SECONDS", 0)
    directory = storage.resolve_path("gs://runs/retried")
    with storage.lock_directory(directory) as validate_lock:
        write_as_another_job(f"{directory}/.lock", (directory / ".lock").read_bytes())
        validate_lock()
    assert not (directory / ".lock").exists()


@pytest.mark.parametrize(
    ("code", "expected_type"), [(503, jaxrl.TransientError), (400, jaxrl.TrainingError)]
)
def test_bucket_error_is_transient_only_for_outage(code, expected_type):
    with (
        pytest.raises(expected_type),
        storage.wrap_io_errors(storage.resolve_path("gs://runs/a"), "Failed"),
    ):
        raise HttpError({"code": code, "message": "failure"})


@pytest.mark.parametrize(
    ("run_dir", "message"),
    [
        ("gs://absent/a", "gs://absent does not exist"),
        ("gs://private/a", "Cannot access gs://private: Forbidden"),
        ("gs://read-only/a", "cannot write to gs://read-only/a"),
        ("gs://runs/other", "no jaxrl run"),
        ("gs://runs/other/metrics.jsonl", "is a file"),
        ("gs://runs/a*", "must be a local path, or gs://"),
        ("s3://runs/a", "must be a local path, or gs://"),
    ],
)
def test_job_rejects_invalid_run_dir(run_dir, message):
    write_as_another_job("gs://runs/other/metrics.jsonl", b"")
    with pytest.raises(jaxrl.UsageError, match=message):
        run_job([], overrides={"run_dir": run_dir})


def test_config_and_export_reject_invalid_url():
    with pytest.raises(jaxrl.UsageError, match="not a YAML file"):
        jaxrl.load_config("gs://runs/none.yaml")
    with pytest.raises(jaxrl.UsageError, match="not a run directory"):
        export.main(["gs://runs/none", "out"])
    with pytest.raises(jaxrl.UsageError, match="not a local"):
        export.main(["gs://runs/none", "gs://runs/out"])
