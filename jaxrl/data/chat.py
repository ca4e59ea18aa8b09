"""Converts between messages and token ids with the model's chat template."""

import contextlib
import functools
import itertools
import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.data import images, nesting, template
from jaxrl.data.template import PROBE_MESSAGE, PROBE_TEXT
from jaxrl.episode import Message
from jaxrl.errors import UsageError

Schema = Mapping[str, Any]
_SENTINEL = uuid.uuid4().hex  # Random, so that no dataset or tool result contains it.
_CALL_EXAMPLES = {
    "hermes": '<tool_call>\n{"name": "its name", "arguments": {...}}\n</tool_call>',
    "llama3": '{"name": "its name", "parameters": {...}}',
    "xml": "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n"
    "</tool_call>",
}


def to_messages(prompt: Any, system_prompt: str = "") -> list[Message]:
    """Converts `prompt` to messages with string content. A string becomes one user message."""
    if isinstance(prompt, str) and prompt.strip():
        messages: list[Message] = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, nesting.LIST_TYPES) and len(prompt):
        messages = [_normalize_message(message) for message in prompt]
    else:
        raise UsageError(f"a prompt must be text or a list of messages, not {prompt!r:.80}.")
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def drop_nulls(value: Any) -> Any:
    """Recursively removes null fields, which columnar formats add to give rows one schema."""
    if isinstance(value, Mapping):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return [*map(drop_nulls, value)] if isinstance(value, list | np.ndarray) else value


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: Mapping[str, Any],
        tokenizer_vocab_size: int,
        stop_ids: Collection[int],
        tools: Sequence[Schema] = (),
        call_form: str = "auto",
    ) -> None:
        """`call_form` selects the instructions for a template that does not describe tools."""
        if not tokenizer.chat_template and "chat_template" not in template_kwargs:
            raise UsageError(
                "model.name: the tokenizer has no chat template. "
                "Set data.template_kwargs.chat_template."
            )
        self.tokenizer, self.template_kwargs = tokenizer, dict(template_kwargs)
        self.tools = list(tools)
        if isinstance(custom_template := template_kwargs.get("chat_template"), str):
            self.template_kwargs["chat_template"] = template.replace_clock_calls(custom_template)
        self.tokenizer_vocab_size, self.stop_ids = tokenizer_vocab_size, stop_ids
        self._call_example = _CALL_EXAMPLES["hermes" if call_form == "auto" else call_form]
        self._find_omitted_role = functools.lru_cache(maxsize=1024)(self._probe_roles)
        self.markup = template.TurnMarkup(
            tokenizer, self._render_probe([{"role": "user", "content": PROBE_TEXT}])
        )

    def render(
        self, messages: Sequence[Message], row_tools: Any = None, has_images: bool = False
    ) -> str:
        """Renders a prompt. `row_tools`, the row's tools column, applies if `tools` is empty."""
        is_prefill = self.template_kwargs.get("continue_final_message", False)
        if messages[-1]["role"] == "assistant" and not is_prefill:
            raise UsageError(
                "the prompt ends with an assistant message, which may contain the solution. Remove "
                "that message, or set data.prompt_key to a column without it. If the model should "
                "continue the message, set data.template_kwargs.continue_final_message."
            )
        tools = self.tools or _parse_tool_schemas(row_tools)
        if any(self.markup.is_present(message["content"]) for message in messages):
            return self._validate_rendered_prompt(messages, tools, has_images)
        if tools and not self.describes_tools:
            messages, tools = self._add_tool_instructions(messages, tools), []
        if role := self._find_omitted_role(tuple(message["role"] for message in messages)):
            raise UsageError(
                f"the chat template omits a message with the role {role!r:.40}. "
                "Change the role, or set data.template_kwargs.chat_template."
            )
        messages = [*map(images.split_content_parts, messages)] if has_images else messages
        options = {"add_generation_prompt": False} if is_prefill else {}
        return self._apply_template(messages, tools, **options)

    def render_call(self, name: str, arguments: Mapping[str, str]) -> str:
        """An assistant turn that calls `name`. Empty if the template does not render calls."""
        # Templates differ in the types that they accept for the content and the arguments.
        for content, value in itertools.product(("", None), (arguments, json.dumps(arguments))):
            messages = [
                {"role": "user", "content": PROBE_TEXT},
                _build_call_message(name, value, content),
            ]
            text = self._render_probe(
                messages, [_build_schema(name, arguments)], add_generation_prompt=False
            )
            if name in (turn := text.partition(PROBE_TEXT)[2]):
                return turn.strip().removeprefix(self.markup.assistant_header)
        return ""

    def render_tool_instructions(self) -> str:
        tools = [_build_schema(_SENTINEL)]
        return self._apply_template([PROBE_MESSAGE], tools, continue_final_message=False)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        # The template writes any BOS token, so the tokenizer must not add a second one.
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        sequences = [np.array(ids, np.int32) for ids in encoded["input_ids"]]
        if (max_id := np.concatenate(sequences).max(initial=0)) >= self.tokenizer_vocab_size:
            raise UsageError(
                f"model.name: the tokenizer produced id {max_id}, but the model's vocabulary "
                f"size is {self.tokenizer_vocab_size}."
            )
        return sequences

    def decode(self, tokens: np.ndarray, keep_special: bool = False) -> str:
        """The text of `tokens`, without a trailing stop token."""
        ids = tokens.tolist()
        return self.tokenizer.decode(
            ids[:-1] if ids and ids[-1] in self.stop_ids else ids,
            skip_special_tokens=not keep_special,
            clean_up_tokenization_spaces=False,
        )

    def render_turn_suffix(self, replies: Sequence[Message]) -> np.ndarray:
        """The tokens between an assistant's stop token and its next turn, including `replies`.

        It renders a synthetic history, because some templates rewrite earlier turns.
        """
        turn, boundary = f"{_SENTINEL}turn", f"{_SENTINEL}split"
        # Splitting a control token's text after its first character tokenizes it as plain text.
        escaped_replies = [
            {**reply, "content": self._control_pattern.sub(rf"\g<0>{boundary}", reply["content"])}
            for reply in replies
        ]
        messages = [PROBE_MESSAGE, {"role": "assistant", "content": turn}, *escaped_replies]
        text = self._apply_template(messages, self.tools, continue_final_message=False)
        tokens = np.concatenate(self.encode(text.partition(turn)[2].split(boundary)))
        # The sampled stop token replaces the template's end-of-turn token.
        stop_indices = np.flatnonzero(np.isin(tokens[:2], list(self.stop_ids)))
        return tokens[stop_indices[0] + 1 :] if len(stop_indices) else tokens

    def validate_renders_role(self, role: str) -> None:
        suffix = self.render_turn_suffix([{"role": role, "content": PROBE_TEXT}])
        if PROBE_TEXT not in self.decode(suffix):
            raise UsageError(
                f"rollout.tools: the chat template omits {role} messages. "
                "Set data.template_kwargs.chat_template to one that renders them."
            )

    @functools.cached_property
    def describes_tools(self) -> bool:
        return _SENTINEL in self.render_tool_instructions()

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        """Matches the first character of any added token that is markup."""
        pattern = "|".join(
            re.escape(token.content)
            for token in self.tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content.startswith(("<", "[")))
        )
        return re.compile(f"(?=(?:{pattern or '(?!)'})).", re.DOTALL)

    def _validate_rendered_prompt(
        self, messages: Sequence[Message], tools: Sequence[Schema], has_images: bool
    ) -> str:
        """Returns the text of a pre-rendered prompt. Raises if anything must be added to it."""
        text = messages[-1]["content"]
        if len(messages) > 1:
            reason = "it is combined with other messages or with data.system_prompt"
        elif has_images:
            reason = "its images cannot be inserted"
        elif not self.markup.is_rendered_prompt(text):
            reason = (
                "it is not a complete prompt with an open assistant turn after "
                f"{self.markup.assistant_header!r:.80}"
            )
        elif any(str(tool.get("function", tool).get("name")) not in text for tool in tools):
            reason = "it does not describe the tools in rollout.tools or the tools column"
        else:
            return self.markup.add_bos_token(text)
        raise UsageError(
            f"the prompt already contains chat template markup, but {reason}. Provide plain text "
            "or messages (see data.prompt_key), or a data.template_kwargs.chat_template that adds "
            "no markup."
        )

    def _add_tool_instructions(
        self, messages: Sequence[Message], tools: Sequence[Schema]
    ) -> list[Message]:
        """Describes `tools` in the system message, for a template that ignores tool schemas."""
        schemas = "\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools)
        text = f"You have these tools:\n{schemas}\nTo use one, write:\n{self._call_example}"
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return [{"role": "system", "content": text}, *messages]

    def _probe_roles(self, roles: tuple[str, ...]) -> str | None:
        """The first of `roles` whose message the template does not render, if there is one."""
        messages = [
            {"role": role, "content": f"{PROBE_TEXT}{index:06}"} for index, role in enumerate(roles)
        ]
        if not (text := self._render_probe(messages)):
            return None  # The template may require fields that only the real messages have.
        rendered = set(re.findall(rf"{PROBE_TEXT}\d{{6}}", text))
        omitted = (message["role"] for message in messages if message["content"] not in rendered)
        return next((role for role in omitted if role != "tool" or self._omits_tool_results), None)

    @functools.cached_property
    def _omits_tool_results(self) -> bool:
        """Probes with a preceding call, since some templates render a result only after one."""
        result = {"role": "tool", "content": PROBE_TEXT, "name": "f", "tool_call_id": "call00001"}
        messages = [PROBE_MESSAGE, _build_call_message("f", {}, ""), result]
        text = self._render_probe(messages, [_build_schema("f")])
        return bool(text) and PROBE_TEXT not in text

    def _render_probe(
        self, messages: Sequence[Message], tools: Sequence[Schema] = (), **options: Any
    ) -> str:
        try:
            return self._apply_template(messages, tools, continue_final_message=False, **options)
        except UsageError:  # Rendering a real prompt reports the error.
            return ""

    def _apply_template(
        self, messages: Sequence[Message], tools: Sequence[Schema], **options: Any
    ) -> str:
        options = {
            "add_generation_prompt": True,
            "tools": tools or None,
            **self.template_kwargs,
            **options,
            "tokenize": False,
        }
        try:
            text = self.tokenizer.apply_chat_template(messages, **options)
            text.encode()  # Rejects unpaired surrogates, which JSON escapes can produce.
        except (*template.RENDER_ERRORS, RecursionError) as error:
            raise UsageError(f"the chat template cannot render the prompt: {error}") from error
        if not text:
            raise UsageError("the chat template renders the prompt as an empty string.")
        return text


