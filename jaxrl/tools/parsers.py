"""Parses the tool calls in an assistant turn, in the hermes, llama3 and xml formats."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl.data.nesting import MAX_DEPTH, exceeds_max_depth, parse_literal

_OPEN, _CLOSE, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"
_TAGGED_EVENT = re.compile(f"</?think>|{_OPEN}")
_TAGGED_END = re.compile(rf"{_CLOSE}|(?={_OPEN})|\Z")
_LLAMA_EVENT = re.compile(
    rf'</?think>|{re.escape(_PYTHON_TAG)}|\{{\s*"(?:name|type|parameters)"\s*:'
)
_LLAMA_ARGUMENTS = re.compile('"(parameters|arguments)"')
_LLAMA_SEPARATOR = re.compile(r"[\s;,]*(?=\{)")
_XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_XML_FUNCTION_END = re.compile(r"\s*</function>")
# The first alternative ends a value. The others show that its closing tag is missing.
_XML_VALUE_END = re.compile(
    rf"(?P<tag></parameter>)(?=\s*(?:<parameter=|</function>))|\n<parameter=|\n{_OPEN}\s*<function="
    rf"|</function>\s*(?={_CLOSE})|\Z"
)
_JSON_TYPES = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
}
_PARSED_TYPES = frozenset(cls for types in _JSON_TYPES.values() for cls in types)
_DECODER = json.JSONDecoder(strict=False)  # models put unescaped newlines inside strings


class ToolCall(NamedTuple):
    name: str = ""
    arguments: Any = None
    parse_error: str = ""  # shown to the model


class _Span(NamedTuple):
    start: int
    end: int
    call: ToolCall


def parse_tool_calls(
    text: str, form: str, is_thinking: bool = False, schemas: Sequence[Mapping[str, Any]] = ()
) -> tuple[str, list[ToolCall]]:
    """Returns `text` without its calls, and the calls.

    `is_thinking` is true if the prompt opened a think block. In the `xml` format every argument is
    text, so `schemas` supply the types.
    """
    segments, calls, index = [], [], 0
    for start, end, call in _scan_turn(text, form, is_thinking):
        segments.append(text[index:start])
        calls.append(_convert_arguments(call, schemas) if form == "xml" else call)
        index = end
    return "".join([*segments, text[index:]]).rstrip("\n"), calls


def _scan_turn(text: str, form: str, is_thinking: bool) -> list[_Span]:
    """The calls outside reasoning. Tags inside a well-formed call are part of its arguments."""
    spans: list[_Span] = []
    index, has_think_tag, has_answer_text = 0, is_thinking, False
    while event := (_LLAMA_EVENT if form == "llama3" else _TAGGED_EVENT).search(text, index):
        has_answer_text |= not is_thinking and bool(text[index : event.start()].strip())
        index = event.end()
        if event[0] in (_THINK_OPEN, _THINK_CLOSE):
            if event[0] == _THINK_CLOSE and not has_think_tag:  # the turn began inside reasoning
                spans, has_answer_text = [], False
            is_thinking, has_think_tag = event[0] == _THINK_OPEN, True
            continue
        if form != "llama3":
            new_spans = [_read_tagged_call(text, event.start(), form)]
        elif event[0] == _PYTHON_TAG:
            new_spans = [*_read_llama_calls(text, event.start(), index)]
        elif not has_answer_text and _LLAMA_ARGUMENTS.search(text, event.start()):
            new_spans = [*_read_llama_calls(text, event.start(), event.start())]
        else:
            has_answer_text |= not is_thinking
            continue
        start, end, call = new_spans[-1]
        if call.parse_error and is_thinking:
            continue
        # Reasoning may mention the opening tag without making a call.
        may_be_reasoning = (
            call.parse_error and not has_think_tag and not text.endswith(_CLOSE, 0, end)
        )
        if may_be_reasoning and (tag_index := text.find(_THINK_CLOSE, start, end)) >= 0:
            index = tag_index
            continue
        index = end
        if not is_thinking:
            spans += new_spans
            has_answer_text = True
    return spans


def _read_tagged_call(text: str, start: int, form: str) -> _Span:
    """Reads the `<tool_call>` element at `start`, whose closing tag is optional."""
    call, end = (_read_xml_call if form == "xml" else _read_json_call)(text, start + len(_OPEN))
    tag = _TAGGED_END.search(text, end)
    assert tag
    if text[end : tag.start()].strip() and not call.parse_error:
        element = "function" if form == "xml" else "JSON object"
        call = ToolCall(parse_error=f"there is more than one {element} in it")
    return _Span(start, tag.end(), call)


def _read_llama_calls(text: str, start: int, json_start: int) -> Iterator[_Span]:
    """Reads consecutive `{"name": ..., "parameters": {...}}` objects."""
    while True:
        call, end = _read_json_call(text, json_start)
        yield _Span(start, len(text) if call.parse_error else end, call)
        if call.parse_error or not (separator := _LLAMA_SEPARATOR.match(text, end)):
            return
        start, json_start = end, separator.end()


def _read_json_call(text: str, index: int) -> tuple[ToolCall, int]:
    """The call that begins at `index`, and the index after its JSON."""
    while text[index : index + 1].isspace():
        index += 1
    try:
        value, end = _DECODER.raw_decode(text, index)
        if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
            return ToolCall(parse_error='it must be a JSON object with a "name"'), end
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        return ToolCall(parse_error="it is not valid JSON"), index
    if not isinstance(arguments, dict):
        return ToolCall(parse_error='its "arguments" must be a JSON object'), end
    if exceeds_max_depth([arguments]):
        return ToolCall(
            parse_error=f"its arguments are nested more than {MAX_DEPTH} levels deep"
        ), end
    return ToolCall(value["name"], arguments), end


def _read_xml_call(text: str, index: int) -> tuple[ToolCall, int]:
    """Reads `<function=NAME><parameter=KEY>VALUE</parameter></function>`. Values stay text."""
    if not (function := _XML_FUNCTION.match(text, index)):
        return ToolCall(parse_error="it must start with <function=NAME>"), index
    arguments, index = {}, function.end()
    while parameter := _XML_PARAMETER.match(text, index):
        name, value_end = parameter[1].strip(), _XML_VALUE_END.search(text, parameter.end())
        assert value_end
        if not value_end["tag"]:
            parse_error = f"its parameter {name:.40} must end with </parameter>, before </function>"
            return ToolCall(parse_error=parse_error), value_end.start()
        if name in arguments:
            return ToolCall(parse_error=f"it has the parameter {name:.40} twice"), value_end.end()
        value = text[parameter.end() : value_end.start()]
        arguments[name], index = value.removeprefix("\n").removesuffix("\n"), value_end.end()
    if not (function_end := _XML_FUNCTION_END.match(text, index)):
        return ToolCall(
            parse_error="it must contain only <parameter=KEY> elements and </function>"
        ), index
    return ToolCall(function[1].strip(), arguments), function_end.end()


def _convert_arguments(call: ToolCall, schemas: Sequence[Mapping[str, Any]]) -> ToolCall:
    for function in (schema["function"] for schema in schemas):
        if function["name"] == call.name and not call.parse_error:
            properties = (function.get("parameters") or {}).get("properties") or {}
            arguments = {
                name: _convert_value(text, properties.get(name, {}))
                for name, text in call.arguments.items()
            }
            return call._replace(arguments=arguments)
    return call


def _convert_value(text: str, schema: Mapping[str, Any]) -> Any:
    """Parses `text` unless `schema` allows a string and no type that the parsed value has."""
    type_names = set(_list_type_names(schema))
    if type_names != {"string"}:
        with contextlib.suppress(ValueError):
            value = parse_literal(text)
            has_type = any(type(value) in _JSON_TYPES.get(name, ()) for name in type_names)
            if has_type or ("string" not in type_names and type(value) in _PARSED_TYPES):
                return value
    return text


def _list_type_names(schema: Any) -> Iterator[str]:
    if not isinstance(schema, Mapping):
        return
    declared = schema.get("type") or []
    yield from [declared] if isinstance(declared, str) else declared
    if schema.get("nullable"):
        yield "null"
    if any(isinstance(value, str) for value in schema.get("enum") or ()):
        yield "string"
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _list_type_names(option)
