"""The matmul instructions of each GPU generation. All kernels are written against this interface.

Tensor cores accumulate a contraction 16 terms at a time, in order. A result is therefore
independent of the tile shape, as long as there is no split-K.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.backends.gpu.mosaic import Layout, Ref, get_copy_layout, load_array

type Operands = tuple[Array | Ref, Ref]  # [m, k] in registers or SMEM, and [k, n] in SMEM


@dataclasses.dataclass(frozen=True)
class Stream:
    """Blocks of GMEM `refs`, which are copied to SMEM ahead of the step that reads them."""

    refs: Sequence[Ref]
    specs: Sequence[plgpu.BlockSpec]
    step_count: Array | int
    stage_count: int = 2

    def fold_blocks[Carry](self, body: Callable[..., Carry], carry: Carry) -> Carry:
        """Calls `body(step, *blocks, carry)` for each step."""
        return plgpu.emit_pipeline(
            lambda indices, *arguments: body(indices[0], *arguments),
            grid=(self.step_count,),
            in_specs=self.specs,
            max_concurrent_steps=self.stage_count,
            init_carry=carry,
        )(*self.refs)


@dataclasses.dataclass(frozen=True)
class TensorCores(abc.ABC):
    left_layout: ClassVar[Layout]  # of a bf16 left operand in registers
    has_tma: bool = True  # Hopper and its successors copy to SMEM with a separate unit.

    def commit_smem(self) -> None:
        """Orders a thread block's SMEM accesses before those of asynchronous instructions."""
        if self.has_tma:
            plgpu.commit_smem()

    def copy_to_smem(self, gmem_refs: Sequence[Ref], smem_refs: Sequence[Ref]) -> None:
        """Copies blocks through registers. Unlike an asynchronous copy, it can start at any row."""
        blocks = [load_array(ref, get_copy_layout(ref)) for ref in gmem_refs]
        for ref, block in zip(smem_refs, blocks, strict=True):
            ref[...] = block
        self.commit_smem()

    @abc.abstractmethod
    def add_matmul(self, accumulator: Array, left: Array | Ref, right: Ref) -> Array:
        """Returns `accumulator + left @ right` in float32, with `left` rounded to bf16."""

    def compute_matmuls(self, *pairs: Operands) -> list[Array]:
        return [self.add_matmul(_create_zeros(*pair), *pair) for pair in pairs]

    def sum_matmuls(
        self,
        stream: Stream,
        shapes: Sequence[tuple[int, int]],
        list_operands: Callable[..., Sequence[Operands]],
    ) -> list[Array]:
        """Sums the products of `list_operands(*blocks)`, which have `shapes`, over `stream`."""

        def run_step(_: Array, *arguments: Any) -> list[Array]:
            terms = zip(arguments[-1], list_operands(*arguments[:-1]), strict=True)
            return [self.add_matmul(total, *pair) for total, pair in terms]

        return stream.fold_blocks(run_step, [jnp.zeros(shape) for shape in shapes])


@dataclasses.dataclass(frozen=True)
class Mma(TensorCores):
    """The synchronous instruction, which every GPU from Ampere on has."""

    left_layout = plgpu.Layout.MMA_LHS(jnp.bfloat16)

    def add_matmul(self, accumulator: Array, left: Array | Ref, right: Ref) -> Array:
        if not isinstance(left, Array):
            left = plgpu.load(left, layout=self.left_layout)
        elif left.dtype == jnp.float32:
            left = _convert_result_to_left_operand(left)
        right = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
        return plgpu.mma(accumulator, left, right)


@dataclasses.dataclass(frozen=True)
class Wgmma(TensorCores):
    """Hopper's asynchronous instruction, which reads its operands directly from SMEM."""

    left_layout = plgpu.Layout.WGMMA

    def add_matmul(self, accumulator: Array, left: Array | Ref, right: Ref) -> Array:
        left = left.astype(right.dtype) if isinstance(left, Array) else left
        return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(accumulator))

    def compute_matmuls(self, *pairs: Operands) -> list[Array]:
        def run_matmuls(*accumulators: Ref) -> list[Array]:
            for accumulator, pair in zip(accumulators, pairs, strict=True):
                plgpu.wgmma(accumulator, *pair)
            return [accumulator[...] for accumulator in accumulators]

        shapes = [(left.shape[0], right.shape[1]) for left, right in pairs]
        return pl.run_scoped(run_matmuls, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))

    def sum_matmuls(
        self,
        stream: Stream,
        shapes: Sequence[tuple[int, int]],
        list_operands: Callable[..., Sequence[Operands]],
    ) -> list[Array]:
        # One step's matmuls run during the next step, so its blocks are released a step later.
        specs = [dataclasses.replace(spec, delay_release=1) for spec in stream.specs]

        def run_pipeline(*accumulators: Ref) -> list[Array]:
            def run_step(_: Array, *blocks: Ref) -> None:
                for accumulator, pair in zip(accumulators, list_operands(*blocks), strict=True):
                    plgpu.wgmma(accumulator, *pair)
                plgpu.wgmma_wait(len(accumulators))

            dataclasses.replace(stream, specs=specs).fold_blocks(run_step, None)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(run_pipeline, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def _convert_result_to_left_operand(x: Array) -> Array:
    """Both layouts give a thread the same elements in one order, but Mosaic cannot convert."""
    result_type = plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(jnp.bfloat16), layout=Mma.left_layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result_type)
    def reshape_registers(_: Any, array: Any) -> Any:
        layout = Mma.left_layout.to_mgpu()
        # Rounding here gives new registers. MLIR would fold away a plain reshape.
        rounded = array.astype(mgpu.utils.dtype_to_ir_type(jnp.bfloat16))
        registers = rounded.registers.reshape(layout.registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return reshape_registers(x)


def _create_zeros(left: Array | Ref, right: Ref) -> Array:
    return jnp.zeros((left.shape[0], right.shape[1]))


def transpose_block(ref: Ref) -> Ref:
    return ref.transpose((1, 0))
