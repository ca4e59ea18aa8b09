"""Runs a function of one token's vectors as a kernel, and its gradient as another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.base import StackedWeight
from jaxrl.backends.gpu import mosaic
from jaxrl.backends.gpu.mosaic import Layout, Ref, load_array, store_array

type Tiles = list[Array]  # float32 matrices in registers
_TOKENS_PER_BACKWARD_BLOCK = 16  # They share one partial sum of the scales' gradients.


class Operand(NamedTuple):
    """An array [tokens, rows, width], of which the function has one tile for each of `slices`."""

    shape: tuple[int, int]
    dtype: Any
    slices: Sequence[tuple[slice, slice]]


class Scale(NamedTuple):
    """A weight vector, of which the function has one tile for each of `slices`."""

    row_count: int  # to which it is broadcast
    slices: Sequence[slice]


@dataclasses.dataclass(frozen=True)
class TokenKernel:
    name: str
    # Maps the tiles of the inputs and of the scales, and the token's constants, to the outputs'.
    function: Callable[[Tiles, Tiles, Sequence[Ref]], Tiles]
    # Maps the same and the outputs' gradients to the gradients of the inputs and of the scales.
    gradient: Callable[[Tiles, Tiles, Sequence[Ref], Tiles], tuple[Tiles, Tiles]]
    layout: Layout
    inputs: Sequence[Operand]
    scales: Sequence[Scale]
    outputs: Sequence[Operand]

    def __call__(
        self, inputs: Sequence[Array], scales: Sequence[Any], constants: Sequence[Array] = ()
    ) -> list[Array]:
        """Returns the outputs. They are differentiable in `inputs`, and in `scales` [width]."""
        launch = jax.custom_vjp(self._launch_forward)
        launch.defvjp(lambda *primals: (launch(*primals), primals), self._launch_backward)
        inputs = [x.astype(each.dtype) for x, each in zip(inputs, self.inputs, strict=True)]
        return [x.astype(jnp.float32) for x in launch(inputs, list(scales), constants)]

    def compute_token(self, token: Array, refs: Any) -> Tiles:
        """Takes the refs to the result of `prepare_operands`."""
        input_refs, scale_refs, constant_refs = refs
        inputs = self._load_tiles(self.inputs, input_refs, token)
        constants = [ref.at[token] for ref in constant_refs]
        return self.function(inputs, self._load_scales(scale_refs), constants)

    def _launch_forward(self, *primals: Any) -> list[Array]:
        def forward_kernel(token: Array, refs: Any, *output_refs: Ref) -> None:
            tiles = self.compute_token(token, refs)
            store_tiles(self.outputs, [ref.at[token] for ref in output_refs], tiles)

        token_count, inputs = len(primals[0][0]), [prepare_operands(*primals)]
        outputs = [jax.ShapeDtypeStruct((token_count, *x.shape), x.dtype) for x in self.outputs]
        return mosaic.launch_kernel(self.name, forward_kernel, (token_count,), inputs, outputs)

    def _launch_backward(self, primals: Any, output_grads: Sequence[Array]) -> tuple[Any, ...]:
        inputs, scales, _ = primals
        block_size = math.gcd(len(inputs[0]), _TOKENS_PER_BACKWARD_BLOCK)
        block_count = len(inputs[0]) // block_size

        def backward_kernel(
            block: Array, refs: Any, output_grad_refs: Any, *grad_refs: Ref
        ) -> None:
            input_refs, scale_refs, constant_refs = refs
            scale_tiles = self._load_scales(scale_refs)

            def add_token(index: Array, scale_sums: Tiles) -> Tiles:
                token = block * block_size + index
                tiles = self._load_tiles(self.inputs, input_refs, token)
                cotangents = self._load_tiles(self.outputs, output_grad_refs, token)
                constants = [ref.at[token] for ref in constant_refs]
                grads, scale_grads = self.gradient(tiles, scale_tiles, constants, cotangents)
                store_tiles(self.inputs, [r.at[token] for r in grad_refs[: len(inputs)]], grads)
                return [*map(jnp.add, scale_sums, scale_grads, strict=True)]

            sums = lax.fori_loop(
                0, block_size, add_token, [jnp.zeros(x.shape) for x in scale_tiles]
            )
            targets = zip(self.scales, grad_refs[len(inputs) :], strict=True)
            sum_refs = [ref.at[block, :, s] for scale, ref in targets for s in scale.slices]
            for ref, tile in zip(sum_refs, sums, strict=True):
                store_array(ref, tile)

        outputs = [jax.typeof(x) for x in inputs] + [
            jax.ShapeDtypeStruct((block_count, each.row_count, len(scale)), jnp.float32)
            for each, scale in zip(self.scales, scales, strict=True)
        ]
        operands = (prepare_operands(*primals), output_grads)
        name = f"{self.name}_gradient"
        grads = mosaic.launch_kernel(name, backward_kernel, (block_count,), operands, outputs)
        return grads[: len(inputs)], [x.sum((0, 1)) for x in grads[len(inputs) :]], None

    def _load_tiles(self, operands: Sequence[Operand], refs: Sequence[Ref], token: Array) -> Tiles:
        tile_refs = _slice_tiles(operands, [ref.at[token] for ref in refs])
        return [load_array(ref, self.layout).astype(jnp.float32) for ref in tile_refs]

    def _load_scales(self, refs: Sequence[tuple[Ref, Ref]]) -> Tiles:
        load_tile = functools.partial(mosaic.load_row, layout=self.layout)
        return [
            load_tile(stack_ref.at[layer_ref[0], columns], scale.row_count)
            for scale, (stack_ref, layer_ref) in zip(self.scales, refs, strict=True)
            for columns in scale.slices
        ]


def prepare_operands(inputs: Sequence[Array], scales: Sequence[Any], constants: Any) -> Any:
    stacks = map(StackedWeight.from_weight, scales)
    return inputs, [(stack, mosaic.to_index_array(index)) for stack, index in stacks], constants


def store_tiles(operands: Sequence[Operand], token_refs: Sequence[Ref], tiles: Tiles) -> None:
    for ref, tile in zip(_slice_tiles(operands, token_refs), tiles, strict=True):
        store_array(ref, tile)


def _slice_tiles(operands: Sequence[Operand], token_refs: Sequence[Ref]) -> list[Ref]:
    pairs = zip(operands, token_refs, strict=True)
    return [ref.at[index] for operand, ref in pairs for index in operand.slices]
