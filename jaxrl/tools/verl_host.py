"""Calls verl's tools with the signatures of any verl version. Workers import this module."""

import copy
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl import verl
from jaxrl.errors import UsageError
from jaxrl.tools.environment import Result
from jaxrl.tools.host import HostedSession, ToolOutput, to_output
from jaxrl.utils.imports import ModuleCache, get_parameters, import_location
from jaxrl.workers.code_snapshot import CodeLoader

MethodKeywords = Mapping[str, Mapping[str, Any]]  # a row's `create_kwargs`, `execute_kwargs`, ...


class VerlFunctionSession(HostedSession):
    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        output = _convert_response(await self.run_user_code(self.tool, **arguments))
        return output._replace(reward=output.reward or 0.0)


class VerlToolSession(HostedSession):
    async def open_instance(self, keywords: MethodKeywords, answer: Any) -> ToolOutput:
        self._keywords, instance_id = copy.deepcopy(keywords), str(uuid.uuid4())
        provided, parameters = self._get_keywords("create"), get_parameters(self.tool.create)
        if "ground_truth" in parameters:  # supports data without tools_kwargs
            provided = {"ground_truth": answer} | provided
        # Older versions unpack these keywords; the agent loop passes them as one dict.
        accepted = _filter_keywords(self.tool.create, provided | {"create_kwargs": provided})
        id_arguments = [instance_id] * _takes_instance_id(parameters)
        created = await self.run_user_code(self.tool.create, *id_arguments, **accepted)
        self._instance = (created[0] if isinstance(created, tuple) else created) or instance_id
        return ToolOutput()

    async def call_tool(self, arguments: dict[str, Any], agent_data: verl.AgentData) -> ToolOutput:
        execute = self.tool.execute
        declared = get_parameters(execute).get("parameters")
        as_text = declared is not None and declared.annotation in (str, "str")  # verl's first API
        keywords = self._get_keywords("execute")
        keywords |= _filter_keywords(execute, {"agent_data": agent_data})
        parameters = json.dumps(arguments) if as_text else arguments
        output = _convert_response(
            await self.run_user_code(execute, self._instance, parameters, **keywords)
        )
        fields = agent_data.extra_fields | {"turn_scores": agent_data.turn_scores}
        return output._replace(fields=fields)

    async def close_instance(self) -> ToolOutput:
        if self._instance is None:
            return ToolOutput()
        try:
            return to_output(Result(reward=await self._run_method("calc_reward") or 0.0))
        finally:
            await self._run_method("release")

    async def call_new_instance(
        self,
        keywords: MethodKeywords,
        answer: Any,
        arguments: dict[str, Any],
        agent_data: verl.AgentData,
    ) -> ToolOutput:
        """The lifecycle of verl's agent loop, which never calls `calc_reward`."""
        await self.open_instance(keywords, answer)
        try:
            return await self.call_tool(arguments, agent_data)
        finally:
            await self._run_method("release")

    async def _run_method(self, name: str) -> Any:
        method = getattr(self.tool, name)
        return await self.run_user_code(method, self._instance, **self._get_keywords(name))

    def _get_keywords(self, method_name: str) -> dict[str, Any]:
        return dict(self._keywords.get(f"{method_name}_kwargs", {}))


def construct_tool(
    load_class: CodeLoader, config: Any, schema: Any, label: str, modules: ModuleCache
) -> Any:
    tool_class = load_class(modules)
    try:
        parsed = schema and verl.OpenAIFunctionToolSchema.model_validate(schema)
        return tool_class(config=copy.deepcopy(config), tool_schema=parsed)
    except Exception as error:
        raise UsageError(f"rollout.tools: {label}: {type(error).__name__}: {error}") from error


def load_function_tools(path: str, modules: ModuleCache) -> dict[str, Callable[..., Any]]:
    """The `@function_tool` functions that a file defines or imports, sorted by tool name."""
    verl.registered_functions.clear()
    namespace = vars(import_location(path, "rollout.tools", modules))
    # A module that was imported earlier does not register its functions again.
    imported = [value for value in namespace.values() if isinstance(value, type(verl))]
    values = [*namespace.values(), *(v for module in imported for v in vars(module).values())]
    functions = namespace.setdefault("__function_tools__", {})
    for function in [*verl.registered_functions, *filter(verl.get_tool_options, values)]:
        options = verl.get_tool_options(function)
        assert options
        if functions.setdefault(options.name, function) is not function:
            raise UsageError(f"rollout.tools: two tools are named {options.name}.")
    return dict(sorted(functions.items()))


def load_function_tool(path: str, name: str, modules: ModuleCache) -> Callable[..., Any]:
    return load_function_tools(path, modules)[name]


def _convert_response(returned: Any) -> ToolOutput:
    """Converts a response, or a tuple of a response, a reward and metrics."""
    parts = returned if isinstance(returned, tuple) else (returned,)
    if not 1 <= len(parts) <= 3:
        raise TypeError(f"a tool may return a tuple of 1 to 3 values, not {len(parts)}")
    response, reward = (*parts, None)[:2]
    if isinstance(response, verl.ToolResponse):
        if response.image or response.video:
            raise TypeError("a tool's result must be text, not an image or a video")
        response = response.text
    output = to_output(Result(response, 0.0 if reward is None else reward))
    return output._replace(reward=None) if reward is None else output


def _filter_keywords(method: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = get_parameters(method)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def _takes_instance_id(parameters: Any) -> bool:
    first = next(iter(parameters.values()), None)
    return (
        first is not None and first.kind is not first.VAR_KEYWORD and first.name != "create_kwargs"
    )
