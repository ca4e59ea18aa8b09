"""RMSNorm, SwiGLU and RoPE as Pallas kernels for TPUs, so that XLA cannot fuse them differently.

A kernel's block shape depends only on the feature count, so prefill, decode and training run the
same program for each block. The derivatives are those of `TokenwiseBackend`, compiled by XLA.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxrl.backends.base import RopeInputs, TokenwiseBackend
from jaxrl.backends.precision import Precision
from jaxrl.backends.tpu.mosaic import SUBLANES, Ref, get_vmem_limit_bytes, launch_kernel
from jaxrl.ops.arithmetic import apply_rope, compute_inverse_rms, prevent_fma

_MAX_TOKENS_PER_BLOCK = 128
_VMEM_BYTES_PER_FEATURE = 64  # of a token: double-buffered inputs and outputs, and intermediates
_REFERENCE = TokenwiseBackend()


@dataclasses.dataclass(frozen=True)
class TpuTokenwise(TokenwiseBackend):
    """Inputs that come from matmuls, and all results but the residual, use the compute dtype."""

    precision: Precision
    interpret: bool = False  # Run in Pallas's interpreter, which needs no TPU.
    uses_pallas = True

    def compute_rms_norm(
        self, epsilon: float, x: Array, addend: Array | None, scale: Any
    ) -> tuple[Array, Array]:
        def normalize_sum(x: Array, *others: Array) -> list[Array]:
            *addends, scale = others
            total = sum(addends, x)
            normed = self.precision.to_compute_dtype(_normalize_rows(total, scale, epsilon))
            return [normed, total] if addends else [normed]

        def launch_norm(x: Array, addend: Array | None, scale: Array) -> tuple[Array, Array]:
            terms = [x] if addend is None else [x, self.precision.to_compute_dtype(addend)]
            normed, *total = self._launch_blocks("rms_norm", normalize_sum, terms, [scale])
            return normed, total[0] if total else x

        def compute_reference(*inputs: Any) -> tuple[Array, Array]:
            return _REFERENCE.compute_rms_norm(epsilon, *inputs)

        return _run_with_reference_derivative(launch_norm, compute_reference, x, addend, scale)

    def compute_swiglu(self, gate_up: Array) -> Array:
        def activate_block(gate_up: Array) -> list[Array]:
            return [self.precision.to_compute_dtype(_REFERENCE.compute_swiglu(gate_up))]

        def launch_swiglu(gate_up: Array) -> Array:
            inputs = [self.precision.to_compute_dtype(gate_up)]
            return self._launch_blocks("swiglu", activate_block, inputs)[0]

        return _run_with_reference_derivative(launch_swiglu, _REFERENCE.compute_swiglu, gate_up)

    def compute_rope(
        self, kv_head_count: int, epsilon: float, inputs: RopeInputs
    ) -> tuple[Array, Array, Array]:
        token_count, head_count, head_dim = inputs.qkv.shape

        def rotate_heads(qkv: Array, cos: Array, sin: Array, *scales: Array) -> list[Array]:
            # Heads become the leading axis, because Mosaic tiles only the last two.
            heads = jnp.split(qkv, head_count, -1)[:-kv_head_count]
            q, k = jnp.stack(heads[:-kv_head_count]), jnp.stack(heads[-kv_head_count:])
            if scales:
                q, k = (
                    _normalize_rows(q, scales[0], epsilon),
                    _normalize_rows(k, scales[1], epsilon),
                )
            rotated = (apply_rope(x, cos, sin) for x in (q * head_dim**-0.5, k))
            return [self.precision.to_compute_dtype(x) for x in rotated]

        def launch_rope(inputs: RopeInputs) -> tuple[Array, Array, Array]:
            arrays = self.precision.to_compute_dtype(inputs.qkv), inputs.cos, inputs.sin
            matrices = [x.reshape(token_count, -1) for x in arrays]
            q, k = self._launch_blocks("rope", rotate_heads, matrices, inputs.norm_scales)
            return q.swapaxes(0, 1), k.swapaxes(0, 1), inputs.qkv[:, -kv_head_count:]

        def compute_reference(inputs: RopeInputs) -> tuple[Array, Array, Array]:
            return _REFERENCE.compute_rope(kv_head_count, epsilon, inputs)

        return _run_with_reference_derivative(launch_rope, compute_reference, inputs)

    def _launch_blocks(
        self,
        name: str,
        function: Callable[..., list[Array]],
        inputs: Sequence[Array],
        scales: Sequence[Array] = (),
    ) -> list[Array]:
        """Applies `function` to float32 blocks of `inputs` [tokens, features], then `scales`.

        Each result is [..., tokens, features]. It is stored in its dtype, and returned as float32.
        """
        token_count, feature_count = inputs[0].shape
        capacity = get_vmem_limit_bytes() // (_VMEM_BYTES_PER_FEATURE * feature_count)
        block_size = min(_MAX_TOKENS_PER_BLOCK, max(1, capacity // SUBLANES) * SUBLANES)
        block_shapes = [(block_size, x.shape[1]) for x in inputs] + [(1, len(x)) for x in scales]
        blocks = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in block_shapes]
        results = jax.eval_shape(function, *blocks)

        def tokenwise_kernel(*refs: Ref) -> None:
            values = function(*(ref[...].astype(jnp.float32) for ref in refs[: len(blocks)]))
            for ref, value in zip(refs[len(blocks) :], values, strict=True):
                ref[...] = value

        def build_token_spec(block: Any) -> pl.BlockSpec:
            return pl.BlockSpec(block.shape, lambda index: (*[0] * (block.ndim - 2), index, 0))

        scale_specs = [pl.BlockSpec((1, len(x)), lambda _: (0, 0)) for x in scales]
        outputs = launch_kernel(
            name,
            tokenwise_kernel,
            grid=[pl.cdiv(token_count, block_size)],
            parallel_axis_count=1,
            inputs=(*inputs, *(x[None] for x in scales)),
            in_specs=(*map(build_token_spec, blocks[: len(inputs)]), *scale_specs),
            outputs=[x.update(shape=(*x.shape[:-2], token_count, x.shape[-1])) for x in results],
            out_specs=[*map(build_token_spec, results)],
            interpret=self.interpret,
        )
        return [x.astype(jnp.float32) for x in outputs]


def _normalize_rows(x: Array, scale: Array, epsilon: float) -> Array:
    """`apply_rms_norm` with the hardware's lane reduction, in place of a tree of lane shifts."""
    sum_of_squares = prevent_fma(x * x).sum(-1, keepdims=True)
    return x * compute_inverse_rms(sum_of_squares, x.shape[-1], epsilon) * scale


def _run_with_reference_derivative[Output](
    launch: Callable[..., Output], reference: Callable[..., Output], *inputs: Any
) -> Output:
    function = jax.custom_jvp(launch)

    @function.defjvp
    def compute_jvp(primals: Any, tangents: Any) -> tuple[Output, Output]:
        return function(*primals), jax.jvp(reference, primals, tangents)[1]

    return function(*inputs)
