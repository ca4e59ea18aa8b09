"""Times rollouts in which each turn is followed by a tool latency of 0 to 2 s.

The lower bound is the larger of two times: the same rollout without latency, and the slowest
episode, which is its latencies plus its tokens at the rate of an episode decoded alone. The batch
sizes range from latency-bound to compute-bound.

    python benchmarks/slow_tools.py [--config.NAME=VALUE ...]
"""

import asyncio
import json
import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import cli
from jaxrl.planning.compilation import compile_programs

ROLLOUT_SETTINGS = ["slots=16", "group_size=8", "max_new_tokens=1024", "max_turns=4"]


def get_scale_path() -> Path:
    """Returns the file with the latency factor, which the environment's worker process reads."""
    return Path(os.environ["SLOW_TOOLS_SCALE_FILE"])


class SlowEnvironment(jaxrl.Environment):
    def start(self, row: Mapping[str, Any]) -> None:
        self.latency_seconds, self.scale = 0.0, float(get_scale_path().read_text())

    async def reply(self, completion: str) -> str:
        seconds = zlib.crc32(completion.encode()) / 2**31
        self.latency_seconds += seconds
        await asyncio.sleep(seconds * self.scale)
        return "Go on."

    def close(self) -> float:
        return self.latency_seconds


def time_rollout(
    trainer: jaxrl.Trainer, prompt_count: int, group_size: int, latency_scale: float
) -> tuple[float, list[jaxrl.Episode]]:
    trainer.config.rollout.prompts, trainer.config.rollout.group_size = prompt_count, group_size
    get_scale_path().write_text(str(latency_scale))
    start_time = time.perf_counter()
    episodes = trainer.rollout()
    return time.perf_counter() - start_time, episodes


def main(argv: Sequence[str]) -> None:
    for prompt_count in (4, 8, 16):
        settings = (*ROLLOUT_SETTINGS, f"prompts={prompt_count}")
        arguments = ["--config=tiny", *(f"--config.rollout.{each}" for each in settings), *argv]
        config = cli.parse_config("benchmarks.slow_tools", __doc__, arguments)
        trainer = jaxrl.Trainer(config, tools=[SlowEnvironment])
        compile_programs(trainer.plan.trace_programs())
        time_rollout(trainer, 1, 1, latency_scale=0)
        episode_seconds, [episode] = time_rollout(trainer, 1, 1, latency_scale=0)
        token_seconds = episode_seconds / len(episode.logprobs)
        runs = [time_rollout(trainer, prompt_count, 8, scale) for scale in (0, 1) * 3]
        compute, rollout = (statistics.median(s for s, _ in runs[scale::2]) for scale in (0, 1))
        episodes = runs[-1][1]
        slowest = max(
            (e.scores["environment"] or 0) + token_seconds * len(e.logprobs) for e in episodes
        )
        times = {"compute_seconds": compute, "slowest_seconds": slowest, "rollout_seconds": rollout}
        ratio = rollout / max(compute, slowest)
        print(json.dumps({"episodes": len(episodes), **times, "ratio": ratio}), flush=True)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as scale_file:
        os.environ["SLOW_TOOLS_SCALE_FILE"] = scale_file.name
        cli.run_command(main)
