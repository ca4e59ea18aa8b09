"""Checks that a job continues the run in its run directory."""

import json
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.errors import UsageError
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run import history, model_files, storage
from jaxrl.run.checkpoints import get_latest_step
from jaxrl.run.fingerprints import TRAINING_DATA, Fingerprints

_RESULT_NAMES = ("metrics.jsonl", "episodes", "tensorboard", "checkpoints", "model_files")
_ADVICE = "Choose another run_dir, or remove this one."


def validate_run_directory(
    path: storage.AnyPath, config: Config, fingerprints: Fingerprints
) -> history.Manifest:
    """Returns the manifest of the run to continue, or {} if `path` has no results yet."""
    with storage.wrap_io_errors(path, f"run_dir: cannot read {path}", UsageError):
        if path.is_file():
            raise UsageError(f"run_dir: {path} is a file, not a directory.")
        file_names = {file.name for file in storage.list_directory(path)}
    if "run.json" not in file_names:
        if names := [name for name in _RESULT_NAMES if name in file_names]:
            raise UsageError(f"run_dir: {path} has {names[0]} but no jaxrl run. {_ADVICE}")
        if "config.yaml" in file_names and _list_setting_changes(path, config):
            raise UsageError(f"run_dir: {path} has another config.yaml. {_ADVICE}")
        return {}

    manifest, saved_step = history.read_manifest(path), get_latest_step(path)
    logged_steps = history.read_metrics(path).keys()
    # On a local disk, every job creates checkpoints/ before its first step.
    is_moved = any(logged_steps) and not (storage.is_in_bucket(path) or "checkpoints" in file_names)
    if not saved_step and (manifest.get("has_checkpoint") or is_moved):
        raise UsageError(
            f"run_dir: {path} was trained to step {max(logged_steps, default=0)}, but its "
            f"checkpoints are missing. Restore {path / 'checkpoints'} to resume, or choose another "
            "run_dir."
        )
    if saved_step and "metrics.jsonl" not in file_names:
        raise UsageError(
            f"run_dir: {path} has checkpoints but no metrics.jsonl, so its best checkpoint is "
            "unknown and would be pruned. Restore the file, or create an empty one."
        )
    if not (logged_steps or saved_step):
        return {}

    _validate_unchanged(path, manifest, config, fingerprints, has_checkpoint=saved_step > 0)
    if saved_step and config.branch_from not in ("", history.get_initial_branch_from(path)):
        raise UsageError(
            f"branch_from={config.branch_from} needs a new run_dir: {path} is already at step "
            f"{saved_step}. To resume it instead, set branch_from to an empty string."
        )
    return manifest


def validate_model(path: storage.AnyPath, model: PretrainedModel) -> None:
    """Rejects a `model` that differs from the run's model in anything but its weights."""
    expected, actual = _describe_model(history.load_run_model(path)), _describe_model(model)
    if names := [name for name in expected if expected[name] != actual[name]]:
        raise _build_change_error(
            path,
            [f"model.name has changed in its {' and '.join(names)}"],
            f"The original files are in {path / model_files.DIRECTORY_NAME}. ",
        )


def _validate_unchanged(
    path: storage.AnyPath,
    manifest: history.Manifest,
    config: Config,
    fingerprints: Fingerprints,
    has_checkpoint: bool,
) -> None:
    """Rejects changed settings and fingerprints, except those that `accept_changes` permits."""
    names = [name for name, value in fingerprints.identity.items() if manifest[name] != value]
    # Format 1 has no fingerprint of the prompts alone.
    has_same_prompts = manifest["format"] == 1 or fingerprints.has_same_prompts(manifest)
    if changes := _list_setting_changes(path, config) or [
        f"its {name} differs" for name in names if not (name == TRAINING_DATA and has_same_prompts)
    ]:
        raise _build_change_error(path, changes)
    # Without a checkpoint the run starts again, so no step trained on the old inputs remains.
    if has_checkpoint and "fingerprints" in manifest:
        recorded, current = manifest["fingerprints"], fingerprints.inputs
        names += [name for name in recorded | current if recorded.get(name) != current.get(name)]
    if names and not config.accept_changes:
        raise _build_change_error(
            path,
            [f"its {name} differs" for name in names],
            "If the change is deliberate, resume once with --config.accept_changes=true. ",
        )


def _list_setting_changes(path: storage.AnyPath, config: Config) -> list[str]:
    recorded = history.get_immutable_settings(history.load_run_config(path))
    return [
        f"its {key} is {recorded[key]!r}, not {value!r}"
        for key, value in history.get_immutable_settings(config).items()
        if recorded[key] != value
    ]


def _describe_model(model: PretrainedModel) -> dict[str, Any]:
    tokenizer, processor = model.tokenizer, model.image_processor
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    return {
        "architecture": model.model_config,
        "chat template": tokenizer.chat_template,
        "tokenizer": (
            tokenizer.get_vocab(),
            tokenizer.bos_token,
            [pipeline[stage] for stage in ("normalizer", "pre_tokenizer", "model")],
        ),
        "stop tokens": model.stop_ids,
        "image processor": processor and json.loads(processor.to_json_string()),
    }


def _build_change_error(path: storage.AnyPath, changes: list[str], remedy: str = "") -> UsageError:
    branch_advice = f"To continue in a branch, choose another run_dir and set branch_from={path}."
    return UsageError(
        f"run_dir: {path} contains a different run ({'; '.join(changes)}). {remedy}"
        + (branch_advice if get_latest_step(path) else _ADVICE)
    )
