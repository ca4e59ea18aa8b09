"""Reads a run directory: its manifest, config, model and metrics, and selects checkpoints."""

import dataclasses
import json
from typing import Any

from jaxrl.config.loader import build_config, flatten_settings, read_config
from jaxrl.config.schema import IMMUTABLE_KEYS, Config, PolicyConfig
from jaxrl.errors import UsageError
from jaxrl.models.config import ModelConfig
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run import evaluation, fingerprints, model_files, storage
from jaxrl.run.checkpoints import Checkpoint, get_latest_step, list_checkpoint_steps

FORMAT = 2  # Version of the run directory, including its checkpoints.
type Manifest = dict[str, Any]  # run.json, against which a resume is checked.
_FORMAT_1_FIELDS: dict[str, type] = dict.fromkeys(
    ("id", fingerprints.TRAINING_DATA, "reward", "set of tools", "device", "kernels"), str
)
_FIELD_TYPES = {
    1: _FORMAT_1_FIELDS,
    2: _FORMAT_1_FIELDS
    | {
        "settings": dict,  # Those that are immutable on resume, by dotted name.
        "branch_from": str,
        "model_revision": str,  # The hub commit, or empty.
        "model_file_checksums": dict,
        "fingerprints": dict,
        "evaluation": dict,  # The fingerprint and settings from `first_ranked_step` on.
        "first_ranked_step": int,
        "former_best_steps": list,  # Under earlier evaluation settings. Never pruned.
        "has_checkpoint": bool,
    },
}


def read_manifest(run_dir: storage.AnyPath) -> Manifest:
    file = run_dir / "run.json"
    with storage.wrap_io_errors(file, f"Cannot read {file}", UsageError):
        if not file.is_file():
            raise UsageError(f"{run_dir} is not a run directory: it has no run.json.")
        data = file.read_bytes()
    advice = "Restore it from a backup."
    try:
        manifest = json.loads(data)
        field_types = _FIELD_TYPES[min(manifest["format"], FORMAT)]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is not a JSON object with a valid format. {advice}") from error
    if manifest["format"] > FORMAT:
        raise UsageError(
            f"{run_dir} has format {manifest['format']}, from a newer jaxrl. This version reads "
            f"formats up to {FORMAT}. Upgrade to open it."
        )
    for name, expected_type in field_types.items():
        if not isinstance(manifest.get(name), expected_type):
            raise UsageError(f"{file} has no valid {name!r} field. {advice}")
    return manifest


def get_immutable_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that are immutable on resume, after a round trip through JSON."""
    settings = {key: value for key, value in flatten_settings(config) if key in IMMUTABLE_KEYS}
    return json.loads(json.dumps(settings, default=str))


def read_metrics(run_dir: storage.AnyPath) -> dict[int, dict[str, Any]]:
    """Returns the metrics by step. Ignores a last line that an interrupted write truncated."""
    file = run_dir / "metrics.jsonl"
    with storage.wrap_io_errors(file, f"Cannot read {file}", UsageError):
        lines = (file.read_bytes() if file.exists() else b"").split(b"\n")
    records = []
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(_parse_metrics(line))
        except (ValueError, RecursionError) as error:
            if line_number < len(lines):
                raise UsageError(
                    f"{file}, line {line_number} is not a step's metrics: {error}. "
                    "Repair or delete that line."
                ) from error
    return {record["step"]: record for record in records}


def has_evaluation(run_dir: storage.AnyPath, step: int) -> bool:
    return "eval/reward" in read_metrics(run_dir).get(step, {})


def find_best_step(run_dir: storage.AnyPath) -> tuple[evaluation.Rank | None, int]:
    """Returns the highest rank among comparable checkpoints and its first step, or (None, 0)."""
    metrics, first_step = read_metrics(run_dir), read_manifest(run_dir).get("first_ranked_step", 0)
    candidates = [
        (rank, step)
        for step in list_checkpoint_steps(run_dir)
        if step >= first_step and (rank := evaluation.compute_rank(metrics.get(step, {})))
    ]
    return max(candidates, key=lambda pair: pair[0]) if candidates else (None, 0)


def find_checkpoint(run_dir: str | storage.AnyPath, step_name: str) -> Checkpoint:
    """Resolves `step_name`, which is a step number, `best` or `last`."""
    path = storage.resolve_path(run_dir)
    read_manifest(path)
    if not (steps := list_checkpoint_steps(path)):
        raise UsageError(f"{path} has no checkpoint yet.")
    step = steps[-1] if step_name == "last" else int(step_name) if step_name.isdecimal() else 0
    if step_name == "best" and not (step := find_best_step(path)[1]):
        raise UsageError(
            f"{path} has no best step: none of the steps {steps} has a complete evaluation with "
            "the current data, rewards and settings."
        )
    if step not in steps:
        raise UsageError(f"{path} has checkpoints of the steps {steps}, not {step_name}.")
    return Checkpoint(path, step)


def find_branch_point(
    branch_from: str, settings: PolicyConfig, model_config: ModelConfig
) -> Checkpoint:
    """Resolves `branch_from`, and rejects a checkpoint that the new run's model cannot load."""
    checkpoint = _resolve_branch_from(branch_from)
    if load_run_model(checkpoint.run_dir).model_config != model_config:
        raise UsageError(
            f"branch_from: {checkpoint.run_dir} trained a different architecture than "
            f"model.name={settings.name}."
        )
    for name, expected in load_run_config(checkpoint.run_dir).model.checkpoint_settings.items():
        if (actual := getattr(settings, name)) != expected:
            raise UsageError(
                f"branch_from: {checkpoint.run_dir} has model.{name}={expected}, not {actual}. To "
                "change it, export that run and train from the export."
            )
    return checkpoint


