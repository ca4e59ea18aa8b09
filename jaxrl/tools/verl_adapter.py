"""Providers for verl's tool classes and function tools."""

import asyncio
import functools
import uuid
import weakref
from typing import Any

from jaxrl import verl
from jaxrl.config.schema import ToolsConfig
from jaxrl.data.chat import Schema, drop_nulls
from jaxrl.data.columns import get_column
from jaxrl.data.image_processor import open_image
from jaxrl.episode import Episode
from jaxrl.errors import UsageError
from jaxrl.tools import verl_host
from jaxrl.tools.host import ToolOutput
from jaxrl.tools.session import ToolProvider, ToolSession
from jaxrl.tools.signature import ToolSignature
from jaxrl.tools.verl_yaml import read_tool_entries
from jaxrl.utils.imports import ModuleCache, resolve_location
from jaxrl.workers.code_snapshot import CodeSnapshot, capture_code, hash_text, import_code

# Each episode's lock and request id. Its tools share `agent_data.extra_fields`, so their calls
# run one at a time.
_EPISODE_CONTEXTS: weakref.WeakKeyDictionary[Episode, tuple[asyncio.Lock, str]] = (
    weakref.WeakKeyDictionary()
)


class _VerlSession(ToolSession):
    def __post_init__(self) -> None:
        super().__post_init__()
        columns, name = self.episode.columns, self.provider.code.value.name
        self._tools_kwargs = drop_nulls(get_column(columns, "extra_info.tools_kwargs") or {})
        self.open_arguments = self._tools_kwargs.get(name, {}), columns.get("answer")
        self._episode_lock, self._request_id = _EPISODE_CONTEXTS.setdefault(
            self.episode, (asyncio.Lock(), uuid.uuid4().hex)
        )

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        async with self._episode_lock:
            inputs = arguments, self._build_agent_data()
            if self.provider.is_stateful:
                output = await self.call_method("call_tool", *inputs)
            else:
                output = await self.call_method("call_new_instance", *self.open_arguments, *inputs)
            self.episode.tool_fields = output.fields or {}
            return output

    def _build_agent_data(self) -> verl.AgentData:
        episode, extra_fields = self.episode, dict(self.episode.tool_fields)
        mask, logprobs = episode.sampled[episode.prompt_length :].tolist(), iter(episode.logprobs)
        return verl.AgentData(
            messages=list(episode.messages),
            image_data=[open_image(image.source) for image in episode.pictures] or None,
            request_id=self._request_id,
            tools_kwargs=self._tools_kwargs,
            prompt_ids=episode.tokens.tolist(),
            response_ids=episode.tokens[episode.turns[-1]].tolist(),
            response_mask=mask,
            response_logprobs=[float(next(logprobs)) if is_sampled else 0.0 for is_sampled in mask],
            turn_scores=list(extra_fields.pop("turn_scores", [])),
            tool_rewards=list(episode.tool_rewards),
            user_turns=len(episode.turns) - 1,
            assistant_turns=len(episode.turns),
            extra_fields=extra_fields,
        )


def load_yaml_providers(file: str, config: ToolsConfig, modules: ModuleCache) -> list[ToolProvider]:
    providers = []
    for entry in read_tool_entries(file):
        code = import_code(entry.reference, f"rollout.tools: {file}", modules)
        label = f"{file}: {entry.class_name}"
        code = instantiate_tool(code, entry.config, entry.schema, label, modules)
        fingerprint = hash_text(f"{code.fingerprint} {entry.unresolved_config!r}")
        providers.append(build_class_provider(code._replace(fingerprint=fingerprint), config))
    return providers


def load_function_providers(file: str, modules: ModuleCache) -> list[ToolProvider]:
    """One provider for each `@function_tool` that `file` defines or imports."""
    path = resolve_location(file)
    if not (functions := verl_host.load_function_tools(path, modules)):
        raise UsageError(
            f"rollout.tools: {file} has no @function_tool. Specify a function as {file}:name."
        )
    return [
        build_function_provider(
            capture_code(function, (modules[path].__name__, function.__name__))._replace(
                load=functools.partial(verl_host.load_function_tool, path, name)
            )
        )
        for name, function in functions.items()
    ]


def instantiate_tool(
    code: CodeSnapshot, tool_config: Any, schema: Any, label: str, modules: ModuleCache
) -> CodeSnapshot:
    """Converts the snapshot of a tool class to that of an instance."""
    load = functools.partial(verl_host.construct_tool, code.load, tool_config, schema, label)
    return code._replace(value=load(modules), load=load)


def build_class_provider(code: CodeSnapshot, config: ToolsConfig) -> ToolProvider:
    """`code.value` is an instance of a verl tool class."""
    lifetime = config.verl_lifetime
    if lifetime == "auto":  # only a tool that keeps state between calls needs `calc_reward`
        calc_reward = getattr(type(code.value), "calc_reward", verl.BaseTool.calc_reward)
        lifetime = "call" if calc_reward is verl.BaseTool.calc_reward else "episode"
    return ToolProvider(
        code._replace(fingerprint=hash_text(f"{code.fingerprint} {lifetime}")),
        [_dump_schema(code.value.tool_schema)],
        verl_host.VerlToolSession,
        session_class=_VerlSession,
        is_stateful=lifetime == "episode",
        column_names=frozenset({"extra_info", "answer"}),
    )


def build_function_provider(code: CodeSnapshot) -> ToolProvider:
    """`code.value` is a function that is decorated with `@function_tool`."""
    name, declared_schema = code.value.verl_tool_options
    if declared_schema is None:
        signature = ToolSignature(code.value)
        function = {k: v for k, v in signature.schema["function"].items() if k != "return"}
        schema = {"type": "function", "function": function | {"name": name}}
        return ToolProvider(code, [schema], verl_host.VerlFunctionSession, {name: signature})
    if declared_schema.function.name != name:
        raise UsageError(
            f"rollout.tools: the tool {name} has a schema named {declared_schema.function.name}. "
            "Pass that name to @function_tool."
        )
    return ToolProvider(code, [_dump_schema(declared_schema)], verl_host.VerlFunctionSession)


def _dump_schema(schema: verl.OpenAIFunctionToolSchema) -> Schema:
    return {"type": "function"} | schema.model_dump(exclude_unset=True, exclude_none=True)
