"""Estimates a run's memory on any hardware, and suggests a mesh on which it fits."""

import math
import re
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from jaxrl.backends.devices import ACCELERATORS, GIB, Device
from jaxrl.backends.registry import list_backends
from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import AXES, resolve_mesh_shape
from jaxrl.errors import UsageError
from jaxrl.models.config import ModelConfig
from jaxrl.models.spec import ModelSpec
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.planning.shapes import ShapePlanner


class Topology(NamedTuple):
    device: Device
    device_count: int
    local_device_count: int


def parse_slice_name(name: str) -> Topology:
    match = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", name.lower())
    if not match or match[1] not in ACCELERATORS:
        raise UsageError(
            f"--slice must be like v5e-16 or h100-8, with one of {', '.join(ACCELERATORS)}, "
            f"not {name!r}."
        )
    device = ACCELERATORS[match[1]]
    device_count = max(1, int(match[2]) // device.cores_per_device)
    return Topology(device, device_count, min(device.devices_per_host, device_count))


def build_memory_report(config: Config, model: ModelConfig, topology: Topology) -> dict[str, Any]:
    """Returns the estimate for `config.mesh`, with that of the best mesh under `suggested`."""
    device, device_count, local_count = topology
    # Tensor parallelism gathers activations in every layer, so the least that fits is the fastest.
    shapes = [(1, device_count // n, n) for n in range(1, local_count + 1) if local_count % n == 0]
    estimates = [
        _estimate_memory(config, model, device, shape)
        for shape in (resolve_mesh_shape(device_count, config.mesh), *shapes)
    ]
    fitting = [estimate for estimate in estimates if estimate["fits"]]
    suggested = min(fitting, key=lambda estimate: estimate["is_tight"], default=None)
    return estimates[0] | {
        "device_gib": round(device.memory_bytes / GIB, 2),
        "suggested": suggested,
    }


def _estimate_memory(
    config: Config, model: ModelConfig, device: Device, mesh_shape: tuple[int, ...]
) -> dict[str, Any]:
    """Assumes prompts of `data.max_prompt_tokens`."""
    backend = list_backends(device.platform, config.model.dtype)[0]
    spec = ModelSpec.from_config(model, config.model, AbstractMesh(mesh_shape, AXES), backend)
    memory = MemoryEstimator(config, spec, device)
    planner = ShapePlanner(memory, config.data.max_prompt_tokens, bool(config.rollout.tools))
    sampler, learner, _ = planner.plan_shapes()
    peaks = {"rollout": memory.estimate_rollout(sampler), "update": memory.estimate_update(learner)}
    return {
        "mesh": dict(zip(AXES, mesh_shape, strict=True)),
        "slots": sampler.max_slots * math.prod(mesh_shape[:2]),
        "micro_batch_tokens": learner.max_tokens,
        **{f"{phase}_gib": round(size / GIB, 2) for phase, size in peaks.items()},
        "fits": max(peaks.values()) <= device.memory_bytes,
        "is_tight": max(peaks.values()) > memory.budget_bytes,
    }
