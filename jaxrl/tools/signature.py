"""A typed function's schema, and the validation of a call's arguments against its types."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from transformers.utils import chat_template_utils

from jaxrl.data.chat import Schema
from jaxrl.errors import UsageError
from jaxrl.workers.invocation import CallError

_COERCING_CONFIG = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolSignature:
    def __init__(self, function: Callable[..., Any], is_method: bool = False) -> None:
        try:
            self.schema = _build_schema(function)
            hints = typing.get_type_hints(function)
        except Exception as error:
            raise UsageError(
                f"rollout.tools: {getattr(function, '__name__', function)} needs a docstring and "
                f"a type for each parameter. {error}"
            ) from error
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        self._signature = inspect.Signature(parameters)
        # Each value is validated in a list, since pydantic accepts no config for a bare dataclass.
        list_type: Any = list
        self._adapters: dict[str, pydantic.TypeAdapter[Any]] = {
            p.name: pydantic.TypeAdapter(list_type[hints[p.name]], config=_COERCING_CONFIG)
            for p in parameters
        }

    def validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        validated = {}
        try:
            for name, value in self._signature.bind(**arguments).arguments.items():
                [validated[name]] = self._adapters[name].validate_python([value])
        except TypeError as error:
            raise CallError(f"wrong arguments: {error}") from None
        except pydantic.ValidationError as error:
            raise CallError(f"wrong arguments: {name}: {error.errors()[0]['msg']}") from None
        return validated


def _build_schema(function: Callable[..., Any]) -> Schema:
    """transformers' schema. A parameter that the docstring omits is descriptions by its name."""
    try:
        return chat_template_utils.get_json_schema(function)
    except chat_template_utils.DocstringParsingException:
        if not (docstring := inspect.getdoc(function)):
            raise
    summary, descriptions, _ = chat_template_utils.parse_google_format_docstring(docstring)
    names = inspect.signature(function).parameters
    lines = [f"    {name}: {(descriptions or {}).get(name, name)}" for name in names]
    documented = functools.wraps(function)(lambda: None)
    documented.__doc__ = "\n".join([summary or "", "", "Args:", *lines])
    return chat_template_utils.get_json_schema(documented)
