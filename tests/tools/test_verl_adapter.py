"""verl's tool classes and function tools get the arguments and lifecycle that verl gives them."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.tasks import (
    TOOL_ROWS,
    VERL_YAML,
    format_call,
    get_tool_results,
    make_tool_task,
    run_turns,
)

VERL_TOOLS = """
import json
from jaxrl.verl import BaseTool, ToolResponse, rollout_trace_op

class Base(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.secrets = {}
    async def calc_reward(self, instance_id, **kwargs):
        return self.config["bonus"]
    async def release(self, instance_id, **kwargs):
        print(self.secrets.pop(instance_id), file=open("released", "a"))

class First(Base):
    async def create(self, instance_id=None, secret=None):
        self.secrets[instance_id] = secret
        return instance_id
    async def execute(self, instance_id, parameters: str, **kwargs):
        return self.secrets[instance_id] + json.loads(parameters)["x"] + kwargs["end"], 1, {}

class Middle(Base):
    async def create(self, instance_id=None, secret=None, **kwargs):
        self.secrets[instance_id] = secret
        return instance_id, ToolResponse()
    async def execute(self, instance_id, parameters: dict, end: NotImported, **kwargs):
        return ToolResponse(text=self.secrets[instance_id] + parameters["x"] + end), 1.0, {}

class AgentLoop(Middle):
    @rollout_trace_op
    async def create(self, instance_id=None, **kwargs):
        self.secrets[custom_id := object()] = kwargs["create_kwargs"]["secret"]
        return custom_id, ToolResponse()
"""


STATEFUL_TOOL = """
import itertools
from jaxrl.verl import BaseTool, ToolResponse

class Visits(BaseTool):
    ids, live = itertools.count(1), set()
    async def create(self, instance_id=None, **kwargs):
        self.live.add(instance_id := next(self.ids))
        return instance_id, ToolResponse()
    async def execute(self, instance_id, parameters, **kwargs):
        data = kwargs["agent_data"]
        data.extra_fields.setdefault("seen", []).append(data.assistant_turns)
        return ToolResponse(text=f"{instance_id} of {len(self.live)}"), parameters["x"], {}
    async def release(self, instance_id, **kwargs):
        self.live.remove(instance_id)
"""


FUNCTION_TOOLS = '''
from jaxrl.verl import ToolResponse, function_tool

@function_tool
def weather(city: str) -> dict:
    """Looks up the weather."""
    return {"city": city}

@function_tool("grade")
async def check(answer: int):
    """Grades an answer."""
    return "graded", answer / 2, {}

@function_tool(schema={"type": "function", "function": {"name": "raw", "description": "Any."}})
def raw(**anything):
    return ToolResponse(text=str(anything))
'''


@pytest.mark.parametrize("class_name", ["First", "Middle", "AgentLoop"])
def test_verl_tool_gets_its_rows_keywords_and_is_always_released(class_name):
    Path("tools").mkdir()
    Path("tools/user_tools.py").write_text(VERL_TOOLS)
    Path("tools/a.yaml").write_text(VERL_YAML.format(f"user_tools.{class_name}", "peek"))
    keywords = [{"create_kwargs": {"secret": s}, "execute_kwargs": {"end": "!"}} for s in "ab"]
    rows = [
        {**TOOL_ROWS[0], "extra_info": {"tools_kwargs": {"peek": row_keywords}}}
        for row_keywords in keywords
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    task = make_tool_task("tools/a.yaml", {"tools.reward_weight": 0.5}, "a.parquet")
    episodes = run_turns(task, format_call("peek", x="x"), format_call("peek"), "3", group_size=2)
    assert [get_tool_results(episode)[0] for episode in episodes] == ["ax!", "ax!", "bx!", "bx!"]
    assert {(e.scores["tools"], e.reward, e.tool_errors) for e in episodes} == {(11, 6.5, 1)}
    assert sorted(Path("released").read_text().split()) == list("aabb")

    os.remove("released")
    with pytest.raises(TypeError):  # the sampler fails during the rollout
        run_turns(task, format_call("peek", x="x"), None)
    assert sorted(Path("released").read_text().split()) == list("ab")


@pytest.mark.parametrize(
    ("lifetime", "expected_ids"), [("auto", [1, 2, 3]), ("episode", [1, 1, 1])]
)
def test_verl_tool_lifecycle_and_extra_info_match_the_agent_loop(lifetime, expected_ids):
    received = {}

    def compute_reward(data_source, solution_str, ground_truth, extra_info):
        received.update(extra_info)
        return sum(extra_info.get("tool_rewards", []))

    Path("visits.py").write_text(STATEFUL_TOOL)
    Path("tools.yaml").write_text(VERL_YAML.format("visits.Visits", "visit"))
    task = make_tool_task("tools.yaml", {"tools.verl_lifetime": lifetime}, reward=compute_reward)
    turns = [
        format_call("visit", x=0.5),
        format_call("visit", x=None),
        format_call("visit", x=2) + format_call("unknown"),
    ]
    [episode] = run_turns(task, *turns, "done")
    assert get_tool_results(episode)[:3] == [f"{index} of 1" for index in expected_ids]
    assert episode.reward == 2.5
    assert received == {
        "tool_rewards": [0.5, 2, 0],
        "seen": [1, 2, 3],
        "num_turns": 8,
        "turn_scores": [],
        "rollout_reward_scores": {},
    }


def test_verl_tool_gets_typed_arguments_from_an_xml_call():
    Path("visits.py").write_text(STATEFUL_TOOL)
    schema = VERL_YAML.format("visits.Visits", "visit").replace("type: string", "type: number")
    Path("tools.yaml").write_text(schema)
    turn = "<tool_call><function=visit><parameter=x>\n1.5\n</parameter></function></tool_call>"
    [episode] = run_turns(make_tool_task("tools.yaml", {"tools.call_form": "xml"}), turn, "3")
    assert episode.tool_rewards == [1.5]


@pytest.mark.parametrize("workers", [0, -1])
def test_function_tool_file_supplies_its_tools_and_their_rewards(workers):
    Path("functions.py").write_text(FUNCTION_TOOLS)
    task = make_tool_task("functions.py", {"tools.workers": workers})
    [episode] = run_turns(
        task,
        format_call("weather", city="Oslo")
        + format_call("grade", answer=3)
        + format_call("raw", a=1),
        "3",
    )
    assert task.tool_names == ["grade", "raw", "weather"]
    assert get_tool_results(episode) == ['{"city": "Oslo"}', "graded", "{'a': 1}"]
    assert episode.tool_rewards == [0, 1.5, 0]
