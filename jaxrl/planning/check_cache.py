"""Records passed batch-invariance checks beside the compilation cache, for faster restarts."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import platform
from pathlib import Path

import jax

from jaxrl.backends.base import CheckCase
from jaxrl.backends.invariance import check_batch_invariance
from jaxrl.ops.arithmetic import get_compiler_options


@dataclasses.dataclass(frozen=True)
class CachedCase:
    """Runs `case` unless it has passed on this host, with this device and software."""

    case: CheckCase
    uses_pallas = False  # `check_batch_invariance` has handled the rejection of a kernel.

    def find_error(self) -> str | None:
        directory = jax.config.values["jax_compilation_cache_dir"] or ""
        is_local = directory and "://" not in directory
        if not (is_local and jax.config.values["jax_enable_compilation_cache"]):
            return check_batch_invariance([self.case])
        key = repr((self.case, _describe_environment(), get_compiler_options()))
        marker = Path(directory, "passed_checks", hashlib.sha256(key.encode()).hexdigest())
        if os.path.exists(marker):
            return None
        if not (error := check_batch_invariance([self.case])):
            with contextlib.suppress(OSError):  # The cache may be read-only.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return error


@functools.cache
def _describe_environment() -> tuple[object, ...]:
    device, package = jax.local_devices()[0], Path(__file__).parents[1]
    paths = sorted(path for name in ("backends", "ops") for path in (package / name).rglob("*.py"))
    return (
        hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest(),
        (jax.__version__, device.client.platform_version),
        (platform.node(), os.cpu_count(), device.device_kind),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    )
