import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import Episode, assign_advantages
from jaxrl.config.loader import build_config
from jaxrl.episode import group_episodes, has_reward_variance
from jaxrl.objectives.advantages import compute_overlong_ramp
from jaxrl.run.metrics import compute_pass_at_k
from tests.support.helpers import compute_hash_reward, make_trainer


def make_episode(reward, group=0):
    return Episode.from_prompt(np.ones(3, np.int32), row=0, sample=0, group=group, reward=reward)


def center_rewards(rewards):
    return rewards - rewards.mean()


def standardize_rewards(rewards):
    return center_rewards(rewards) / rewards.std(ddof=1)


def subtract_leave_one_out_mean(rewards):
    return [reward - np.delete(rewards, index).mean() for index, reward in enumerate(rewards)]


@pytest.mark.parametrize(
    ("preset", "formula"),
    [
        *((preset, standardize_rewards) for preset in ("grpo", "dapo", "gspo", "cispo")),
        ("dr_grpo", center_rewards),
        ("rloo", subtract_leave_one_out_mean),
    ],
)
@given(st.lists(st.integers(-5, 5), min_size=2, max_size=9).filter(lambda r: len(set(r)) > 1))
def test_preset_estimator_matches_formula_and_excludes_missing_reward(preset, formula, rewards):
    episodes = [make_episode(reward) for reward in (None, *rewards)]
    assign_advantages(episodes, build_config({"algo.preset": preset}).algo.advantage)
    expected = [0, *formula(np.array(rewards))]
    assert [e.advantage for e in episodes] == pytest.approx(expected, rel=1e-5, abs=1e-9)


def test_advantages_use_group_id_if_groups_are_interleaved():
    rewards = [(5, 1), (0, 0), (1, 2), (1, 0), (5, 1), (None, 2), (1, 0), (1, 2)]
    episodes = [make_episode(reward, group) for reward, group in rewards]
    assign_advantages(episodes)
    expected = np.array([0, -2, 0, 1, 0, 0, 1, 0]) * 3**-0.5
    assert [e.advantage for e in episodes] == pytest.approx(expected, rel=1e-5, abs=0)


@given(st.floats(-1e6, 1e6), st.integers(1, 9))
def test_advantages_are_exactly_zero_for_equal_rewards(reward, group_size):
    episodes = [make_episode(reward) for _ in range(group_size)]
    assign_advantages(episodes)
    assert not any(episode.advantage for episode in episodes)


def test_overlong_ramp_matches_dapo():
    lengths = (100, 16384, 18432, 20480)
    assert [compute_overlong_ramp(length, 20480, 0.2) for length in lengths] == [0, 0, 0.5, 1]


def test_pass_at_k_is_the_fraction_of_subsets_with_a_pass():
    assert [compute_pass_at_k(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert compute_pass_at_k(2, 5, 2) == pytest.approx(7 / 10)


def test_dynamic_sampling_replaces_zero_variance_groups_and_resumes_at_data_offset():
    def compute_reward(episode):
        return compute_hash_reward(episode) if episode.row % 3 == 0 else 1

    def make_dynamic_trainer(round_count, run_dir):
        rows = [{"prompt": f"{index:x<150}"} for index in range(60)]  # the default shapes
        settings = {"algo.sampling_rounds": round_count, "steps": 1, "run_dir": run_dir}
        return make_trainer(settings, reward=compute_reward, train_data=rows)

    trainer = make_dynamic_trainer(4, "run")
    assert [group[0].row for group in group_episodes(trainer.rollout())] == [0, 3, 6, 9, 12]
    trainer.fit()
    trainer = make_dynamic_trainer(4, "run")
    episodes = trainer.rollout()
    assert [group[0].row for group in group_episodes(episodes)] == [15, 18, 21, 24, 27]
    metrics = trainer.update(episodes)
    assert (metrics["rollout/rounds"], metrics["rollout/no_signal_groups"]) == (3, 10 / 15)

    groups = group_episodes(make_dynamic_trainer(2, "exhausted").rollout())
    assert sorted(map(has_reward_variance, groups)) == [False] + [True] * 4
