"""Calls a user's function in the current process, with a timeout."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any


class CallError(Exception):
    """A user's function failed. It holds only text, so that it can always be pickled."""

    def __init__(self, summary: str, traceback_text: str = "") -> None:
        super().__init__(summary)
        self.traceback_text = traceback_text

    @staticmethod
    def from_exception(error: BaseException) -> CallError:
        if isinstance(error, CallError):
            return error
        details = traceback.TracebackException.from_exception(error)  # handles a failing __str__
        summary = f"{type(error).__name__}: {details}".removesuffix(": ")
        return CallError(summary, "".join(details.format()))


class CallTimeoutError(CallError):
    @classmethod
    def from_timeout(cls, timeout_seconds: float) -> CallTimeoutError:
        return cls(f"TimeoutError: no result within {timeout_seconds:g} s")


@contextlib.contextmanager
def wrap_call_errors() -> Iterator[None]:
    """Converts any `Exception` from the block to a `CallError`."""
    try:
        yield
    except Exception as error:
        raise CallError.from_exception(error) from None


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError, ValueError, OverflowError, RuntimeError:
        return False


@contextlib.contextmanager
def exit_forked_children() -> Iterator[None]:
    """Exits a child that was forked in the block, before it continues in its parent's code."""
    parent_pid, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        if os.getpid() != parent_pid:
            flush_streams(sys.stdout, sys.stderr)
            os._exit(status)


def flush_streams(*streams: Any) -> None:
    for stream in streams:
        with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):  # closed
            stream.flush()


def call_blocking(call: Callable[[], Any]) -> Any:
    """Runs `call` on this thread. If it returns an iterator, consumes that into a list."""
    with exit_forked_children():
        result = call()
        return list(result) if isinstance(result, Iterator) else result


async def call_with_timeout(call: Callable[[], Any], timeout_seconds: float | None) -> Any:
    """Awaits an async `call`, or runs a synchronous one in a thread. Raises only `CallError`."""
    timeout = asyncio.timeout(timeout_seconds)
    try:
        with exit_forked_children():
            async with timeout:
                result = call() if is_async(call) else await _call_in_thread(call)
                return await result if inspect.isawaitable(result) else result
    except GeneratorExit:
        raise
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        if timeout_seconds and timeout.expired():
            raise CallTimeoutError.from_timeout(timeout_seconds) from None
        raise CallError.from_exception(error) from None


async def _call_in_thread(call: Callable[[], Any]) -> Any:
    """Uses a daemon thread, because a hung thread in a pool would block interpreter exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run_call() -> None:
        try:
            result = call_blocking(call)
        except BaseException as error:
            future.set_exception(CallError.from_exception(error))
        else:
            future.set_result(result)

    thread = threading.Thread(target=run_call, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if not future.done():  # raises at the thread's next bytecode, which ends an infinite loop
            thread_id = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
