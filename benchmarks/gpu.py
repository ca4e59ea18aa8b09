"""Times each workload on one GPU beside its hardware floor, and prints a row as each one ends.

All workloads compile concurrently, each in its own process. They then run one at a time.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.floors import DeviceRates, StepWork, measure_device_rates
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

WORKER_COMMAND = [sys.executable, "-m", "benchmarks.gpu_worker"]
# These processes return each buffer to the driver when it is freed.
UNPOOLED = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
COLUMNS = (
    *("Workload", "Trainer", "Rollout, s (floor)", "Update, s (floor)"),
    *("Rollout, tokens/s", "Tokens that differ"),
)


def start_worker(
    name: str, model_directory: Path, step_count: int, environment: dict[str, str]
) -> subprocess.Popen[str] | None:
    """Returns a worker that has compiled and waits for the GPU, or None if it failed."""
    command = [*WORKER_COMMAND, name, str(model_directory)]
    check = subprocess.run(command, env=environment | UNPOOLED, stdout=subprocess.PIPE, text=True)
    if check.returncode:
        return None
    worker = subprocess.Popen(
        [*command, check.stdout.split()[-1], str(step_count)],
        env=environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return worker if worker.stdout.readline() else None


def format_jaxrl_cells(result: dict[str, Any], rates: DeviceRates) -> list[str]:
    rollout_floor, update_floor = StepWork(*result["work"]).compute_floor_seconds(rates)
    update, mismatch = "", "not checked"
    if "time/update" in result:
        update = f"{result['time/update']:.2f} ({update_floor:.2f})"
        mismatch = f"{result['mismatch/tokens_differing']} of {result['mismatch/tokens_checked']:,}"
    return [
        f"jaxrl, `{result['backend']}`, {result['slots']} slots",
        f"{result['time/rollout']:.2f} ({rollout_floor:.2f})",
        update,
        f"{result['rollout/tokens'] / result['time/rollout']:,.0f}",
        mismatch,
    ]


def measure_trl(
    name: str, environment: dict[str, str], options: argparse.Namespace, *variant: str
) -> list[str]:
    label = ", ".join(["TRL", *variant])
    command = [options.trl, "-m", "benchmarks.trl_step", name, "", str(options.steps), *variant]
    try:
        output = subprocess.check_output(command, env=environment, timeout=options.trl_timeout)
    except subprocess.TimeoutExpired:
        return [label, f"over {options.trl_timeout} s in total"]
    except subprocess.CalledProcessError:
        return [label, "failed"]
    result = json.loads(output.splitlines()[-1])
    durations = (f"{result[phase]:.2f}" for phase in ("sampling_seconds", "update_seconds"))
    return [
        label,
        *durations,
        f"{result['tokens'] / result['sampling_seconds']:,.0f}",
        "not checked",
    ]


def print_row(*cells: str) -> None:
    print("|", " | ".join([*cells, *[""] * (len(COLUMNS) - len(cells))]), "|", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    choices = [name for name, workload in WORKLOADS.items() if workload.preset]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=[*GPU_WORKLOADS])
    parser.add_argument("--steps", type=int, default=2, help="including one warm-up step")
    parser.add_argument("--trl", help="a Python that has trl and peft, to time TRL as well")
    parser.add_argument("--trl-timeout", type=int, default=600, help="seconds for each TRL run")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error(f"--steps={options.steps} leaves no step to time after the warm-up.")
    return options


def main() -> int:
    options, start_time, environment = parse_arguments(), time.perf_counter(), dict(os.environ)
    os.environ.update(UNPOOLED)
    device = jax.local_devices()[0]
    rates = measure_device_rates(size=8192 if device.platform == "gpu" else 512)
    print(
        f"{device.device_kind}, jax {jax.__version__}. Floors use the measured rates: "
        f"{rates.bytes_per_second / 1e12:.2f} TB/s, {rates.flops_per_second / 1e12:.0f} TFLOP/s.",
        flush=True,
    )
    with contextlib.ExitStack() as stack:
        model_root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = {
                name: pool.submit(start_worker, name, model_root / name, options.steps, environment)
                for name in options.workloads
            }
        workers = {name: future.result() for name, future in futures.items()}
        for worker in filter(None, workers.values()):
            stack.callback(worker.kill)
        print(f"Compiled in {time.perf_counter() - start_time:.0f} s.\n")
        print_row(*COLUMNS)
        print("|---" * len(COLUMNS) + "|")
        failure_count = 0
        for name, worker in workers.items():
            output = worker.communicate("\n")[0] if worker else ""
            if worker and worker.returncode == 0:
                print_row(f"`{name}`", *format_jaxrl_cells(json.loads(output), rates))
            else:
                print_row(f"`{name}`", "jaxrl", "failed")
                failure_count += 1
        for name in options.workloads if options.trl else ():
            if not WORKLOADS[name].request_lengths and WORKLOADS[name].kernels == "auto":
                trl_environment = environment | {"RANDOM_MODEL": str(model_root / name)}
                print_row(f"`{name}`", *measure_trl(name, trl_environment, options))
                if not WORKLOADS[name].image_size:  # TRL's continuous batching takes only text.
                    cells = measure_trl(name, trl_environment, options, "continuous")
                    print_row(f"`{name}`", *cells)
    print(f"\nFinished in {time.perf_counter() - start_time:.0f} s.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
