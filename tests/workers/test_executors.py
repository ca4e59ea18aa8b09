"""Rewards in workers and threads: timeouts, crashes, pinned code, child processes and output."""

import asyncio
import gc
import gzip
import inspect
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import jaxrl
from jaxrl.workers import executors
from tests.support.tasks import (
    REWARD_ROWS,
    compute_rewards,
    make_reward_task,
    score_completions,
)

EDITED_REWARD = """
import os, pinned_early

def score(completion):
    import pinned_late
    if completion == "crash":
        os._exit(1)
    return 1 + pinned_early.VALUE + pinned_late.VALUE
"""


CHILD_REWARD = """
import multiprocessing

def check(queue):
    import pinned_in_child
    queue.put(pinned_in_child.VALUE)

def score(completion):
    context = multiprocessing.get_context(completion or None)
    queue = context.SimpleQueue()
    child = context.Process(target=check if completion else lambda q: check(q), args=(queue,))
    child.start()
    child.join()
    return 0 if queue.empty() else queue.get()
"""


LOGGING_REWARD = """
import gzip, os
plain = open("plain.log", "a")
archive = None

def score(completion):
    global archive
    if completion == "crash":
        os._exit(1)
    print("printed", completion)
    plain.write(completion)
    if completion == "b":
        archive = gzip.open("archive.gz", "wt")
        archive.write("complete")
    return 1
"""


@pytest.fixture(autouse=True)
def _shorten_grace_period_and_restore_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(executors, "GRACE_PERIOD_SECONDS", 0.3)


def test_notebook_reward_runs_on_a_workers_main_thread():
    cell = (
        "import os, signal\ndef score(): signal.signal(signal.SIGALRM, print); return os.getpid()"
    )
    exec(cell, notebook := {"__name__": "__main__"})
    assert os.getpid() not in (rewards := compute_rewards(notebook["score"], workers=2))
    assert None not in rewards


def build_failing_reward(is_async):
    def compute_reward(completion):
        if completion == "hang":
            Path("pid").write_text(str(os.getpid()))
            return 9**9**9**9
        if completion == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1

    async def compute_reward_async(completion):
        await asyncio.sleep(1000 if completion == "wait" else 0)
        return compute_reward(completion)

    return compute_reward_async if is_async else compute_reward


@pytest.mark.parametrize("is_async", [False, True])
def test_hang_or_crash_fails_only_its_own_sample(is_async):
    task = make_reward_task(build_failing_reward(is_async), REWARD_ROWS[:1], workers=2, timeout=0.5)
    rewards, metrics = score_completions(task, ["a", "hang", "b", "wait", "c", "crash", "d"])
    assert rewards == [1, None, 1, None if is_async else 1, 1, None, 1]
    [name] = task.rewards.functions
    assert metrics[f"{name}/timeouts"] == 1 + is_async
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    assert score_completions(task)[0] == [1, 1]


def test_unpicklable_reward_falls_back_to_threads(caplog):
    lock = threading.Lock()
    assert compute_rewards(lambda: lock.locked() + 1, workers=1) == [1] * 4
    assert "cannot be loaded in a worker" in caplog.text


def test_replacement_worker_runs_the_original_code_after_an_edit():
    Path("reward.py").write_text(EDITED_REWARD)
    for name in ("pinned_early.py", "pinned_late.py"):
        Path(name).write_text("VALUE = 10")
    task = make_reward_task("reward.py:score", REWARD_ROWS[:1], workers=1)
    Path("reward.py").write_text("def score(completion): return 100")
    Path("pinned_early.py").unlink()
    Path("pinned_late.py").write_text("VALUE = 1000")
    assert score_completions(task, ["a", "crash", "b"])[0] == [21, None, 21]


@pytest.mark.parametrize(("workers", "methods"), [(1, ["", "spawn"]), (0, ["spawn"])])
def test_reward_file_runs_its_function_in_a_child_process(workers, methods):
    Path("reward.py").write_text(CHILD_REWARD)
    Path("pinned_in_child.py").write_text("VALUE = 1")
    task = make_reward_task("reward.py:score", REWARD_ROWS[:1], workers=workers)
    if workers:
        Path("pinned_in_child.py").write_text("VALUE = 1000")
    assert score_completions(task, methods)[0] == [1] * len(methods)


def fork_and_continue(completion):
    if child_pid := os.fork():
        return 1 + os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    if completion == "raise":
        raise ValueError
    if completion == "exit":
        raise SystemExit(7)
    return 100


@pytest.mark.parametrize("is_async", [False, True])
def test_reward_gets_only_the_parents_result_when_a_forked_child_returns(is_async):
    source = f"{'async ' * is_async}" + inspect.getsource(fork_and_continue)
    Path("reward.py").write_text(f"import os\n{source}")
    task = make_reward_task("reward.py:fork_and_continue", REWARD_ROWS[:1], workers=1)
    assert score_completions(task, ["return", "raise", "exit"])[0] == [1, 2, 8]


def test_worker_output_survives_a_crash_and_a_normal_exit(capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    Path("reward.py").write_text(LOGGING_REWARD)
    task = make_reward_task("reward.py:score", REWARD_ROWS[:1], workers=1)
    assert score_completions(task, ["b", "crash", "a"])[0] == [
        1,
        None,
        1,
    ]  # scored in reverse order
    del task
    gc.collect()
    assert Path("plain.log").read_text() == "ab"
    assert capfd.readouterr().out == "printed a\nprinted b\n"
    assert gzip.decompress(Path("archive.gz").read_bytes()) == b"complete"


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error", [SystemExit(3), KeyboardInterrupt(), UnprintableError()], ids=repr
)
def test_reward_fails_one_sample_for_any_exception(error):
    async def raise_in_coroutine(completion):
        if completion == "0":
            raise error
        return 1

    def raise_in_generator(completions, label):
        if label[0] == "0":
            raise error
        yield from [1, 1]

    assert compute_rewards(raise_in_coroutine) == [None, 1, None, 1]
    assert compute_rewards(raise_in_generator) == [None, None, 1, 1]


def test_rewards_tools_and_workers_do_not_import_jax():
    script = """
import importlib, pkgutil, sys
for package in ("jaxrl.rewards", "jaxrl.tools", "jaxrl.workers"):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
print("jaxrl.tools.loop" in sys.modules, "jax" in sys.modules)
"""
    root = Path(jaxrl.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert output == "True False\n"
