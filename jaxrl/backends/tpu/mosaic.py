"""Mosaic TPU's layout rules and VMEM limit, and the launcher that all TPU kernels share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxrl.ops.arithmetic import round_up

type Ref = Any
LANES = 128  # A block's last axis is a multiple of this, or the complete axis.
SUBLANES = 16  # The same for the second-to-last axis of a bf16 block.
_MIN_VMEM_BYTES_FROM_V5 = 64 * 2**20


def get_vmem_limit_bytes() -> int:
    """Returns the VMEM that a kernel may use: 12 MiB on TPU v4, and 48 MiB on later ones."""
    capacity = _MIN_VMEM_BYTES_FROM_V5
    if jax.default_backend() == "tpu":
        capacity = min(capacity, pltpu.get_tpu_info().vmem_capacity_bytes)
    return capacity * 3 // 4


def get_balanced_block_size(size: int, max_block_size: int, multiple: int) -> int:
    """Returns the size of the fewest equal blocks that cover `size`, rounded up to `multiple`."""
    return round_up(pl.cdiv(size, pl.cdiv(size, max_block_size)), multiple)


def launch_kernel(
    name: str,
    kernel: Callable[..., None],
    *,
    grid: Sequence[int | Array],
    parallel_axis_count: int,
    scalars: Sequence[Array | int] = (),
    inputs: Sequence[Any],
    in_specs: Sequence[Any],
    outputs: Sequence[Any],
    out_specs: Sequence[Any],
    scratch_shapes: Sequence[Any] = (),
    is_in_place: bool = False,
    interpret: bool,
) -> list[Any]:
    """Calls `kernel(*scalars, *inputs, *outputs, *scratch)` with refs at each index of `grid`.

    The first `parallel_axis_count` axes may be split between cores, and the others run in order.
    `scalars` are int32 vectors in scalar memory, which index maps receive after the grid index.
    A block may extend past its array: those inputs are undefined, and those outputs are dropped.
    If `is_in_place`, `outputs` alias the last `inputs`, and blocks that no step visits are kept.
    """
    vectors = [jnp.asarray(x, jnp.int32).reshape(-1) for x in scalars]
    output_count = len(jax.tree.leaves(outputs))
    first_alias = len(jax.tree.leaves((vectors, inputs))) - output_count
    aliases: Mapping[int, int] = {first_alias + index: index for index in range(output_count)}
    semantics: Any = [
        "parallel" if i < parallel_axis_count else "arbitrary" for i in range(len(grid))
    ]
    results = pl.pallas_call(
        kernel,
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tuple(outputs)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            len(vectors), tuple(grid), tuple(in_specs), tuple(out_specs), tuple(scratch_shapes)
        ),
        input_output_aliases=aliases if is_in_place else {},
        compiler_params=pltpu.CompilerParams(semantics, vmem_limit_bytes=get_vmem_limit_bytes()),
        interpret=interpret,
        name=name,
    )(*vectors, *inputs)
    return list(results)


def build_staging_buffer(*shape: int) -> Any:
    """Returns the scratch shape that `slice_unaligned_rows` needs for concatenated blocks."""
    return pltpu.VMEM((*shape[:-1], round_up(shape[-1], LANES)), jnp.float32)


def slice_unaligned_rows(staging_ref: Ref, blocks: Sequence[Array], offset: Array) -> Array:
    """Returns one block fewer than `blocks` [..., rows, features], from row `offset`, in float32.

    Mosaic copies only aligned tiles between HBM and VMEM. With 32-bit elements and at most 128
    lanes, a load from VMEM may start at any row.
    """
    row_count, feature_count = blocks[0].shape[-2:]
    for index, block in enumerate(blocks):
        rows = pl.ds(index * row_count, row_count)
        staging_ref[..., rows, :feature_count] = block.astype(jnp.float32)
    return staging_ref[..., pl.ds(offset, (len(blocks) - 1) * row_count), :feature_count]
