"""Mosaic GPU building blocks: kernel launches, register layouts, loads and stores."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.ops.arithmetic import kernel_arithmetic

type Ref = Any
type Layout = Any
BLOCK_ROWS = 64  # in one warpgroup's matmul
_WARP_COUNT, _LANE_COUNT = 4, 32
_MAX_VECTOR_LENGTH = 8


def launch_kernel(
    name: str,
    body: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[Any],
    outputs: Sequence[Any] = (),
    in_place: Sequence[Array] = (),
) -> list[Array]:
    """Calls `body(*grid indices, *inputs, *in_place, *outputs)` with refs to the arrays.

    Returns the new values of `in_place`, followed by the `outputs`.
    """

    def run_body(*refs: Any) -> None:
        # The grid is flattened, because CUDA limits its other axes to 65,535.
        index, indices = lax.axis_index(name), list[Array]()
        for size in reversed(grid[1:]):
            index, indices = lax.div(index, size), [lax.rem(index, size), *indices]
        with kernel_arithmetic():
            body(index, *indices, *refs)

    kernel = plgpu.kernel(
        run_body,
        out_type=tuple(outputs),
        grid=(math.prod(grid),),
        grid_names=(name,),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
    )
    refs = [jax.new_ref(x) for x in in_place]
    results = kernel(*inputs, *refs)
    return [*map(jax.freeze, refs), *results]


def to_index_array(index: Array | int) -> Array:
    """A kernel reads a scalar from an array."""
    return jnp.full(1, index, jnp.int32)


def build_layout(shape: Sequence[int]) -> Layout:
    """Distributes a matrix of any shape over a warpgroup, replicated over any spare threads.

    The order of a sum over a row depends only on `shape`. With several rows, each is in one warp.
    """
    row_count, width = shape
    row_threads = math.gcd(row_count, _WARP_COUNT * _LANE_COUNT)
    column_lanes = math.gcd(width, _LANE_COUNT, _WARP_COUNT * _LANE_COUNT // row_threads)
    column_warps = math.gcd(width // column_lanes, _WARP_COUNT) if row_count == 1 else 1
    row_lanes = math.gcd(row_threads, _LANE_COUNT // column_lanes)
    row_warps = math.gcd(row_threads // row_lanes, _WARP_COUNT)
    vector_length = math.gcd(width // (column_warps * column_lanes), _MAX_VECTOR_LENGTH)
    warp_tile = (row_lanes, column_lanes * vector_length)
    tile = (row_warps * warp_tile[0], column_warps * warp_tile[1])
    layout = mgpu.TiledLayout(
        plgpu.Tiling((tile, warp_tile, (vector_length,))),
        warp_dims=(*_replicate_over(_WARP_COUNT // (row_warps * column_warps)), -5, -4),
        lane_dims=(*_replicate_over(_LANE_COUNT // (row_lanes * column_lanes)), -3, -2),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _replicate_over(thread_count: int) -> list[Any]:
    return [plgpu.Replicated(thread_count)] if thread_count > 1 else []


def load_array(ref: Ref, layout: Layout | None = None) -> Array:
    """Loads from GMEM or from untiled SMEM. The default layout is that of `build_layout`."""
    return plgpu.load(ref, layout=layout or build_layout(ref.shape), optimized=False)


def store_array(ref: Ref, x: Array) -> None:
    """Converts `x` and stores it in its own layout, even if that is not fully coalesced."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)
    else:  # Before jax 0.12, an assignment accepts any layout.
        ref[...] = x.astype(ref.dtype)


def load_row(vector_ref: Ref, row_count: int, layout: Layout) -> Array:
    """Returns a matrix in `layout`, whose rows all equal the vector."""
    vector = load_array(vector_ref, layout.reduce(0))
    return lax.broadcast_in_dim(vector, (row_count, len(vector)), [1])


def broadcast_rows(x: Array, shape: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, shape, [0])


def store_block(x: Array, gmem_ref: Ref) -> None:
    """Stores a matmul's result through SMEM, so that the writes to GMEM are coalesced."""

    def store_through(smem_ref: Ref) -> None:
        smem_ref[...] = x.astype(smem_ref.dtype)
        store_array(gmem_ref, plgpu.load(smem_ref, layout=get_copy_layout(gmem_ref)))

    pl.run_scoped(store_through, plgpu.SMEM(gmem_ref.shape, gmem_ref.dtype))


def get_copy_layout(ref: Ref) -> Layout:
    swizzle = plgpu.find_swizzle(ref.shape[-1] * ref.dtype.itemsize * 8)
    return plgpu.Layout.SMEM_GMEM_COPY(ref.shape, ref.dtype, swizzle=swizzle)


def divide_up(size: Array, divisor: int) -> Array:
    return lax.div(size + (divisor - 1), divisor)
