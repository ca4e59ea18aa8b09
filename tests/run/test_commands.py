"""The train, evaluate and export commands, on one run of the `tiny` recipe."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import cli, evaluate, export, train
from jaxrl.models import export as model_export
from jaxrl.run.history import read_manifest
from tests.support.backends import get_backend, inject_backends
from tests.support.helpers import BF16, get_train_state, make_trainer, to_bytes
from tests.support.runs import get_state_bytes, read_json_lines

TINY = ["--config", "tiny", "--config.mesh.fsdp=1"]
STEP_METRICS = """
    mismatch/tokens_checked mismatch/tokens_differing mismatch/max_abs
    train/train_rollout_logprob_abs_diff training/rollout_probs_diff_max
    training/rollout_probs_diff_mean training/rollout_probs_diff_std
    training/rollout_actor_probs_pearson_corr reward/mean reward/failed train/loss train/kl
    train/entropy train/grad_norm train/skipped rollout/tokens rollout/truncated
    rollout/no_signal_groups time/step time/rollout time/update
"""


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("command")
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        train.main([*TINY, "--config.log.episodes=-1"])
    return directory / "runs", stdout.getvalue()


@pytest.fixture
def train_output(original_run):
    """Copies the run to runs/tiny, and returns what its command printed."""
    shutil.copytree(original_run[0], "runs")
    return original_run[1]


def test_train_learns_and_logs_every_step(train_output):
    lines = read_json_lines("runs/tiny/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(11))
    assert all(set(STEP_METRICS.split()) <= line.keys() for line in lines[1:])
    assert lines[-1]["eval/reward"] > lines[0]["eval/reward"] + 0.3
    assert "step 10/10" in train_output
    [events] = Path("runs/tiny/tensorboard").iterdir()
    assert events.read_bytes().count(b"mismatch/tokens_differing") == 10

    saved = read_json_lines("runs/tiny/episodes/000001.jsonl")
    assert [(line["group"], line["sample"]) for line in saved] == list(np.ndindex(4, 4))
    trainer = jaxrl.Trainer(jaxrl.load_config("tiny", {"run_dir": "unused", "mesh.fsdp": 1}))
    for line, episode in zip(saved, trainer.rollout(), strict=True):
        assert np.float32(line["logprobs"]).tobytes() == episode.logprobs.tobytes()
        assert line == episode.to_json()
    assert not Path("unused").exists()


def test_run_resumes_and_exports_after_it_is_moved(train_output):
    Path("runs/tiny").rename("moved")
    train.main(["--config", "moved/config.yaml", "--config.steps=12"])
    assert [line["step"] for line in read_json_lines("moved/metrics.jsonl")] == list(range(13))

    export.main(["moved", "out"])
    trained = jaxrl.Trainer(jaxrl.load_config("moved/config.yaml"))
    exported = jaxrl.Trainer(jaxrl.load_config("tiny", {"model.name": "out", "mesh.fsdp": 1}))
    assert trained.step == 12
    assert to_bytes(get_train_state(exported).model) == to_bytes(get_train_state(trained).model)


def test_evaluate_accepts_checkpoint_export_or_initial_model(train_output, capsys, monkeypatch):
    def run_evaluation(*arguments):
        capsys.readouterr()
        evaluate.main([*TINY, *arguments])
        return json.loads(capsys.readouterr().out)

    # The run has checked this backend at the sampler's shapes.
    backend = get_backend(read_manifest(Path("runs/tiny"))["kernels"], "bfloat16")
    inject_backends(monkeypatch, backend, is_checked=False)
    export.main(["runs/tiny", "out"])
    first, *_, last = read_json_lines("runs/tiny/metrics.jsonl")
    assert run_evaluation("--step=0")["eval/reward"] == first["eval/reward"]
    assert run_evaluation()["eval/reward"] == last["eval/reward"]
    assert run_evaluation("--config.model.name=out")["eval/reward"] == last["eval/reward"]

    overrides = ["data.eval=few=counting_eval,many=counting", "eval.samples=4"]
    overrides += ["eval.temperature=1", "eval.pass_reward=0.2"]
    report = run_evaluation(*(f"--config.{override}" for override in overrides))
    assert [report[f"eval/{name}"] for name in ("few/rows", "many/rows", "rows")] == [12, 188, 200]
    assert 0 < report["eval/pass@1"] < report["eval/pass@2"] <= report["eval/pass@4"] <= 1


def test_export_shards_large_model_in_either_dtype(monkeypatch):
    trainer = make_trainer()
    monkeypatch.setattr(model_export, "_MAX_SHARD_BYTES", 100_000)
    for dtype in ("float32", "bfloat16"):
        trainer.export(dtype, dtype)
        assert len(list(Path(dtype).glob("model-*.safetensors"))) > 2
        assert json.loads(Path(dtype, "config.json").read_text())["dtype"] == dtype
    exact, rounded = (make_trainer({"model.name": name}) for name in ("float32", "bfloat16"))
    assert get_state_bytes(exact) == get_state_bytes(trainer)
    exact_head, rounded_head = (
        np.asarray(get_train_state(loaded).model.lm_head.weight[...]) for loaded in (exact, rounded)
    )
    assert np.array_equal(exact_head.astype(BF16), rounded_head)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.optim.lr=1", "no setting optim.lr"),
        ("--config.data.train=rows.jsonl", "rows.jsonl, line 2"),
        ("--config.data.train=absent", "absent"),
        ("--config.mesh.tensor=16", "mesh.tensor=16"),
    ],
)
def test_train_returns_status_2_without_traceback_for_usage_error(argument, message, caplog):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n')
    assert cli.call_main(train.main, ["--config", "tiny", argument]) == 2
    assert message in caplog.text
    assert "Traceback" not in caplog.text
    assert not Path("runs").exists()


def test_train_rejects_run_dir_that_is_deleted_with_its_host(monkeypatch):
    monkeypatch.setenv("JAXRL_EPHEMERAL_DIRECTORY", ".")
    with pytest.raises(jaxrl.UsageError, match=r"run_dir=runs/tiny .* deleted with"):
        train.main(["--config=tiny"])
