"""File operations and locking, on a local disk or in a Google Cloud Storage bucket."""

import atexit
import contextlib
import logging
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorstore
from etils import epath  # type: ignore[import-untyped]

from jaxrl.errors import REPORTED_ERRORS, TrainingError, TransientError, UsageError

log = logging.getLogger(__name__)
type AnyPath = Path | epath.Path  # Local, or in a bucket.
_LEASE_TIMEOUT_SECONDS = 60.0
_RENEWAL_INTERVAL_SECONDS = 10.0


def resolve_path(name: str | os.PathLike[str]) -> AnyPath:
    """Returns an absolute local path, or a `gs://` path after checking that its bucket exists."""
    name = os.fspath(name)
    if not re.match(r"\w+://", name):
        return Path(name).expanduser().absolute()
    # gcsfs would interpret these characters as a glob pattern or an object version.
    if not (match := re.fullmatch(r"(gs://[^/*?#[]+)[^*?#[]*", name)):
        raise UsageError(f"{name} must be a local path, or gs://BUCKET/PATH with none of *?#[.")
    with wrap_io_errors(path := epath.Path(name), f"Cannot access {match[1]}", UsageError):
        # A cached listing would hide the writes of other hosts, other jobs and TensorStore.
        _get_gcsfs().dircache.use_listings_cache = False
        _get_gcsfs().invalidate_cache()
        if not epath.Path(match[1]).exists():
            raise UsageError(f"The bucket {match[1]} does not exist.")
    return path


def is_in_bucket(path: AnyPath) -> bool:
    return not isinstance(path, Path)


@contextlib.contextmanager
def wrap_io_errors(
    path: AnyPath, prefix: str, error_type: type[Exception] = TrainingError
) -> Iterator[None]:
    """Converts a failure to access `path` to an `error_type` whose message starts with `prefix`.

    A timeout or a service outage becomes a `TransientError` instead.
    """
    caught_type = Exception if is_in_bucket(path) else OSError  # gcsfs has no base error class.
    try:
        yield
    except REPORTED_ERRORS:
        raise
    except caught_type as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        error_type = TransientError if is_transient(path, error) else error_type
        raise error_type(f"{prefix}: {reason.rstrip('.'):.300}.") from error


