"""Configures JAX's GPU memory pool. This must run before JAX initializes a GPU."""

import os

# The remaining memory is for the CUDA context, compiled kernels and NCCL's buffers.
GPU_MEMORY_FRACTION = 0.92
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def set_default_memory_fraction() -> None:
    """Overrides JAX's default of 75% of each GPU, unless either variable is already set."""
    if not any(os.environ.get(name) for name in _FRACTION_VARIABLES):
        os.environ[_FRACTION_VARIABLES[0]] = str(GPU_MEMORY_FRACTION)
