"""Complete runs through `Trainer.fit`: interrupting, resuming, branching and exporting."""

import gc
import json
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.run.checkpoints import list_checkpoint_steps
from tests.support.backends import FULL_MESH
from tests.support.helpers import KL_SETTINGS, ROWS, episodes_to_bytes, make_trainer
from tests.support.runs import (
    export_weights,
    get_state_bytes,
    limit_file_size,
    make_run_trainer,
    read_json_lines,
    read_results,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A trainer that has finished an uninterrupted run. Tests must not modify its directory."""
    trainer = make_run_trainer(tmp_path_factory.mktemp("reference"))
    trainer.fit()
    return trainer


def make_interrupted_trainer(signal_number, phase, step):
    """Returns a trainer that receives one signal in `phase`, while `trainer.step` is `step`."""
    unsent_signals = [signal_number]

    def send_signal(current_phase):
        if (current_phase, trainer.step) == (phase, step) and unsent_signals:
            signal.raise_signal(unsent_signals.pop())

    class ObservedEpisode(jaxrl.Episode):
        def __getattribute__(self, name):
            if name == "advantage":  # After the rollout, the update is the first to read it.
                send_signal("update")
            return super().__getattribute__(name)

    def sample_observed_episodes():
        return [ObservedEpisode(**vars(episode)) for episode in jaxrl.Trainer.rollout(trainer)]

    trainer = make_run_trainer(
        "run",
        on_reward=lambda _, is_evaluation: send_signal("eval" if is_evaluation else "rollout"),
    )
    trainer.rollout = sample_observed_episodes
    return trainer


def test_fit_saves_on_signal_and_resumes_bitwise_equal(reference):
    # A signal discards a rollout and an evaluation, but lets an update finish.
    for signal_number, phase, step, saved_step in [
        (signal.SIGHUP, "rollout", 1, 1),
        (signal.SIGTERM, "update", 1, 2),
        (signal.SIGINT, "eval", 3, 3),
    ]:
        # A background job may start with the signal ignored.
        previous_handler = signal.signal(signal_number, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as raised:
            make_interrupted_trainer(signal_number, phase, step).fit()
        assert signal.signal(signal_number, previous_handler) is signal.default_int_handler
        assert raised.value.status == 128 + signal_number
        assert list_checkpoint_steps(Path("run"))[-1] == saved_step
    last_weights = export_weights("run")

    resumed = make_run_trainer("run")
    assert resumed.step == 3
    resumed.fit()
    assert read_results("run") == read_results(reference.config.run_dir)
    assert get_state_bytes(resumed) == get_state_bytes(reference)
    assert list_checkpoint_steps(Path("run")) == [3, 6]
    assert export_weights("run", "--step=best") == last_weights


@pytest.mark.slow
def test_branch_continues_from_best_step_without_its_parent(reference):
    shutil.copytree(reference.config.run_dir, "parent")
    assert export_weights("parent", "--step=3") != export_weights("parent")
    same = make_run_trainer("same", {"branch_from": "parent@best"})
    same.fit()
    assert get_state_bytes(same) == get_state_bytes(reference)
    assert read_results("same")[0][-3:] == read_results("parent")[0][-3:]

    changes = {"branch_from": "parent@3", "optim.learning_rate": 1e-4}
    make_run_trainer("changed", changes | {"steps": 4, "checkpoint.keep": 2}).fit()
    assert list_checkpoint_steps(Path("changed")) == [3, 4]  # Step 3 was saved at the start.
    shutil.rmtree("parent")
    changed = make_run_trainer("changed", changes)
    changed.fit()
    assert get_state_bytes(changed) != get_state_bytes(reference)
    assert read_json_lines("changed/metrics.jsonl")[-1]["train/learning_rate"] == 1e-4


def test_fit_keeps_earlier_checkpoints_when_disk_is_full(reference):
    shutil.copytree(reference.config.run_dir, "run")
    trainer = make_run_trainer("run", {"steps": 8, "log.episodes": 0})
    message = r"earlier steps are intact: \[3, 6\]"
    with limit_file_size(50_000), pytest.raises(jaxrl.TrainingError, match=message):
        trainer.fit()
    resumed = make_run_trainer("run", {"steps": 7})
    assert get_state_bytes(resumed) == get_state_bytes(reference)
    resumed.fit()
    assert [line["step"] for line in read_json_lines("run/metrics.jsonl")] == list(range(8))


@pytest.mark.slow
def test_resume_after_crash_is_bitwise_equal_on_any_mesh():
    def make_shuffled_trainer(run_dir, mesh=None):
        options = {"steps": 5, "checkpoint.every": 2, "data.shuffle": True, "run_dir": run_dir}
        return make_trainer(KL_SETTINGS | options | (mesh or {}), eval_data=ROWS)

    uninterrupted = make_shuffled_trainer("uninterrupted")
    uninterrupted.fit()
    assert list_checkpoint_steps(Path("uninterrupted")) == [4, 5]

    crashed = make_shuffled_trainer("crashed")
    crashed.rollout = lambda: jaxrl.Trainer.rollout(crashed) if crashed.step < 3 else sys.exit()
    with pytest.raises(SystemExit):
        crashed.fit()
    with open("crashed/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "rew')
    Path("crashed/checkpoints/4.orbax-checkpoint-tmp").mkdir()

    resumed = make_shuffled_trainer("crashed")
    assert resumed.step == 2
    resumed.fit()
    assert read_results("crashed") == read_results("uninterrupted")
    assert get_state_bytes(resumed) == get_state_bytes(uninterrupted)

    sharded = make_shuffled_trainer("uninterrupted", FULL_MESH)
    assert get_state_bytes(sharded) == get_state_bytes(uninterrupted)
    assert episodes_to_bytes(sharded.rollout()) == episodes_to_bytes(uninterrupted.rollout())


def test_fit_runs_for_epochs_on_user_data_and_profiles_one_step(caplog):
    options = {"epochs": 1.5, "log.episodes": -1, "log.profile_step": 2}
    rows = [*ROWS, {"prompt": "y"}, {"prompt": "z"}]
    trainer = make_trainer(options | {"data.eval": "counting_eval"}, train_data=rows)
    trainer.fit()
    files = sorted(Path("runs/tiny/episodes").iterdir())
    row_indices = [episode["row"] for file in files for episode in read_json_lines(file)]
    assert row_indices[::3] == [*range(7), *range(7), 0]
    assert jaxrl.load_config("runs/tiny/config.yaml", {"steps": 9}).epochs == 0
    assert len(list(Path("runs/tiny/tensorboard").glob("plugins/profile/*/*.xplane.pb"))) == 1
    # The recipe's evaluation set does not apply to the user's data, so there is no step 0.
    assert "counting_eval" in caplog.text
    assert [line["step"] for line in read_json_lines("runs/tiny/metrics.jsonl")] == [1, 2, 3]
    with pytest.raises(jaxrl.UsageError, match="not empty"):
        trainer.export("runs/tiny")


def test_fit_freezes_gc_only_while_it_runs(gc_freeze_patch):
    freeze_counts = []

    def record_and_fail(episode):
        freeze_counts.append(gc.get_freeze_count())
        raise ValueError

    trainer = make_trainer({"steps": 1}, reward=record_and_fail)
    gc_freeze_patch.undo()
    gc.unfreeze()
    with pytest.raises(jaxrl.TrainingError):
        trainer.fit()
    assert min(freeze_counts) > 10_000
    assert gc.get_freeze_count() == 0


def test_trainer_summary_shows_first_prompt():
    summary = repr(make_trainer(train_data=[{"prompt": "Hello\x1b[2J"}, *ROWS]))
    assert json.dumps("user\nHello")[1:-1] + r"\x1b[2J" in summary


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized_programs")
def test_steps_compile_nothing_after_first_step():
    events = []

    def record_event(event, _seconds, **_):
        events.append(event)

    # These sizes give the sampler and the learner two buckets each.
    rows = [{"prompt": "x" * length} for length in (150, 140, 2, 3, 90, 5, 60, 60, 1, 170)]
    sizes = {"rollout.prompts": 2, "rollout.group_size": 12, "rollout.max_new_tokens": 120}
    trainer = make_trainer(sizes | {"optim.micro_batch_tokens": 512, "steps": 1}, train_data=rows)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        trainer.fit()
        assert any("backend_compile" in event for event in events)
        events.clear()
        for episode_count in (24, 1, 7, 13, 2):
            trainer.update(trainer.rollout()[:episode_count])
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [event for event in events if "backend_compile" in event]


@pytest.fixture(scope="module")
def four_device_trainer():
    def score_row(episode, prompt, extra_info, ground_truth, data_source):
        fields = (prompt[0]["content"], extra_info["index"], ground_truth, data_source)
        is_consistent = set(map(int, fields)) == {episode.row}
        return episode.row + episode.sample / 100 if is_consistent else None

    rows = [
        {
            "prompt": [{"role": "user", "content": str(index)}],
            "data_source": str(index),
            "reward_model": {"ground_truth": str(index)},
            "extra_info": {"index": index},
        }
        for index in range(23)
    ]
    options = {"mesh.data": 2, "mesh.fsdp": 2, "data.shuffle": True, "algo.minibatches": 3}
    options |= {"rollout.max_new_tokens": 6, "rollout.slots": 16, "mismatch.check_all": True}
    options |= {"data.max_prompt_tokens": 32, "optim.micro_batch_tokens": 128}
    return make_trainer(options, reward=score_row, train_data=rows)


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 7))
@example(7, 5)
@pytest.mark.slow
def test_columns_stay_with_their_sample_at_any_batch_size(
    four_device_trainer, prompt_count, group_size
):
    trainer = four_device_trainer
    trainer.config.rollout.prompts, trainer.config.rollout.group_size = prompt_count, group_size
    episodes = trainer.rollout()
    indices = [(episode.group, episode.sample) for episode in episodes]
    assert indices == list(np.ndindex(prompt_count, group_size))
    for episode in episodes:
        assert episode.reward == episode.row + episode.sample / 100
        prompt = trainer.tokenizer.decode(episode.tokens[: episode.prompt_length])
        assert f"\n{episode.row}<" in prompt
    metrics = trainer.update(episodes)
    assert metrics["mismatch/tokens_checked"] == metrics["rollout/tokens"]
    assert metrics["mismatch/tokens_differing"] == 0
