"""What a job writes to its run directory. The jobs take no training steps."""

import json

import pytest

import jaxrl
from jaxrl import train
from jaxrl.run import history
from jaxrl.run.checkpoints import list_checkpoint_steps
from tests.support.runs import (
    HARDWARE,
    JOB_ROWS,
    RUN_DIR,
    make_scaled_reward,
    open_run,
    run_job,
    start_job,
)


def find_best_step():
    return history.find_checkpoint(RUN_DIR, "best").step


def test_best_skips_incomplete_evaluation(state):
    incomplete = {"eval/reward": -0.1, "eval/failed": 11}
    run_job([-1.0, incomplete, -2.0], state, overrides={"checkpoint.keep": 1})
    assert (find_best_step(), list_checkpoint_steps(RUN_DIR)) == (1, [1, 3])


@pytest.mark.parametrize(
    "change",
    [
        {"eval_rows": [JOB_ROWS[0] | {"limit": 9}]},
        {"overrides": {"eval.max_new_tokens": 3}},
        {"reward": make_scaled_reward(2), "overrides": {"accept_changes": True}},
    ],
    ids=["data", "setting", "reward"],
)
def test_best_restarts_when_evaluation_changes(change, state):
    run_job([9.0], **{"reward": make_scaled_reward(1)} if "reward" in change else {})
    run_job([2.0, 1.0, 1.0], **change)
    run_job([1.0], state, **change)
    # The former best, the best, and the latest two.
    assert (find_best_step(), list_checkpoint_steps(RUN_DIR)) == (2, [1, 2, 4, 5])


def test_best_continues_when_evaluation_is_renamed_or_paused():
    run_job([9.0])
    run_job([], eval_rows="")
    run_job([2.0], eval_rows={"renamed": JOB_ROWS}, overrides={"eval.every": 7})
    assert find_best_step() == 1


def test_job_archives_results_of_steps_that_it_reruns():
    run_job([1.0, 2.0], should_save=False)
    expected_metrics = (RUN_DIR / "metrics.jsonl").read_bytes()
    run_job([3.0])
    run_job([])
    assert [path.name for path in (RUN_DIR / "superseded").iterdir()] == ["1"]
    assert (RUN_DIR / "superseded/1/metrics.jsonl").read_bytes() == expected_metrics
    assert len(list(RUN_DIR.glob("superseded/1/episodes/*"))) == 2
    assert history.read_metrics(RUN_DIR) == {1: {"step": 1, "eval/reward": 3.0}}


def test_job_is_rejected_while_or_after_another_job_runs():
    directory, model = open_run()

    def start_second_job():
        with directory.open_for_writing(0, model, HARDWARE):
            pytest.fail("The second job acquired the directory.")

    with start_job():
        with pytest.raises(jaxrl.UsageError, match="another job is running"):
            start_second_job()
        with pytest.raises(jaxrl.UsageError, match="another job is running"):
            train.main(["--config=tiny", "--config.run_dir=run", "--config.model.name=absent"])
    run_job([1.0])
    with pytest.raises(jaxrl.UsageError, match=r"another job has trained .* to step 1"):
        start_second_job()
    assert list(history.read_metrics(RUN_DIR)) == [1]


def test_wandb_receives_metrics_under_one_id_across_jobs():
    for _ in range(2):
        run_job([{"mismatch/tokens_differing": 0}], overrides={"log.wandb": "project"})
    logs = list(RUN_DIR.glob("wandb/offline-run-*/*.wandb"))
    run_id = json.loads((RUN_DIR / "run.json").read_text())["id"]
    assert {log.name for log in logs} == {f"run-{run_id}.wandb"}
    assert all(b"mismatch/tokens_differing" in log.read_bytes() for log in logs)
