"""Fused RMSNorm, SwiGLU and RoPE, with bf16 results. Prefill, decode and training share them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxrl.backends.base import (
    AttentionBackend,
    KVCache,
    RopeInputs,
    StackedWeight,
    TokenwiseBackend,
)
from jaxrl.backends.gpu import mosaic
from jaxrl.backends.gpu.mosaic import Ref, launch_kernel
from jaxrl.backends.gpu.token_kernel import (
    Operand,
    Scale,
    Tiles,
    TokenKernel,
    prepare_operands,
    store_tiles,
)
from jaxrl.ops.arithmetic import apply_swiglu, compute_inverse_rms, prevent_fma, rotate_pairs

_MAX_SWIGLU_WIDTH = 4096  # of a thread block, so that it stays in registers
_ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class GpuTokenwise(TokenwiseBackend):
    uses_pallas = True

    def prepare_scale(self, stacked_scale: Array, layer_index: Array) -> Any:
        return StackedWeight(stacked_scale, layer_index)

    def compute_rms_norm(
        self, epsilon: float, x: Array, addend: Array | None, scale: Any
    ) -> tuple[Array, Array]:
        def normalize_sum(terms: Tiles, scales: Tiles, _: Any) -> Tiles:
            total = functools.reduce(jnp.add, terms)
            return [*_normalize_rows([total], scales, epsilon), total][: len(terms)]

        def compute_gradient(terms: Tiles, scales: Tiles, _: Any, grads: Tiles) -> Any:
            total = functools.reduce(jnp.add, terms)
            [grad], scale_grads = _differentiate_norm([total], scales, epsilon, grads[:1])
            return [sum(grads[1:], grad)] * len(terms), scale_grads

        shape, terms = (1, x.shape[1]), [x] if addend is None else [x, addend]
        full, rounded = (Operand(shape, d, [(_ALL, _ALL)]) for d in (jnp.float32, jnp.bfloat16))
        inputs, layout = [full, rounded][: len(terms)], mosaic.build_layout(shape)
        kernel = TokenKernel(
            "rms_norm",
            normalize_sum,
            compute_gradient,
            layout,
            inputs,
            [Scale(1, [_ALL])],
            [rounded, full][: len(terms)],
        )
        normed, *total = kernel([term[:, None] for term in terms], [scale])
        return normed[:, 0], total[0][:, 0] if total else x

    def compute_swiglu(self, gate_up: Array) -> Array:
        return _launch_swiglu(gate_up)

    def compute_rope(
        self, kv_head_count: int, epsilon: float, inputs: RopeInputs
    ) -> tuple[Array, Array, Array]:
        kernel = _build_rope_kernel(kv_head_count, epsilon, inputs)
        q, k, v = kernel([inputs.qkv], inputs.norm_scales, (inputs.cos, inputs.sin))
        return q, k, v

    def compute_rope_into_cache(
        self,
        attention: AttentionBackend,
        epsilon: float,
        inputs: RopeInputs,
        cache: KVCache,
        layer_index: Array | int,
        slot_mapping: Array,
    ) -> tuple[Array, KVCache]:
        _, kv_head_count, slot_count, _ = cache.keys.shape
        kernel = _build_rope_kernel(kv_head_count, epsilon, inputs)

        def rope_kernel(token: Array, *refs: Any) -> None:
            operand_refs, layer_ref, slots_ref, *cache_refs, q_ref = refs
            slot, tiles = slots_ref[token], kernel.compute_token(token, operand_refs)
            store_tiles(kernel.outputs[:1], [q_ref.at[token]], tiles[:2])

            @pl.when(slot < slot_count)
            def write_cache() -> None:
                slot_refs = [ref.at[layer_ref[0], :, slot] for ref in cache_refs]
                store_tiles(kernel.outputs[1:], slot_refs, tiles[2:])

        qkv, grid = inputs.qkv.astype(jnp.bfloat16), slot_mapping.shape
        operands = prepare_operands([qkv], inputs.norm_scales, (inputs.cos, inputs.sin))
        operands = (operands, mosaic.to_index_array(layer_index), slot_mapping)
        output = jax.ShapeDtypeStruct((len(qkv), *kernel.outputs[0].shape), qkv.dtype)
        *kv, q = launch_kernel("rope_into_cache", rope_kernel, grid, operands, [output], cache)
        return q.astype(jnp.float32), KVCache(*kv)


def _build_rope_kernel(kv_head_count: int, epsilon: float, inputs: RopeInputs) -> TokenKernel:
    """Its tiles are the first and the second half of the features of q, of k and of v."""
    _, total_head_count, head_dim = inputs.qkv.shape
    head_count = total_head_count - 2 * kv_head_count
    layout = mosaic.build_layout((kv_head_count, head_dim // 2))

    def transform_heads(tiles: Tiles, scales: Tiles, angle_refs: Sequence[Ref]) -> Tiles:
        q, k, v = tiles[:2], tiles[2:4], tiles[4:]
        if scales:
            q, k = _normalize_rows(q, scales[:2], epsilon), _normalize_rows(k, scales[2:], epsilon)
        return rotate_heads(q, k, angle_refs, direction=1) + v

    def compute_gradient(
        tiles: Tiles, scales: Tiles, angle_refs: Sequence[Ref], grads: Tiles
    ) -> tuple[Tiles, Tiles]:
        qk_grads = rotate_heads(grads[:2], grads[2:4], angle_refs, direction=-1)
        if not scales:
            return qk_grads + grads[4:], []
        (q_grad, q_scale_grad), (k_grad, k_scale_grad) = (
            _differentiate_norm(tiles[part], scales[part], epsilon, qk_grads[part])
            for part in (slice(0, 2), slice(2, 4))
        )
        return q_grad + k_grad + grads[4:], q_scale_grad + k_scale_grad

    def rotate_heads(q: Tiles, k: Tiles, angle_refs: Sequence[Ref], direction: int) -> Tiles:
        rotated: Tiles = []
        for first, second in ([half * head_dim**-0.5 for half in q], k):
            cos, sin = (mosaic.load_row(ref.at[0], len(first), layout) for ref in angle_refs)
            rotated += rotate_pairs(first, second, cos, sin * direction)
        return rotated

    halves = [slice(0, head_dim // 2), slice(head_dim // 2, head_dim)]
    starts = (0, head_count, head_count + kv_head_count)
    counts = (head_count, kv_head_count, kv_head_count)
    slices = [(slice(s, s + n), h) for s, n in zip(starts, counts, strict=True) for h in halves]
    return TokenKernel(
        "rope",
        transform_heads,
        compute_gradient,
        layout,
        inputs=[Operand((total_head_count, head_dim), jnp.bfloat16, slices)],
        scales=[Scale(count, halves) for count in counts[: len(inputs.norm_scales)]],
        outputs=[Operand((n, head_dim), jnp.bfloat16, [(_ALL, h) for h in halves]) for n in counts],
    )


def _normalize_rows(parts: Tiles, scales: Tiles, epsilon: float) -> Tiles:
    """RMSNorm of the rows that `parts` form side by side."""
    inverse_rms = _compute_inverse_rms(parts, epsilon)
    return [x * inverse_rms * scale for x, scale in zip(parts, scales, strict=True)]


def _differentiate_norm(
    parts: Tiles, scales: Tiles, epsilon: float, output_grads: Tiles
) -> tuple[Tiles, Tiles]:
    """Returns the gradients of the `parts` and of the `scales` of `_normalize_rows`."""
    inverse_rms, shape = _compute_inverse_rms(parts, epsilon), parts[0].shape
    normalized = [x * inverse_rms for x in parts]
    grads = [*map(jnp.multiply, output_grads, scales, strict=True)]
    products = functools.reduce(jnp.add, map(jnp.multiply, grads, normalized, strict=True))
    mean = mosaic.broadcast_rows(products.sum(1) * (1 / (len(parts) * shape[1])), shape)
    input_grads = [(g - x * mean) * inverse_rms for g, x in zip(grads, normalized, strict=True)]
    return input_grads, [*map(jnp.multiply, output_grads, normalized, strict=True)]


def _compute_inverse_rms(parts: Tiles, epsilon: float) -> Array:
    squares = functools.reduce(jnp.add, [prevent_fma(x * x) for x in parts])
    inverse_rms = compute_inverse_rms(squares.sum(1), len(parts) * squares.shape[1], epsilon)
    return mosaic.broadcast_rows(inverse_rms, squares.shape)


@jax.custom_jvp
def _launch_swiglu(gate_up: Array) -> Array:
    token_count, size = len(gate_up), gate_up.shape[1] // 2
    widths = [width for width in range(1, _MAX_SWIGLU_WIDTH + 1) if size % width == 0]
    # The best width has the longest vectors, which depend on its factors of two.
    width = max(widths, key=lambda width: (min(width & -width, 1024), width))

    def swiglu_kernel(token: Array, block: Array, input_ref: Ref, output_ref: Ref) -> None:
        row, start = pl.ds(token, 1), block * width
        halves = (mosaic.load_array(input_ref.at[row, pl.ds(x + start, width)]) for x in (0, size))
        output = apply_swiglu(*(half.astype(jnp.float32) for half in halves))
        mosaic.store_array(output_ref.at[row, pl.ds(start, width)], output)

    grid, inputs = (token_count, size // width), [gate_up.astype(jnp.bfloat16)]
    outputs = [jax.ShapeDtypeStruct((token_count, size), jnp.bfloat16)]
    return launch_kernel("swiglu", swiglu_kernel, grid, inputs, outputs)[0].astype(jnp.float32)


@_launch_swiglu.defjvp
def _swiglu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative has no reduction, so XLA fuses it into one kernel."""
    _, tangent = jax.jvp(TokenwiseBackend().compute_swiglu, primals, tangents)
    return _launch_swiglu(*primals), tangent