def find_model_revision(config: Config, may_branch: bool = True) -> str | None:
    """Returns the hub commit of `model.name` in the run that `config` resumes or branches from."""
    run_dir = storage.resolve_path(config.run_dir)
    if not get_latest_step(run_dir):
        if not (may_branch and config.branch_from):
            return None
        run_dir = _resolve_branch_from(config.branch_from).run_dir
    if (run_dir / "run.json").exists() and load_run_config(run_dir).model.name == config.model.name:
        return read_manifest(run_dir).get("model_revision") or None
    return None


def get_initial_branch_from(run_dir: storage.AnyPath) -> str:
    return read_manifest(run_dir).get("branch_from", load_run_config(run_dir).branch_from)


def load_run_config(run_dir: storage.AnyPath) -> Config:
    """Returns the run's config. The settings in run.json override any edits to config.yaml."""
    config = read_config(run_dir / "config.yaml")
    manifest = read_manifest(run_dir) if (run_dir / "run.json").exists() else {}
    recorded, current = manifest.get("settings", {}), get_immutable_settings(config)
    return build_config(config, {k: v for k, v in recorded.items() if current.get(k, v) != v})


def load_run_model(run_dir: storage.AnyPath, moved_to: str | None = None) -> PretrainedModel:
    """Returns the run's initial model. Only its weights come from `model.name`, or `moved_to`."""
    manifest, config = read_manifest(run_dir), load_run_config(run_dir)
    model = model_files.load_model_files(run_dir, manifest.get("model_file_checksums", {}))
    name = moved_to or config.model.name
    # A commit belongs to one repository.
    revision = manifest.get("model_revision", "") if name == config.model.name else ""
    # Format 1 saved the files without the data settings.
    return dataclasses.replace(model.apply_data_settings(config.data), name=name, revision=revision)


def _resolve_branch_from(branch_from: str) -> Checkpoint:
    """Accepts `RUN_DIR`, `RUN_DIR@STEP` and `RUN_DIR@best`. A directory's name may contain `@`."""
    run_dir, separator, step_name = branch_from.rpartition("@")
    try:
        if not separator or storage.resolve_path(branch_from).is_dir():
            return find_checkpoint(branch_from, "last")
        return find_checkpoint(run_dir, step_name)
    except UsageError as error:
        raise UsageError(f"branch_from: {error}") from error


def _parse_metrics(line: bytes) -> dict[str, Any]:
    record = json.loads(line.decode("utf-8-sig"))
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        raise ValueError("it has no integer step")
    for name, value in record.items():
        if "/" in name and not isinstance(value, int | float | None):
            raise ValueError(f"{name} is not a number")
    return record
