"""Exit statuses. The subprocesses do not import JAX, so they start quickly."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from jaxrl import cli
from jaxrl.distributed import signals
from jaxrl.errors import TrainingError, TransientError, UsageError


@pytest.mark.parametrize(
    ("error", "expected_status", "has_traceback"),
    [
        (UsageError("bad setting"), 2, False),
        (TrainingError("mismatch"), 1, False),
        (OSError(errno.ENOSPC, "No space left on device"), 1, False),
        (FileNotFoundError(errno.ENOENT, "No usable temporary directory found"), 1, False),
        (TransientError("503"), 75, False),
        (RuntimeError("device lost"), 70, True),
        (signals.Interrupted(signal.SIGHUP), 129, False),
    ],
)
def test_call_main_maps_error_to_exit_status(error, expected_status, has_traceback, caplog):
    def raise_error(_argv):
        raise error

    assert cli.call_main(raise_error, []) == expected_status
    assert ("Traceback" in caplog.text) == has_traceback


def test_command_exits_with_status_2_and_escapes_control_characters():
    command = [sys.executable, "-m", "jaxrl.train", "--config=tiny", "--config.\x1b[2J=1"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert r"no setting \x1b[2J" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_command_reports_lost_output_when_stdout_is_full():
    program = "from jaxrl import cli; cli.run_command(lambda argv: print('result'))"
    with open("/dev/full", "w") as stdout:
        process = subprocess.run(
            [sys.executable, "-c", program], stdout=stdout, stderr=subprocess.PIPE, text=True
        )
    assert process.returncode == 1
    assert process.stderr.count("\n") == process.stderr.count("No space left") == 1
