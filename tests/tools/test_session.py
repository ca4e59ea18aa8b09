"""Tools in worker processes: timeouts, shared state, and recovery after a worker is lost."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import pytest

import jaxrl
from jaxrl import Stop
from jaxrl.workers import executors
from tests.support.tasks import (
    VERL_YAML,
    create_episodes,
    format_call,
    get_tool_results,
    make_tool_task,
    run_scripts,
    run_turns,
)

TIMEOUT_MESSAGE = "Error: TimeoutError: no result within 0.5 s"


VERL_TOOL = """
from jaxrl.verl import BaseTool

class Evaluator(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return str(eval(parameters["x"])), 0, {}
"""


@pytest.fixture(autouse=True)
def _shorten_grace_period_and_restore_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(executors, "GRACE_PERIOD_SECONDS", 0.3)


def make_default_task(tools, row_count=1, timeout=0.5):
    """Uses the default value of `tools.workers`."""
    config = jaxrl.load_config("tiny")
    settings = {"tools.workers": config.tools.workers, "tools.timeout": timeout}
    rows = [{"prompt": "hi", "answer": str(index)} for index in range(row_count)]
    return make_tool_task(tools, settings, rows, reward=lambda: 0)


def run_row_scripts(task, scripts, **options):
    return run_scripts(task, create_episodes(task), scripts, **options)


def test_function_tool_times_out_in_its_process_pool_when_it_holds_the_gil():
    def compute_power(exponent: int) -> int:
        """Computes a nested power."""
        return 9**9**exponent % 10

    task = make_tool_task([compute_power], {"tools.workers": 1, "tools.timeout": 0.5})
    [episode] = run_turns(
        task,
        format_call("compute_power", exponent=10),
        format_call("compute_power", exponent=1),
        "9",
    )
    assert get_tool_results(episode) == [TIMEOUT_MESSAGE, "9"]


def test_function_tool_times_out_alone_by_default_when_it_holds_the_gil():
    def evaluate_code(expression: str) -> int:
        """Evaluates Python."""
        return eval(expression, {"time": time})

    expressions = ["time.sleep(0.2) or 1", "9**9**9", "2 + 1"]
    scripts = [[format_call("evaluate_code", expression=text), "done"] for text in expressions]
    episodes = run_row_scripts(make_default_task([evaluate_code], row_count=3), scripts)
    assert [get_tool_results(episode) for episode in episodes] == [["1"], [TIMEOUT_MESSAGE], ["3"]]


def test_environments_keep_their_state_when_another_episode_holds_the_gil():
    class Accumulator(jaxrl.Environment):
        def start(self, row):
            self.total = random.randrange(10**9) if row["answer"] in "023" else 0
            self.lock = threading.Lock() if row["answer"] in "13" else None  # not picklable

        def add_value(self, expression: str) -> int:
            """Adds a value to the total."""
            self.total += eval(expression)
            return self.total

        def close(self):
            return self.total

    one, hang = (
        format_call("add_value", expression="1"),
        format_call("add_value", expression="9**9**9"),
    )
    scripts = [[one, hang, one, "done"], *[[one, one, one, "done"]] * 3]
    task = make_default_task([Accumulator], row_count=4)
    blocked, replayed, unpickled, unrecoverable = run_row_scripts(
        task, scripts, is_concurrent=False
    )
    first = int(get_tool_results(blocked)[0])
    assert get_tool_results(blocked)[1:] == [TIMEOUT_MESSAGE, str(first + 1)]
    assert (get_tool_results(replayed), replayed.scores) == (["1", "2", "3"], {"environment": 3})
    assert unpickled.scores == {"environment": int(get_tool_results(unpickled)[0]) + 2}
    assert (unrecoverable.stop, unrecoverable.scores) == (Stop.ERROR, {"environment": None})
    assert "different results" in unrecoverable.error


def test_verl_tool_times_out_by_default_and_keeps_its_code_after_an_edit():
    Path("evaluator.py").write_text(VERL_TOOL)
    Path("tools.yaml").write_text(VERL_YAML.format("evaluator.Evaluator", "evaluate_code"))
    task = make_default_task("tools.yaml")
    Path("evaluator.py").write_text("raise SystemExit")
    Path("tools.yaml").unlink()
    script = [
        format_call("evaluate_code", x="9**9**9"),
        format_call("evaluate_code", x="3"),
        "done",
    ]
    assert get_tool_results(run_row_scripts(task, [script])[0]) == [TIMEOUT_MESSAGE, "3"]


def test_notebook_tools_share_their_globals_in_the_worker():
    cell = (
        "import math, os\nnotes = []\n"
        "def write(text: str) -> int:\n 'Stores a value.'\n"
        " notes.append(eval(text)); return os.getpid()\n"
        "async def read() -> list:\n 'Lists the text.'\n return notes"
    )
    exec(cell, notebook := {"__name__": "__main__"})
    task = make_default_task([notebook["write"], notebook["read"]], timeout=30)
    [episode] = run_row_scripts(
        task, [[format_call("write", text="math.isqrt(9)"), format_call("read"), "done"]]
    )
    assert get_tool_results(episode)[0] != str(os.getpid())
    assert get_tool_results(episode)[1] == "[3]"
