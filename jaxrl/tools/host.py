"""Runs tools and environments, in a worker or in the trainer. Keep its imports cheap."""

import contextlib
import dataclasses
import functools
import io
import json
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrl.tools.environment import Result
from jaxrl.utils.imports import ModuleCache
from jaxrl.workers.code_snapshot import CodeLoader
from jaxrl.workers.invocation import CallError, call_with_timeout, is_finite
from jaxrl.workers.main import report_progress

MAX_ERROR_CHARS = 200
_MAX_STATE_BYTES = 2**16  # a larger state would take milliseconds to copy after each call


class StateLostError(CallError):
    """An episode's instance was lost with its process, and cannot be rebuilt."""


class ToolOutput(NamedTuple):
    """A `Result` as plain data."""

    text: str | None = None
    reward: float | None = 0.0  # None: a verl tool returned no reward
    done: bool = False
    reward_error: str = ""  # set if the reward is not a finite number
    fields: dict[str, Any] | None = None  # verl's `agent_data.extra_fields`


class Checkpoint(NamedTuple):
    """Rebuilds a session: the last state that could be pickled, and the calls made after it."""

    state: bytes | None = None
    calls: tuple[tuple[str, tuple[Any, ...], ToolOutput | None], ...] = ()  # None: it raised


class HostedSession:
    """One episode's use of `tool`. Subclasses define the async methods that requests name."""

    _instance: Any = None  # the episode's environment, or its verl instance id
    _is_picklable = False

    def __init__(self, tool: Any, timeout_seconds: float) -> None:
        self.tool, self._timeout_seconds = tool, timeout_seconds

    async def run_user_code(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        report_progress()
        call = functools.partial(function, *args, **kwargs)
        return await call_with_timeout(call, self._timeout_seconds)

    async def call_method(self, method: str, arguments: tuple[Any, ...]) -> ToolOutput | CallError:
        try:
            return await getattr(self, method)(*arguments)
        except Exception as error:
            return CallError.from_exception(error)

    async def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        prefix = "its worker process was lost, and"
        if checkpoint.state is not None:
            unpickler = pickle.Unpickler(io.BytesIO(checkpoint.state))
            unpickler.persistent_load = lambda _: self.tool  # type: ignore[method-assign]
            try:
                self._instance = unpickler.load()
            except Exception as error:
                raise StateLostError(f"{prefix} its state cannot be unpickled: {error}") from None
        for method, arguments, expected in checkpoint.calls:
            output = await self.call_method(method, arguments)
            actual = None if isinstance(output, CallError) else output[:3]
            if actual != (expected and expected[:3]):
                raise StateLostError(f"{prefix} replaying its calls gave different results")

    def save_state(self) -> bytes | None:
        """Pickles `_instance`, or returns None if that fails or exceeds `_MAX_STATE_BYTES`."""
        if self._is_picklable:
            pickler = pickle.Pickler(buffer := _BoundedBuffer())
            # The class is pickled as a persistent id, since a notebook's cannot be imported.
            pickler.persistent_id = lambda value: 0 if value is self.tool else None  # type: ignore[method-assign]
            with contextlib.suppress(Exception):
                pickler.dump(self._instance)
                return buffer.getvalue()
        self._is_picklable = False  # later calls skip the attempt
        return None


class FunctionSession(HostedSession):
    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        return to_output(await self.run_user_code(self.tool, **arguments))


class EnvironmentSession(HostedSession):
    _is_picklable = True

    async def open_instance(self, row: Mapping[str, Any]) -> ToolOutput:
        self._instance = await self.run_user_code(self.tool)
        await self.run_user_code(self._instance.start, row)
        return ToolOutput()

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        return to_output(await self.run_user_code(getattr(self._instance, name), **arguments))

    async def reply_to_turn(self, completion: str) -> ToolOutput:
        return to_output(await self.run_user_code(self._instance.reply, completion))

    async def close_instance(self) -> ToolOutput:
        reward = None if self._instance is None else await self.run_user_code(self._instance.close)
        return to_output(Result(reward=reward or 0.0))


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_STATE_BYTES:
            raise OverflowError(f"the state exceeds {_MAX_STATE_BYTES} bytes")
        return super().write(data)


@dataclasses.dataclass
class ToolHost:
    """Holds all tools and open sessions in one process, so that they share module state."""

    tools: Mapping[int, tuple[type[HostedSession], Any]]  # by provider index
    timeout_seconds: float
    saves_state: bool
    sessions: dict[int, HostedSession] = dataclasses.field(default_factory=dict)

    async def __call__(
        self,
        provider_index: int,
        session_id: int,
        method: str,
        arguments: tuple[Any, ...],
        keeps_session: bool,
        checkpoint: Checkpoint | None,
    ) -> tuple[ToolOutput | CallError, bytes | None]:
        """Returns the method's output, and the session's state if it can be saved.

        `checkpoint` is None if this host already has the session.
        """
        if checkpoint is None:
            session = self.sessions.pop(session_id)
        else:
            session_class, tool = self.tools[provider_index]
            session = session_class(tool, self.timeout_seconds)
        if keeps_session:
            self.sessions[session_id] = session
        await session.restore_checkpoint(checkpoint or Checkpoint())
        output = await session.call_method(method, arguments)
        saves_state = self.saves_state and method != "close_instance"
        return output, session.save_state() if saves_state else None


def load_host(
    loaders: Mapping[int, tuple[type[HostedSession], CodeLoader]],
    timeout_seconds: float,
    modules: ModuleCache,
) -> ToolHost:
    tools = {index: (cls, load(modules)) for index, (cls, load) in loaders.items()}
    return ToolHost(tools, timeout_seconds, saves_state=True)


def to_output(value: Any) -> ToolOutput:
    result = value if isinstance(value, Result) else Result(value)
    text = None if result.text is None else _to_text(result.text)
    if is_finite(result.reward):
        return ToolOutput(text, float(result.reward), bool(result.done))
    error = f"a reward must be a finite number, not {_to_text([result.reward])[1:-1]:.80}"
    return ToolOutput(text, 0.0, bool(result.done), error)


def _to_text(value: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False, default=str)
    try:
        return str(value)
    except ValueError as error:  # a number with too many digits
        return f"Error: {error!s:.{MAX_ERROR_CHARS}}"
