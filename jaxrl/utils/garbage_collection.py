"""Context managers that disable or freeze the garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def disable_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def freeze_gc() -> Iterator[None]:
    """Excludes existing objects from collection, since scanning them leaves the devices idle."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
