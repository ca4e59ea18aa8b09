"""Parsing of tool calls in the hermes, llama3 and xml formats."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.tools.parsers import ToolCall, parse_tool_calls

ADD = ToolCall("add", {"a": 1, "b": 2})


HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


LLAMA = '{"name": "add", "parameters": {"a": 1, "b": 2}}'


@pytest.mark.parametrize(
    ("form", "text", "content", "count"),
    [
        ("hermes", HERMES, "", 1),
        ("hermes", f"Let me see.\n{HERMES}\n{HERMES}", "Let me see.", 2),
        ("hermes", HERMES.removesuffix("</tool_call>") * 2, "", 2),
        ("hermes", f"<think>{HERMES}</think>{HERMES}", f"<think>{HERMES}</think>", 1),
        ("hermes", f"{HERMES}</think>", f"{HERMES}</think>", 0),
        ("hermes", f"<think>{HERMES}", f"<think>{HERMES}", 0),
        ("hermes", LLAMA, LLAMA, 0),
        ("llama3", LLAMA, "", 1),
        ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}\n{LLAMA}", "", 3),
        ("llama3", f"<think>{LLAMA}</think>\n{LLAMA}", f"<think>{LLAMA}</think>", 1),
        ("llama3", '{"name": "Ada", "born": 1815}', '{"name": "Ada", "born": 1815}', 0),
        ("llama3", f"I could write {LLAMA}", f"I could write {LLAMA}", 0),
    ],
)
def test_parse_tool_calls_ignores_calls_inside_reasoning(form, text, content, count):
    assert parse_tool_calls(text, form) == (content, [ADD] * count)


def test_parse_tool_calls_ignores_calls_if_the_prompt_opened_reasoning():
    assert parse_tool_calls(HERMES, "hermes", is_thinking=True)[1] == []


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        '{"arguments": {}}',
        '{"name": "add", "argu',
        '{"name": "a", "arguments": 1}',
        "[" * 10**4,
        LLAMA * 2,
    ],
)
def test_parse_tool_calls_reports_malformed_json_and_reads_next_call(body):
    malformed, valid = parse_tool_calls(f"<tool_call>{body}</tool_call>{HERMES}", "hermes")[1]
    assert malformed.parse_error
    assert valid == ADD


PIECES = st.sampled_from(["<tool_call>", "</tool_call>", "<|python_tag|>", "{", '"', ";", "é\n"])


MARKUP = st.lists(PIECES | st.sampled_from(["<think>", "</think>", LLAMA])).map("".join)


@given(st.lists(st.dictionaries(st.text(), st.lists(PIECES).map("".join)), min_size=1))
def test_parse_tool_calls_preserves_any_arguments(arguments):
    bodies = [json.dumps({"name": "f", "arguments": each}) for each in arguments]
    expected = [ToolCall("f", each) for each in arguments]
    assert (
        parse_tool_calls("".join(f"<tool_call>{b}</tool_call>" for b in bodies), "hermes")[1]
        == expected
    )
    assert parse_tool_calls("<|python_tag|>" + ";".join(bodies), "llama3")[1] == expected


@given(MARKUP, st.sampled_from(["hermes", "llama3"]))
def test_parse_tool_calls_returns_valid_calls_or_errors_for_any_text(text, form):
    assert all(call.parse_error or call == ADD for call in parse_tool_calls(text, form)[1])


def format_xml_call(**arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def format_call(form, text):
    body = json.dumps({"name": "f", "arguments": {"text": text}})
    forms = {"hermes": f"<tool_call>{body}</tool_call>", "xml": format_xml_call(text=text)}
    return forms.get(form, body)


@pytest.mark.parametrize("form", ["hermes", "llama3", "xml"])
@pytest.mark.parametrize("text", ["</think>", "<think>", "<think>a</think>b", "<|python_tag|>"])
@pytest.mark.parametrize("reasoning", ["", "<think>{}</think>\n", "Use <tool_call>.</think>"])
def test_parse_tool_calls_preserves_tags_inside_arguments(form, text, reasoning):
    call = format_call(form, text)
    assert parse_tool_calls(reasoning.format(call) + call, form)[1] == [
        ToolCall("f", {"text": text})
    ]


@given(st.text('a \n<>/&"{') | PIECES)
def test_parse_tool_calls_preserves_xml_text(text):
    turn = "Two calls.\n" + format_xml_call(a=text, b="") + "\n" + format_xml_call()
    assert parse_tool_calls(turn, "xml") == (
        "Two calls.",
        [ToolCall("f", {"a": text, "b": ""}), ToolCall("f", {})],
    )


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": ["string", "integer"]}, "1.50", "1.50"),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": true}', {"a": True}),
        ({"enum": ["1", "2"]}, "1", "1"),
    ],
)
def test_parse_tool_calls_converts_xml_argument_to_schema_type(schema, text, expected):
    schemas = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    [call] = parse_tool_calls(format_xml_call(a=text), "xml", schemas=schemas)[1]
    assert repr(call.arguments) == repr({"a": expected})


@pytest.mark.parametrize(
    "malformed",
    [
        HERMES,
        format_xml_call(a=1).replace("</parameter>", ""),
        format_xml_call(a=1, b=2).replace("</parameter>", "", 1),
        format_xml_call(a=1, b=2).replace("=b", "=a"),
        format_xml_call(a=1).replace("</function>", ""),
        format_xml_call().replace("</function>", "</function><function=g></function>"),
    ],
)
def test_parse_tool_calls_reports_malformed_xml_and_reads_next_call(malformed):
    first, second = parse_tool_calls(f"{malformed}\n{format_xml_call(a=1)}", "xml")[1]
    assert first.parse_error
    assert second == ToolCall("f", {"a": "1"})


def test_parse_tool_calls_rejects_deeply_nested_arguments():
    [call] = parse_tool_calls(HERMES.replace("1", "[" * 500 + "]" * 500), "hermes")[1]
    assert "levels deep" in call.parse_error
