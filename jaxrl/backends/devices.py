"""The memory and peak FLOP rate of each known accelerator."""

import os
from typing import NamedTuple

from jax.sharding import Mesh

from jaxrl.utils.allocator import GPU_MEMORY_FRACTION

GIB = 2**30


class Device(NamedTuple):
    platform: str
    memory_bytes: float  # of JAX's memory pool
    peak_flops: float = 0  # dense bf16, per second; 0 if unknown
    device_kinds: tuple[str, ...] = ()  # as JAX reports them
    devices_per_host: int = 8
    cores_per_device: int = 1  # Some TPU slice names count TensorCores.


def _describe_gpu(card_bytes: float, peak_flops: float, *device_kinds: str) -> Device:
    return Device("gpu", card_bytes * GPU_MEMORY_FRACTION, peak_flops, device_kinds)


# By the prefix of a slice name, such as `v5e` in `v5e-16`.
ACCELERATORS = {
    "v4": Device("tpu", 32 * GIB, 275e12, ("TPU v4",), 4, cores_per_device=2),
    **dict.fromkeys(("v5e", "v5litepod"), Device("tpu", 16 * GIB, 197e12, ("TPU v5 lite",), 4)),
    "v5p": Device("tpu", 95 * GIB, 459e12, ("TPU v5", "TPU v5p"), 4, cores_per_device=2),
    "v6e": Device("tpu", 32e9, 918e12, ("TPU v6 lite",), 4),
    "tpu7x": Device("tpu", 96 * GIB, 2307e12 / 2, ("TPU7x",)),  # A chip is two JAX devices.
    "a100": _describe_gpu(80 * GIB, 312e12, "NVIDIA A100-SXM4-80GB", "NVIDIA A100-SXM4-40GB"),
    "h100": _describe_gpu(80 * GIB, 989e12, "NVIDIA H100 80GB HBM3"),
    "h200": _describe_gpu(141e9, 989e12, "NVIDIA H200"),
    "b200": _describe_gpu(180e9, 2250e12, "NVIDIA B200"),
}


def detect_device(mesh: Mesh) -> Device:
    """Describes one device of `mesh`, with the memory that its runtime reports."""
    device = mesh.local_devices[0]
    if stats := device.memory_stats():
        memory_bytes = stats["bytes_limit"]
    else:  # A quarter of the host's memory is left for the data, the compiler and other programs.
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory_bytes = host_bytes * 0.75 / len(mesh.local_devices)
    rates = (a.peak_flops for a in ACCELERATORS.values() if device.device_kind in a.device_kinds)
    return Device(device.platform, memory_bytes, next(rates, 0), (device.device_kind,))
