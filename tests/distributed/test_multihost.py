"""Several processes on loopback, as the hosts of one job."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import psutil
import pytest
import yaml

import jaxrl
from jaxrl.distributed import multihost
from jaxrl.run.checkpoints import list_checkpoint_steps
from tests.support.helpers import assert_exact_update, make_config, mark_long
from tests.support.models import get_family_settings
from tests.support.runs import FIXTURES, flip_bit, read_json_lines, read_results
from tests.support.tool_user import ROWS as TOOL_ROWS

SCRIPT = Path(__file__).parents[2] / "launch/local.sh"
TASK_SOURCE = '''
import asyncio, os, random, zlib

import jaxrl

def record_event(event):
    with open("host" + os.environ.get("JAXRL_HOST_INDEX", ""), "a") as file:
        print(event, file=file)

async def roll() -> str:
    """Returns a constant after a random delay."""
    record_event("call")
    await asyncio.sleep(random.random() * 0.05)
    return "six"

class RandomTurnCount(jaxrl.Environment):
    async def reply(self, completion):
        text = await roll()
        return text if zlib.crc32(completion.encode()) % 3 else None

def compute_reward(episode):
    record_event(episode.group)
    if os.path.exists("inject_failure") and episode.group == 1:
        raise KeyError("on one host")
    return zlib.crc32(episode.tokens.tobytes()) / 2**32
'''
# Runs two commands in each process, since starting the processes takes most of the time.
DRIVER_SOURCE = """
import sys
from pathlib import Path

sys.modules["torch"] = None  # tensorboardX would take seconds to import it.

from jaxrl import cli, train
from jaxrl.distributed import multihost
from jaxrl.run.checkpoints import Checkpoint

def verify_checkpoint(_argv):
    Checkpoint(Path("corrupt").absolute(), 2).verify_training_state()

def main(argv):
    multihost.initialize_distributed()
    assert cli.call_main(verify_checkpoint, []) == 2
    train.main(argv)