def is_transient(path: AnyPath, error: BaseException) -> bool:
    """Returns whether `error`, from an operation on `path`, is a timeout or a service outage."""
    if is_in_bucket(path):
        from gcsfs.retry import is_retriable  # type: ignore[import-untyped]  # Slow to import.

        if is_retriable(error):
            return True
    return (
        isinstance(error, TimeoutError | ConnectionError)
        # TensorStore raises ValueError, with the name of the status code in the message.
        or bool(re.search(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED): ", str(error)))
        or (error.__cause__ is not None and is_transient(path, error.__cause__))
    )


def list_directory(directory: AnyPath) -> list[AnyPath]:
    try:
        return list(directory.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []


def write_file(file: AnyPath, data: bytes) -> None:
    """Creates or replaces `file` atomically."""
    if not isinstance(file, Path):
        return _get_gcsfs().pipe_file(str(file), data)
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = file.with_name(f"{file.name}.partial")
    try:
        with temporary_path.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())  # Otherwise a power loss could leave `file` empty.
        temporary_path.replace(file)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_to_file(file: AnyPath, data: bytes) -> None:
    if isinstance(file, Path):
        with file.open("ab") as stream:
            stream.write(data)
    else:
        write_file(file, (file.read_bytes() if file.exists() else b"") + data)


class StagingDirectory:
    """Provides a `local_path` to libraries that cannot access a bucket.

    If `directory` is local, that is `directory` itself, and nothing is copied.
    """

    def __init__(self, directory: AnyPath) -> None:
        self._directory = self.local_path = directory
        if is_in_bucket(directory):
            self.local_path = Path(tempfile.mkdtemp(prefix="jaxrl-"))
            # Kept until exit, because saving a tokenizer reads its original files.
            atexit.register(shutil.rmtree, self.local_path, ignore_errors=True)

    def download_files(self) -> Path:
        if is_in_bucket(self._directory):
            with wrap_io_errors(self._directory, f"Cannot read {self._directory}"):
                _get_gcsfs().get(f"{self._directory}/", f"{self.local_path}/", recursive=True)
        return self.local_path

    def upload_files(self) -> None:
        if is_in_bucket(self._directory):
            for file in filter(Path.is_file, self.local_path.rglob("*")):
                write_file(self._directory / file.relative_to(self.local_path), file.read_bytes())


@contextlib.contextmanager
def lock_directory(directory: AnyPath) -> Iterator[Callable[[], None]]:
    """Excludes other jobs. Yields a function that raises if this job has lost the lock."""
    with contextlib.ExitStack() as stack:
        with wrap_io_errors(directory, f"run_dir: cannot write to {directory}", UsageError):
            try:
                lock = stack.enter_context(
                    contextlib.closing(_Lease(directory))
                    if is_in_bucket(directory)
                    else filelock.FileLock(directory / ".lock", blocking=False)  # Creates parents.
                )
            except filelock.Timeout as error:
                raise UsageError(f"run_dir: another job is running in {directory}.") from error
        yield lock.validate_ownership if isinstance(lock, _Lease) else lambda: None


class _Lease:
    """A lock object that its holder renews periodically with a compare-and-swap.

    A lease expires when the object stops changing, so the clocks of two jobs need not agree. Like a
    file lock, it raises `filelock.Timeout` if another job holds it.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._directory, self._holder_id = directory, uuid.uuid4().hex.encode()
        context = tensorstore.Context({"gcs_request_retries": {"max_retries": 4}})
        self._store = tensorstore.KvStore.open(f"{directory}/.lock", context=context).result()
        self._mutex, self._closed = threading.Lock(), threading.Event()
        self._generation = self._wait_for_expiry()
        self._renew_lease()
        self._thread = threading.Thread(target=self._renew_periodically, daemon=True)
        self._thread.start()

    def validate_ownership(self) -> None:
        """Renews a lease that may have expired during a pause or an outage."""
        if time.time() - self._renewal_time > _LEASE_TIMEOUT_SECONDS / 2:
            with wrap_io_errors(self._directory, f"Cannot write to {self._directory}"):
                try:
                    self._renew_lease()
                except filelock.Timeout as error:
                    raise TrainingError(f"Another job has locked {self._directory}.") from error

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # A lease that is not deleted expires.
            self._store.write("", None, if_equal=self._generation).result()

    def _wait_for_expiry(self) -> bytes:
        """Returns the generation of the lock object once it is absent or expired."""
        initial = current = self._store.read("").result()
        if initial.state == "value":
            log.info(
                "%s is locked. Waiting up to %d s for its lease to expire.",
                self._directory,
                _LEASE_TIMEOUT_SECONDS,
            )
        deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
        while current.state == "value" and time.monotonic() < deadline:
            time.sleep(_RENEWAL_INTERVAL_SECONDS / 10)
            current = self._store.read("").result()
            if current.state == "value" and current.stamp.generation != initial.stamp.generation:
                raise filelock.Timeout(str(self._directory))
        return current.stamp.generation

    def _renew_lease(self) -> None:
        with self._mutex:
            start_time = time.time()  # Unlike the monotonic clock, this advances during suspend.
            # The new generation is empty if the object has changed.
            while not (
                stamp := self._store.write("", self._holder_id, if_equal=self._generation).result()
            ).generation:
                # The conflicting write may be this job's own, if its response was lost.
                current = self._store.read("").result()
                if current.value != self._holder_id:
                    self._renewal_time = 0.0
                    raise filelock.Timeout(str(self._directory))
                self._generation = current.stamp.generation
            self._generation, self._renewal_time = stamp.generation, start_time

    def _renew_periodically(self) -> None:
        while not self._closed.wait(_RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(Exception):  # `validate_ownership` reports a lasting failure.
                self._renew_lease()


def _get_gcsfs() -> Any:
    """Returns the file system instance that epath, and therefore Orbax, uses."""
    return epath.backend.fsspec_backend.fs("gs://")
