"""Nested column values: the depth limit, and parsing of values that were serialized as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

MAX_DEPTH = 100
LIST_TYPES = (list, tuple, np.ndarray)
_CONTAINER_TYPES = frozenset((dict, list, tuple))
_OBJECT_START = re.compile(r"\s*(\[\s*)?\{\s*['\"]")
_MISSING_COMMA = re.compile(r"""['"}]\s+['"{]""")
_NUMPY_NAME = re.compile(r"array\(|np\.|nan\b")
# A string literal or a closing brace, and whether another element follows it without a comma.
_ELEMENT_END = re.compile(
    r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(?P<next>(?=\s+['"{]))?""", re.DOTALL
)


def to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, LIST_TYPES) else [value]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (str, *LIST_TYPES)) and not len(value))


def exceeds_max_depth(values: Iterable[Any]) -> bool:
    """Whether any of `values` is cyclic, or nests more than `MAX_DEPTH` containers."""
    # Keyed by id, because shared references would otherwise multiply at each level.
    level = {id(value): value for value in values if type(value) in _CONTAINER_TYPES}
    for _ in range(MAX_DEPTH):
        if not level:
            break
        level = {
            id(item): item
            for container in level.values()
            for item in (container.values() if type(container) is dict else container)
            if type(item) in _CONTAINER_TYPES
        }
    return bool(level)


def parse_literal(text: str) -> Any:
    """Parses JSON, or a Python value as pandas and NumPy print it. Raises ValueError otherwise."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = _parse_python(text)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is neither JSON nor a Python literal") from error
    if exceeds_max_depth([value]):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return value


def is_object_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_OBJECT_START.match(value))


def parse_object_text(value: Any, prefix: re.Pattern[str] = _OBJECT_START) -> Any:
    """Parses text that starts with `prefix`. Returns any other or invalid `value` as is."""
    try:
        return parse_literal(value) if isinstance(value, str) and prefix.match(value) else value
    except ValueError:
        return value


def _parse_python(text: str) -> Any:
    if _MISSING_COMMA.search(text):  # NumPy prints an array without commas between elements.
        text = _ELEMENT_END.sub(lambda end: end[0] if end["next"] is None else f"{end[0]},", text)
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(text.strip(), mode="eval")
    return ast.literal_eval(_NumpyUnwrapper().visit(tree) if _NUMPY_NAME.search(text) else tree)


class _NumpyUnwrapper(ast.NodeTransformer):
    """Replaces `array(x, dtype=...)` and `np.int64(x)` with `x`, and `nan` with None."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_wrapper = re.fullmatch(r"array|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_wrapper and node.args else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node
