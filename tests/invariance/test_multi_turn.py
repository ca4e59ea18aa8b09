"""Every turn of an episode with tools is exact, in whatever order the tool calls finish."""

import asyncio
import copy

import pytest

import jaxrl
from tests.support.backends import record_freed_lengths
from tests.support.helpers import assert_exact_update, episodes_to_bytes, make_trainer
from tests.support.tool_user import ROWS, roll

slow = pytest.mark.slow
SMALL_CACHE = {"rollout.slots": 5, "rollout.cache_tokens": 1}


def make_tool_trainer(settings, tools=(roll,)):
    return make_trainer(settings, train_data=ROWS, tools=tools)


@pytest.fixture(scope="module")
def first_rollout(tool_user):
    """The episodes of the untrained model. Tests must not modify them."""
    return make_tool_trainer(tool_user).rollout()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"model.dtype": "float32", "rollout.repetition_penalty": 1.02, "rollout.top_p": 0.99},
            marks=slow,
        ),
    ],
    ids=str,
)
def test_one_to_eight_turns_are_exact_with_parallel_calls(tool_user, settings, request):
    if settings:  # The bf16 case covers the smaller slot bucket.
        request.getfixturevalue("single_bucket")
    trainer, turn_counts = make_tool_trainer(tool_user | settings), set()
    while trainer.step < 2 or turn_counts != set(range(1, 9)):
        assert trainer.step < 8, f"The only turn counts are {turn_counts}."
        episodes = trainer.rollout()
        metrics = assert_exact_update(trainer, episodes)
        turn_counts |= {len(episode.turns) for episode in episodes}
        assert any(len(m.get("tool_calls", ())) > 1 for e in episodes for m in e.messages)
        assert metrics["tools/calls"] > 2 * metrics["tools/errors"]
        for turn in range(1, max(len(episode.turns) for episode in episodes) + 1):
            spans = [e.turns[turn - 1] for e in episodes if len(e.turns) >= turn]
            token_count = sum(span.stop - span.start for span in spans)
            assert metrics[f"mismatch/turn_{turn}/tokens_checked"] == token_count
            assert metrics[f"mismatch/turn_{turn}/tokens_differing"] == 0


@pytest.mark.parametrize(
    "layout",
    [
        {},  # Only the tool's random delays differ.
        SMALL_CACHE,
        pytest.param(
            SMALL_CACHE | {"rollout.slots": 24, "mesh.fsdp": 2, "mesh.tensor": 2}, marks=slow
        ),
    ],
    ids=str,
)
def test_episodes_are_independent_of_delays_evictions_and_mesh(
    tool_user, first_rollout, layout, monkeypatch
):
    freed_lengths = record_freed_lengths(monkeypatch)
    trainer = make_tool_trainer(tool_user | layout)
    episodes = trainer.rollout()
    # Without evictions, each episode and each prompt is freed once.
    assert (len(freed_lengths) > len(episodes) + len(ROWS)) == bool(layout)
    assert episodes_to_bytes(episodes) == episodes_to_bytes(first_rollout)
    # On one device, the previous test has checked the same episodes with the same gradient pass.
    assert_exact_update(trainer, episodes if "mesh.fsdp" in layout else episodes[-6:])


def test_mismatch_is_counted_in_its_turn(tool_user, first_rollout):
    trainer = make_tool_trainer(tool_user | {"mismatch.tolerance": 0.1})
    episodes = copy.deepcopy(first_rollout)
    episode = next(episode for episode in episodes if len(episode.turns) >= 3)
    third_turn_end = sum(span.stop - span.start for span in episode.turns[:3])
    episode.logprobs.view("int32")[third_turn_end - 1] ^= 1
    metrics = trainer.update([each for each in episodes if each.group == episode.group])
    assert [metrics[f"mismatch/turn_{turn}/tokens_differing"] for turn in (1, 2, 3)] == [0, 0, 1]


def test_other_episodes_continue_while_one_tool_call_blocks(tool_user):
    """With 5 slots for 24 episodes, the first call returns only after the other 23 have ended."""
    closed, blocked, all_others_closed = [], [], asyncio.Event()  # copied to the tool worker

    class BlockingEnvironment(jaxrl.Environment):
        async def roll(self) -> str:
            """Returns a constant."""
            if not blocked:
                blocked.append(self)
                await all_others_closed.wait()
            return "six"

        async def close(self):
            closed.append(self)
            if len(closed) == 23:
                all_others_closed.set()
            return len(closed) * (self in blocked)

    settings = tool_user | SMALL_CACHE | {"tools.timeout": 120}
    episodes = make_tool_trainer(settings, tools=[BlockingEnvironment]).rollout()
    assert sorted(episode.scores["environment"] for episode in episodes) == [0] * 23 + [24]
