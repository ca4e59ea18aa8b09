"""Builds a `ToolProvider` for each entry of `rollout.tools`."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from jaxrl import verl
from jaxrl.config.lists import split_list
from jaxrl.config.schema import ToolsConfig
from jaxrl.errors import UsageError
from jaxrl.tools import verl_adapter
from jaxrl.tools.builtin import TOOLS
from jaxrl.tools.environment import Environment
from jaxrl.tools.host import EnvironmentSession, FunctionSession
from jaxrl.tools.session import ToolProvider
from jaxrl.tools.signature import ToolSignature
from jaxrl.utils.imports import ModuleCache
from jaxrl.workers.code_snapshot import CodeSnapshot, capture_code, import_code
from jaxrl.workers.executors import ExecutorOptions, ProcessExecutor
from jaxrl.workers.invocation import CallError


def load_tool_providers(tools: str | Sequence[Any], config: ToolsConfig) -> list[ToolProvider]:
    """`tools` is the text of `rollout.tools`, or a list of its entries, functions and classes."""
    entries = split_list(tools) if isinstance(tools, str) else tools
    modules: ModuleCache = {}
    providers = [provider for entry in entries for provider in _load_entry(entry, config, modules)]
    names = [name for provider in providers for name in provider.tool_names]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"rollout.tools: two tools are named {duplicates[0]}.")
    if (count := sum(provider.is_environment for provider in providers)) > 1:
        raise UsageError(f"rollout.tools may have only one environment, but has {count}.")
    return providers


def _load_entry(entry: Any, config: ToolsConfig, modules: ModuleCache) -> list[ToolProvider]:
    if not isinstance(entry, str | os.PathLike):
        return [_build_provider(capture_code(entry), str(entry), config, modules)]
    reference = TOOLS.get(os.fspath(entry), os.fspath(entry))
    if reference.lower().endswith((".yaml", ".yml")):
        return verl_adapter.load_yaml_providers(reference, config, modules)
    if reference.endswith(".py"):
        return verl_adapter.load_function_providers(reference, modules)
    if ":" in reference:
        code = import_code(reference, "rollout.tools", modules)
        return [_build_provider(code, reference, config, modules)]
    raise UsageError(
        f"rollout.tools: {reference} is not file.py:name, module:name, a YAML file or one of "
        f"{', '.join(TOOLS)}."
    )


def _build_provider(
    code: CodeSnapshot, label: str, config: ToolsConfig, modules: ModuleCache
) -> ToolProvider:
    value = code.value
    if inspect.isclass(value) and issubclass(value, verl.BaseTool):
        instance = verl_adapter.instantiate_tool(code, {}, None, value.__name__, modules)
        return verl_adapter.build_class_provider(instance, config)
    if isinstance(value, verl.BaseTool):
        return verl_adapter.build_class_provider(code, config)
    if inspect.isclass(value) and issubclass(value, Environment):
        return _build_environment_provider(code)
    if verl.get_tool_options(value):
        return verl_adapter.build_function_provider(code)
    if inspect.isroutine(value):
        return _build_function_provider(code, config)
    raise UsageError(
        f"rollout.tools: {label} is neither a function nor a subclass of "
        "jaxrl.Environment. Specify a verl tool class in a YAML file."
    )


def _build_environment_provider(code: CodeSnapshot) -> ToolProvider:
    signatures = {
        name: ToolSignature(
            method, is_method=not isinstance(inspect.getattr_static(code.value, name), staticmethod)
        )
        for name, method in inspect.getmembers(code.value, inspect.isfunction)
        if not name.startswith("_") and not hasattr(Environment, name)
    }
    return ToolProvider(
        code,
        [signature.schema for signature in signatures.values()],
        EnvironmentSession,
        signatures,
        is_stateful=True,
        column_names=frozenset() if code.value.start is Environment.start else None,
    )


def _build_function_provider(code: CodeSnapshot, config: ToolsConfig) -> ToolProvider:
    signature = ToolSignature(code.value)
    name = signature.schema["function"]["name"]
    options = ExecutorOptions(config.timeout, config.workers, config.concurrency)
    try:
        pool = ProcessExecutor(code, options) if config.workers > 0 else None
    except CallError as error:
        raise UsageError(
            f"tools.workers={config.workers}: a worker cannot load the tool {name}: {error}"
        ) from error
    return ToolProvider(
        code, [signature.schema], FunctionSession, {name: signature}, process_pool=pool
    )
