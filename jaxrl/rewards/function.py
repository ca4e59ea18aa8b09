"""Loads one reward function, binds its parameters by name, and validates its results."""

import contextlib
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl.config.schema import RewardConfig
from jaxrl.data.chat import ChatRenderer
from jaxrl.data.columns import get_column
from jaxrl.data.readers import Record, normalize_name
from jaxrl.episode import Episode, Message
from jaxrl.errors import UsageError, suggest_name
from jaxrl.rewards.builtin import ANSWER_PARSERS, INLINE_REWARDS, REWARDS
from jaxrl.rewards.trl_logging import RewardLog
from jaxrl.utils.imports import ModuleCache, get_parameters
from jaxrl.workers.code_snapshot import CodeSnapshot, capture_code, import_code
from jaxrl.workers.executors import Executor, ExecutorOptions, create_executor
from jaxrl.workers.invocation import CallError, is_finite

RewardSpec = str | Callable[..., Any]
_ASYNC_CALLS_PER_WORKER = 16
_EPISODE_GETTERS: dict[str, Callable[[Episode, ChatRenderer], Any]] = {
    "episode": lambda episode, _: episode,
    "completion": lambda episode, _: episode.completion,
    "solution_str": lambda episode, chat: chat.decode(episode.new_tokens),
    "predict_str": lambda episode, chat: chat.decode(episode.new_tokens),
    "messages": lambda episode, _: episode.messages,
    "completion_ids": lambda episode, _: episode.new_tokens.tolist(),
}
_COLUMN_ALIASES = {"ground_truth": "answer", "prompts": "prompt"}
_OPTIONAL_NAMES = ("data_source", "extra_info")  # verl's functions name them even when unused
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH_NAMES = {f"{name}s": name for name in _VERL_NAMES}
_TRL_LIST_NAMES = ("prompts", "completions", "completion_ids")
_TRL_CALL_NAMES = ("trainer_state", "log_metric", "log_extra")  # one value per call, not a list
_SINGLE_SAMPLE_NAMES = {*_EPISODE_GETTERS, "prompt"} - {"completion_ids"}


class RewardResult(NamedTuple):
    """One function's result for one sample. With no score and no error, it returned None."""

    score: float | None = None
    error: CallError | None = None
    metrics: Mapping[str, float] = {}  # other numbers that it returned or logged
    extras: Mapping[str, Any] = {}  # from `log_extra`


