"""A fingerprint changes only with the code's behavior, and equals the one in existing runs."""

import sys
from pathlib import Path

import pytest

from jaxrl.config.loader import read_config
from jaxrl.rewards.manager import RewardManager
from tests.support.tasks import make_tool_task

SOURCE = """
import re
PATTERN, CACHE = re.compile("a+"), {}
LIMIT = 3

def count(text):
    import snapshot_helper
    CACHE[text] = min(len(PATTERN.findall(text)), LIMIT)
    return CACHE[text] * snapshot_helper.get_scale()

def unused():
    return 1

def score(completion):
    return count(completion)
"""


HELPER = "def get_scale():\n    return 2\n"


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("snapshot_helper", None)
    sys.modules.pop("snapshot_reward", None)


def compute_fingerprint(form, directory, source=SOURCE, helper=HELPER):
    directory = Path(directory).resolve()
    directory.mkdir()
    (directory / "snapshot_reward.py").write_text(source)
    (directory / "snapshot_helper.py").write_text(helper)
    sys.path.insert(0, str(directory))
    sys.modules.pop("snapshot_reward", None)
    exec(source, notebook := {"__name__": "__main__"})
    notebook["CACHE"][str(directory)] = 1  # as an earlier run in the same kernel leaves it
    reward = {
        "file": f"{directory}/snapshot_reward.py:score",
        "module": "snapshot_reward:score",
        "notebook": notebook["score"],
    }[form]
    return RewardManager(reward, read_config("tiny")).compute_code_fingerprints()["score"]


@pytest.mark.parametrize("form", ["file", "module", "notebook"])
def test_fingerprint_changes_only_when_reachable_code_changes(form):
    original = compute_fingerprint(form, "original")
    reformatted = "# A comment.\n\n" + SOURCE.replace("return 1", "return 5")
    assert compute_fingerprint(form, "moved", reformatted) == original
    edited = [
        compute_fingerprint(form, "function", SOURCE.replace("min(", "max(")),
        compute_fingerprint(form, "constant", SOURCE.replace("= 3", "= 4")),
        compute_fingerprint(form, "pattern", SOURCE.replace("a+", "b+")),
        compute_fingerprint(form, "helper", helper=HELPER.replace("2", "3")),
    ]
    assert len({original, *edited}) == 5


def test_fingerprint_covers_a_callable_objects_settings_but_not_its_counters():
    class Scaled:
        def __init__(self, scale):
            self.scale, self.call_count = scale, 0

        def __call__(self, completion):
            self.call_count += 1
            return self.scale

    used = Scaled(1)
    used("a")
    rewards = RewardManager([Scaled(1), used, Scaled(2)], read_config("tiny"))
    fresh, after_use, other = rewards.compute_code_fingerprints().values()
    assert fresh == after_use != other


USER_TOOLS = '''
import jaxrl
from jaxrl.verl import BaseTool, function_tool

def get_price(item: str) -> int:
    """Returns an item's price."""
    return len(item)

class Game(jaxrl.Environment):
    def guess_number(self, number: int) -> jaxrl.Result:
        """Guesses the number."""
        return jaxrl.Result(done=number == 3)

class Search(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return self.config["url"], 0, {}

@function_tool("lookup")
def look_up(key: str) -> str:
    """Looks up a key."""
    return key
'''
TOOL_YAML = """
port: 80
tools:
  - class_name: user_tools.Search
    config: {url: "http://${oc.env:TOOL_HOST,localhost}:${port}", scale: 1e-3}
    tool_schema: {type: function, function: {name: search}}
  - class_name: verl.tools.gsm8k_tool.Gsm8kTool
    config: {type: native}
"""


@pytest.mark.parametrize(
    ("reward", "tools", "reward_fingerprints", "tool_names", "tool_fingerprints"),
    [
        (
            "gsm8k,math,exact,last_number,digit_share,exact",
            "calculator,gsm8k",
            {
                "gsm8k": "dbb7f2e0415b412f",
                "math": "44258dc910d56c31",
                "exact": "a8a042a23fa1809d",
                "last_number": "1406c6e1b0e60486",
                "digit_share": "4f312c014020391f",
                "exact_6": "a8a042a23fa1809d",
            },
            ["calculator", "calc_gsm8k_reward"],
            {"calculator": "c9707d75530cb7e9", "calc_gsm8k_reward": "87589c89fcd94cee"},
        ),
        (
            "snapshot_reward.py:score",
            "tools.yaml,user_tools.py:get_price,user_tools.py:Game,user_tools.py",
            {"score": "61410dd2585b0fc3"},
            ["search", "calc_gsm8k_reward", "get_price", "guess_number", "lookup"],
            {
                "search": "440810efdbb4b7fb",
                "calc_gsm8k_reward": "b03ee67ad3b045f8",
                "get_price": "6de3aae38599bc48",
                "environment": "792acc57579b3cbf",
                "lookup": "7d7288bd35a1f0a8",
            },
        ),
    ],
    ids=["builtin", "user_files"],
)
def test_names_and_fingerprints_equal_those_in_existing_runs(
    reward, tools, reward_fingerprints, tool_names, tool_fingerprints
):
    """The values are stored in run.json. If one changes, existing runs report changed code."""
    Path("snapshot_reward.py").write_text(SOURCE)
    Path("snapshot_helper.py").write_text(HELPER)
    Path("user_tools.py").write_text(USER_TOOLS)
    Path("tools.yaml").write_text(TOOL_YAML)
    task = make_tool_task(tools, {"data.max_prompt_tokens": 4000}, reward=reward)
    assert list(task.rewards.functions) == list(reward_fingerprints)
    assert task.rewards.compute_code_fingerprints() == reward_fingerprints
    assert task.tool_names == tool_names
    assert task.tool_loop.compute_code_fingerprints() == tool_fingerprints