cli.run_command(main)
"""


def write_recipe(settings, rows):
    Path("task.py").write_text(TASK_SOURCE)
    Path("rows.json").write_text(json.dumps(rows))
    defaults = {"mesh.fsdp": -1, "data.train": "rows.json", "reward.fn": "task.py:compute_reward"}
    Path("recipe.yaml").write_text(yaml.safe_dump(make_config(settings | defaults).to_dict()))


def write_multi_turn_recipe(settings, tool_name):
    defaults = {
        "steps": 3,
        "data.eval": "rows.json",
        "rollout.tools": f"task.py:{tool_name}",
        "rollout.prompts": 5,
        "rollout.group_size": 3,
        "rollout.slots": 8,
        "checkpoint.every": 2,
        "log.episodes": -1,
    }
    write_recipe(settings | defaults, TOOL_ROWS)


@contextlib.contextmanager
def launch_job(host_count, *settings, device_count=1, module="jaxrl.train"):
    flags = [f"--config.{setting}" for setting in settings]
    environment = {"PYTHON": sys.executable, "JAX_NUM_CPU_DEVICES": str(device_count)}
    with subprocess.Popen(
        [SCRIPT, str(host_count), "--config=recipe.yaml", *flags],
        env=os.environ | environment | {"MODULE": module},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def wait_for_exit(job, expected_status):
    """Returns the output that has not been read yet."""
    output = job.stdout.read()
    assert job.wait() == expected_status, output
    return output


def signal_last_host(job, step, signal_number):
    """Sends the signal once `step` is logged, and returns the output up to that line."""
    output = ""
    while f"step {step}/" not in output:
        line = job.stdout.readline()
        assert line, output
        output += line
    max(psutil.Process(job.pid).children(), key=lambda host: host.pid).send_signal(signal_number)
    return output


def make_single_host_trainer(run_dir):
    return jaxrl.Trainer(jaxrl.load_config("recipe.yaml", {"mesh.fsdp": 1, "run_dir": run_dir}))


def assert_steps_are_exact(step_count):
    lines = [line for line in read_json_lines("runs/tiny/metrics.jsonl") if line["step"]]
    assert [line["step"] for line in lines] == list(range(1, step_count + 1))
    for line in lines:
        assert line["mismatch/tokens_checked"] == line["rollout/tokens"]
        assert line["train/grad_norm"] > line["mismatch/tokens_differing"] == 0


def assert_first_rollout_equals_single_host():
    episodes = make_single_host_trainer("unused").rollout()
    expected = json.loads(json.dumps([episode.to_json() for episode in episodes]))
    assert read_json_lines("runs/tiny/episodes/000001.jsonl") == expected
    assert len({len(episode["messages"]) for episode in expected}) > 2


@pytest.mark.slow
def test_two_hosts_match_one_host_and_share_errors_and_signals():
    # With many stop tokens, a random mixture of experts takes several short turns.
    settings, _ = get_family_settings("qwen3_moe", eos_token_id=list(range(128, 160)))
    sizes = {"data.max_prompt_tokens": 64, "rollout.max_new_tokens": 120, "eval.max_new_tokens": 48}
    write_multi_turn_recipe(settings | sizes | {"optim.micro_batch_tokens": 192}, "RandomTurnCount")
    Path("driver.py").write_text(DRIVER_SOURCE)
    shutil.copytree(FIXTURES / "format_2/tools", "corrupt")
    shutil.copytree("corrupt/checkpoints/2", "corrupt/checkpoints/1")
    flip_bit(Path("corrupt/checkpoints/2"))

    with launch_job(2, "steps=1000", module="driver") as job:
        output = signal_last_host(job, 2, signal.SIGTERM) + wait_for_exit(job, 143)
    assert output.count("Step 1 is intact") == output.count("Stopped by SIGTERM") == 2
    saved_step = list_checkpoint_steps(Path("runs/tiny"))[-1]
    assert_steps_are_exact(saved_step)
    events = [set(Path(f"host{index}").read_text().split()) for index in range(2)]
    assert events == [{"call", "0", "2", "4"}, {"call", "1", "3"}]

    assert_first_rollout_equals_single_host()
    resumed = make_single_host_trainer("runs/tiny")
    assert resumed.step == saved_step
    assert_exact_update(resumed, resumed.rollout())


@pytest.mark.long
def test_job_ends_when_host_dies_and_resumes_on_other_host_count(tool_user):
    write_multi_turn_recipe(tool_user, "roll")
    with launch_job(4, "steps=1000") as job:
        signal_last_host(job, 5, signal.SIGKILL)
        wait_for_exit(job, 137)
    saved_step = list_checkpoint_steps(Path("runs/tiny"))[-1]
    with launch_job(2, f"steps={saved_step + 2}", "mesh.tensor=2", device_count=2) as job:
        assert f"Loading step {saved_step} " in wait_for_exit(job, 0)
    assert_steps_are_exact(saved_step + 2)
    assert_first_rollout_equals_single_host()


@pytest.mark.long
def test_resumed_job_is_bitwise_equal_and_errors_reach_every_host(tool_user):
    write_multi_turn_recipe(tool_user, "roll")
    settings = ["algo.kl_coef=0.01", "algo.preset=gspo", "algo.minibatches=2", "data.eval="]
    for run_dir, step_count in [("uninterrupted", 4), ("resumed", 2), ("resumed", 4)]:
        with launch_job(2, f"run_dir={run_dir}", f"steps={step_count}", *settings) as job:
            wait_for_exit(job, 0)
    assert read_results("resumed") == read_results("uninterrupted")

    with launch_job(2, "mesh.tensor=2") as job:
        assert wait_for_exit(job, 2).count("mesh.tensor=2") == 2
    with launch_job(2, "check.tokens=2000", module="jaxrl.check") as job:
        wait_for_exit(job, 0)
    Path("inject_failure").touch()
    with launch_job(2, "steps=1") as job:
        assert "KeyError: 'on one host'" in wait_for_exit(job, 0)
    assert read_json_lines("runs/tiny/metrics.jsonl")[-1]["reward/failed"] == 3


@pytest.mark.parametrize("dtype", mark_long("bfloat16", "float32"))
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl", "lora"])
def test_family_has_no_mismatch_on_two_hosts(family, dtype):
    def save_image(image):
        image.save(path := f"{id(image)}.png")
        return path

    settings, rows = get_family_settings(family)
    rows = [row | {"images": list(map(save_image, row.get("images", [])))} for row in rows]
    overrides = {"steps": 2, "model.dtype": dtype, "optim.micro_batch_tokens": 256}
    write_recipe(settings | overrides, rows)
    with launch_job(2) as job:
        wait_for_exit(job, 0)
    assert_steps_are_exact(2)


def test_backend_failure_is_transient(monkeypatch):
    def raise_error():
        raise RuntimeError("Unable to initialize backend 'tpu'")

    monkeypatch.setattr(jax, "devices", raise_error)
    with pytest.raises(jaxrl.TransientError, match="backend failed to start"):
        multihost.initialize_backend()
