"""Creates, reads and corrupts run directories."""

import contextlib
import dataclasses
import json
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import jaxrl
from jaxrl import export
from jaxrl.config.loader import read_config
from jaxrl.run import storage
from jaxrl.run.checkpoints import get_latest_step
from jaxrl.run.directory import RunDirectory
from jaxrl.run.fingerprints import Fingerprints
from jaxrl.task import Task
from tests.support.helpers import compute_hash_reward, get_train_state, make_trainer, to_bytes

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN_DIR = Path("run")
JOB_ROWS = [{"prompt": "a", "answer": "1", "limit": 5, "note": "unused"}]
HARDWARE = {"device": "cpu", "kernels": "portable"}


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_results(run_dir):
    """Returns the metrics without timings, and the episode files by name."""
    directory = storage.resolve_path(run_dir)
    metrics = [
        {name: value for name, value in json.loads(line).items() if not name.startswith("time/")}
        for line in (directory / "metrics.jsonl").read_text().splitlines()
    ]
    return metrics, {file.name: file.read_text() for file in directory.glob("episodes/*")}


def get_state_bytes(trainer):
    return to_bytes(get_train_state(trainer))


def export_weights(run_dir, *arguments):
    """Runs the export command, and returns the bytes of each tensor by name."""
    with tempfile.TemporaryDirectory() as output_directory:
        export.main([str(run_dir), output_directory, *arguments])
        [file] = Path(output_directory).glob("*.safetensors")
        return {name: array.tobytes() for name, array in safetensors.numpy.load_file(file).items()}


def make_run_trainer(run_dir, settings=None, on_reward=lambda trainer, is_evaluation: None):
    """Returns a six-step trainer whose evaluation reward peaks at step 3."""

    def compute_reward(episode, prompt):
        trainer.on_reward(trainer, prompt == "evaluation")
        return -abs(trainer.step - 3) if prompt == "evaluation" else compute_hash_reward(episode)

    defaults = {"steps": 6, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.every": 1}
    trainer = make_trainer(
        defaults | {"run_dir": run_dir, "eval.max_new_tokens": 2} | (settings or {}),
        reward=compute_reward,
        eval_data=[{"prompt": "evaluation"}],
    )
    trainer.on_reward = on_reward  # In the reward's closure, it would change the code fingerprint.
    return trainer


def score_length(completion, limit):
    return float(len(completion) < limit)


def make_scaled_reward(scale):
    return lambda completion: scale * len(completion)


def make_job_config(overrides=None, recipe="tiny"):
    defaults = {"run_dir": RUN_DIR, "reward.workers": 0, "mesh.fsdp": 1}
    return read_config(recipe, defaults | (overrides or {}))


def open_run(overrides=None, recipe="tiny", reward=score_length, rows=JOB_ROWS, eval_rows=JOB_ROWS):
    """Returns a `RunDirectory` and its model, without building a trainer."""
    config = make_job_config(overrides, recipe)
    task = Task(config, reward, config.rollout.tools, rows, eval_rows)
    return RunDirectory(config, Fingerprints.from_task(task, config)), task.model


@contextlib.contextmanager
def start_job(revision="", **options):
    """Yields a `RunDirectory` that is open for writing after its last checkpoint."""
    directory, model = open_run(**options)
    model = dataclasses.replace(model, revision=revision)
    with directory.open_for_writing(get_latest_step(directory.path), model, HARDWARE):
        yield directory


def run_job(evaluations, state=None, should_save=True, **options):
    """Logs and saves one step for each of `evaluations`, which are rewards or metrics.

    Without a `state`, a checkpoint is an empty directory, which is much faster to create.
    """
    episode = jaxrl.Episode.from_prompt(np.arange(1), row=0, sample=0)
    with start_job(**options) as directory:
        for step, evaluation in enumerate(evaluations, get_latest_step(directory.path) + 1):
            metrics = evaluation if isinstance(evaluation, dict) else {"eval/reward": evaluation}
            directory.update_best(step, metrics)
            directory.log_step(step, metrics, [episode])
            if state is not None:
                directory.save_checkpoint(step, state, step)
            elif should_save:
                (directory.path / f"checkpoints/{step}").mkdir()


def copy_stored_runs(format_name):
    shutil.copytree(FIXTURES / format_name, ".", dirs_exist_ok=True)


def flip_bit(step_directory):
    """Flips one bit in the middle of a checkpoint's largest file."""
    files = step_directory.glob("default/ocdbt.process_*/d/*")
    file = max(files, key=lambda file: len(file.read_bytes()))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    storage.write_file(file, bytes(data))


@contextlib.contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
