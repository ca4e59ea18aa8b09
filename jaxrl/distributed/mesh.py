"""The device mesh, the sharding of arrays on it, and SPMD programs.

Every program runs under `shard_map`. A *replica* is one index of `data` x `fsdp`, with its own
tokens, decode slots and KV cache. The `tensor` axis shards only the output features of a matmul,
so no reduction on the path to a log-prob is split across devices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl.config.schema import MeshConfig
from jaxrl.distributed import multihost
from jaxrl.errors import UsageError
from jaxrl.ops.arithmetic import get_compiler_options

type AnyMesh = Mesh | AbstractMesh  # An abstract mesh describes hardware that is not present.
AXES = ("data", "fsdp", "tensor")
REPLICA_AXES = ("data", "fsdp")
PER_REPLICA = P(REPLICA_AXES)
PER_DEVICE = P(AXES)
_AXIS_TYPES = (AxisType.Auto,) * len(AXES)
_MESH_AXIS_BY_NAME = {"outputs": "tensor", "inputs": "fsdp"}  # of a weight's logical axes


def create_mesh(config: MeshConfig) -> Mesh:
    """With a single host, the mesh may leave the last devices unused."""
    if jax.process_count() != multihost.get_host_count():
        raise UsageError(
            f"The devices belong to {jax.process_count()} hosts. Set JAXRL_COORDINATOR=auto on all."
        )
    if multihost.get_host_count() > 1:
        return Mesh(arrange_multihost_devices(jax.devices(), config), AXES, axis_types=_AXIS_TYPES)
    shape = resolve_mesh_shape(jax.device_count(), config)
    return jax.make_mesh(shape, AXES, _AXIS_TYPES, devices=jax.devices()[: math.prod(shape)])


def resolve_mesh_shape(device_count: int, config: MeshConfig) -> tuple[int, ...]:
    """Returns the size of each of `AXES`, with -1 replaced by the remaining devices."""
    sizes = (config.data, config.fsdp, config.tensor)
    fixed_count = math.prod(size for size in sizes if size != -1)
    if fixed_count > device_count or (-1 in sizes and device_count % fixed_count):
        raise UsageError(
            f"mesh.data={config.data}, mesh.fsdp={config.fsdp} and mesh.tensor={config.tensor} "
            f"do not fit {device_count} device(s)."
        )
    return tuple(device_count // fixed_count if size == -1 else size for size in sizes)


def arrange_multihost_devices(devices: Sequence[Any], config: MeshConfig) -> np.ndarray:
    """Arranges `devices` so that a replica is on one host, and only `data` spans TPU slices."""

    def get_slice_index(device: Any) -> int:
        return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0

    slice_count = len(set(map(get_slice_index, devices)))
    if (config.data, config.fsdp) == (1, -1):
        config = MeshConfig(data=slice_count, tensor=config.tensor)
    shape = resolve_mesh_shape(len(devices), config)
    local_count = len(devices) // len({device.process_index for device in devices})
    if math.prod(shape) != len(devices):
        raise UsageError(f"With several hosts, the mesh must use all {len(devices)} devices.")
    if local_count % shape[2]:
        raise UsageError(
            f"mesh.tensor={shape[2]} must divide the {local_count} device(s) of a host."
        )
    if shape[0] % slice_count:
        raise UsageError(f"mesh.data={shape[0]} must be a multiple of the {slice_count} slices.")
    ordered = sorted(devices, key=lambda d: (get_slice_index(d), d.process_index, d.id))
    return np.array(ordered, object).reshape(shape)


def count_replicas(mesh: AnyMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in REPLICA_AXES)


def list_local_replicas(mesh: Mesh) -> list[int]:
    """Returns the indices of the replicas whose devices are on this host."""
    devices = enumerate(mesh.devices[..., 0].flat)
    return [index for index, device in devices if device.process_index == jax.process_index()]


def create_abstract_param(mesh: AnyMesh, dtype: str, **axis_sizes: int) -> jax.ShapeDtypeStruct:
    """Shards each logical axis by its name, or replicates it if the mesh does not divide it."""

    def get_mesh_axes(name: str, size: int) -> Any:
        if name == "experts":
            return get_expert_axes(mesh, size)
        axis = _MESH_AXIS_BY_NAME.get(name)
        return axis if axis and size % mesh.shape[axis] == 0 else None

    sharding = NamedSharding(mesh, P(*itertools.starmap(get_mesh_axes, axis_sizes.items())))
    return jax.ShapeDtypeStruct(tuple(axis_sizes.values()), dtype, sharding=sharding)


def get_expert_axes(mesh: AnyMesh, expert_count: int) -> tuple[str, ...]:
    """Returns the most mesh axes whose total size divides `expert_count`."""
    options = [("fsdp", "tensor"), ("fsdp",), ("tensor",), ()]
    return next(o for o in options if expert_count % math.prod(mesh.shape[a] for a in o) == 0)


def get_partition_specs(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, tree)


def get_gradient_specs(params: Any) -> Any:
    """Adds a leading axis over each weight's copies, which are reduced only once per update."""

    def add_copy_axis(spec: P) -> P:
        return P(tuple(axis for axis in AXES if axis not in jax.tree.leaves(tuple(spec))), *spec)

    return jax.tree.map(add_copy_axis, get_partition_specs(params))


def jit_sharded(
    function: Callable[..., Any],
    mesh: Mesh,
    in_specs: Any,
    out_specs: Any,
    donate_argnums: Sequence[int] = (),
) -> Any:
    """Returns `jit(shard_map(function))`, with the compiler options for batch invariance."""
    to_shardings = functools.partial(jax.tree.map, functools.partial(NamedSharding, mesh))
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False),
        in_shardings=to_shardings(in_specs),
        out_shardings=to_shardings(out_specs),
        donate_argnums=donate_argnums,
        compiler_options=get_compiler_options(),
    )


def get_programs[Programs](build: Callable[..., Programs], *static_args: Hashable) -> Programs:
    """Returns a cached `build(*static_args)`, so that equal configurations share jitted functions.

    `build` must hold no state, and depend only on `static_args` and the compiler options.
    """
    return _build_cached(build, static_args, tuple(get_compiler_options().items()))


@functools.lru_cache(maxsize=128)
def _build_cached(build: Callable[..., Any], static_args: Any, _compiler_options: Any) -> Any:
    return build(*static_args)


def concatenate_replicas[Tree](mesh: Mesh, trees: Sequence[Tree]) -> Tree:
    """Joins one tree of host arrays for each local replica into an input sharded `PER_REPLICA`."""
    local = jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
    if multihost.get_host_count() == 1:
        return local
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PER_REPLICA), local)


def split_replicas[Tree](tree: Tree) -> list[Tree]:
    """The inverse of `concatenate_replicas`."""
    leaves, structure = jax.tree.flatten(tree)
    by_start = [{s.index[0].start or 0: s.data for s in x.addressable_shards} for x in leaves]
    shards = jax.device_get([[each[start] for start in sorted(each)] for each in by_start])
    return [jax.tree.unflatten(structure, replica) for replica in zip(*shards, strict=True)]
