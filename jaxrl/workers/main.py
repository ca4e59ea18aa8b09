"""The main loop of a worker process, which runs a user's reward or tools."""

import asyncio
import atexit
import builtins
import contextlib
import contextvars
import faulthandler
import functools
import gc
import inspect
import io
import multiprocessing
import os
import pickle
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from jaxrl.utils.imports import Sources, pin_sources
from jaxrl.workers.invocation import (
    CallError,
    call_blocking,
    call_with_timeout,
    exit_forked_children,
    flush_streams,
    is_async,
)

REPLY_HEADER = struct.Struct("<qQ")  # call id and payload size; size 0 is a progress report
SETUP_ID = -1
EXIT_TIMEOUT_SECONDS = 5.0
# Sets the trainer's `sys.path` first, because importing jaxrl may depend on it.
BOOTSTRAP_SOURCE = """
import pickle, socket, sys
connection = socket.socket(fileno=int(sys.argv[1]))
requests = connection.makefile("rb")
sys.path[:] = pickle.load(requests)
from jaxrl.workers.main import run_worker
run_worker(connection, requests, pickle.load(requests))
"""
_send_progress: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("progress")


class WorkerSetup(NamedTuple):
    pickled_loader: bytes  # a tuple whose first item is a `CodeLoader` for the function
    sources: Sources
    child_main_path: str  # a script that pins `sources`
    timeout_seconds: float
    call_timeout_seconds: float | None  # None: an async function applies the timeout itself


def report_progress() -> None:
    """Notifies the trainer that the current call is about to run user code."""
    if send := _send_progress.get(None):
        send()


def run_worker(connection: socket.socket, requests: BinaryIO, setup: WorkerSetup) -> None:
    """Serves calls until the trainer closes the connection, then lets Python exit normally."""
    server = _Server(connection, setup)
    atexit.register(_close_wrapped_files)  # registered first, so it runs after the user's hooks
    pin_sources(setup.sources)
    # multiprocessing's spawn and forkserver children run this file before anything else.
    sys.modules["__main__"].__file__ = setup.child_main_path
    try:
        with exit_forked_children():
            function = pickle.loads(setup.pickled_loader)[0]({})
    except BaseException as error:
        return server.send_reply(SETUP_ID, CallError.from_exception(error))
    namespace = getattr(function, "__globals__", {})
    if namespace.get("__name__") == "__main__":  # a process pool pickles its helpers by name
        vars(sys.modules["__main__"]).update({k: v for k, v in namespace.items() if k[:2] != "__"})
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
        # The default before Python 3.14. Rewards rely on it to run a nested function in a child.
        multiprocessing.set_start_method("fork")
    server.send_reply(SETUP_ID, None)
    serve = server.serve_async if is_async(function) else server.serve_blocking
    serve(function, _read_requests(requests))
    server.schedule_exit(EXIT_TIMEOUT_SECONDS)


class _Server:
    def __init__(self, connection: socket.socket, setup: WorkerSetup) -> None:
        self._connection, self._setup = connection, setup
        self._loop, self._devnull = asyncio.new_event_loop(), os.open(os.devnull, os.O_RDWR)
        self._flush_output = _track_output_files()
        # If a child kept the socket open, the trainer would not detect this process's exit.
        connection.set_inheritable(False)
        os.register_at_fork(
            before=self._flush_output,
            after_in_child=functools.partial(os.dup2, self._devnull, connection.fileno()),
        )

    def send_reply(self, call_id: int, value: Any) -> None:
        self._flush_output()  # a later call may get this process killed
        try:
            data = cloudpickle.dumps(value)
        except Exception as error:
            data = cloudpickle.dumps(CallError.from_exception(error))
        self._send_frame(call_id, data)

    def schedule_exit(self, delay_seconds: float = 0) -> None:
        """Sets an exit timer that needs no GIL. It ends a hung call if the trainer was killed."""
        delay_seconds = delay_seconds or 2 * self._setup.timeout_seconds + 5
        faulthandler.dump_traceback_later(delay_seconds, exit=True, file=self._devnull)

    def serve_blocking(self, function: Any, requests: Iterator[tuple[int, bytes]]) -> None:
        for call_id, request in requests:
            self.schedule_exit()
            try:
                arguments, output = pickle.loads(request)
                result = call_blocking(functools.partial(function, **arguments))
                if inspect.isawaitable(result):
                    with exit_forked_children():
                        result = self._loop.run_until_complete(result)
                self.send_reply(call_id, (result, output))
            except BaseException as error:
                self.send_reply(call_id, CallError.from_exception(error))
            faulthandler.cancel_dump_traceback_later()

    def serve_async(self, function: Any, requests: Iterator[tuple[int, bytes]]) -> None:
        def dispatch_requests() -> None:
            for request in requests:
                asyncio.run_coroutine_threadsafe(
                    self._handle_request(function, *request), self._loop
                )
            self._loop.call_soon_threadsafe(self._loop.stop)

        def postpone_exit() -> None:
            self.schedule_exit()
            self._loop.call_later(1, postpone_exit)

        threading.Thread(target=dispatch_requests, daemon=True).start()
        postpone_exit()
        self._loop.run_forever()

    async def _handle_request(self, function: Any, call_id: int, request: bytes) -> None:
        _send_progress.set(functools.partial(self._send_frame, call_id, b""))
        try:
            arguments, output = pickle.loads(request)
            call = functools.partial(function, **arguments)
            result = await call_with_timeout(call, self._setup.call_timeout_seconds)
            self.send_reply(call_id, (result, output))
        except Exception as error:
            self.send_reply(call_id, CallError.from_exception(error))

    def _send_frame(self, call_id: int, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the trainer has exited
            self._connection.sendall(REPLY_HEADER.pack(call_id, len(data)) + data)


def _track_output_files() -> Callable[[], None]:
    """Wraps `open`. Returns a function that flushes the standard streams and all opened files."""
    files: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    original_open = builtins.open

    class TrackingOpen:  # not a function, which would bind to a class that stores it
        def __call__(self, file: Any, *arguments: Any, **keywords: Any) -> Any:
            stream = original_open(file, *arguments, **keywords)
            if not isinstance(file, int) and stream.writable():  # a pipe's flush could block
                files[id(stream)] = stream
            return stream

    builtins.open = io.open = TrackingOpen()
    return lambda: flush_streams(sys.stdout, sys.stderr, *(ref() for ref in files.valuerefs()))


def _close_wrapped_files() -> None:
    """At exit, Python may close a file before a gzip or text wrapper that buffers for it."""
    streams = [
        value
        for value in gc.get_objects()
        if io.IOBase in type(value).__mro__ or type(value) is io.TextIOWrapper
    ]
    for stream in sorted(streams, key=lambda stream: not isinstance(stream, io.TextIOWrapper)):
        with contextlib.suppress(OSError, ValueError):
            if stream.writable() and stream.fileno() > 2:
                stream.close()


def _read_requests(requests: BinaryIO) -> Iterator[tuple[int, bytes]]:
    with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        while True:
            yield pickle.load(requests)
