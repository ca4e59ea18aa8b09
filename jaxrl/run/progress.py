"""Console output of training: a progress bar on a terminal, and one line per step elsewhere."""

import contextlib
import time
from collections.abc import Mapping

from jaxrl.distributed import multihost
from jaxrl.utils.progress_bars import ProgressBar


class ProgressReporter:
    def __init__(self, first_step: int, last_step: int) -> None:
        self._first_step, self._last_step = first_step, last_step
        self._start_time = time.perf_counter()
        self._bar = ProgressBar(desc="Training", total=last_step, initial=first_step, unit="step")

    def report_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if "time/step" in metrics:
            summary = (
                f"reward {metrics['reward/mean']:.3f}, {metrics['mismatch/tokens_differing']:.0f} "
                f"of {metrics['mismatch/tokens_checked']:.0f} log-probs differ, "
                f"{metrics['time/tokens_per_second']:.0f} tokens/s"
            )
            if self._bar.disable:
                step_seconds = (time.perf_counter() - self._start_time) / (step - self._first_step)
                eta = self._bar.format_interval(step_seconds * max(0, self._last_step - step))
                self._print_line(step, f"{summary}, {metrics['time/step']:.1f} s, {eta} remaining")
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        else:  # Excludes the initial evaluation from the estimate of the remaining time.
            self._start_time = time.perf_counter()
        if "eval/reward" in metrics:
            summary = (
                f"evaluation reward {metrics['eval/reward']:.3f} on "
                f"{metrics['eval/rows']:.0f} prompts"
            )
            if failed_count := metrics["eval/failed"]:
                summary += f"; {failed_count:.0f} samples failed, so this step cannot be best"
            self._print_line(step, summary)

    def close(self) -> None:
        self._bar.close()

    def _print_line(self, step: int, text: str) -> None:
        if multihost.is_primary():
            # A closed terminal or pipe must not end the run before it saves.
            with contextlib.suppress(OSError), self._bar.external_write_mode():
                print(f"step {step}/{self._last_step}: {text}", flush=True)
