"""One Pallas matmul for TPUs, for dense layers and for experts.

It adds blocks of the contraction in order. Their size depends only on the contraction size, so the
blocks of rows and columns can be chosen for each shape.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxrl.backends.base import MatmulBackend, StackedWeight
from jaxrl.backends.tpu.mosaic import (
    LANES,
    SUBLANES,
    Ref,
    get_balanced_block_size,
    get_vmem_limit_bytes,
    launch_kernel,
)
from jaxrl.ops.arithmetic import round_up
from jaxrl.ops.moe_dispatch import ExpertTiles

_MAX_BLOCK_K = 1024
_BLOCK_LIMITS = (2048, 1536, 1024, 512, 256, 128)  # for rows and for columns
_MAX_EXPERT_TILE_SIZE = 512


@dataclasses.dataclass(frozen=True)
class TpuMatmul(MatmulBackend):
    interpret: bool = False  # Run in Pallas's interpreter, which needs no TPU.
    # The interpreter uses CPU matmuls, which need one block shape to be invariant.
    fixed_block_shape: tuple[int, int] | None = None
    uses_pallas = True

    def prepare_weight(self, stacked_weight: Array, layer_index: Array, token_count: int) -> Any:
        if stacked_weight.dtype == jnp.float32:  # A layer gathers and rounds this as an array.
            return super().prepare_weight(stacked_weight, layer_index, token_count)
        return StackedWeight(stacked_weight, layer_index)

    def compute_matmul(self, x: Array, weight: Any, is_transposed: bool = False) -> Array:
        assert not is_transposed
        return self._compute_dense(x, weight, "float32")

    def compute_activation(self, x: Array, weight: Any) -> Array:
        return self._compute_dense(x, weight, self.precision.compute_dtype)

    def get_expert_tile_size(self, mean_token_count: float) -> int:
        multiple = self.fixed_block_shape[0] if self.fixed_block_shape else SUBLANES
        return min(_MAX_EXPERT_TILE_SIZE, round_up(math.ceil(1.25 * mean_token_count), multiple))

    def compute_grouped_matmul(
        self, x: Array, weights: StackedWeight, tiles: ExpertTiles, is_backward: bool = False
    ) -> Array:
        indices, tile_count = _get_matrix_indices(weights, tiles), jnp.maximum(tiles.used_count, 1)
        matrices, dtype = (
            weights.stack.reshape(-1, *weights.shape[1:]),
            self.precision.compute_dtype,
        )
        return self._launch_matmul(x, matrices, indices, tile_count, dtype, is_backward)

    def add_grouped_weight_gradient(
        self, sums: StackedWeight, output_grad: Array, x: Array, tiles: ExpertTiles
    ) -> Array:
        tile_size, matrices = tiles.get_tile_size(x), sums.stack.reshape(-1, *sums.shape[1:])
        output_grad, x = map(self.precision.to_compute_dtype, (output_grad, x))
        itemsizes = x.dtype.itemsize, 2 * sums.dtype.itemsize  # The sums are an input too.
        row_count, column_count = sums.shape[1:]
        block_m, block_n = select_block_shape(row_count, column_count, tile_size, *itemsizes, LANES)

        def gradient_kernel(indices_ref: Ref, used_count_ref: Ref, *refs: Ref) -> None:
            output_grad_ref, x_ref, initial_ref, sum_ref = refs
            tile = pl.program_id(2)

            @pl.when((tile == 0) | (indices_ref[tile] != indices_ref[jnp.maximum(tile - 1, 0)]))
            def initialize_sum() -> None:
                sum_ref[...] = initial_ref[...]

            @pl.when(tile < used_count_ref[0])
            def add_tile() -> None:
                operands = output_grad_ref[...], x_ref[...]
                sum_ref[...] += self.precision.compute_weight_gradient(*operands)

        sum_spec = pl.BlockSpec(
            (None, block_m, block_n), lambda m, n, tile, indices_ref, _: (indices_ref[tile], m, n)
        )
        block_counts = pl.cdiv(row_count, block_m), pl.cdiv(column_count, block_n)
        [matrices] = launch_kernel(
            "expert_gradient",
            gradient_kernel,
            grid=(*block_counts, jnp.maximum(tiles.used_count, 1)),
            parallel_axis_count=2,
            scalars=(_get_matrix_indices(sums, tiles), tiles.used_count),
            inputs=(output_grad, x, matrices),
            in_specs=(
                pl.BlockSpec((tile_size, block_m), lambda m, n, tile, *_: (tile, m)),
                pl.BlockSpec((tile_size, block_n), lambda m, n, tile, *_: (tile, n)),
                sum_spec,
            ),
            outputs=[matrices],
            out_specs=[sum_spec],
            is_in_place=True,
            interpret=self.interpret,
        )
        return matrices.reshape(sums.stack.shape)

    def _compute_dense(self, x: Array, weight: Any, dtype: str) -> Array:
        stack, layer_index = StackedWeight.from_weight(weight)
        stack = self.precision.to_compute_dtype(stack)
        return self._launch_matmul(x, stack, jnp.full(1, layer_index), 1, dtype)

    def _launch_matmul(
        self,
        x: Array,
        matrices: Array,
        indices: Array,
        tile_count: Array | int,
        dtype: str,
        is_transposed: bool = False,
    ) -> Array:
        """Splits `x` into one tile for each of `indices`, which select from `matrices`.

        A matrix is [n, k], or [k, n] if `is_transposed`. Only the first `tile_count` tiles are
        multiplied. The result is rounded to `dtype`, and returned as float32.
        """
        x, tile_size = self.precision.to_compute_dtype(x), len(x) // len(indices)
        contraction_size, column_count = x.shape[1], matrices.shape[1 + is_transposed]
        block_k = get_block_k(contraction_size)
        itemsizes = matrices.dtype.itemsize, jnp.dtype(dtype).itemsize
        block_m, block_n = self.fixed_block_shape or select_block_shape(
            tile_size, column_count, block_k, *itemsizes
        )
        if len(indices) > 1 and tile_size % block_m:  # A block must not span two tiles.
            block_m = tile_size
        blocks_per_tile, step_count = (
            pl.cdiv(tile_size, block_m),
            pl.cdiv(contraction_size, block_k),
        )

        def matmul_kernel(
            _: Ref, x_ref: Ref, weight_ref: Ref, output_ref: Ref, sum_ref: Ref
        ) -> None:
            step, left, right = pl.program_id(2), x_ref[...], weight_ref[...]
            if contraction_size % block_k:
                size = contraction_size - step * block_k
                left, right = _zero_tail(left, 1, size), _zero_tail(right, 1 - is_transposed, size)

            @pl.when(step == 0)
            def initialize_sum() -> None:
                sum_ref[...] = jnp.zeros_like(sum_ref)

            sum_ref[...] += self.precision.compute_fast_matmul(left, right, is_transposed)

            @pl.when(step == step_count - 1)
            def store_output() -> None:
                output_ref[...] = sum_ref[...].astype(dtype)

        def get_weight_block(n: Array, m: Array, k: Array, indices_ref: Ref) -> tuple[Array, ...]:
            index = indices_ref[lax.div(m, blocks_per_tile)]
            return (index, k, n) if is_transposed else (index, n, k)

        weight_shape = (block_k, block_n) if is_transposed else (block_n, block_k)
        [output] = launch_kernel(
            "fixed_order_matmul",
            matmul_kernel,
            grid=(pl.cdiv(column_count, block_n), tile_count * blocks_per_tile, step_count),
            parallel_axis_count=2 if isinstance(tile_count, int) else 1,
            scalars=[indices],
            inputs=(x, matrices),
            in_specs=(
                pl.BlockSpec((block_m, block_k), lambda n, m, k, _: (m, k)),
                pl.BlockSpec((None, *weight_shape), get_weight_block),
            ),
            outputs=[jax.ShapeDtypeStruct((len(x), column_count), dtype)],
            out_specs=[pl.BlockSpec((block_m, block_n), lambda n, m, k, _: (m, n))],
            scratch_shapes=[pltpu.VMEM((block_m, block_n), jnp.float32)],
            interpret=self.interpret,
        )
        return output.astype(jnp.float32)


def get_block_k(contraction_size: int) -> int:
    """Returns a block size that depends only on `contraction_size`, and divides it if possible."""
    if contraction_size <= _MAX_BLOCK_K:
        return contraction_size
    sizes = [n for n in range(2 * LANES, _MAX_BLOCK_K + 1, LANES) if contraction_size % n == 0]
    return max(sizes, default=get_balanced_block_size(contraction_size, _MAX_BLOCK_K, LANES))


def select_block_shape(
    row_count: int,
    column_count: int,
    block_k: int,
    operand_itemsize: int,
    output_itemsize: int,
    row_multiple: int = SUBLANES,
) -> tuple[int, int]:
    """Returns the output block that fits in VMEM and has the most FLOPs for each operand byte."""
    shapes = []
    for max_rows, max_columns in itertools.product(_BLOCK_LIMITS, repeat=2):
        m = get_balanced_block_size(row_count, max_rows, row_multiple)
        n = get_balanced_block_size(column_count, max_columns, LANES)
        # Operands and outputs are double-buffered. The sum and one product are float32.
        size_bytes = 2 * (m + n) * block_k * operand_itemsize + m * n * (2 * output_itemsize + 8)
        # With few rows, wider blocks save little traffic, and leave fewer steps to pipeline.
        if size_bytes <= get_vmem_limit_bytes() and n <= max(512, 2 * m):
            shapes.append((m, n))
    return min(shapes, key=lambda shape: 1 / shape[0] + 1 / shape[1])


def _get_matrix_indices(weights: StackedWeight, tiles: ExpertTiles) -> Array:
    """Returns each tile's index among the experts of all layers. It is valid for unused tiles."""
    expert_count = weights.shape[0]
    return weights.layer_index * expert_count + jnp.minimum(tiles.expert_ids, expert_count - 1)


def _zero_tail(x: Array, axis: int, size: Array) -> Array:
    """Returns `x` in float32, with zeros from index `size` of `axis` on."""
    is_valid = lax.broadcasted_iota(jnp.int32, x.shape, axis) < size
    return jnp.where(is_valid, x.astype(jnp.float32), 0)
