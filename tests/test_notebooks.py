"""Runs the notebooks in a real kernel, and checks that rerunning a cell frees device memory."""

import gc
import json
import sys
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

from jaxrl.planning.memory import MemoryEstimator
from tests.support.helpers import (
    KL_SETTINGS,
    assert_exact_update,
    get_train_state,
    make_trainer,
    to_bytes,
)

ROOT = Path(__file__).parents[1]
# All notebooks use these shapes, so that they can share compiled programs.
SMALL_SETTINGS = {
    "model.name": "tiny",
    "steps": 2,
    "mesh.fsdp": 1,
    "reward.workers": 0,
    "rollout": {"prompts": 2, "group_size": 2, "max_new_tokens": 24},
    "optim.micro_batch_tokens": 256,  # One bucket size, so one compiled training pass.
}
INTERRUPT_CELL = """
import contextlib, os, signal

def interrupt_once(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        with contextlib.suppress(FileExistsError):
            os.mkdir("interrupted")
            os.kill(os.getpid(), signal.SIGINT)
    return [len(completion) for completion in completions]

config = jaxrl.load_config("quickstart", SETTINGS | {"run_dir": "runs/interrupted", "steps": 3})
trainer = jaxrl.Trainer(config, reward=interrupt_once, train_data=train_rows)
with contextlib.suppress(KeyboardInterrupt):
    trainer.fit()
assert 1 <= trainer.step < 3
trainer.fit()
assert sorted(trainer.metrics) == [1, 2, 3]
"""
ASYNC_TOOL_CELL = """
import asyncio
from tests.support.manual import format_tool_call, get_tool_results, run_scripted_episodes

assert asyncio.get_running_loop()
turns = [format_tool_call("calculator", expression="2 * 3"), "6"]
settings = {"tools.workers": trainer.config.tools.workers}
[episode] = run_scripted_episodes(turns, [calculator], reward="digit_share", settings=settings)
assert get_tool_results(episode) == ["6"]
"""


def count_live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture(scope="module")
def notebook_client(tmp_path_factory):
    """One kernel for all notebooks, since importing JAX and transformers takes seconds."""
    directory = tmp_path_factory.mktemp("notebooks")
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), timeout=600, kernel_name="python3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share/jupyter")))
        patch.setenv("IPYTHONDIR", str(directory))
        patch.setenv("PYTHONPATH", str(ROOT))
        with client.setup_kernel(cwd=directory):
            yield client


def run_notebook(client, name, last_cell, settings=None):
    """Runs notebook `name` and then `last_cell` in an empty namespace. Returns outputs as JSON."""
    client.nb = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    [settings_cell] = [
        cell for cell in client.nb.cells if "settings" in cell.metadata.get("tags", ())
    ]
    settings_cell.source += f" | {SMALL_SETTINGS | (settings or {})!r}"
    new_cell = nbformat.v4.new_code_cell
    client.nb.cells = [new_cell("%reset -f"), *client.nb.cells, new_cell(last_cell)]
    for index, cell in enumerate(client.nb.cells):
        client.execute_cell(cell, index)
    outputs = [output for cell in client.nb.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    return json.dumps(outputs)


@pytest.mark.slow
def test_reward_notebook_trains_and_resumes_after_interrupt(notebook_client):
    outputs = run_notebook(notebook_client, "own_reward", INTERRUPT_CELL)
    assert "step 2/2" in outputs
    assert "<mark" in outputs


@pytest.mark.slow
def test_mismatch_notebook_shows_differences_only_for_plain_arithmetic(notebook_client):
    last_cell = "print(f'mismatch: {plain_differences.any()}, {fixed_order_differences.any()}')"
    outputs = run_notebook(notebook_client, "why_they_drift", last_cell)
    assert "mismatch: True, False" in outputs


@pytest.mark.slow
def test_tool_notebook_runs_async_tool_inside_kernel_event_loop(notebook_client):
    settings = {"data.train": "addition", "data.eval": "", "data.max_prompt_tokens": 1024}
    assert "step 2/2" in run_notebook(notebook_client, "teach_a_tool", ASYNC_TOOL_CELL, settings)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_install_cell_names_required_python_on_older_runtime(path, monkeypatch):
    cell = next(c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        patch.setattr(sys, "version_info", (3, 12))
        with pytest.raises(RuntimeError, match=r"needs Python 3\.14"):
            exec(cell.source.replace("%pip", "# pip"), {})


def test_trainer_defers_loading_when_previous_trainer_leaves_no_memory(monkeypatch):
    monkeypatch.setattr(
        MemoryEstimator, "state_bytes", property(lambda self: 0.6 * self.budget_bytes)
    )
    first = make_trainer({"steps": 1})
    first.fit()
    expected_state = to_bytes(get_train_state(first))
    gc.collect()
    max_live_bytes = count_live_bytes() + sum(map(len, expected_state)) / 2

    second = make_trainer({"steps": 1})
    assert count_live_bytes() < max_live_bytes
    del first
    assert to_bytes(get_train_state(second)) == expected_state
    assert count_live_bytes() < max_live_bytes


def test_trainer_frees_unreachable_trainer_in_reference_cycle():
    def measure_new_trainer():
        trainer = make_trainer(KL_SETTINGS)
        trainer.cycle = trainer  # A traceback or an import can create such a cycle.
        assert_exact_update(trainer, trainer.rollout())
        assert len(trainer.plot().axes[0].lines[0].get_xdata()) == 1
        return count_live_bytes()

    gc.disable()
    try:
        first_bytes, second_bytes = measure_new_trainer(), measure_new_trainer()
    finally:
        gc.enable()
    assert second_bytes <= first_bytes