def _normalize_message(value: Any) -> Message:
    if isinstance(value, dict | Mapping) and isinstance(value.get("role"), str):
        if len(value) == 2 and isinstance(value.get("content"), str):
            return value
        message = drop_nulls(value)
        content = message.get("content", "" if "tool_calls" in message else None)
        with contextlib.suppress(TypeError, KeyError, AttributeError):
            return message | {"content": images.join_content_parts(content)}
    raise UsageError(
        f"a prompt must be messages with a role and text or images, not {value!r:.80}."
    )


def _build_schema(name: str, parameter_names: Collection[str] = ()) -> Schema:
    properties = {key: {"type": "string", "description": "x"} for key in parameter_names}
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "x", "parameters": parameters},
    }


def _build_call_message(name: str, arguments: Any, content: str | None) -> Message:
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _parse_tool_schemas(column: Any) -> list[Schema]:
    """The schemas in a `tools` column. Empty if the column contains any other kind of value."""
    tools = []
    for entry in nesting.to_list(column):
        try:
            value = nesting.parse_literal(entry) if nesting.is_object_text(entry) else entry
        except ValueError as error:
            raise UsageError(f"cannot parse the tools column {entry!r:.80}: {error}.") from error
        tools += drop_nulls(value if isinstance(value, list | np.ndarray) else [value])
    if isinstance(column, Mapping) and tools[0].keys().isdisjoint({"name", "function"}):
        return []
    return tools if all(isinstance(tool, dict) for tool in tools) else []
