"""Hashes of the inputs that a config names but does not contain: data, code and weights."""

import concurrent.futures
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config.schema import Config
from jaxrl.data.dataset import PromptDataset
from jaxrl.run import storage
from jaxrl.task import Task

# Keys of run.json.
TRAINING_DATA = "training data"
MESSAGES = "column messages"


class Fingerprints(NamedTuple):
    """The keys of `identity` and `inputs` are stored in run.json and quoted in errors."""

    identity: dict[str, str]  # Recorded since format 1.
    inputs: dict[str, str]  # `accept_changes` permits these to change.
    evaluation: str  # Of the evaluation sets and the code that scores them. Empty without any.

    @classmethod
    def from_task(cls, task: Task, config: Config) -> Fingerprints:
        identity = {
            TRAINING_DATA: task.train.compute_fingerprint(),
            "reward": ",".join(task.rewards.functions),
            "set of tools": ",".join(task.tool_names),
        }
        code = _add_prefix("reward code", task.rewards.compute_code_fingerprints())
        if task.tool_loop:
            code |= _add_prefix("tool code", task.tool_loop.compute_code_fingerprints())
        inputs = code | _hash_columns(task, task.train) | _hash_reference_weights(task, config)
        # Excludes the names of the sets, which can change when a file is moved.
        evaluation_sets = sorted(
            _hash_json([dataset.compute_fingerprint(), _hash_columns(task, dataset)])
            for dataset in task.eval_sets.values()
        )
        return cls(identity, inputs, _hash_json([evaluation_sets, code]) if task.eval_sets else "")

    def has_same_prompts(self, manifest: dict[str, Any]) -> bool:
        """Returns whether the data offset of the run with `manifest` applies to this data."""
        return (
            manifest[TRAINING_DATA] == self.identity[TRAINING_DATA]
            or manifest.get("fingerprints", {}).get(MESSAGES) == self.inputs[MESSAGES]
        )


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def _hash_columns(task: Task, dataset: PromptDataset) -> dict[str, str]:
    """Hashes the columns that the chat template, a reward or a tool reads."""
    name_sets = [
        {"messages", "tools"},
        task.rewards.get_column_names(),
        task.tool_loop.get_column_names() if task.tool_loop else set(),
    ]
    column_names = (
        None if None in name_sets else {name for names in name_sets for name in names or ()}
    )
    return _add_prefix("column", dataset.compute_column_fingerprints(column_names))


def _hash_reference_weights(task: Task, config: Config) -> dict[str, str]:
    """Hashes the weights of a local model if every resume reloads them as the KL reference.

    A hub model is pinned by its revision, and a LoRA checkpoint has a checksum of its base.
    """
    directory, settings = Path(task.model.name).expanduser(), config.model
    is_reloaded = config.algo.kl_coef and not (settings.lora_rank or settings.random_weights)
    if not (is_reloaded and task.model.has_weights and directory.is_dir()):
        return {}
    files = sorted(directory.glob("*.safetensors"))
    with (
        storage.wrap_io_errors(directory, f"model.name: cannot read {directory}"),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        return {"KL reference weights in model.name": _hash_json([*pool.map(hash_file, files)])}


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _add_prefix(prefix: str, fingerprints: dict[str, str]) -> dict[str, str]:
    return {f"{prefix} {name}": value for name, value in fingerprints.items()}
