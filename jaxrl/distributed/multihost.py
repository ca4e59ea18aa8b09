"""Initialization and collectives of a job with one process on each host.

All hosts must call the collectives in the same order. On a single host they do not communicate.
"""

import logging
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxrl.distributed import signals
from jaxrl.errors import REPORTED_ERRORS, TransientError, UsageError

_HEARTBEAT_TIMEOUT_SECONDS = 30
_MIN_BUFFER_BYTES = 1024


def initialize_distributed() -> None:
    """Connects to the other hosts if JAXRL_COORDINATOR is set. Must precede any use of JAX."""
    coordinator = os.environ.get("JAXRL_COORDINATOR")
    if coordinator and not jax.distributed.is_initialized():
        # The preemption service would consume SIGTERM, which `signals` handles.
        jax.config.update("jax_enable_preemption_service", False)
        options = {} if coordinator == "auto" else _read_cluster_options(coordinator)
        try:
            jax.distributed.initialize(
                heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
                shutdown_timeout_seconds=2 * _HEARTBEAT_TIMEOUT_SECONDS,
                **options,
            )
        except ValueError as error:
            raise UsageError(f"JAXRL_COORDINATOR={coordinator}: {error}") from error
        except (RuntimeError, OSError) as error:
            raise TransientError(f"Cannot connect to the other hosts: {error}") from error
    if jax.distributed.is_initialized():
        initialize_backend()
        signals.handler.is_multihost = get_host_count() > 1
    if not is_primary():
        logging.getLogger("jaxrl").setLevel(logging.ERROR)  # Also hides the progress bars.


def initialize_backend() -> None:
    """Starts the JAX backend, which fails, for example, while another process uses the devices."""
    try:
        jax.devices()
    except RuntimeError as error:
        raise TransientError(f"The JAX backend failed to start: {error}") from error


def get_host_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_primary() -> bool:
    return get_host_count() == 1 or jax.process_index() == 0


def all_reduce_max(value: int) -> int:
    return int(_all_gather_integers([value]).max())


def synchronize_max(values: Sequence[int]) -> list[int]:
    """Returns the elementwise maximum over hosts. A signal on any host interrupts all of them."""
    signals.raise_if_pending()
    gathered = _all_gather_integers([*values, signals.handler.pending_signal])
    *maxima, signal_number = gathered.max(axis=0).tolist()
    if signal_number:
        signals.handler.pending_signal = 0
        raise signals.Interrupted(signal_number)
    return maxima


def all_gather_objects[Value](function: Callable[[], Value]) -> list[Value]:
    """Returns each host's result of `function`. A jaxrl error on any host is raised on all."""
    if get_host_count() == 1:
        return [function()]
    try:
        payload = pickle.dumps(function())
    except REPORTED_ERRORS as error:
        payload = pickle.dumps(error)
    # Padded to a power of two, to compile few shapes. Unpickling ignores the trailing bytes.
    buffer_bytes = max(_MIN_BUFFER_BYTES, 2 ** (all_reduce_max(len(payload)) - 1).bit_length())
    buffers = process_allgather(np.frombuffer(payload.ljust(buffer_bytes), np.uint8))
    results = [pickle.loads(buffer) for buffer in buffers]
    for result in results:
        if isinstance(result, REPORTED_ERRORS):
            raise result
    return results


def run_on_primary[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on process 0. All hosts wait, and receive its result or its error."""
    return all_gather_objects(lambda: function() if is_primary() else None)[0]  # type: ignore[return-value]


def run_on_all[Value](function: Callable[[], Value]) -> Value:
    """Returns this host's result of `function`. A jaxrl error on any host is raised on all."""
    results: list[Value] = []
    all_gather_objects(lambda: results.append(function()))
    return results.pop()


def validate_agreement(values: dict[str, Any]) -> None:
    """Rejects hosts that differ in `values`, since they would run different programs and hang."""
    checksums = all_gather_objects(
        lambda: {name: zlib.crc32(repr(value).encode()) for name, value in values.items()}
    )
    if names := [name for name in values if len({host[name] for host in checksums}) > 1]:
        raise UsageError(
            f"The hosts disagree on: {', '.join(names)}. Each needs the same command, files and "
            "device type, and all must share run_dir."
        )


def _all_gather_integers(values: Sequence[int]) -> np.ndarray:
    """Returns an array of shape [host_count, len(values)]."""
    local = np.array(values, np.int32)
    return local[None] if get_host_count() == 1 else process_allgather(local)


def _read_cluster_options(coordinator: str) -> dict[str, Any]:
    is_loopback = coordinator.startswith(("127.", "localhost:"))
    try:
        return {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator if is_loopback else None,
            "num_processes": int(os.environ["JAXRL_HOSTS"]),
            "process_id": int(os.environ["JAXRL_HOST_INDEX"]),
            "cluster_detection_method": "deactivate",
        }
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"JAXRL_COORDINATOR={coordinator} must be auto, or host:port with integers in "
            "JAXRL_HOSTS and JAXRL_HOST_INDEX."
        ) from error