class RewardFunction:
    """A function of one sample or, with TRL's or verl's batch signature, of one group."""

    def __init__(self, spec: RewardSpec, config: RewardConfig, modules: ModuleCache) -> None:
        self.code = _load_reward(spec, modules)
        if not callable(function := self.code.value):
            raise UsageError(f"reward.fn: {spec} is not a function.")
        unwrapped = getattr(function, "func", function)  # of a functools.partial
        self.name = getattr(unwrapped, "__name__", type(unwrapped).__name__).strip("<>")
        self._is_builtin = any(function is builtin for builtin in REWARDS.values())
        self._executor: Executor | None = None
        try:
            parameters = get_parameters(function).values()
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"reward.fn: cannot read the parameters of {self.name}: {error}"
            ) from error
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._parameter_names = names = [p.name for p in named]
        self.keywords = {
            key: value
            for key, value in config.kwargs.items()
            if self.takes_any_keyword or key in names
        }
        self.is_verl_batch = "solution_strs" in names
        # TRL passes every keyword, so its rewards may leave `completions` to **kwargs.
        self.is_trl = "completions" in names or (
            self.takes_any_keyword
            and _SINGLE_SAMPLE_NAMES.isdisjoint(names)
            and not {*_TRL_LIST_NAMES, *_TRL_CALL_NAMES}.isdisjoint(names)
            and not self.is_verl_batch
        )
        self.takes_groups = self.is_trl or self.is_verl_batch
        self._required = [
            p.name for p in named if p.default is p.empty and p.name not in self.keywords
        ]
        self._config = config
        self._columns: dict[Any, None] = {}

    def validate_columns(self, records: Sequence[Record]) -> None:
        """Rejects a row that lacks a required column, or whose answer a built-in cannot parse."""
        self._validate_required_columns(records)
        if self._is_builtin and (parse_answer := ANSWER_PARSERS.get(self.name)):
            for location, columns, _ in records:
                try:
                    parse_answer(columns["answer"])
                except ValueError as error:
                    raise UsageError(
                        f"{location}: reward.fn={self.name} cannot score this row: {error}. "
                        "Correct it, or change reward.fn or data.answer_key."
                    ) from error

    def get_column_names(self) -> set[str] | None:
        """The keys of `Record.columns` that the function reads, or None if it may read all."""
        if self.takes_any_keyword or ("episode" in self._parameter_names and not self._is_builtin):
            return None
        names = {self._to_singular(n) for n in self._parameter_names if n not in self.keywords}
        names |= {_COLUMN_ALIASES.get(name, name) for name in names}
        return {
            column
            for column in self._columns
            if normalize_name(column) in map(normalize_name, names)
        }

    def start_executor(self) -> None:
        if not (self._is_builtin and self.code.value in INLINE_REWARDS):
            config = self._config
            max_concurrency = _ASYNC_CALLS_PER_WORKER * max(1, config.workers)
            options = ExecutorOptions(config.timeout, config.workers, max_concurrency)
            label = f"The reward {self.name}"
            self._executor = create_executor(self.code, options, label, "reward.timeout")

    async def score_episodes(
        self, episodes: Sequence[Episode], chat: ChatRenderer, trainer_state: types.SimpleNamespace
    ) -> list[RewardResult]:
        """Calls the function once, and returns one result for each of `episodes`."""
        try:
            reward_log = RewardLog()
            arguments = self._build_arguments(episodes, chat, trainer_state, reward_log)
            if self._executor:
                value, reward_log = await self._executor.call_function(
                    lambda _: arguments, reward_log
                )
            else:
                value = self.code.value(**arguments)
            return self._build_results(value, reward_log, len(episodes))
        except Exception as error:
            return [RewardResult(error=CallError.from_exception(error))] * len(episodes)

    def _validate_required_columns(self, records: Sequence[Record]) -> None:
        """Records the column names, and rejects a row that lacks one that the function requires."""
        present = {name: None for record in records for name in record.columns}
        self._columns |= present
        known = {*_EPISODE_GETTERS, *_OPTIONAL_NAMES, *_TRL_CALL_NAMES, "completions"}
        normalized_names = {normalize_name(column) for column in present}
        for parameter in self._required:
            if (name := self._to_singular(parameter)) in known:
                continue
            column = (
                normalize_name(name)
                if normalize_name(name) in normalized_names
                else _COLUMN_ALIASES.get(name)
            )
            # Other columns may be sparse, as in a mix of tasks.
            for location, columns, _ in records if column in (None, "answer") else ():
                prefix = f"reward.fn: {self.name} takes {parameter}, but {location} has"
                if column is None or (answer := columns.get("answer")) is None:
                    raise UsageError(
                        f"{prefix} no such column."
                        + (" Set data.answer_key." if "answer" in (name, column) else "")
                        + suggest_name(name, {*map(str, present), *known} - {name})
                    )
                if isinstance(answer, float) and answer != answer:
                    raise UsageError(f"{prefix} the answer NaN. Correct or remove the row.")

    def _build_arguments(
        self,
        episodes: Sequence[Episode],
        chat: ChatRenderer,
        trainer_state: types.SimpleNamespace,
        log: RewardLog,
    ) -> dict[str, Any]:
        """The keywords of one call: for a group if `takes_groups`, else for one episode."""
        known = {*map(normalize_name, self._columns), *_EPISODE_GETTERS, *_COLUMN_ALIASES}
        known |= {*_TRL_CALL_NAMES, "completions", "extra_info"}
        names = [
            name
            for name in self._parameter_names
            if normalize_name(self._to_singular(name)) in known or name in self._required
        ]
        if self.takes_any_keyword:
            names += self._list_extra_names()
        per_call = dict(
            zip(_TRL_CALL_NAMES, (trainer_state, log.log_metric, log.log_extra), strict=True)
        )
        arguments = {
            name: per_call[name] if name in per_call else self._get_argument(name, episodes, chat)
            for name in dict.fromkeys(names)
        }
        return arguments | self.keywords

    def _get_argument(self, name: str, episodes: Sequence[Episode], chat: ChatRenderer) -> Any:
        values = [self._get_value(self._to_singular(name), episode, chat) for episode in episodes]
        return values if self.takes_groups else values[0]

    def _list_extra_names(self) -> list[str]:
        columns = [name for name in self._columns if isinstance(name, str)]
        if self.is_trl:
            return [*_TRL_LIST_NAMES, *_TRL_CALL_NAMES, *columns]
        if self.is_verl_batch:
            return [*_VERL_BATCH_NAMES]
        return [
            "completion",
            *columns,
            *(() if "completion" in self._parameter_names else _VERL_NAMES),
        ]

    def _to_singular(self, name: str) -> str:
        return _VERL_BATCH_NAMES.get(name, name) if self.is_verl_batch else name

    def _get_value(self, name: str, episode: Episode, chat: ChatRenderer) -> Any:
        columns = episode.columns
        if name in _EPISODE_GETTERS:
            return _EPISODE_GETTERS[name](episode, chat)
        is_chat = not isinstance(columns["prompt"], str)
        if name == "completions":
            replies = _add_tool_names(episode.messages[len(columns["messages"]) :])
            return replies if is_chat and not self._config.strings else episode.completion
        if name == "prompts" and is_chat and self._config.strings:
            return chat.render(columns["messages"], columns.get("tools"))
        value = get_column(columns, name)
        if name == "extra_info" and not self.is_trl and isinstance(value, Mapping | None):
            return {**(value or {}), **_build_verl_fields(episode)}
        if name == "ground_truth" and not self.is_trl and "reward_model" in columns:
            return columns.get("answer", value)  # verl ignores a top-level column of this name
        return columns.get(_COLUMN_ALIASES.get(name, name)) if value is None else value

    def _build_results(self, value: Any, reward_log: RewardLog, count: int) -> list[RewardResult]:
        values = [value]
        if self.takes_groups:
            is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
            if not is_list or len(values := list(value)) != count:
                raise CallError(f"it must return a list of {count} rewards, not {value!r:.80}")
        for column, entries in reward_log.columns.items():
            if len(entries) != count:
                raise CallError(f"log_extra({column!r}) needs {count} values, not {len(entries)}")
        means = {name: sum(logged) / len(logged) for name, logged in reward_log.metrics.items()}
        finite_means = {name: mean for name, mean in means.items() if is_finite(mean)}
        return [
            result._replace(
                metrics={**finite_means, **result.metrics},
                extras={column: entries[index] for column, entries in reward_log.columns.items()},
            )
            for index, result in enumerate(map(self._parse_value, values))
        ]

    def _parse_value(self, value: Any) -> RewardResult:
        if value is None or (self.is_trl and _is_nan(value)):  # TRL stores None as NaN
            return RewardResult()
        fields = value if isinstance(value, Mapping) else {"score": value}
        numbers = {str(name): float(field) for name, field in fields.items() if is_finite(field)}
        if "score" not in numbers:
            return RewardResult(error=CallError(f"it returned {value!r:.80}"))
        return RewardResult(numbers.pop("score"), metrics=numbers)


