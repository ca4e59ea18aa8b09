"""Selects the tool-call parser that matches a chat template."""

import re

from jaxrl.data.chat import ChatRenderer
from jaxrl.errors import UsageError
from jaxrl.tools.parsers import parse_tool_calls

_FORMS = ("hermes", "xml", "llama3")
_PROBE_NAME, _PROBE_ARGUMENTS = "probe_function", {"probe_key": "probe_value"}
_CALL_MARKUP = re.compile(r"[<\[][^\s<>\[\]\"]*(?:call|invoke|function)", re.IGNORECASE)


def detect_call_form(chat: ChatRenderer) -> str:
    """The `tools.call_form` that the template renders or describes. The default is `hermes`."""
    if example := chat.render_call(_PROBE_NAME, _PROBE_ARGUMENTS):
        for form in _FORMS:
            calls = parse_tool_calls(example, form)[1]
            if [(c.name, c.arguments) for c in calls] == [(_PROBE_NAME, _PROBE_ARGUMENTS)]:
                return form
        raise _build_unknown_form_error(example)
    if not chat.describes_tools:
        return "hermes"
    instructions = chat.render_tool_instructions()
    if re.search(r"<tool_call>\s*<function=", instructions):
        return "xml"
    if re.search(r"<tool_call>\s*\{", instructions):
        return "hermes"
    if "ipython" in chat.decode(chat.render_turn_suffix([{"role": "tool", "content": "x"}])):
        return "llama3"
    for markup in _CALL_MARKUP.finditer(instructions):
        if markup[0] not in ("<tool_call", "</tool_call") or "<arg_key>" in instructions:
            raise _build_unknown_form_error(instructions[markup.start() :])
    return "hermes"


def _build_unknown_form_error(example: str) -> UsageError:
    return UsageError(
        f"tools.call_form=auto: the chat template renders tool calls as {example!r:.200}, which is "
        f"none of {', '.join(_FORMS)}. Set another template in "
        "data.template_kwargs.chat_template, or set tools.call_form if the model can write one "
        "of these formats."
    )
