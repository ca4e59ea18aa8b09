"""The training loop."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config.loader import Settings, build_config
from jaxrl.data.sources import DataSource, select_evaluation_source
from jaxrl.distributed import multihost, signals
from jaxrl.episode import Episode, Message
from jaxrl.errors import REPORTED_ERRORS
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import compute_learning_rate
from jaxrl.models.export import export_model
from jaxrl.objectives.base import TrainingExample
from jaxrl.planning.compilation import compile_programs
from jaxrl.planning.plan import plan_run
from jaxrl.rewards.manager import RewardSpec
from jaxrl.rollouts import Rollout, RolloutCollector
from jaxrl.run import evaluation, history, resume
from jaxrl.run.checkpoints import Checkpoint, get_latest_step
from jaxrl.run.directory import RunDirectory
from jaxrl.run.fingerprints import Fingerprints
from jaxrl.run.health import HealthMonitor
from jaxrl.run.history import read_manifest
from jaxrl.run.metrics import compute_rollout_metrics
from jaxrl.run.progress import ProgressReporter
from jaxrl.run.throughput import compute_throughput
from jaxrl.task import Task
from jaxrl.utils.display import plot_metrics
from jaxrl.utils.garbage_collection import freeze_gc

log = logging.getLogger(__name__)


class Trainer:
    """Trains a model with GRPO, resuming from the last checkpoint in `config.run_dir`, if any.

    The keyword arguments replace `reward.fn`, `data.train`, `data.eval` and `rollout.tools`. Only
    `fit` writes to the run directory.
    """

    def __init__(
        self,
        config: Settings,
        *,
        reward: RewardSpec | Sequence[RewardSpec] | None = None,
        train_data: DataSource | None = None,
        eval_data: DataSource | Mapping[str, DataSource] | None = None,
        tools: str | Sequence[Any] | None = None,
    ) -> None:
        self.config = config = build_config(config)
        multihost.initialize_distributed()
        reward = config.reward.fn if reward is None else reward
        tools = config.rollout.tools if tools is None else tools
        train_data = config.data.train if train_data is None else train_data
        if eval_data is None:
            eval_data = select_evaluation_source(train_data, config.data.eval)
        self.task = task = multihost.run_on_all(
            lambda: Task(
                config, reward, tools, train_data, eval_data, history.find_model_revision(config)
            )
        )
        self.tokenizer = task.model.tokenizer
        evaluation.validate_settings(config, task)
        fingerprints = multihost.run_on_all(lambda: Fingerprints.from_task(task, config))
        self._directory = directory = multihost.run_on_all(
            lambda: RunDirectory(config, fingerprints)
        )
        self._checkpoint = checkpoint = multihost.run_on_all(self._find_initial_checkpoint)
        multihost.initialize_backend()
        self.plan = plan_run(
            config, task.model, task.train.max_length, bool(task.tool_loop), directory.manifest
        )
        inputs = {
            "config": config,
            "checkpoint": checkpoint,
            "evaluation data": fingerprints.evaluation,
            "model revision": task.model.revision,
            "code, columns or weights": sorted(fingerprints.inputs.items()),
        }
        multihost.validate_agreement(inputs | fingerprints.identity | self.plan.host_invariants)
        self.step = checkpoint.step if checkpoint else 0  # the number of finished steps
        self._data_offset = 0
        if checkpoint and (
            checkpoint.run_dir == directory.path
            or fingerprints.has_same_prompts(read_manifest(checkpoint.run_dir))
        ):
            self._data_offset = checkpoint.load_data_offset()
        self._pending_rollout: Rollout | None = None
        saved_metrics = history.read_metrics(directory.path) if directory.manifest else {}
        # The metrics of each step so far, as in metrics.jsonl.
        self.metrics = {step: line for step, line in saved_metrics.items() if step <= self.step}
        # In `trainer = Trainer(...)`, the previous trainer holds its memory until this returns.
        if self.plan.fits_beside_loaded_policies():
            _ = self.learner

    @functools.cached_property
    def learner(self) -> Learner:
        """Loads the weights on first use."""
        return self.plan.load_learner(self._checkpoint)

    def __repr__(self) -> str:
        task, rollout = self.task, self.config.rollout
        eval_count = sum(map(len, task.eval_sets.values()))
        summary = self.plan.describe_run() | {
            "Data": f"{len(task.train):,} training and {eval_count:,} evaluation prompts",
            "Prompt": task.train.render_first_prompt().replace("\n", "\\n"),
            "Run": f"{self._directory.path}, at step {self.step} of {self.steps}, each of "
            f"{rollout.prompts} prompts x {rollout.group_size} samples",
        }
        return "\n".join(f"{name:8} {text}" for name, text in summary.items())

    @property
    def steps(self) -> int:
        """The step at which the run ends. With `epochs`, dynamic sampling can lower it."""
        config = self.config
        if not config.epochs:
            return config.steps
        remaining_prompts = math.ceil(config.epochs * len(self.task.train)) - self._data_offset
        last_step = self.step + max(0, math.ceil(remaining_prompts / config.rollout.prompts))
        return min(last_step, config.steps or last_step)

    def fit(self) -> None:
        """Trains to the last step, writing metrics, episodes and checkpoints.

        Ctrl-C, SIGTERM and SIGHUP save the last finished step, and raise `KeyboardInterrupt`.
        """
        if self.step and self.step >= self.steps and not self._is_evaluation_missing():
            path = self._directory.path
            log.warning("%s is already at step %d. Increase steps to continue.", path, self.step)
            return
        _ = self.learner  # An error in the weights must not create a run directory.
        writer = self._directory.open_for_writing(self.step, self.task.model, self.plan.hardware)
        with signals.handle_signals(), writer:
            try:
                self._save_checkpoint()  # A branch is then independent of its origin.
                log.info("Compiling")
                compile_programs(self.plan.trace_programs())
                progress = ProgressReporter(self.step, self.steps)
                with contextlib.closing(progress), freeze_gc():
                    self._run_steps(progress)
            except (*REPORTED_ERRORS, signals.Interrupted):
                self._save_checkpoint()
                raise

    def _run_steps(self, progress: ProgressReporter) -> None:
        config, directory = self.config, self._directory
        monitor = HealthMonitor(config.updates_per_step)
        if self._is_evaluation_missing():
            directory.amend_metrics(self.step, metrics := self.evaluate())
            directory.update_best(self.step, metrics)
            progress.report_step(self.step, metrics)
        while self.step < self.steps:
            signals.raise_if_pending()
            step = self.step + 1
            try:
                with self._profile_step(step):
                    episodes = self.rollout()
                    self.update(episodes)
                if self.task.eval_sets and self._is_due(config.eval.every):
                    self.evaluate()
            finally:
                if self.step == step:  # The update has finished, even if its evaluation has not.
                    metrics = self.metrics[step]
                    is_best = directory.update_best(step, metrics)
                    directory.log_step(step, metrics, episodes)
            progress.report_step(self.step, metrics)
            monitor.check_metrics(metrics)
            if is_best or self._is_due(config.checkpoint.every):
                self._save_checkpoint()

    def rollout(self) -> list[Episode]:
        """Samples and scores the next step's episodes, ordered by group and sample."""
        start_time = time.perf_counter()
        self._pending_rollout = rollout = self._create_collector().collect_rollout(
            self._data_offset,
            lambda each: self.learner.compute_sequence_kl(self._to_examples(each)),
        )
        rollout.metrics["time/rollout"] = time.perf_counter() - start_time
        return list(rollout.episodes)

    def score(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Returns each episode's log-probs, recomputed from its tokens by the training pass."""
        return self.learner.compute_logprobs(self._to_examples(episodes))

    def update(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Trains on each episode's `advantage`, and returns the step's metrics.

        Raises `MismatchError` and changes nothing if a checked log-prob differs.
        """
        start_time, config, learner = time.perf_counter(), self.config, self.learner
        learning_rate = compute_learning_rate(config.optim, self.step, self.steps)
        rollout = self._pending_rollout or Rollout(
            [], [], config.rollout.prompts, {"time/rollout": 0}
        )
        sampled = [*episodes, *rollout.discarded]
        with signals.defer_signals():
            metrics = (
                learner.update_policy(self._to_examples(episodes), learning_rate) | rollout.metrics
            )
            self.step, self._data_offset = self.step + 1, self._data_offset + rollout.prompt_count
            self._pending_rollout, self.metrics[self.step] = None, metrics
            metrics |= compute_rollout_metrics(sampled, bool(self.task.tool_loop))
            metrics["train/epoch"] = self._data_offset / len(self.task.train)
            metrics["time/update"] = time.perf_counter() - start_time
            metrics["time/step"] = metrics["time/rollout"] + metrics["time/update"]
            peak_flops = self.plan.memory.device.peak_flops * self.plan.spec.mesh.size
            metrics |= compute_throughput(learner.policy.model, peak_flops, sampled, metrics)
        return dict(metrics)

    def evaluate(self) -> dict[str, float]:
        """Returns the mean reward and pass@k on the evaluation sets."""
        metrics = self._create_collector().run_evaluation()
        self.metrics.setdefault(self.step, {}).update(metrics)
        return metrics

    def plot(self) -> Any:
        """Returns a matplotlib figure of reward, mismatch, length and throughput by step."""
        return plot_metrics(self.metrics)

    def generate(self, prompt: str | Sequence[Message], images: Any = None) -> str:
        """Returns the model's last turn. It uses the `eval` settings, and is greedy by default."""
        return self._create_collector().generate_episode(prompt, images).completion

    def export(
        self, folder: str | os.PathLike[str], dtype: str = "float32", adapter: bool = False
    ) -> None:
        """Writes the current weights to a new directory that transformers can load.

        LoRA adapters are merged into the weights or, with `adapter`, written alone for PEFT.
        """
        adapter_base = self.config.model.name if adapter else None
        export_model(self.task.model, self.learner.policy.model, folder, dtype, adapter_base)

    def _create_collector(self) -> RolloutCollector:
        self.task.rewards.set_step(self.step, self.steps)
        return RolloutCollector(self.plan, self.learner.policy, self.task, self.step)

    def _to_examples(self, episodes: Sequence[Episode]) -> list[TrainingExample]:
        return [TrainingExample.from_episode(e, self.config.algo.drop_truncated) for e in episodes]

    def _find_initial_checkpoint(self) -> Checkpoint | None:
        config, path = self.config, self._directory.path
        if step := get_latest_step(path):
            resume.validate_model(path, self.task.model)
            return Checkpoint(path, step)
        if config.branch_from:
            model_config = self.task.model.model_config
            return history.find_branch_point(config.branch_from, config.model, model_config)
        return None

    def _profile_step(self, step: int) -> contextlib.AbstractContextManager[object]:
        if step == self.config.log.profile_step:
            return jax.profiler.trace(str(self._directory.path / "tensorboard"))
        return contextlib.nullcontext()

    def _save_checkpoint(self) -> None:
        if not self.learner.has_partial_update:
            self._directory.save_checkpoint(self.step, self.learner.state, self._data_offset)

    def _is_evaluation_missing(self) -> bool:
        """True before the first step, and after a due evaluation was interrupted."""
        is_due = self.step == 0 or self._is_due(self.config.eval.every)
        return bool(self.task.eval_sets) and is_due and not self._directory.is_evaluated(self.step)

    def _is_due(self, interval: int) -> bool:
        return self.step == self.steps or (interval > 0 and self.step % interval == 0)