def _load_reward(spec: RewardSpec, modules: ModuleCache) -> CodeSnapshot:
    if not isinstance(spec, str):
        return capture_code(spec)
    if spec in REWARDS:
        return capture_code(REWARDS[spec])
    if ":" in spec:
        return import_code(spec, "reward.fn", modules)
    raise UsageError(
        f"reward.fn must be file.py:function, module:function or one of "
        f"{', '.join(REWARDS)}, not {spec!r}.{suggest_name(spec, REWARDS)}"
    )


def _add_tool_names(messages: Sequence[Message]) -> list[Message]:
    """In TRL, each tool message has the `name` of the tool that it answers."""
    named: list[Message] = []
    calls: list[Any] = []
    for message in messages:
        if message["role"] == "tool" and calls:
            named.append({**message, "name": calls.pop(0)["function"]["name"]})
        else:
            named.append(message)
            calls = list(message.get("tool_calls", ()))
    return named


def _build_verl_fields(episode: Episode) -> dict[str, Any]:
    """The fields that verl's agent loop and reward manager add to `extra_info`."""
    return {
        "turn_scores": [],
        **episode.tool_fields,
        "tool_rewards": list(episode.tool_rewards),
        "num_turns": 2 * len(episode.turns),  # the prompt and each reply count as turns
        "rollout_reward_scores": {},
    }


def _is_nan(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isnan(value)
    return False
