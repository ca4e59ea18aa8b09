"""The classes and decorators that verl's tools import, so that they run without verl."""

import dataclasses
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic


class _Schema(pydantic.BaseModel, extra="allow"):
    """Preserves undeclared JSON Schema keywords, so that they appear in the prompt."""


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(pydantic.BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


@dataclasses.dataclass
class AgentData:
    """The episode's state for `execute`. Rewards receive `extra_fields` and `turn_scores`."""

    messages: list[Any]
    image_data: list[Any] | None
    request_id: str
    tools_kwargs: dict[str, Any]
    prompt_ids: list[int]  # all tokens so far
    response_ids: list[int]  # of the last turn
    response_mask: list[int]
    response_logprobs: list[float]
    tool_rewards: list[float]
    user_turns: int
    assistant_turns: int
    turn_scores: list[float]
    extra_fields: dict[str, Any]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    video_data: None = None
    audio_data: None = None


class ToolOptions(NamedTuple):
    name: str
    schema: OpenAIFunctionToolSchema | None  # None: from the function's types and docstring


registered_functions: list[Callable[..., Any]] = []


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Marks a function as a verl tool: `@function_tool`, or with a `name` or a `schema`."""
    if callable(name):
        return function_tool(schema=schema)(name)

    def register_function(function: Any) -> Any:
        parsed = None if schema is None else OpenAIFunctionToolSchema.model_validate(schema)
        function.verl_tool_options = ToolOptions(name or function.__name__, parsed)
        registered_functions.append(function)
        return function

    return register_function


def get_tool_options(value: Any) -> ToolOptions | None:
    """The options that `@function_tool` recorded on `value`, or None."""
    return vars(value).get("verl_tool_options") if type(value) is types.FunctionType else None


def rollout_trace_op[Function: Callable[..., Any]](function: Function) -> Function:
    """verl's tracing decorator. It does nothing, because episodes are already saved."""
    return function


class BaseTool:
    """One object serves all episodes, and keys its state by instance id."""

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("tool_schema is not set, and get_openai_tool_schema() returned None")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> Any:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        """Returns the response, a reward and a dict of metrics."""
        raise NotImplementedError

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass
