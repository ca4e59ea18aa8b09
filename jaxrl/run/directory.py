"""Writes the run directory: its manifest, metrics, episodes and checkpoints."""

import contextlib
import importlib.util
import json
import logging
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from jaxrl.config.schema import Config
from jaxrl.distributed import multihost, signals
from jaxrl.episode import Episode
from jaxrl.errors import UsageError
from jaxrl.learner.learner import TrainState
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run import history, model_files, resume, storage, writers
from jaxrl.run.checkpoints import CheckpointWriter, get_latest_step
from jaxrl.run.evaluation import RANKING_SETTINGS, Rank, compute_rank
from jaxrl.run.fingerprints import Fingerprints
from jaxrl.run.metrics import replace_non_finite

log = logging.getLogger(__name__)


class RunDirectory:
    """Read-only outside `open_for_writing`. All hosts write checkpoints, the primary the rest."""

    def __init__(self, config: Config, fingerprints: Fingerprints) -> None:
        if config.log.wandb and not importlib.util.find_spec("wandb"):
            raise UsageError(f"log.wandb={config.log.wandb} needs wandb: pip install wandb")
        self.config, self.fingerprints = config, fingerprints
        self.path = storage.resolve_path(config.run_dir)
        self.manifest = resume.validate_run_directory(self.path, config, fingerprints)

    @contextlib.contextmanager
    def open_for_writing(
        self, step: int, model: PretrainedModel, hardware: Mapping[str, str]
    ) -> Iterator[None]:
        """Locks the directory for a job that starts from `step`, and archives later results."""
        with contextlib.ExitStack() as stack:
            self.manifest, (self._best_rank, self._best_step) = multihost.run_on_primary(
                lambda: self._lock_and_initialize(stack, step, model, hardware)
            )
            self._checkpoint_writer = CheckpointWriter(self.path, self.config.checkpoint.keep)
            stack.callback(self._close_checkpoint_writer)
            yield

    def log_step(
        self, step: int, metrics: Mapping[str, float], episodes: Sequence[Episode] = ()
    ) -> None:
        with signals.defer_signals():
            multihost.run_on_primary(lambda: self._write_step(step, metrics, episodes))
        multihost.all_gather_objects(self._checkpoint_writer.raise_if_failed)

    def is_evaluated(self, step: int) -> bool:
        return multihost.run_on_primary(lambda: history.has_evaluation(self.path, step))

    def amend_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds `metrics` to the last step, whose line may already be written."""
        multihost.run_on_primary(lambda: self._write_step(step, metrics, is_amendment=True))

    def update_best(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Returns whether `step` has the best evaluation so far, which exempts it from pruning."""
        rank = compute_rank(metrics) if step > 0 else None
        if is_best := rank is not None and (self._best_rank is None or rank > self._best_rank):
            self._best_rank, self._best_step = rank, step
        return is_best

    def save_checkpoint(self, step: int, state: TrainState, data_offset: int) -> None:
        with signals.defer_signals():
            multihost.run_on_primary(lambda: self._validate_lock())  # Only the primary defines it.
            best_steps = {self._best_step, *self.manifest["former_best_steps"]}
            self._checkpoint_writer.save(step, state, data_offset, best_steps)

    def _write_step(
        self,
        step: int,
        metrics: Mapping[str, float],
        episodes: Sequence[Episode] = (),
        is_amendment: bool = False,
    ) -> None:
        self._validate_lock()
        file, line = self.path / "metrics.jsonl", {"step": step, **replace_non_finite(metrics)}
        max_count = self.config.log.episodes
        with self._wrap_write_errors():
            if is_amendment:
                lines = history.read_metrics(self.path)
                lines[step] = lines.get(step, {}) | line
                storage.write_file(file, _encode_json_lines(lines.values()))
            else:
                storage.append_to_file(file, _encode_json_lines([line]))
            if logged_episodes := episodes if max_count == -1 else episodes[:max_count]:
                data = _encode_json_lines(episode.to_json() for episode in logged_episodes)
                storage.write_file(self.path / f"episodes/{step:06d}.jsonl", data)
            self._metrics_writer.write_metrics(step, metrics)
            self._record_first_checkpoint()

    def _lock_and_initialize(
        self,
        stack: contextlib.ExitStack,
        step: int,
        model: PretrainedModel,
        hardware: Mapping[str, str],
    ) -> tuple[history.Manifest, tuple[Rank | None, int]]:
        """Holds the lock until `stack` closes. Returns the manifest, and the best rank and step."""
        self._validate_lock = stack.enter_context(storage.lock_directory(self.path))
        # Another job may have run since this object was constructed.
        previous = resume.validate_run_directory(self.path, self.config, self.fingerprints)
        if (saved_step := get_latest_step(self.path)) > step:
            raise UsageError(f"run_dir: another job has trained {self.path} to step {saved_step}.")
        manifest = {
            "format": history.FORMAT,
            "id": previous.get("id", uuid.uuid4().hex[:12]),
            **self.fingerprints.identity,
            **hardware,
            "settings": history.get_immutable_settings(self.config),
            "branch_from": (
                history.get_initial_branch_from(self.path)
                if saved_step
                else self.config.branch_from
            ),
            "model_revision": model.revision,
            "model_file_checksums": previous.get("model_file_checksums", {}),
            "fingerprints": self.fingerprints.inputs,
            **self._build_ranking_fields(previous if saved_step else {}, step),
            "has_checkpoint": saved_step > 0,
        }
        if saved_step and previous["format"] == 1:
            manifest["model_file_checksums"] = model_files.download_model_files(self.path)[1]
        # accept_changes applies to one job, even if the next job starts from config.yaml.
        config_yaml = yaml.safe_dump(
            self.config.to_dict() | {"accept_changes": False}, sort_keys=False
        )
        first_step = step + 1 if step else 0
        with self._wrap_write_errors():
            if not storage.is_in_bucket(self.path):  # Frees disk space before the first write.
                for failed_save in self.path.glob("checkpoints/*.orbax-checkpoint-tmp*"):
                    shutil.rmtree(failed_save)
            self._archive_results(first_step)
            # First: it identifies the other files as a run's, and records the settings, which a
            # format-1 run has only in config.yaml.
            self._write_manifest(manifest)
            storage.write_file(self.path / "config.yaml", config_yaml.encode())
            if not saved_step:
                manifest["model_file_checksums"] = model_files.save_model_files(self.path, model)
                self._write_manifest(manifest)
            storage.append_to_file(self.path / "metrics.jsonl", b"")  # Creates it if necessary.
            self._metrics_writer = writers.MetricsWriter(
                self.config, self.path, manifest["id"], first_step
            )
        stack.callback(self._wrap_write_errors()(self._metrics_writer.close))  # As a decorator.
        return manifest, history.find_best_step(self.path)

    def _archive_results(self, first_step: int) -> None:
        """Moves what this job would overwrite into a new subdirectory of `superseded/`."""
        names = [path.name for path in storage.list_directory(self.path / "superseded")]
        index = max((int(name) for name in names if name.isdecimal()), default=0) + 1
        archive = self.path / "superseded" / str(index)
        config_file, metrics_file = self.path / "config.yaml", self.path / "metrics.jsonl"
        if config_file.exists() and not (self.path / "run.json").exists():  # The user's recipe.
            storage.write_file(archive / config_file.name, config_file.read_bytes())
        lines = history.read_metrics(self.path)
        retained = _encode_json_lines(line for step, line in lines.items() if step < first_step)
        if metrics_file.exists() and (previous := metrics_file.read_bytes()) != retained:
            storage.write_file(archive / metrics_file.name, previous)
            storage.write_file(metrics_file, retained)
            log.info("The previous job's metrics and episodes are in %s", archive)
        for file in list(self.path.glob("episodes/*.jsonl")):
            if file.stem.isdecimal() and int(file.stem) >= first_step:
                storage.write_file(archive / "episodes" / file.name, file.read_bytes())
                file.unlink()

    def _build_ranking_fields(self, previous: history.Manifest, step: int) -> dict[str, Any]:
        """Returns the manifest's fields for `best`, which restarts if the evaluation changes."""
        evaluation = {
            "fingerprint": self.fingerprints.evaluation,
            **{name: getattr(self.config.eval, name) for name in RANKING_SETTINGS},
        }
        # Steps after `step` are about to be rerun.
        first_step = min(previous.get("first_ranked_step", 0), step + 1)
        former_best_steps = list(previous.get("former_best_steps", []))
        if previous and not self.fingerprints.evaluation:  # This job adds no scores.
            evaluation = previous.get("evaluation", {})
        elif previous and not self._is_same_evaluation(previous, evaluation):
            if best_step := history.find_best_step(self.path)[1]:
                log.info("The evaluation changed, so best restarts. Keeping step %d.", best_step)
                former_best_steps.append(best_step)
            first_step = step + history.has_evaluation(self.path, step)
        return {
            "evaluation": evaluation,
            "first_ranked_step": first_step,
            "former_best_steps": former_best_steps,
        }

    def _is_same_evaluation(
        self, previous: history.Manifest, evaluation: Mapping[str, Any]
    ) -> bool:
        if previous["format"] > 1:
            return previous["evaluation"] == evaluation
        # Format 1 recorded only the settings.
        recorded = history.load_run_config(self.path)
        return (
            not self.config.accept_changes
            and recorded.data.eval == self.config.data.eval
            and all(getattr(recorded.eval, name) == evaluation[name] for name in RANKING_SETTINGS)
        )

    def _record_first_checkpoint(self) -> None:
        """Lets the next job distinguish missing checkpoints from a run that never saved."""
        if not self.manifest["has_checkpoint"] and get_latest_step(self.path):
            self._validate_lock()
            self.manifest["has_checkpoint"] = True
            self._write_manifest(self.manifest)

    def _close_checkpoint_writer(self) -> None:
        with signals.defer_signals(), self._wrap_write_errors():
            self._checkpoint_writer.close()
            if multihost.is_primary():
                self._record_first_checkpoint()

    def _write_manifest(self, manifest: history.Manifest) -> None:
        storage.write_file(self.path / "run.json", json.dumps(manifest, indent=2).encode())

    def _wrap_write_errors(self) -> Any:
        return storage.wrap_io_errors(self.path, f"Cannot write to {self.path}")


def validate_not_locked(run_dir: str) -> None:
    """Rejects a directory that another job has locked, before this job allocates device memory."""
    path = storage.resolve_path(run_dir)
    if (path / ".lock").exists():
        with storage.lock_directory(path):
            pass


def _encode_json_lines(objects: Iterable[Any]) -> bytes:
    return "".join(json.dumps(value, default=str) + "\n" for value in objects).encode()
