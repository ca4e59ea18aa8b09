"""Pruning, corrupt checkpoints and failed saves."""

import contextlib
import logging
import shutil
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest

import jaxrl
from jaxrl import export
from jaxrl.run import checkpoints
from jaxrl.run.checkpoints import Checkpoint, CheckpointWriter, list_checkpoint_steps
from tests.support.helpers import to_bytes
from tests.support.runs import (
    JOB_ROWS,
    RUN_DIR,
    export_weights,
    flip_bit,
    get_state_bytes,
    limit_file_size,
    make_job_config,
    run_job,
    score_length,
)


@pytest.fixture(scope="module")
def original_run(tmp_path_factory, state):
    run_dir = tmp_path_factory.mktemp("run")
    run_job([1.0, 1.0], state, overrides={"run_dir": run_dir})
    return run_dir


@pytest.fixture
def saved_run(original_run):
    """A run directory with `state` as steps 1 and 2."""
    return shutil.copytree(original_run, RUN_DIR.absolute())


@pytest.mark.usefixtures("portable_backend")
def test_resume_and_export_name_intact_step_after_bit_flip(saved_run, state):
    def resume_run():
        options = {"reward": score_length, "train_data": JOB_ROWS, "eval_data": JOB_ROWS}
        return get_state_bytes(jaxrl.Trainer(make_job_config(), **options))

    flip_bit(saved_run / "checkpoints/2")
    message = "checkpoints/2 is corrupt.* Step 1 is intact"
    with pytest.raises(jaxrl.UsageError, match=message):
        export.main(["run", "out"])
    assert not Path("out").exists()
    with pytest.raises(jaxrl.UsageError, match=message):
        resume_run()

    shutil.move(saved_run / "checkpoints/2", "corrupt")
    assert resume_run() == to_bytes(state)


def test_checkpoint_error_names_no_step_when_all_are_corrupt(saved_run):
    flip_bit(saved_run / "checkpoints/1")
    (saved_run / "checkpoints/2/default/_METADATA").write_bytes(b"\xff")
    with pytest.raises(jaxrl.UsageError, match="no other intact checkpoint"):
        Checkpoint(saved_run, 2).load_data_offset()


def test_export_skips_corrupt_optimizer_state_only_with_weights_only(state, monkeypatch):
    compute_checksum = checkpoints._compute_item_checksum
    with monkeypatch.context() as patch:  # Stores wrong checksums for the scalar items.
        patch.setattr(
            checkpoints,
            "_compute_item_checksum",
            lambda item: compute_checksum(item) + (not isinstance(item, dict)),
        )
        run_job([1.0], state)
    with pytest.raises(jaxrl.UsageError, match=r"'count' does not match.*--weights-only"):
        export_weights(RUN_DIR)
    assert export_weights(RUN_DIR, "--weights-only")


@pytest.mark.parametrize("max_bytes", [0, 3000, 20_000])
def test_full_disk_raises_one_error_and_logs_no_traceback(state, max_bytes, caplog):
    with limit_file_size(max_bytes), pytest.raises(jaxrl.TrainingError, match="File too large"):
        run_job([1.0], state)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    run_job([1.0])
    assert [path.name for path in (RUN_DIR / "checkpoints").iterdir()] == ["1"]


def test_writer_prunes_nothing_after_failed_save(saved_run, state):
    writer = CheckpointWriter(saved_run, keep=1)

    def save_until_failure():
        writer.save(3, state, 0, ())
        writer.save(4, state, 0, ())  # Waits for the background write of step 3.

    with limit_file_size(20_000), pytest.raises(jaxrl.TrainingError, match=r"intact: \[1, 2\]"):
        save_until_failure()
    with contextlib.suppress(jaxrl.TrainingError), contextlib.closing(writer):
        writer.save(5, state, 0, ())
    assert list_checkpoint_steps(saved_run)[:2] == [1, 2]


@pytest.mark.parametrize(
    "error",
    [TimeoutError(), jax.errors.JaxRuntimeError("INTERNAL: Barrier failed")],
    ids=["timeout", "barrier"],
)
def test_save_failure_is_transient_when_another_host_dies(state, error, monkeypatch):
    def raise_error(*_args, **_options):
        raise error

    monkeypatch.setattr(ocp.CheckpointManager, "save", raise_error)
    writer = CheckpointWriter(RUN_DIR.absolute(), keep=1)
    with contextlib.closing(writer), pytest.raises(jaxrl.TransientError):
        writer.save(1, state, 0, ())
