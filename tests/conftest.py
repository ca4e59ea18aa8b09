import gc
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
# Idle OpenMP and BLAS threads spin, and the reference computations are too small to need them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Many tests compile the same program. Workers and commands inherit this one cache.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

import hypothesis
import pytest

# Importing and tracing allocate millions of long-lived objects, which the default of 2,000 rescans.
gc.set_threshold(100_000)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
    deadline=None,
    max_examples=60,
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis looks for references with `gc.get_referrers`, which skips frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


def pytest_unconfigure():
    gc.unfreeze()  # Extension modules would report frozen objects as leaks.


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _limit_memory_mappings():
    """Each compiled program maps memory, and Linux limits a process to 65,530 mappings."""
    start_time, maps = time.perf_counter(), Path("/proc/self/maps")
    yield
    may_have_compiled = time.perf_counter() - start_time > 0.2  # Reading `maps` takes up to 50 ms.
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        import jax

        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture(autouse=True)
def gc_freeze_patch(_limit_memory_mappings):
    """Limits garbage collection to the objects that the test allocates.

    Each new trainer runs two full collections, which take a second with PyTorch imported. The
    patch prevents `Trainer.fit` from unfreezing the other objects.
    """
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield patch
    gc.collect()  # The next test would freeze this one's garbage.


@pytest.fixture
def single_bucket(monkeypatch):
    """Compiles only the largest size of each program. The invariance tests cover the others."""
    monkeypatch.setattr("jaxrl.planning.shapes.build_bucket_sizes", lambda size, *_: (size,))


@pytest.fixture
def unoptimized_programs(monkeypatch):
    """Compiles a third faster, for tests of values rather than of the compiler's rounding."""
    from jaxrl.ops.arithmetic import _PLATFORM_OPTIONS

    monkeypatch.setitem(_PLATFORM_OPTIONS["cpu"], "xla_backend_optimization_level", 0)


@pytest.fixture
def portable_backend(monkeypatch):
    """Skips the batch-invariance check, which never rejects this backend. The gate stays on."""
    from jaxrl.backends.registry import PORTABLE, list_backends

    def list_portable_backend(platform, dtype):
        return [backend for backend in list_backends(platform, dtype) if backend.name == PORTABLE]

    module = "jaxrl.planning.backend_selection"
    monkeypatch.setattr(f"{module}.list_backends", list_portable_backend)
    monkeypatch.setattr(f"{module}.list_backend_cases", lambda *_: [])


@pytest.fixture(scope="session")
def tool_user():
    """The settings for a model that calls tools."""
    from tests.support import tool_user

    return tool_user.SETTINGS | {"model.name": str(tool_user.MODEL_DIRECTORY)}
