"""Parses YAML settings, rejecting input that PyYAML would silently drop or reinterpret."""

import re
from typing import Any

import yaml

from jaxrl.config.schema import MAPPING_KEYS
from jaxrl.errors import UsageError

MAX_DEPTH = 50
_MAX_NODE_COUNT = 100_000  # with aliases expanded
_MAX_INTEGER_CHARS = 1000
_INT, _FLOAT, _STR, _MERGE = (f"tag:yaml.org,2002:{n}" for n in ("int", "float", "str", "merge"))
_ZERO_PADDED_INTEGER = re.compile(r"([-+]?)0+([0-9]+)")
_EXPONENT_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_ATTACHED_COMMENT = re.compile(r"[ \t]+#[^\s\0]")


def parse_yaml(text: str | bytes, key: str = "") -> Any:
    """Parses the value of the setting `key`, or a whole recipe. Raises `UsageError`."""
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        return root and loader.construct_document(_Normalizer().visit_node(root, key, depth=0))
    except RecursionError as error:
        raise UsageError(f"the YAML is nested more than {MAX_DEPTH} levels deep.") from error
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML's constructors raise built-in errors for a scalar that does not fit its tag.
        raise UsageError(f"invalid YAML: {error}") from error


class _Normalizer:
    """Copies a node graph with its aliases expanded, validating each node."""

    def __init__(self) -> None:
        self._node_count = 0
        self._ancestors: set[yaml.Node] = set()

    def visit_node(self, node: yaml.Node, key: str, depth: int) -> yaml.Node:
        self._node_count += 1
        if node in self._ancestors:
            raise _build_error(node, f"{key} is an alias of a value that contains it.")
        if depth > MAX_DEPTH:
            raise _build_error(node, f"the YAML is nested more than {MAX_DEPTH} levels deep.")
        if self._node_count > _MAX_NODE_COUNT:
            raise _build_error(node, f"the YAML expands to over {_MAX_NODE_COUNT:,} values.")
        if isinstance(node, yaml.ScalarNode):
            return _normalize_scalar(node, key)
        self._ancestors.add(node)
        if isinstance(node, yaml.MappingNode):
            children: list[Any] = self._visit_entries(node, key, depth)
        else:
            children = [self.visit_node(item, key, depth + 1) for item in node.value]
        self._ancestors.remove(node)
        return type(node)(node.tag, children, node.start_mark, node.end_mark)

    def _visit_entries(self, node: yaml.Node, key: str, depth: int) -> list[Any]:
        entries = []
        line_by_name: dict[str, int] = {}
        for name_node, value in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise _build_error(name_node, "a key must be text, not a list or a mapping.")
            name, child_key = name_node.value, key
            if name_node.tag != _MERGE:
                child_key = f"{key}.{name}" if key else name
                if name in line_by_name:
                    message = f"{child_key} is already set on line {line_by_name[name]}."
                    raise _build_error(name_node, f"{message} Merge the two entries.")
                line_by_name[name] = name_node.start_mark.line + 1
                name_node = yaml.ScalarNode(_STR, name)  # `on` and `1` are names too
            entries.append((name_node, self.visit_node(value, child_key, depth + 1)))
        return entries


def _normalize_scalar(node: yaml.ScalarNode, key: str) -> yaml.ScalarNode:
    """Reads unquoted numbers as YAML 1.2 does: 010 is ten, 1:30 is text, and 1e-3 is a float."""
    tag, value = node.tag, node.value
    end: Any = node.end_mark
    if tag == _INT and len(value) > _MAX_INTEGER_CHARS:
        raise _build_error(node, f"{key} has more than {_MAX_INTEGER_CHARS} digits.")
    if node.style is not None:
        return node
    if key == "data.system_prompt" and _ATTACHED_COMMENT.match(end.buffer, end.pointer):
        raise _build_error(node, f"# starts a comment inside {key}. Put the text in quotes.")
    if tag == _INT and (digits := _ZERO_PADDED_INTEGER.fullmatch(value.replace("_", ""))):
        value = digits[1] + digits[2]
    elif tag in (_INT, _FLOAT) and ":" in value:
        tag = _STR
    # Other settings convert text to their declared type themselves.
    elif tag == _STR and key.startswith(MAPPING_KEYS) and _EXPONENT_FLOAT.fullmatch(value):
        tag = _FLOAT
    return yaml.ScalarNode(tag, value, node.start_mark, end)


def _build_error(node: yaml.Node, message: str) -> UsageError:
    return UsageError(f"line {node.start_mark.line + 1}: {message}")
