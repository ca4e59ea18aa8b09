"""The named backends of each platform, which are the values of `model.kernels`."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax

from jaxrl.backends.base import AttentionBackend, Backend, MatmulBackend, TokenwiseBackend
from jaxrl.backends.precision import CpuPrecision, Precision
from jaxrl.backends.xla_attention import XlaAttention
from jaxrl.backends.xla_matmul import CpuMatmul, TiledMatmul, XlaMatmul

PORTABLE = "portable"
type _Table = dict[str, tuple[MatmulBackend, AttentionBackend, *tuple[TokenwiseBackend, ...]]]


def detect_platform() -> str:
    """Returns the generation of an NVIDIA GPU from Ampere on, or else JAX's platform."""
    major, _, _ = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")
    if major.isdigit() and int(major) >= 8:
        return {"8": "ampere", "9": "hopper"}.get(major, "blackwell")
    return jax.default_backend()


def list_backends(platform: str, dtype: str) -> list[Backend]:
    """Returns the backends for `platform`, fastest first. The last is the portable one."""
    if platform in ("ampere", "hopper", "blackwell") and dtype == "bfloat16":
        return _list_gpu_backends(platform)
    build_table = {"cpu": _build_cpu_table, "tpu": _build_tpu_table}
    table = build_table.get(platform, _build_xla_table)(dtype)
    return [Backend(name, *kernels) for name, kernels in table.items()]


def _build_cpu_table(dtype: str) -> _Table:
    upcast = dtype == "float32" or not _has_cpu_bf16_instructions()
    precision = CpuPrecision(dtype, upcast)
    fast = CpuMatmul(precision, column_multiple=16, row_multiple=4 if upcast else 8)
    aligned = CpuMatmul(precision, column_multiple=64)
    # In float32, the summation order of a 128-key block depends on the number of queries.
    attention = XlaAttention(precision, 32, aligned, 16, prefix_pages_per_block=2 if upcast else 4)
    return {
        "untiled": (fast, dataclasses.replace(attention, matmul=fast)),
        "untiled-aligned": (aligned, attention),
    } | _build_tiled_table(attention, tile_rows=64)


def _build_xla_table(dtype: str, page_size: int = 64) -> _Table:
    attention = _build_xla_attention(dtype, page_size)
    return {"untiled": (attention.matmul, attention)} | _build_tiled_table(attention, tile_rows=128)


def _list_gpu_backends(platform: str) -> list[Backend]:
    # Mosaic takes seconds to import, so only its own platform imports it.
    from jaxrl.backends.gpu.attention import GpuAttention
    from jaxrl.backends.gpu.matmul import GpuMatmul
    from jaxrl.backends.gpu.tensor_cores import Mma, Wgmma
    from jaxrl.backends.gpu.tokenwise import GpuTokenwise

    xla, *tiled = list_backends("xla", "bfloat16")
    # The instruction, and the most tokens for the matmul kernel: with small and large weights.
    options: dict[str, Any] = {
        "hopper": (Wgmma(), 512, 128),
        "hopper-decode": (Wgmma(), 512, 512),
        "hopper-dot": (Wgmma(), math.inf, math.inf),
        "untiled": (mma := Mma(has_tma=platform != "ampere"), 0, 0),
        "mma-dot": (mma, math.inf, math.inf),
    }
    backends = [
        Backend(
            name,
            GpuMatmul(xla.precision, cores, *max_tokens),
            GpuAttention(xla.precision, xla.page_size, cores, reference=xla.attention),
            GpuTokenwise(),
            unrolls_layers=True,
        )
        for name, (cores, *max_tokens) in options.items()
        if platform == "hopper" or cores is mma
    ]
    return [*backends, dataclasses.replace(xla, name="xla"), *tiled]


def _build_tpu_table(dtype: str) -> _Table:
    from jaxrl.backends.tpu.attention import TpuAttention
    from jaxrl.backends.tpu.matmul import TpuMatmul
    from jaxrl.backends.tpu.tokenwise import TpuTokenwise

    xla_table, reference = _build_xla_table(dtype, 128), _build_xla_attention(dtype, 128)
    attention, matmul = TpuAttention(**vars(reference)), TpuMatmul(reference.precision)
    portable = xla_table.pop(PORTABLE)
    # XLA may tile a matmul differently in each program, which no check of a lone matmul detects.
    return {
        "pallas": (matmul, attention, TpuTokenwise(reference.precision)),
        "pallas-dot": (matmul, portable[1]),
        "pallas-attention": (reference.matmul, attention),
        **xla_table,
        PORTABLE: portable,
    }


def _build_xla_attention(dtype: str, page_size: int) -> XlaAttention:
    matmul = XlaMatmul(Precision(dtype), column_multiple=8)
    return XlaAttention(matmul.precision, page_size, matmul, tiles_per_batch=64)


def _build_tiled_table(untiled: XlaAttention, tile_rows: int) -> _Table:
    precision, column_multiple = untiled.precision, untiled.matmul.column_multiple
    attention = dataclasses.replace(untiled, matmul=TiledMatmul(precision, column_multiple, 8))
    return {
        "tiled-attention": (untiled.matmul, attention),
        PORTABLE: (TiledMatmul(precision, column_multiple, tile_rows), attention),
    }


def _has_cpu_bf16_instructions() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "bf16" in cpu_info.read_text()
