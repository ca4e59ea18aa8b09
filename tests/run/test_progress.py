import errno
import logging
import sys

import pytest

from jaxrl.run.progress import ProgressReporter
from jaxrl.utils.progress_bars import TransientProgressBar


def test_progress_continues_when_terminal_is_closed(monkeypatch):
    attempts = []

    def fail_write(text):
        attempts.append(text)
        raise OSError(errno.EIO, "Input/output error")

    metrics = {"eval/reward": 0.5, "eval/rows": 12, "eval/failed": 11}
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", fail_write)
        ProgressReporter(0, 1).report_step(0, metrics)
    assert "11 samples failed" in attempts[0]


@pytest.mark.parametrize(
    ("is_terminal", "level", "is_shown"),
    [(True, logging.INFO, True), (True, logging.ERROR, False), (False, logging.INFO, False)],
)
def test_progress_bar_follows_terminal_and_log_level(
    is_terminal, level, is_shown, monkeypatch, caplog
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    caplog.set_level(level, "jaxrl")
    with TransientProgressBar(total=1) as bar:
        assert bar.disable != is_shown
