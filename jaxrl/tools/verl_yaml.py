"""Reads verl's tool YAML, with the parts of OmegaConf's syntax that such files use."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxrl.errors import UsageError

_BUILTIN_CLASSES = {"verl.tools.gsm8k_tool.Gsm8kTool": "jaxrl.tools.builtin.Gsm8kTool"}
_INTERPOLATION = re.compile(r"(?<!\\)\$\{((?:[^{}$]|\$(?!\{))*)\}")  # an innermost one
_ESCAPED_START = "\0"  # replaces a literal `${` until all interpolations are resolved


class ToolEntry(NamedTuple):
    class_name: str
    reference: str  # `file.py:Class` or `module:Class`
    config: dict[str, Any]
    schema: Any
    unresolved_config: Any  # without the environment's values, which may be secrets or addresses


class _Loader(yaml.SafeLoader):
    """As in OmegaConf, `1e-3` is a float and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {duplicates[0]} is repeated")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*(?:\.\d*)?[eE][-+]?\d+\Z"), "-+0123456789"
)


def read_tool_entries(file: str) -> list[ToolEntry]:
    """The entries of `tools: [{class_name, config, tool_schema}]`."""
    path = Path(file).expanduser()
    try:
        document = yaml.load(path.read_bytes(), _Loader)
        tools = document.get("tools") if isinstance(document, dict) else None
        entries = _resolve_interpolations(tools, document, ("tools",))
    except RecursionError as error:
        raise UsageError(f"rollout.tools: {file} has a value that refers to itself.") from error
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise UsageError(f"rollout.tools: cannot read {file}: {error}") from error
    if not (
        isinstance(tools, list)
        and tools
        and all(isinstance(entry, dict) and "class_name" in entry for entry in tools)
    ):
        raise UsageError(f"rollout.tools: {file} must list tools, each with a class_name.")
    return [
        ToolEntry(
            entry["class_name"],
            _find_reference(str(entry["class_name"]), path.parent),
            entry.get("config") or {},
            entry.get("tool_schema"),
            # For the fingerprint, a second pass resolves only references within the file.
            _resolve_interpolations(
                raw.get("config"), document, ("tools", index, "config"), reads_environment=False
            ),
        )
        for index, (raw, entry) in enumerate(zip(tools, entries, strict=True))
    ]


def _find_reference(class_name: str, directory: Path) -> str:
    module, _, name = _BUILTIN_CLASSES.get(class_name, class_name).rpartition(".")
    sibling_file = directory / f"{module.replace('.', '/')}.py"
    return f"{sibling_file if sibling_file.is_file() else module}:{name}"


def _resolve_interpolations(
    value: Any, document: Any, path: tuple[Any, ...], reads_environment: bool = True
) -> Any:
    """Replaces the interpolations in `value`, which is at `path` in `document`."""
    if isinstance(value, dict):
        return {
            k: _resolve_interpolations(v, document, (*path, k), reads_environment)
            for k, v in value.items()
        }
    if isinstance(value, list):
        return [
            _resolve_interpolations(v, document, (*path, i), reads_environment)
            for i, v in enumerate(value)
        ]
    if not isinstance(value, str):
        return value
    text = value.replace("\\${", _ESCAPED_START)
    while match := _INTERPOLATION.search(text):
        expression = match[1].strip()
        if expression.startswith("oc.env:"):
            result = _read_variable(expression[7:]) if reads_environment else expression
        else:
            target, target_path = _find_node(expression, document, path)
            result = _resolve_interpolations(target, document, target_path, reads_environment)
        if match[0] == text:
            return result
        literal = str(result).replace("${", _ESCAPED_START)
        text = text[: match.start()] + literal + text[match.end() :]
    if "${" in text or text == "???":
        raise ValueError(f"{'.'.join(map(str, path))} has no value: {value!r:.80}")
    return text.replace(_ESCAPED_START, "${")


def _read_variable(arguments: str) -> str | None:
    name, comma, default = (part.strip() for part in arguments.partition(","))
    if name in os.environ:
        return os.environ[name]
    if not comma:
        raise ValueError(f"the environment variable {name} is not set")
    if len(default) > 1 and default[0] == default[-1] and default[0] in "'\"":
        return default[1:-1]
    return None if default == "null" else default


def _find_node(
    expression: str, document: Any, path: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...]]:
    """The value and path of `a.b[0]`, or of `.b` and `..a`, which are relative to `path`."""
    if ":" in expression:
        raise ValueError(f"${{{expression}}} uses a resolver other than oc.env")
    level_count = len(expression) - len(expression.lstrip("."))
    keys = (*(path[:-level_count] if level_count else ()), *re.findall(r"[^.\[\]]+", expression))
    node = document
    try:
        for key in keys:
            node = node[int(key) if isinstance(node, list) else key]
    except LookupError, TypeError, ValueError:
        raise ValueError(f"${{{expression}}} names no key of the file") from None
    return node, keys
