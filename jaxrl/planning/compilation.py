"""Ahead-of-time compilation, and the persistent compilation cache."""

import concurrent.futures
import ctypes
import os
import platform
from collections.abc import Iterable
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Traced

from jaxrl.utils.progress_bars import TransientProgressBar

_MAX_CACHE_BYTES = 4 * 2**30


def enable_compilation_cache() -> None:
    """Enables JAX's persistent cache, unless the user has configured it."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "jaxrl"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX reads these only at its first compilation.


def compile_programs(programs: Iterable[Traced]) -> None:
    """Compiles in threads, while the following `programs` are traced."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [pool.submit(program.lower().compile) for program in programs]
        with TransientProgressBar(desc="Compiling", total=len(futures), unit="program") as bar:
            for future in concurrent.futures.as_completed(futures):
                future.result()
                bar.update()
    if platform.libc_ver()[0] == "glibc":  # It would retain the memory that the compiler has freed.
        ctypes.CDLL(None).malloc_trim(0)
