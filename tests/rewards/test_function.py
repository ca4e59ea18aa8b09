"""Reward functions receive the arguments that jaxrl, TRL, Tunix and verl document."""

import asyncio
import json
import re
from pathlib import Path

import numpy as np
import pytest

from jaxrl import UsageError
from tests.support.tasks import (
    REWARD_ROWS,
    add,
    compute_rewards,
    create_finished_episodes,
    format_call,
    make_reward_task,
    make_tool_task,
    run_turns,
    score_completions,
    score_episodes,
)


def score_sample(completion, answer, level, unused=3):
    return (completion == answer) * level


async def score_async(completion, **columns):
    await asyncio.sleep(0)
    return score_sample(completion, columns["answer"], columns["Level"])


def score_trl(prompts, completions, **columns):
    assert len(set(prompts)) == 1
    return np.array(
        [*map(score_sample, completions, columns["label"], columns["Level"], strict=True)]
    )


def score_verl(data_source, solution_str, ground_truth, extra_info=None):
    return {
        "score": score_sample(solution_str, ground_truth, 10 + 10 * int(ground_truth)),
        "acc": True,
    }


@pytest.mark.parametrize("function", [score_sample, score_async, score_trl, score_verl])
def test_reward_gets_its_samples_columns_for_each_signature(function):
    assert compute_rewards(function) == [10, 0, 0, 20]


def test_reward_gets_messages_that_end_with_the_completion():
    assert compute_rewards(lambda messages: len(messages) + int(messages[-1]["content"])) == [
        2,
        3,
        2,
        3,
    ]


def test_async_reward_runs_inside_a_running_event_loop():
    async def run_cell():
        return compute_rewards(score_async)

    assert asyncio.run(run_cell()) == [10, 0, 0, 20]


def test_trl_reward_gets_messages_for_chat_rows_unless_strings_is_set():
    rows = [{"prompt": [{"role": "user", "content": "a"}]}]
    assert compute_rewards(
        lambda completions: [int(c[0]["content"]) for c in completions], rows
    ) == [0, 1]

    def score_tunix(prompts, completions):
        return [prompts[0].count("<|im_start|>") + int(text) for text in completions]

    assert compute_rewards(score_tunix, rows, strings=True) == [2, 3]


def test_trl_reward_gets_optimizer_steps_in_trainer_state():
    def compute_reward(completions, **kwargs):
        state = kwargs["trainer_state"]
        return [state.global_step, state.max_steps]

    task = make_tool_task("", {"algo.minibatches": 2}, REWARD_ROWS, compute_reward)
    task.rewards.set_step(3, 10)
    assert score_completions(task)[0] == [6, 20, 6, 20]


@pytest.mark.parametrize("workers", [0, 1])
def test_trl_reward_logs_metrics_and_columns(workers):
    def compute_reward(completions, log_metric, log_extra, **columns):
        log_metric("level", columns["Level"][0])
        log_extra("parsed", [float("nan") if text == "0" else text for text in completions])
        return [1, 1]

    task = make_reward_task(compute_reward, workers=workers)
    episodes = create_finished_episodes(task)
    metrics = score_episodes(task, episodes)
    assert metrics["compute_reward/level"] == 15
    saved = json.loads(json.dumps([episode.to_json() for episode in episodes], allow_nan=False))
    assert [line["extras"]["parsed"] for line in saved] == ["NaN", "1"] * 2


def test_trl_reward_gets_a_group_without_naming_completions():
    assert compute_rewards(lambda completion_ids, **kwargs: [*map(len, completion_ids)]) == [2] * 4


def test_trl_reward_gets_tool_names_in_completions():
    def compute_reward(completions):
        return [completions[0][1] == {"role": "tool", "content": "1", "name": "add"}]

    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    task = make_tool_task([add], rows=rows, reward=compute_reward)
    assert run_turns(task, format_call("add", a=1), "1")[0].reward == 1


def test_verl_batch_reward_gets_lists_and_reward_kwargs():
    def compute_reward(data_sources, solution_strs, ground_truths, extra_infos, scale):
        assert [info["num_turns"] for info in extra_infos] == [2, 2]
        pairs = zip(solution_strs, ground_truths, strict=True)
        return [{"score": scale * (text == truth)} for text, truth in pairs]

    assert compute_rewards(compute_reward, kwargs={"scale": 3}) == [3, 0, 0, 3]


def test_verl_reward_gets_every_keyword_through_kwargs():
    def compute_reward(solution_str, **kwargs):
        assert (kwargs["data_source"], kwargs["ground_truth"]) == ("quiz", "7")
        return kwargs["bonus"] + kwargs["extra_info"]["index"]

    row = {"prompt": "a", "data_source": "quiz", "extra_info": {"index": 5}}
    rows = [row | {"reward_model": {"ground_truth": "7"}}]
    assert compute_rewards(compute_reward, rows, kwargs={"bonus": 1}) == [6, 6]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("last_number", {"answer"}),
        (lambda completion, level: 0, {"Level"}),
        (lambda solution_strs, ground_truths: 0, {"answer"}),
        (lambda completions, **columns: 0, None),
        (lambda episode: 0, None),
    ],
)
def test_rewards_list_the_columns_that_they_read(reward, expected):
    assert make_reward_task(reward).rewards.get_column_names() == expected


def test_reward_loads_from_a_file_or_a_module():
    Path("sibling_module.py").write_text("BONUS = 2")
    Path("user_reward.py").write_text("from sibling_module import BONUS\ndef score(): return BONUS")
    assert compute_rewards("user_reward.py:score", workers=1) == [2] * 4
    assert (
        compute_rewards("jaxrl.rewards.builtin:exact") == compute_rewards("exact") == [1, 0, 0, 1]
    )


def test_reward_loads_with_an_undefined_annotation():
    Path("typed.py").write_text("def score(completion: NotImported): return int(completion)")
    assert compute_rewards("typed.py:score", workers=1) == [0, 1, 0, 1]


def test_reward_file_is_rejected_if_it_exits_on_import():
    Path("reward.py").write_text("import sys\nsys.exit(2)")
    with pytest.raises(UsageError, match=r"reward\.py, line 2: SystemExit"):
        make_reward_task("reward.py:score")


@pytest.mark.parametrize(
    ("function", "rows", "message"),
    [
        ("", REWARD_ROWS, "reward.fn is not set"),
        ("exat", REWARD_ROWS, "Did you mean exact?"),
        ("nowhere.py:score", REWARD_ROWS, "reward.fn: the file nowhere.py does not exist"),
        ("json:lods", REWARD_ROWS, "Did you mean loads?"),
        (lambda completon: 0, REWARD_ROWS, "Did you mean completion?"),
        ("exact", [*REWARD_ROWS, {"question": "c"}], "data.train, row 2 has no such column"),
        (score_verl, [{"question": "c"}], "Set data.answer_key"),
    ],
)
def test_task_rejects_an_invalid_reward(function, rows, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_reward_task(function, rows)
