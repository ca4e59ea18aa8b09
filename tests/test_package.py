"""jaxrl as users install it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHONS = os.environ.get("JAXRL_TEST_PYTHONS", sys.executable).split(":")
UV = Path(sys.executable).with_name("uv")


def run_process(*command, **overrides):
    """Returns the output of `command`, which does not inherit the JAX settings of the tests."""
    excluded = ("JAX_", "PYTHONPATH")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(excluded)}
    process = subprocess.run(command, env=environment | overrides, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


def install_package(requirement, python):
    run_process(UV, "venv", "--python", python, "clean")
    run_process(UV, "pip", "install", "--python", "clean/bin/python", requirement)
    assert list(Path("clean").glob("lib/*/site-packages/jaxrl/py.typed"))
    assert not list(Path("clean").glob("lib/*/site-packages/torch"))


def train_tiny_model(run_dir):
    """Returns the entries of the compilation cache after the run."""
    command = ("clean/bin/python", "-m", "jaxrl.train", "--config=tiny", "--config.steps=2")
    environment = {"XDG_CACHE_HOME": os.getcwd(), "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    output = run_process(*command, f"--config.run_dir={run_dir}", **environment)
    assert f"Next: python -m jaxrl.export {run_dir} out/" in output
    return set(Path("jaxrl").glob("*-cache"))


@pytest.mark.package
def test_wheel_install_trains_without_pytorch_and_compiles_once():
    run_process(UV, "build", "--wheel", "--out-dir", "dist", ROOT)
    install_package(*Path("dist").glob("*.whl"), PYTHONS[0])
    cache_entries = train_tiny_model("first")
    assert cache_entries
    assert train_tiny_model("second") == cache_entries


@pytest.mark.package
def test_git_install_trains_without_pytorch(tmp_path):
    # A new repository, so that uncommitted changes are installed too.
    run_process("git", "init", "clone")
    git = ("git", "--git-dir=clone/.git", f"--work-tree={ROOT}")
    run_process(*git, "add", "--all")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run_process(*git, *author, "commit", "-m", "Add all files")
    install_package(f"jaxrl @ git+file://{tmp_path}/clone", PYTHONS[-1])
    assert train_tiny_model("first")


def test_import_is_lazy_and_uses_neither_devices_nor_network():
    script = """
import sys
sys.modules["torch"] = None  # as for users; tensorboardX would take seconds to import it
sys.addaudithook(lambda event, _: event == "socket.connect" and print("connected"))
import jaxrl, jaxrl.cli, jaxrl.utils.progress_bars
jaxrl.load_config("tiny")
assert not {"jax", "jaxrl.run.storage", "gcsfs", "tensorstore"} & sys.modules.keys()
jaxrl.Trainer
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    assert "connected" not in run_process(sys.executable, "-c", script, PYTHONPATH=str(ROOT))
