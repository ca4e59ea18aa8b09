"""The built-in rewards parse complete numbers and words, and reject invalid answers at load."""

import json
import re
from fractions import Fraction
from unittest import mock

import math_verify
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import Episode, Stop, UsageError
from jaxrl.rewards import builtin
from jaxrl.rewards.answers import find_last_number
from tests.support.models import DATA, needs_data
from tests.support.tasks import make_reward_task, score_completions


def score_last_number(completion, answer, stop=Stop.EOS):
    episode = Episode.from_prompt(np.arange(2), row=0, sample=0, stop=stop)
    return builtin.last_number(completion, answer, episode)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (".5", [5]),
        ("1/2", [1, 2]),
        ("1 / 2", [1, 2]),
        (r"\frac{1}{2}", [1, 2]),
        ("3 1/2", [3, 2, 0.5]),
        ("1{,}000", [1, 0]),
        ("1 000", [1, 0]),
        (r"1,\!000", [1, 0]),
        ("2,5", [2, 5, 25, 2.5]),
        ("2^3", [2, 3]),
        ("2**3", [2, 3]),
        ("10^{-3}", [10, 3, -3]),
        ("2\u00b2", [2]),
        ("1e5", [1, 5]),
        ("4:30", [4, 30]),
        ("1.2.3", [1.2, 3, 0.3]),
        (r"\sqrt{2}", [2]),
        (r"2\pi", [2]),
        (r"\frac{\pi}{2}", [2]),
        ("x/2", [2]),
        ("1/0", [1, 0]),
        ("-$5", [5]),
        ("9" * 5000, [9]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_numeric_rewards_score_zero_for_part_of_a_number(text, parts):
    assert score_last_number(f"It is {text}.", parts) == 0
    assert builtin.gsm8k(f"#### {text}", parts) == 0


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (".5", "0.5"),
        ("1/2", 0.5),
        (r"\frac{3}{4}", "3/4"),
        ("1{,}000", 1000),
        ("1 000", "1,000"),
        ("0.00001", 1e-5),
        ("0.1", float(np.float32(0.1))),
        ("42", 42.0),
        ("$-7", "-7"),
        ("50%", 50),
        ("**12** apples", 12),
        ("12 km/h", 12),
        (r"30^\circ", 30),
        ("4", np.array([3, 4])),
    ],
    ids=str,
)
def test_numeric_rewards_score_one_for_an_equal_value(text, answer):
    assert score_last_number(f"It is {text}.", answer) == 1
    assert builtin.gsm8k(f"#### {text}", answer) == 1


@given(st.integers(-(10**12), 10**12), st.sampled_from(["", ",", " ", "{,}"]), st.integers(0, 99))
def test_find_last_number_returns_the_value_for_any_grouping(integer, separator, cents):
    text = f"{integer:,}".replace(",", separator) + f".{cents:02}"
    assert find_last_number(f"From 3, we get {text}.") == Fraction(f"{integer}.{cents:02}")


@given(st.text("0123456789.,/-+e^{}\\ #$frac", max_size=30))
def test_numeric_rewards_never_raise_for_any_completion(text):
    assert {score_last_number(text, 1), builtin.gsm8k(f"#### {text}", 1)} <= {0, 1}


@pytest.mark.parametrize("suffix", ["5\n#### 1/2", "5\n#### unsure", "5 or 6", "5 + 3", "5, 6"])
def test_gsm8k_scores_zero_unless_the_last_marker_has_only_the_answer(suffix):
    assert builtin.gsm8k(f"#### {suffix}", 5) == 0


def test_last_number_reads_a_minus_between_digits_as_subtraction():
    assert [score_last_number("pages 3-5", answer) for answer in (5, -5)] == [1, 0]


def test_last_number_scores_an_episode_that_a_tool_ended():
    scores = {stop: score_last_number("<answer>4</answer>", "4", stop) for stop in Stop}
    assert {stop for stop, score in scores.items() if score} == {Stop.EOS, Stop.DONE}


@pytest.mark.parametrize(
    ("completion", "stop", "reward"),
    [
        ("17 + 25 = 42.", Stop.EOS, 1),
        ("17 + 25 = 42", Stop.LENGTH, 0),
        ("42 or 43", Stop.EOS, 0),
        ("-42", Stop.EOS, 0),
        ("0.42", Stop.EOS, 0),
        ("none", Stop.EOS, 0),
    ],
)
def test_last_number_scores_only_the_final_number_of_a_complete_episode(completion, stop, reward):
    assert score_last_number(completion, "42", stop) == reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("#### 18\n" + "and so on " * 40, "18", 1),
        ("#### 10", "-10", 0),
        ("#### -10", -10, 1),
        ("#### 2125", "So 5 * 425.\n#### 2,125", 1),
        ("#### 1. Add\n#### **$2,125.00**.", "2125", 1),
        ("#### 1/2", "1", 0),
        ("#### 18.5", "18", 0),
        ("#### 18\n#### 19", "18", 0),
        ("It is 18", "18", 0),
    ],
)
def test_gsm8k_compares_the_number_after_the_last_marker(completion, answer, reward):
    assert builtin.gsm8k(completion, answer) == reward


