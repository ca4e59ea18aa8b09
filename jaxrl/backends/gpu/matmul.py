"""GPU matmuls: cuBLAS, and one Mosaic GPU kernel for few tokens, for SwiGLU and for experts."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.base import MatmulBackend, StackedWeight
from jaxrl.backends.gpu.mosaic import (
    BLOCK_ROWS,
    Ref,
    launch_kernel,
    load_array,
    store_array,
    to_index_array,
)
from jaxrl.backends.gpu.tensor_cores import Operands, Stream, TensorCores, transpose_block
from jaxrl.ops.arithmetic import apply_swiglu, pad_to_multiple
from jaxrl.ops.moe_dispatch import ExpertTiles

_SM_COUNT = 132
_SMEM_BYTES = 96 * 1024  # of a thread block. Two fit on an SM of an H100, and one on any GPU.
_TILE_SHAPES = ((128, 128), (64, 128), (128, 64), (64, 64), (64, 32), (64, 16))
_LARGE_WEIGHT_SIZE = 2**24  # From here on, bandwidth matters more than the number of launches.
_CUBLAS_MULTIPLE = 8  # Fewer rows or columns would select a matrix-vector kernel.


@dataclasses.dataclass(frozen=True)
class GpuMatmul(MatmulBackend):
    cores: TensorCores
    max_tokens: float  # for the kernel. With more it uses cuBLAS, which must be bitwise equal.
    max_tokens_for_large_weights: float
    uses_pallas = True
    token_multiple = BLOCK_ROWS

    def prepare_weight(self, stacked_weight: Array, layer_index: Array, token_count: int) -> Any:
        if self._uses_cublas(token_count, stacked_weight.shape[1:]):
            return super().prepare_weight(stacked_weight, layer_index, token_count)
        return StackedWeight(stacked_weight, layer_index)

    def compute_matmul(self, x: Array, weight: Any, is_transposed: bool = False) -> Array:
        assert not is_transposed
        return self._compute_dense(x, weight, jnp.float32)

    def compute_activation(self, x: Array, weight: Any) -> Array:
        return self._compute_dense(x, weight, jnp.bfloat16).astype(jnp.float32)

    def compute_input_gradient(self, output_grad: Array, weight: Array) -> Array:
        return jnp.dot(*map(_to_bf16, (output_grad, weight))).astype(jnp.float32)

    def fuses_swiglu(self, weight: Any) -> bool:
        return isinstance(weight, StackedWeight) and weight.shape[0] % (2 * BLOCK_ROWS) == 0

    def compute_swiglu_matmul(self, x: Array, weight: Any) -> Array:
        return self._compute_dense(x, weight, jnp.bfloat16, is_gated=True).astype(jnp.float32)

    def get_expert_tile_size(self, mean_token_count: float) -> int:
        return BLOCK_ROWS * (2 if mean_token_count > 4 * BLOCK_ROWS else 1)

    def compute_grouped_matmul(
        self, x: Array, weights: StackedWeight, tiles: ExpertTiles, is_backward: bool = False
    ) -> Array:
        if not _is_aligned(weights):
            return super().compute_grouped_matmul(x, weights, tiles, is_backward)
        stack, layer_index = weights
        if stack.dtype != jnp.bfloat16:
            stack, layer_index = _to_bf16(stack[layer_index])[None], 0
        is_used = tiles.expert_ids < stack.shape[1]
        indices = jnp.where(is_used, layer_index * stack.shape[1] + tiles.expert_ids, -1)
        matrices = stack.reshape(-1, *stack.shape[2:])
        output = self._launch_matmul(_to_bf16(x), matrices, indices, jnp.bfloat16, is_backward)
        return output.astype(jnp.float32)

    def add_grouped_weight_gradient(
        self, sums: StackedWeight, output_grad: Array, x: Array, tiles: ExpertTiles
    ) -> Array:
        if not _is_aligned(sums):
            return super().add_grouped_weight_gradient(sums, output_grad, x, tiles)
        expert_count, *sizes = sums.shape
        tile_m, tile_n = (128 if size % 128 == 0 else 64 for size in sizes)
        steps_per_tile = tiles.get_tile_size(x) // BLOCK_ROWS

        def gradient_kernel(expert: Array, m: Array, n: Array, *refs: Any) -> None:
            operand_refs, starts_ref, layer_ref, stack_ref = refs
            start, end = (starts_ref[expert + offset] * steps_per_tile for offset in range(2))

            @pl.when(start < end)
            def add_gradient() -> None:
                specs = [
                    plgpu.BlockSpec((BLOCK_ROWS, tile_m), lambda step: (start + step, m)),
                    plgpu.BlockSpec((BLOCK_ROWS, tile_n), lambda step: (start + step, n)),
                ]
                [gradient] = self.cores.sum_matmuls(
                    Stream(operand_refs, specs, end - start, stage_count=3),
                    [(tile_m, tile_n)],
                    lambda output_grad, x: [(transpose_block(output_grad), x)],
                )
                rows, columns = pl.ds(m * tile_m, tile_m), pl.ds(n * tile_n, tile_n)
                tile_ref = stack_ref.at[layer_ref[0], expert, rows, columns]
                store_array(tile_ref, load_array(tile_ref, plgpu.Layout.WGMMA) + gradient)

        grid = (expert_count, sizes[0] // tile_m, sizes[1] // tile_n)
        inputs = (
            (_to_bf16(output_grad), _to_bf16(x)),
            tiles.starts,
            to_index_array(sums.layer_index),
        )
        return launch_kernel("expert_gradient", gradient_kernel, grid, inputs, (), [sums.stack])[0]

    def _uses_cublas(self, token_count: int, weight_shape: tuple[int, ...]) -> bool:
        is_large = math.prod(weight_shape) >= _LARGE_WEIGHT_SIZE
        return token_count > (self.max_tokens_for_large_weights if is_large else self.max_tokens)

    def _compute_dense(self, x: Array, weight: Any, dtype: Any, is_gated: bool = False) -> Array:
        x, row_count, column_count = _to_bf16(x), len(x), weight.shape[0] // (1 + is_gated)
        if self._uses_cublas(row_count, weight.shape):
            x, weight = (pad_to_multiple(a, _CUBLAS_MULTIPLE, 0) for a in (x, _to_bf16(weight)))
            output = jnp.einsum("mk,nk->mn", x, weight, preferred_element_type=dtype)
            return output[:row_count, :column_count]
        stack, layer_index = StackedWeight.from_weight(weight)
        n_multiple, k_multiple = (64 if size > 64 else 16 for size in weight.shape)
        if weight.shape[0] % n_multiple or weight.shape[1] % k_multiple:
            matrix = pad_to_multiple(stack[layer_index], n_multiple, 0)  # Pad only this layer.
            stack, layer_index = pad_to_multiple(matrix, k_multiple, 1)[None], 0
        x = pad_to_multiple(pad_to_multiple(x, BLOCK_ROWS, 0), k_multiple, 1)
        indices = to_index_array(layer_index)
        output = self._launch_matmul(x, _to_bf16(stack), indices, dtype, is_gated=is_gated)
        return output[:row_count, :column_count]

    def _launch_matmul(
        self,
        x: Array,
        matrices: Array,
        indices: Array,
        dtype: Any,
        is_transposed: bool = False,
        is_gated: bool = False,
    ) -> Array:
        """Splits the rows of `x` evenly among `indices`, and multiplies by those of `matrices`.

        A matrix is [n, k], or [k, n] if `is_transposed`. Rows with a negative index are skipped.
        If `is_gated`, the result is the SwiGLU of the product's two halves.
        """
        column_count, rows_per_index = matrices.shape[1 + is_transposed], len(x) // len(indices)
        tile_m, tile_columns = _select_tile_shape(len(x), rows_per_index, column_count)
        k_sizes = (128, 64, 16) if tile_m + tile_columns < 192 else (64, 16)
        tile_k = next(size for size in k_sizes if x.shape[1] % size == 0)
        stage_count = _SMEM_BYTES // ((tile_m + tile_columns) * tile_k * x.dtype.itemsize)
        part_count, block_count = 1 + is_gated, column_count // tile_columns
        tile_n = tile_columns // part_count

        def build_weight_spec(n: Array) -> plgpu.BlockSpec:
            if is_transposed:
                return plgpu.BlockSpec((tile_k, tile_n), lambda k: (k, n))
            return plgpu.BlockSpec((tile_n, tile_k), lambda k: (n, k))

        def list_operands(x: Ref, *weights: Ref) -> list[Operands]:
            return [(x, each if is_transposed else transpose_block(each)) for each in weights]

        def matmul_kernel(group: Array, n: Array, group_tile: Array, *refs: Ref) -> None:
            x_ref, matrices_ref, indices_ref, output_ref = refs
            index, m = indices_ref[group], group * (rows_per_index // tile_m) + group_tile

            @pl.when(index >= 0)
            def compute_tile() -> None:
                specs = [plgpu.BlockSpec((tile_m, tile_k), lambda k: (m, k))]
                specs += [build_weight_spec(n + part * block_count) for part in range(part_count)]
                refs = [x_ref, *[matrices_ref.at[index]] * part_count]
                stream = Stream(refs, specs, x.shape[1] // tile_k, stage_count)
                parts = self.cores.sum_matmuls(
                    stream, [(tile_m, tile_n)] * part_count, list_operands
                )
                if is_gated:
                    parts = [apply_swiglu(*(_to_bf16(part).astype(jnp.float32) for part in parts))]
                rows, columns = pl.ds(m * tile_m, tile_m), pl.ds(n * tile_n, tile_n)
                store_array(output_ref.at[rows, columns], parts[0])

        grid = (len(indices), block_count, rows_per_index // tile_m)
        output = jax.ShapeDtypeStruct((len(x), column_count // part_count), dtype)
        return launch_kernel("matmul", matmul_kernel, grid, (x, matrices, indices), [output])[0]


def _select_tile_shape(row_count: int, rows_per_index: int, column_count: int) -> tuple[int, int]:
    """Returns the largest tile shape that divides the output and occupies 90% of the SMs."""
    shapes = [(m, n) for m, n in _TILE_SHAPES if not (rows_per_index % m or column_count % n)]
    max_tile_area = max(row_count * column_count / (0.9 * _SM_COUNT), 64 * 32)
    return next((m, n) for m, n in shapes if m * n <= max_tile_area)


def _is_aligned(experts: StackedWeight) -> bool:
    return all(size % BLOCK_ROWS == 0 for size in experts.shape[1:])


def _to_bf16(x: Array) -> Array:
    return x.astype(jnp.bfloat16)
