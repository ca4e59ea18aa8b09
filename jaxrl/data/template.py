"""Chat template analysis: stop tokens, turn markup and default values for variables."""

import datetime
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

RENDER_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError)
PROBE_TEXT = "7310582946"  # Digits are unchanged by the filters that templates apply to text.
PROBE_MESSAGE = {"role": "user", "content": "x"}
_CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = datetime.datetime(2024, 7, 26)  # The fallback date in Llama's templates.
_REASONING_TAG = re.compile("</?think>")
# Markup of widely used templates, to detect a prompt that was rendered for a different model.
_COMMON_BOS_PATTERN = r"<s>|<bos>|<\|begin_of_text\|>"
_COMMON_HEADERS = (
    *("<|im_start|>system", "<|im_start|>user", "<|start_header_id|>", "<start_of_turn>"),
    *("[INST]", "<|system|>", "<|user|>", "<\uff5cUser\uff5c>", "<\uff5cbegin▁of▁sentence\uff5c>"),
)


def find_stop_ids(tokenizer: Any) -> set[int]:
    """The ids of the added tokens with which the chat template ends an assistant turn."""
    added_tokens = tokenizer.added_tokens_decoder
    token_ids = {token.content: index for index, token in added_tokens.items()}
    reply = {"role": "assistant", "content": PROBE_TEXT}
    # Some templates close a turn only when another one follows.
    suffix = _render_suffix(tokenizer, [reply]) or _render_suffix(tokenizer, [reply, PROBE_MESSAGE])
    prefixes = [text for text in token_ids if text.strip() and suffix.startswith(text)]
    stop_tokens = {max(prefixes, key=len)} if prefixes else set()

    # A turn that calls a tool may end with a different token, such as Llama's <|eom_id|>.
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": PROBE_TEXT}}}
    suffix = _render_suffix(tokenizer, [{"role": "assistant", "content": "", "tool_calls": [call]}])
    special_tokens = [
        token.content
        for token in added_tokens.values()
        if token.special and token.content in suffix and not token.content.startswith("</")
    ]
    if len(special_tokens) == 1 and suffix.endswith(special_tokens[0]):
        stop_tokens.add(special_tokens[0])
    return {token_ids[text] for text in stop_tokens}


def build_template(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> Any:
    """The template, or dict of named templates, with `template_kwargs` built in as defaults."""
    templates = tokenizer.chat_template
    if template_kwargs.get("chat_template"):
        templates = tokenizer.get_chat_template(template_kwargs["chat_template"])
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    variables = {name: value for name, value in template_kwargs.items() if name not in parameters}
    if isinstance(templates, dict):
        return {name: _add_defaults(text, variables) for name, text in templates.items()}
    return templates and _add_defaults(templates, variables)


def replace_clock_calls(template: str) -> str:
    """Inlines a fixed date, so that prompts are equal across processes, days and resumes."""
    return _CLOCK_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


class TurnMarkup:
    """The text that a chat template writes around the last user message."""

    def __init__(self, tokenizer: Any, probe: str) -> None:
        """`probe` is a rendered prompt whose only message is a user's `PROBE_TEXT`."""
        prefix, *_, suffix = probe.split(PROBE_TEXT) if PROBE_TEXT in probe else ("", "")
        bos_token = tokenizer.bos_token or ""
        self._bos_token = bos_token if prefix.startswith(bos_token) else ""
        self._prefix = prefix.removeprefix(bos_token).strip()
        self.assistant_header = _REASONING_TAG.split(suffix)[0].strip()
        self._delimiters = [
            token
            for token in (added.content for added in tokenizer.added_tokens_decoder.values())
            if token.strip() and token in prefix + suffix and not _REASONING_TAG.match(token)
        ]
        self._header_has_token = any(token in self.assistant_header for token in self._delimiters)
        header_pattern = "|".join(map(re.escape, (*self._delimiters, *_COMMON_HEADERS)))
        self._start = re.compile(rf"\s*+(?:{_COMMON_BOS_PATTERN})?\s*+(?:{header_pattern})")

    def is_present(self, text: str) -> bool:
        """Whether `text` contains turn markup. Always false for a template that adds none."""
        if self._header_has_token:
            has_header = self.assistant_header in text
        else:  # A plain-text header such as "Answer:" also occurs in ordinary prompts.
            has_header = self._has_prefix(text) and text.rstrip().endswith(self.assistant_header)
        return bool(self.assistant_header and (has_header or self._start.match(text)))

    def is_rendered_prompt(self, text: str) -> bool:
        """Whether `text` is a complete rendering that ends inside an assistant turn."""
        _, header, last_turn = text.rpartition(self.assistant_header)
        has_start = self._start.match(text) or self._has_prefix(text)
        return bool(has_start and header) and not any(t in last_turn for t in self._delimiters)

    def add_bos_token(self, text: str) -> str:
        return text if text.lstrip().startswith(self._bos_token) else self._bos_token + text

    def _has_prefix(self, text: str) -> bool:
        return bool(self._prefix) and text.removeprefix(self._bos_token).startswith(self._prefix)


def _add_defaults(template: str, variables: Mapping[str, Any]) -> str:
    template = replace_clock_calls(template)
    for name, value in sorted(variables.items()):
        literal = repr(json.loads(json.dumps(value, default=str)))
        statement = f"{{% if {name} is undefined %}}{{% set {name} = {literal} %}}{{% endif %}}"
        if (
            name.isidentifier()
            and re.search(rf"\b{name}\b", template)
            and statement not in template
        ):
            # trim_blocks removes this newline, which preserves one at the start of the template.
            template = f"{statement}\n{template}"
    return template


def _render_suffix(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> str:
    """The text after `PROBE_TEXT`. Empty if the template is missing, fails or omits it."""
    try:
        text = tokenizer.apply_chat_template([PROBE_MESSAGE, *messages], tokenize=False)
    except RENDER_ERRORS:
        return ""
    return text.partition(PROBE_TEXT)[2].strip()
