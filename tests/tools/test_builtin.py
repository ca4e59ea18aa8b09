"""The built-in calculator and GSM8K tools."""

from pathlib import Path

import pytest

from jaxrl.tools.builtin import calculator
from tests.support.tasks import VERL_YAML, format_call, get_tool_results, make_tool_task, run_turns


def test_calculator_evaluates_only_arithmetic():
    assert [*map(calculator, ["12 * (3 + -1)", " 0.1 + 0.2", "1 / 3"])] == [
        "24",
        "0.3",
        "0.333333333333",
    ]
    for expression in ("9**9**9**9", "abs(1)", "x", "'a' * 9", "1 + " * 99 + "1"):
        with pytest.raises(ValueError, match=r"allowed|characters"):
            calculator(expression)


def test_gsm8k_tool_replaces_verls_and_its_rewards_are_unweighted_by_default():
    Path("a.yaml").write_text(
        VERL_YAML.format("verl.tools.gsm8k_tool.Gsm8kTool", "calc_gsm8k_reward")
    )
    for tools in ("a.yaml", "gsm8k"):
        attempts = [format_call("calc_gsm8k_reward", answer=answer) for answer in ("4", 3)]
        [episode] = run_turns(make_tool_task(tools), *attempts, "3")
        assert get_tool_results(episode) == ["The answer 4 is wrong.", "The answer 3 is right."]
        assert (episode.scores["tools"], episode.reward) == (0.95, 1)
