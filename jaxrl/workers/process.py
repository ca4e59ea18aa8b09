"""The trainer's side of one worker process: startup, requests, the watchdog and shutdown."""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from jaxrl.workers.invocation import CallError, CallTimeoutError, wrap_call_errors
from jaxrl.workers.main import BOOTSTRAP_SOURCE, EXIT_TIMEOUT_SECONDS, REPLY_HEADER, SETUP_ID


class WorkerLostError(CallError):
    """The process died, or the watchdog killed it, while a call was pending."""

    def __init__(
        self, cause: CallError, running_count: int = 0, recency: int | None = None
    ) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.running_count = running_count  # pending calls that had reported progress
        self.recency = recency  # how many of them reported after this one; None if it never did


class WorkerProcess(asyncio.Protocol):
    """A process and its pending calls.

    A watchdog kills it if calls are pending and it sends nothing for
    `timeout_seconds + grace_period_seconds`.
    """

    def __init__(
        self, environment: Mapping[str, str], timeout_seconds: float, grace_period_seconds: float
    ) -> None:
        self._loop, self._timeout_seconds = asyncio.get_running_loop(), timeout_seconds
        self._watchdog_seconds = timeout_seconds + grace_period_seconds
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            # In a new session it receives no terminal SIGINT, and killpg reaches its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", BOOTSTRAP_SOURCE, str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.is_open = True
        self._pending: dict[int, asyncio.Future[bytearray]] = {}
        self._running: dict[int, None] = {}  # call ids, ordered by their last progress report
        self._call_ids, self._buffer = itertools.count(), bytearray()
        self._watchdog: asyncio.TimerHandle | None = None

    async def load_function(self, setup_message: bytes) -> None:
        """Connects to the process and waits, without a timeout, until it can serve calls."""
        try:
            self._transport, _ = await self._loop.create_connection(lambda: self, sock=self._socket)
            await self._send_request(SETUP_ID, setup_message)
        except BaseException:
            self.kill_if_open()
            raise

    async def call_function(self, arguments: Mapping[str, Any], output: Any) -> tuple[Any, Any]:
        """Returns the result and the worker's copy of `output`, which `arguments` may refer to."""
        with wrap_call_errors():
            call_id, request = next(self._call_ids), cloudpickle.dumps((arguments, output))
        return await self._send_request(call_id, pickle.dumps((call_id, request)))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= REPLY_HEADER.size:
            call_id, size = REPLY_HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := REPLY_HEADER.size + size):
                break
            self._running.pop(call_id, None)
            if not size:
                self._running[call_id] = None
            elif (future := self._pending.pop(call_id, None)) and not future.done():
                future.set_result(self._buffer[REPLY_HEADER.size : end])
            del self._buffer[:end]
        self._restart_watchdog()

    def connection_lost(self, error: Exception | None) -> None:
        self._fail_pending_calls(CallError("its process died"))

    def request_exit(self) -> None:
        """Kills a busy process. An idle one exits normally, and so runs its atexit hooks."""
        if self.is_open and not self._pending:
            self.is_open = False
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        self.kill_if_open()

    def wait_for_exit(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_TIMEOUT_SECONDS)
            self._kill_process_group()

    def kill_if_open(self) -> None:
        if self.is_open:
            self.is_open = False
            self._kill_process_group()

    def _kill_process_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    async def _send_request(self, call_id: int, message: bytes) -> Any:
        if not self.is_open:
            raise WorkerLostError(CallError("its process died"))
        self._transport.write(message)
        future = self._pending[call_id] = self._loop.create_future()
        if len(self._pending) == 1:
            self._restart_watchdog()
        with wrap_call_errors():
            reply = pickle.loads(await future)
        if isinstance(reply, CallError):
            raise reply
        return reply

    def _restart_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._pending and SETUP_ID not in self._pending:
            cause = CallTimeoutError.from_timeout(self._timeout_seconds)
            self._watchdog = self._loop.call_later(
                self._watchdog_seconds, self._fail_pending_calls, cause
            )

    def _fail_pending_calls(self, cause: CallError) -> None:
        self.kill_if_open()
        recencies = {call_id: index for index, call_id in enumerate(reversed(self._running))}
        for call_id, future in self._pending.items():
            if not future.done():
                future.set_exception(WorkerLostError(cause, len(recencies), recencies.get(call_id)))
        self._pending.clear()
