"""Executors that call a user's function with a timeout, in worker processes or in threads."""

import asyncio
import concurrent.futures
import functools
import logging
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from jaxrl.errors import escape_control_characters
from jaxrl.utils.imports import write_importable_module
from jaxrl.workers.code_snapshot import CodeSnapshot, hash_text
from jaxrl.workers.function_copy import pickle_with_globals
from jaxrl.workers.invocation import CallError, call_with_timeout, is_async, wrap_call_errors
from jaxrl.workers.main import WorkerSetup
from jaxrl.workers.process import WorkerLostError, WorkerProcess

log = logging.getLogger(__name__)
WORKER_LOOP = "workers"  # runs no user code, so that nothing delays the watchdogs
GRACE_PERIOD_SECONDS = 1.0  # lets an async worker report a timeout before it is killed
# Builds a call's keywords for each attempt. Its argument identifies the process that will run the
# attempt, or is None for an isolated worker, which later calls may not reach again.
type ArgumentBuilder = Callable[[object], Mapping[str, Any]]


class ExecutorOptions(NamedTuple):
    timeout_seconds: float
    worker_count: int  # the maximum number of isolated workers
    max_concurrency: int  # of an async function's calls
    max_shared_attempts: int = 1
    function_enforces_timeout: bool = False  # an async function applies `timeout_seconds` itself

    @property
    def call_timeout_seconds(self) -> float | None:
        return None if self.function_enforces_timeout else self.timeout_seconds


def run_in_background[Value](
    loop_name: str, coroutine: Coroutine[Any, Any, Value]
) -> concurrent.futures.Future[Value]:
    return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop(loop_name))


@functools.cache
def _get_event_loop(name: str) -> asyncio.AbstractEventLoop:
    """Cached because clients bind to a loop, and threaded because a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


class ThreadExecutor:
    """Runs a function in this process. A synchronous function's calls run one at a time."""

    def __init__(self, function: Callable[..., Any], options: ExecutorOptions) -> None:
        self._function, self._timeout_seconds = function, options.call_timeout_seconds
        self._semaphore = asyncio.Semaphore(options.max_concurrency if is_async(function) else 1)

    async def call_function(
        self, build_arguments: ArgumentBuilder, output: Any = None
    ) -> tuple[Any, Any]:
        async with self._semaphore:
            call = functools.partial(self._function, **build_arguments(self))
            return await call_with_timeout(call, self._timeout_seconds), output


class ProcessExecutor:
    """Runs a function on the main thread of worker processes, which are killed if it hangs.

    Each call of a synchronous function has an isolated worker. An async function's calls run in
    one shared worker. If that is lost, they are retried in a new one or in isolated workers, so
    that only the call that caused the loss fails.

    Every worker uses the code, `sys.path` and environment from the time of construction. The
    workers exit when the executor is garbage collected, or when Python exits.
    """

    def __init__(self, code: CodeSnapshot, options: ExecutorOptions) -> None:
        """Starts the first worker, and raises `CallError` if it cannot load `code`."""
        script = f"from jaxrl.utils.imports import pin_sources\npin_sources({code.sources!r})\n"
        with wrap_call_errors():
            setup = WorkerSetup(
                pickle_with_globals(code.load),
                code.sources,
                str(write_importable_module(f"sources_{hash_text(script)}", script)),
                options.timeout_seconds,
                options.call_timeout_seconds,
            )
        self._setup_message = pickle.dumps(sys.path) + pickle.dumps(setup)
        self._environment = os.environ | {"JAX_PLATFORMS": "cpu"}  # the trainer holds the devices
        self._options, self._is_async = options, is_async(code.value)
        self._semaphore = asyncio.Semaphore(options.max_concurrency)
        self._start_lock = asyncio.Lock()
        # By slot. Slot 0 is the shared worker, and the others are isolated.
        self._workers: dict[int, WorkerProcess] = {}
        # Last in, first out, so that a worker starts only when all started workers are busy.
        self._idle_slots: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(options.worker_count, 0, -1):
            self._idle_slots.put_nowait(slot)
        weakref.finalize(self, _stop_workers, self._workers, os.getpid())
        run_in_background(WORKER_LOOP, self._get_worker(0 if self._is_async else 1)).result()

    async def call_function(
        self, build_arguments: ArgumentBuilder, output: Any = None
    ) -> tuple[Any, Any]:
        """Returns the result and the worker's copy of `output`, which the call may have mutated."""
        call = self._call_shared if self._is_async else self._call_isolated
        try:
            future = run_in_background(WORKER_LOOP, call(build_arguments, output))
            return await asyncio.wrap_future(future)
        except WorkerLostError as error:
            raise error.cause from None

    async def _call_shared(self, build_arguments: ArgumentBuilder, output: Any) -> tuple[Any, Any]:
        for _ in range(self._options.max_shared_attempts):
            async with self._semaphore:
                async with self._start_lock:
                    worker = await self._get_worker(0)
                try:
                    return await worker.call_function(build_arguments(worker), output)
                except WorkerLostError as error:
                    if error.recency is not None and error.running_count == 1:
                        raise
                    # No call starts after one has blocked the process, so that one is recent.
                    if error.recency is not None and error.recency < self._options.worker_count:
                        break
        return await self._call_isolated(build_arguments, output)

    async def _call_isolated(
        self, build_arguments: ArgumentBuilder, output: Any
    ) -> tuple[Any, Any]:
        slot = await self._idle_slots.get()
        try:
            worker = await self._get_worker(slot)
            return await worker.call_function(build_arguments(None), output)
        except asyncio.CancelledError:
            self._workers[slot].kill_if_open()  # it is still busy with this call
            raise
        finally:
            self._idle_slots.put_nowait(slot)

    async def _get_worker(self, slot: int) -> WorkerProcess:
        """Starts a process if `slot` has no live one."""
        if not (slot in self._workers and self._workers[slot].is_open):
            with wrap_call_errors():
                self._workers[slot] = WorkerProcess(
                    self._environment,
                    self._options.timeout_seconds,
                    GRACE_PERIOD_SECONDS if self._is_async else 0,
                )
                await self._workers[slot].load_function(self._setup_message)
        return self._workers[slot]


type Executor = ProcessExecutor | ThreadExecutor


def create_executor(
    code: CodeSnapshot, options: ExecutorOptions, label: str, timeout_setting: str
) -> Executor:
    """Uses threads if `options.worker_count` is 0, or if a worker cannot load `code`."""
    if options.worker_count:
        try:
            return ProcessExecutor(code, options)
        except CallError as error:
            log.warning(
                "%s cannot be loaded in a worker process (%s). Falling back to threads, where %s "
                "cannot stop a call that holds the GIL. To use a worker, specify it as "
                "file.py:name.",
                *(label, escape_control_characters(error), timeout_setting),
            )
    return ThreadExecutor(code.value, options)


def _stop_workers(workers: dict[int, WorkerProcess], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        for worker in list(workers.values()):
            worker.request_exit()
        if threading.current_thread() is threading.main_thread():
            _wait_for_exit(workers)
        else:  # The garbage collector interrupted a call or an event loop that has a timeout.
            threading.Thread(target=_wait_for_exit, args=(workers,), daemon=False).start()


def _wait_for_exit(workers: dict[int, WorkerProcess]) -> None:
    for worker in list(workers.values()):
        worker.wait_for_exit()
