"""Times `python -m jaxrl.train` from its start to its first step, on a file of a million rows.

The rows repeat GSM8K's, with a unique prefix. The model is `tiny`, so data loading dominates.

    python benchmarks/million_rows.py gsm8k/train.jsonl [--config.NAME=VALUE ...]
"""

import csv
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet

import jaxrl
from jaxrl import cli

ROW_COUNT = 1_000_000


def write_files(gsm8k_path: str, directory: Path) -> None:
    source_rows = itertools.cycle(map(json.loads, Path(gsm8k_path).read_text().splitlines()))
    rows = [
        {"question": f"{index}. {row['question']}", "answer": row["answer"].rpartition(" ")[2]}
        for index, row in zip(range(ROW_COUNT), source_rows, strict=False)
    ]
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with (directory / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    verl_rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": row["question"]}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            "extra_info": {"split": "train", "index": index},
        }
        for index, row in enumerate(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl_rows), directory / "rows.parquet")


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        raise jaxrl.UsageError(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        write_files(argv[0], Path(directory))
        for file in sorted(Path(directory).glob("rows.*")):
            settings = [
                f"data.train={file}",
                f"run_dir={file}.run",
                "data.eval=",
                "reward.fn=gsm8k",
            ]
            command = [sys.executable, "-m", "jaxrl.train", "--config=tiny", "--config.steps=1"]
            command += [*(f"--config.{setting}" for setting in settings), *argv[1:]]
            start_time = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                assert process.stdout
                next(line for line in process.stdout if line.startswith("step 1/"))
                seconds = time.perf_counter() - start_time
                process.communicate()
            print(
                json.dumps({"format": file.suffix, "first_step_done_seconds": seconds}), flush=True
            )


if __name__ == "__main__":
    cli.run_command(main)
