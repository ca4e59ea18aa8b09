"""Sends metrics to TensorBoard and, on request, to Weights & Biases."""

import math
import time
import uuid
from collections.abc import Mapping
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from jaxrl.config.schema import Config
from jaxrl.errors import TransientError, UsageError
from jaxrl.run import storage


class MetricsWriter:
    def __init__(
        self, config: Config, run_dir: storage.AnyPath, run_id: str, first_step: int
    ) -> None:
        self._wandb_run = _start_wandb_run(config, run_dir, run_id) if config.log.wandb else None
        self._staging = storage.StagingDirectory(run_dir / "tensorboard")
        self._staging.local_path.mkdir(exist_ok=True)
        # SummaryWriter writes in a thread, and blocks forever once a failed write has ended that
        # thread. The suffix separates two jobs that start within one second.
        self._event_writer = EventsWriter(
            str(self._staging.local_path / "events"), f".{uuid.uuid4().hex[:8]}"
        )
        # TensorBoard hides earlier jobs' events from `first_step` on.
        self._write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        for name, value in metrics.items():
            self._write_event(step, summary=scalar(name.replace("@", "_at_"), value))
        self._event_writer.flush()
        self._staging.upload_files()
        if self._wandb_run:
            self._wandb_run.log({"step": step, **metrics})

    def close(self) -> None:
        if self._wandb_run:
            self._wandb_run.finish()
        self._event_writer.close()
        self._staging.upload_files()

    def _write_event(self, step: int, **fields: Any) -> None:
        self._event_writer.write_event(Event(step=step, wall_time=time.time(), **fields))


def _start_wandb_run(config: Config, run_dir: storage.AnyPath, run_id: str) -> Any:
    import wandb

    entity, _, project = config.log.wandb.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            name=run_dir.name,
            id=run_id,
            resume="allow",
            dir=None if storage.is_in_bucket(run_dir) else run_dir,
            config=config.to_dict(),
            allow_val_change=True,
        )
    except wandb.Error as error:
        is_outage = type(error) is wandb.errors.CommError  # A subclass means a rejected key.
        raise (TransientError if is_outage else UsageError)(f"log.wandb: {error}") from error
    # wandb's step counter cannot decrease, so it would drop the steps that a resume repeats.
    run.define_metric("*", step_metric="step")
    return run
