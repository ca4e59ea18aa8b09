"""Trains a model with GRPO, resuming from the last checkpoint in its run directory, if any."""

import logging
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import cli
from jaxrl.errors import UsageError

log = logging.getLogger("jaxrl")


def main(argv: Sequence[str]) -> None:
    config = cli.parse_config("jaxrl.train", __doc__, argv)
    _validate_run_dir_is_durable(config.run_dir)
    # Imported here, so that an invalid setting is reported before JAX is imported.
    from jaxrl.distributed import multihost
    from jaxrl.run.directory import validate_not_locked

    multihost.initialize_distributed()
    multihost.run_on_primary(lambda: validate_not_locked(config.run_dir))
    trainer = jaxrl.Trainer(config)
    log.info("%r", trainer)
    trainer.fit()
    log.info("%s", _format_summary(config.run_dir, trainer.step, trainer.metrics))


def _validate_run_dir_is_durable(run_dir: str) -> None:
    """A launcher sets JAXRL_EPHEMERAL_DIRECTORY to a directory that is deleted with its host."""
    directory = os.environ.get("JAXRL_EPHEMERAL_DIRECTORY")
    if not directory or "://" in run_dir:
        return
    if Path(run_dir).expanduser().resolve().is_relative_to(Path(directory).resolve()):
        raise UsageError(
            f"run_dir={run_dir} is in {directory}, which is deleted with this pod or TPU. "
            "Set run_dir to a gs:// path or a network file system."
        )


def _format_summary(run_dir: str, step: int, metrics: Mapping[int, Mapping[str, Any]]) -> str:
    differing_count, checked_count = (
        sum(line.get(name) or 0 for line in metrics.values())
        for name in ("mismatch/tokens_differing", "mismatch/tokens_checked")
    )
    lines = [f"Done at step {step}. {differing_count:,} of {checked_count:,} log-probs differed."]
    for name, label in (("reward/mean", "Reward"), ("eval/reward", "Evaluation reward")):
        logged = [line[name] for line in metrics.values() if line.get(name) is not None]
        if values := list(filter(math.isfinite, logged)):
            lines.append(f"{label} went from {values[0]:.3f} to {values[-1]:.3f}.")
    lines.append(f"Metrics, episodes and checkpoints are in {run_dir}")
    if step:
        lines.append(f"Next: python -m jaxrl.export {shlex.quote(run_dir)} out/")
    return "\n".join(lines)


if __name__ == "__main__":
    cli.run_command(main)