@needs_data
def test_gsm8k_scores_every_reference_solution_one_unless_its_number_changes():
    files = (DATA / "gsm8k").glob("*.jsonl")
    solutions = [json.loads(line)["answer"] for file in files for line in file.open()]
    assert len(solutions) == 8792
    for solution in solutions:
        reasoning, _, number = solution.rpartition("#### ")
        value = int(number.replace(",", ""))
        assert builtin.gsm8k(solution, solution) == builtin.gsm8k(solution, value) == 1
        assert builtin.gsm8k(f"{reasoning}#### {value + 1}", solution) == 0


@pytest.mark.parametrize(
    ("boxed", "answer", "expected"),
    [
        ("listen", "silent", 0),
        ("on", "no", 0),
        (r"\text{Silent}", "silent", 1),
        ("seconds", r"\text{seconds}", 1),
        ("yx", "xy", 1),
        ("2:15", "4:30", 0),
        ("1", "1 1/2", 0),
        ("-1.5", "-1 1/2", 1),
        ("0.0000002", "0.0000001", 0),
        ("0.333333", r"\frac13", 1),
        ("10^{-5}", 1e-5, 1),
        ("1e-5", "0.00001", 1),
        (r"\frac{\pi}{6}", ["30", r"\pi/6"], 1),
        ("31", ["30", r"\pi/6"], 0),
    ],
    ids=str,
)
def test_math_compares_words_as_text_and_numbers_by_value(boxed, answer, expected):
    assert builtin.math(rf"So \boxed{{{boxed}}}.", answer) == expected


def test_math_disables_math_verify_timeouts():
    """They would score a slow comparison as a wrong answer, not as a failed call."""
    completions = [r"So \boxed{0.5}.", r"It is $\dfrac{2}{4}$", r"\boxed{2}", ""]
    with (
        mock.patch.object(math_verify, "parse", wraps=math_verify.parse) as parse,
        mock.patch.object(math_verify, "verify", wraps=math_verify.verify) as verify,
    ):
        assert [builtin.math(text, r"\frac{1}{2}") for text in completions] == [1, 1, 0, 0]
    assert {call.kwargs["parsing_timeout"] for call in parse.call_args_list} == {None}
    assert {call.kwargs["timeout_seconds"] for call in verify.call_args_list} == {None}


def test_math_times_out_in_a_worker_for_a_huge_power():
    rows = [{"question": "a", "answer": answer} for answer in (r"\frac{1}{2}", "seven")]
    task = make_reward_task("math", rows, workers=1, timeout=0.5)
    rewards, metrics = score_completions(task, [r"\boxed{9^{9^{9^{9}}}}"])
    assert (rewards, metrics["math/timeouts"]) == ([None, 0], 1)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [("42", 42.0, 1), ("420", 420.0, 1), ("Paris", ["Lyon", "Paris"], 1), ("['a']", ["a"], 0)],
)
def test_exact_accepts_floats_and_alternatives(completion, answer, expected):
    assert builtin.exact(completion, answer) == expected


@pytest.mark.parametrize(
    ("reward", "answer", "cause"),
    [
        ("last_number", "2,5", "ambiguous"),
        ("gsm8k", "0,500", "ambiguous"),
        ("last_number", "50%", "not a number"),
        ("gsm8k", "NaN", "not a number"),
        ("gsm8k", True, "not a number"),
        ("exact", float("nan"), "NaN"),
        ("exact", ["a", float("inf")], "is inf"),
        ("exact", [], "empty"),
        ("exact", {"text": "a"}, "not text"),
        ("math", "nan", "no expression"),
        ("math", r"\frac{1}{", "unbalanced"),
        (lambda answer: 0, float("nan"), "NaN"),
    ],
)
def test_task_names_the_row_for_an_invalid_answer(reward, answer, cause):
    rows = [{"question": "a", "answer": "1"}, {"question": "b", "answer": answer}]
    with pytest.raises(UsageError, match=f"row 1.*{re.escape(cause)}"):
        make_reward_task(reward, rows)
