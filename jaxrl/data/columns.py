"""Selects the prompt, answer and image columns of a dataset, and normalizes its rows."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.config.schema import DataConfig
from jaxrl.data import chat, images, nesting
from jaxrl.data.readers import Record, normalize_name
from jaxrl.data.sources import DataSource, read_tables
from jaxrl.errors import UsageError
from jaxrl.utils.garbage_collection import disable_gc

_DEFAULT_KEYS = {
    "prompt": ("prompt", "messages", "question", "problem"),
    "answer": ("reward_model.ground_truth", "answer", "label", "solution"),
    "image": ("images", "image"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "human", "gpt")
_MESSAGE_ROLE = re.compile(rf"""['"](?:role|from)['"]\s*:\s*['"](?:{"|".join(_ROLES)})['"]""")
_MESSAGE_START = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from|value)['"]""")


def read_records(source: DataSource, setting: str, config: DataConfig) -> list[Record]:
    """Reads `source`, and adds `prompt`, `messages` and, if there is one, `answer` to each row."""
    keys = [normalize_name(config.prompt_key)] if config.prompt_key else _DEFAULT_KEYS["prompt"]
    prompt_names = {*keys, *(key.partition(".")[0] for key in keys)}

    def has_prompt_column(names: Iterable[Any]) -> bool:
        return not prompt_names.isdisjoint(map(normalize_name, names))

    with disable_gc():  # Rows have no cycles, and scanning millions of them doubles the load time.
        tables = read_tables(source, setting, has_prompt_column)
        return [record for table in tables for record in _normalize_records(*table, config)]


def get_column(columns: Any, key: str) -> Any:
    """The value of `key`, ignoring case and padding, or None. Dots select nested fields."""
    if not isinstance(columns, dict | Mapping):
        return None
    if key in columns:
        return columns[key]
    outer, dot, inner = key.partition(".")
    if dot and outer in columns:
        return get_column(nesting.parse_object_text(columns[outer]), inner)
    normalized = {normalize_name(name): value for name, value in columns.items()}
    if normalize_name(key) in normalized or not dot:
        return normalized.get(normalize_name(key))
    return get_column(nesting.parse_object_text(normalized.get(normalize_name(outer))), inner)


def _normalize_records(
    records: Sequence[Record], base_directory: str, config: DataConfig
) -> Iterator[Record]:
    # If several column names normalize to the same name, the one that is already normalized wins.
    raw_names = {name for record in records for name in record.columns}
    names = {
        normalize_name(n): n
        for n in sorted(raw_names, key=lambda n: (n == normalize_name(n), str(n)))
    }
    prompt_key = _select_prompt_key(records, names, config)
    answer_key = _select_answer_key(records, names, config.answer_key)
    image_key = next(iter(_find_keys(records, names, "image", config.image_key)), None)
    video_key = names.get("videos", names.get("video"))
    for location, columns, _ in records:
        try:
            if (prompt := _parse_prompt(get_column(columns, prompt_key))) is None:
                raise UsageError(f"the prompt column {prompt_key} is missing or empty.")
            messages = chat.to_messages(prompt, config.system_prompt)
            has_video = video_key and not nesting.is_empty(columns.get(video_key))
            if has_video and any("<video>" in message["content"] for message in messages):
                raise UsageError(f"the prompt refers to {video_key}, but video is not supported.")
        except UsageError as error:
            raise UsageError(f"{location}: {error}") from error
        answer = {"answer": get_column(columns, answer_key)} if answer_key else {}
        has_images = image_key or (
            not isinstance(prompt, str) and images.count_placeholders(messages)
        )
        yield Record(
            location,
            {**columns, "prompt": prompt, "messages": messages, **answer},
            images.find_images(prompt, image_key and get_column(columns, image_key), base_directory)
            if has_images
            else (),
        )


def _parse_prompt(value: Any) -> Any:
    """Parses messages that were serialized as JSON or by pandas. Returns other values as is."""
    if not (nesting.is_object_text(value) and _MESSAGE_ROLE.search(value)):
        return value
    try:
        parsed = nesting.parse_literal(value)
    except ValueError as error:
        if not _MESSAGE_START.match(value):
            return value
        with contextlib.suppress(ValueError, RecursionError):
            if json.JSONDecoder().raw_decode(value.strip())[1] < len(value.strip()):
                return value  # Plain text that starts with a JSON value.
        raise UsageError(
            f"the prompt {value!r:.80} starts like a list of messages, but {error}. If it is "
            "plain text, make it the content of a user message."
        ) from error
    messages = parsed if isinstance(parsed, list) else [parsed]
    roles = (m.get("role", m.get("from")) for m in messages if isinstance(m, dict))
    return messages if any(role in _ROLES for role in roles) else value


def _select_prompt_key(
    records: Sequence[Record], names: Mapping[str, str], config: DataConfig
) -> str:
    if not (keys := _find_keys(records, names, "prompt", config.prompt_key)):
        raise UsageError(
            f"{records[0].location}: found no prompt among the columns "
            f"{list(records[0].columns)}. Set data.prompt_key."
        )
    # Many datasets store a conversation that includes the solution next to the problem text.
    if len(keys) > 1 and (messages_key := names.get("messages", "")) in keys:
        is_prefill = config.template_kwargs.get("continue_final_message", False)
        if any(_ends_with_solution(r.columns, messages_key, is_prefill) for r in records):
            keys.remove(messages_key)
    for other_key in keys[1:]:
        if all(_has_prompt_conflict(record.columns, keys[0], other_key) for record in records):
            raise _build_conflict_error(records[0], "prompt", keys[0], other_key)
    return keys[0]


def _ends_with_solution(columns: Mapping[str, Any], key: str, is_prefill: bool) -> bool:
    """Whether column `key` ends with an assistant message, other than a prefill to continue."""
    messages, solution = _read_messages(columns, key), get_column(columns, "solution")
    if not messages or messages[-1]["role"] != "assistant":
        return False
    return not is_prefill or (
        isinstance(solution, str) and bool(solution) and solution in messages[-1]["content"]
    )


def _has_prompt_conflict(columns: Mapping[str, Any], key: str, other_key: str) -> bool:
    """Whether column `key` is plain text that lacks some of the text in column `other_key`."""
    prompt = get_column(columns, key)
    return (
        isinstance(prompt, str)
        and not _MESSAGE_START.match(prompt)
        and any(m["content"].strip() not in prompt for m in _read_messages(columns, other_key))
    )


def _read_messages(columns: Mapping[str, Any], key: str) -> list[Any]:
    try:
        return chat.to_messages(_parse_prompt(get_column(columns, key)))
    except UsageError:
        return []


def _select_answer_key(
    records: Sequence[Record], names: Mapping[str, str], configured_key: str
) -> str | None:
    keys = _find_keys(records, names, "answer", configured_key)
    # Datasets also use these two names for a category and for a worked solution.
    if [*map(normalize_name, keys)] == ["label", "solution"]:
        for record in records:
            label, solution = (get_column(record.columns, key) for key in keys)
            if solution is not None and str(label).strip() != str(solution).strip():
                raise _build_conflict_error(record, "answer", *keys)
    return next(iter(keys), None)


def _build_conflict_error(record: Record, field: str, *keys: str) -> UsageError:
    values = " and ".join(f"{key} ({get_column(record.columns, key)!r:.60})" for key in keys)
    return UsageError(
        f"{record.location}: the columns {values} differ, and either could be the {field}. "
        f"Select one with data.{field}_key."
    )


def _find_keys(
    records: Sequence[Record], names: Mapping[str, str], field: str, configured_key: str
) -> list[str]:
    """The candidate columns for `field` in priority order: `configured_key`, or the defaults."""
    keys = (configured_key,) if configured_key else _DEFAULT_KEYS[field]
    candidates = [
        key if key in records[0].columns else names.get(normalize_name(key), key)
        for key in keys
        if (normalize_name(key) in names or normalize_name(key.partition(".")[0]) in names)
        and any(get_column(record.columns, key) is not None for record in records)
    ]
    # A column that is null in every row is still selected, so that its consumer reports it.
    candidates = candidates or [key for key in keys if normalize_name(key) in names][:1]
    if configured_key and not candidates:
        raise UsageError(
            f"data.{field}_key: {records[0].location} has no column {configured_key}, "
            f"only {list(records[0].columns)}."
        )
    return candidates
