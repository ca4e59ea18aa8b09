"""Times training steps of jaxrl, TRL and Tunix in alternating runs, and prints the medians."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile

from huggingface_hub import constants

from benchmarks.workloads import WORKLOADS

# Without these, page faults slow TRL and Tunix by 1.4 times or more.
MALLOC_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}
COLUMNS = {
    "step_seconds": "Step (s)",
    "sampling_seconds": "Sampling (s)",
    "update_seconds": "Update (s)",
    "tokens_per_second": "Tokens/s",
    "peak_gib": "Peak (GiB)",
    "compile_seconds": "Compiling (s)",
    "first_step_seconds": "First step done (s)",
    "floor_percent": "Floor reached (%)",
    "sampling_gb_per_second": "Sampling (GB/s)",
    "update_tflop_per_second": "Update (TFLOP/s)",
}
CPU_WORKLOADS = [name for name, workload in WORKLOADS.items() if not workload.preset]
TRAINING_WORKLOADS = [name for name, workload in WORKLOADS.items() if not workload.request_lengths]
TUNIX_WORKLOADS = {*CPU_WORKLOADS} - {"tools", "images"}


def run_benchmark(python: str, script: str, *arguments: str) -> dict[str, float] | None:
    with tempfile.TemporaryDirectory() as directory:
        paths = {
            "XDG_CACHE_HOME": directory,
            "HF_HOME": constants.HF_HOME,
            "RANDOM_MODEL": directory,
        }
        if WORKLOADS[arguments[0]].is_random:
            writer = [sys.executable, "-m", "benchmarks.random_model"]
            subprocess.run([*writer, arguments[0], directory], check=True)
        process = subprocess.run(
            [python, "-m", f"benchmarks.{script}", *arguments],
            env=os.environ | MALLOC_ENVIRONMENT | paths,
            capture_output=True,
            text=True,
        )
    if process.returncode:
        print(
            f"{script} exited with {process.returncode}: {process.stderr[-1500:]}", file=sys.stderr
        )
        return None
    result = json.loads(process.stdout.splitlines()[-1])
    print(script, *arguments, result, file=sys.stderr, flush=True)
    if "floor_seconds" in result:
        result["floor_percent"] = 100 * result["floor_seconds"] / result["step_seconds"]
    return result


def plot_speeds(speeds: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 0.9 + 0.35 * len(speeds)), layout="constrained")
    axis, names = figure.subplots(), sorted(speeds, key=speeds.__getitem__)
    axis.bar_label(axis.barh(names, [speeds[name] for name in names]), fmt="%.0f", padding=3)
    axis.set(xlabel="Sampled tokens per second of step time")
    axis.margins(x=0.1)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's test.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=TRAINING_WORKLOADS, default=CPU_WORKLOADS)
    parser.add_argument("--trl", help="a Python that has trl, peft and pillow")
    parser.add_argument("--tunix", help="a Python that has google-tunix")
    parser.add_argument("--plain", action="store_true", help="also jaxrl on plain arithmetic")
    parser.add_argument("--continuous", action="store_true", help="also TRL's continuous batching")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="per run, including the warm-up")
    parser.add_argument("--chart", help="the image file for a chart of workload w")
    options = parser.parse_args()
    trainers = {
        "jaxrl": (sys.executable, "jaxrl_step"),
        "Tunix": (options.tunix, "tunix_step"),
        "jaxrl, plain": (options.plain and sys.executable, "jaxrl_step", "plain"),
        "TRL": (options.trl, "trl_step"),
        "TRL, continuous": (options.continuous and options.trl, "trl_step", "continuous"),
    }
    results = collections.defaultdict(list)
    for workload in options.workloads:
        for name, (python, script, *variant) in [*trainers.items()] * options.rounds:
            if python and (name != "Tunix" or workload in TUNIX_WORKLOADS):
                arguments = workload, options.gsm8k, str(options.steps), *variant
                results[workload, name] += filter(None, [run_benchmark(python, script, *arguments)])

    print("| Workload | Trainer |", " | ".join(COLUMNS.values()), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for (workload, name), runs in results.items():
        columns = ([run[column] for run in runs if column in run] for column in COLUMNS)
        cells = (f"{statistics.median(values):.1f}" if values else "" for values in columns)
        print(f"| {workload} | {name} |", " | ".join(cells), "|")
    if options.chart:
        w_runs = {
            name: runs for (workload, name), runs in results.items() if workload == "w" and runs
        }
        speeds = {
            n: statistics.median(r["tokens_per_second"] for r in runs) for n, runs in w_runs.items()
        }
        plot_speeds(speeds, options.chart)


if __name__ == "__main__":
    main()
