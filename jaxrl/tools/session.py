"""The trainer's side of a tool: its description, and one episode's session with it.

A call that holds the GIL, or crashes, stops every other call in the shared worker process. The
executor then replaces the process and retries the interrupted calls. To allow that, each session
keeps a checkpoint from which any worker can rebuild it.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.data.chat import Schema
from jaxrl.episode import Episode
from jaxrl.tools import host
from jaxrl.tools.signature import ToolSignature
from jaxrl.workers.code_snapshot import CodeSnapshot
from jaxrl.workers.executors import Executor, ProcessExecutor
from jaxrl.workers.invocation import CallError, CallTimeoutError


@dataclasses.dataclass(eq=False)
class ToolSession:
    """One episode's use of a provider. Its methods raise only `CallError`."""

    provider: ToolProvider
    provider_index: int
    executor: Executor  # of the `ToolHost`
    semaphore: asyncio.Semaphore  # shared by the provider's sessions
    episode: Episode

    def __post_init__(self) -> None:
        self._location: object = None  # the process that holds the hosted session
        self.score_name = "environment" if self.provider.is_environment else "tools"
        self.open_arguments: tuple[Any, ...] = (dict(self.episode.columns),)
        self._checkpoint, self._is_lost = host.Checkpoint(), False
        # A stateful session's calls run one at a time, in the order in which they were sampled.
        self._lock = asyncio.Lock() if self.provider.is_stateful else contextlib.nullcontext()

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> host.ToolOutput:
        if signature := self.provider.signatures.get(name):
            arguments = signature.validate_arguments(arguments)
        if pool := self.provider.process_pool:
            return host.to_output((await pool.call_function(lambda _: arguments))[0])
        return await self.call_method("call_tool", name, arguments)

    async def call_method(self, method: str, *arguments: Any) -> host.ToolOutput:
        """Calls a method of the `HostedSession`, and updates the checkpoint."""
        async with self._lock, self.semaphore:
            if self._is_lost:
                raise host.StateLostError("its worker process was lost")
            try:
                (output, state), _ = await self.executor.call_function(
                    lambda location: self._build_request(location, method, arguments)
                )
            except host.StateLostError:
                self._is_lost = True
                raise
            if state is not None:
                self._checkpoint = host.Checkpoint(state)
            elif self.provider.is_stateful and not isinstance(output, CallTimeoutError):
                call = method, arguments, None if isinstance(output, CallError) else output
                self._checkpoint = self._checkpoint._replace(calls=(*self._checkpoint.calls, call))
        if isinstance(output, CallError):
            raise output
        return output

    def _build_request(
        self, location: object, method: str, arguments: tuple[Any, ...]
    ) -> dict[str, Any]:
        """Moves the session to `location`. With None, the host discards it after this call."""
        checkpoint = None if location and location is self._location else self._checkpoint
        keeps_session = self.provider.is_stateful and bool(location) and method != "close_instance"
        self._location = location if keeps_session else None
        return {
            "provider_index": self.provider_index,
            "session_id": id(self),
            "method": method,
            "arguments": arguments,
            "keeps_session": keeps_session,
            "checkpoint": checkpoint,
        }


@dataclasses.dataclass
class ToolProvider:
    """A function, an environment or a verl tool, and the tools that it offers to the model."""

    code: CodeSnapshot
    schemas: list[Schema]
    hosted_class: type[host.HostedSession]
    # By tool name. A tool with no entry receives its arguments without validation.
    signatures: Mapping[str, ToolSignature] = dataclasses.field(default_factory=dict)
    session_class: type[ToolSession] = ToolSession
    is_stateful: bool = False  # each episode opens and closes an instance
    column_names: frozenset[str] | None = frozenset()  # None: it may read every column
    process_pool: ProcessExecutor | None = None  # replaces the `ToolHost` if `tools.workers` > 0

    @property
    def tool_names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    @property
    def is_environment(self) -> bool:
        return self.hosted_class is host.EnvironmentSession
