"""Batch-invariance checks, which run on the actual device before a backend is used."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.backends.autodiff import compute_packed_attention
from jaxrl.backends.base import (
    AttentionBackend,
    AttentionShape,
    CheckCase,
    KVCache,
    MatmulBackend,
)
from jaxrl.backends.precision import Precision
from jaxrl.ops.arithmetic import ceil_div, get_compiler_options, is_plain_arithmetic
from jaxrl.ops.attention_metadata import AttentionPasses, QuerySegment, build_query_tiles

_PERIOD = 8  # Operands repeat with this period, so equal outputs are known in advance.
# Relative to the largest value. Only the comparison with a different kernel has a tolerance.
_REFERENCE_TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-4}


def check_batch_invariance(cases: Iterable[CheckCase]) -> str | None:
    """Returns a description of the first case that fails, or None."""
    return next(filter(None, (_run_case(case, is_plain_arithmetic()) for case in cases)), None)


@functools.cache
def _run_case(case: CheckCase, _is_plain: bool) -> str | None:
    try:
        return case.find_error()
    except Exception as error:
        if not (case.uses_pallas and _is_unsupported_kernel_error(error)):
            raise
        reason = str(error).strip().partition("\n")[0]
        return f"the kernel does not run on this device ({type(error).__name__}: {reason})"


def _is_unsupported_kernel_error(error: Exception) -> bool:
    """Whether Pallas or Mosaic rejected a kernel, as opposed to a bug or exhausted memory."""
    message = str(error).lower()
    if "resource_exhausted" in message or "out of memory" in message:
        return "vmem" in message  # The kernel's blocks exceed a TPU core's on-chip memory.
    is_jax_error = type(error).__module__.startswith("jax")
    return is_jax_error or isinstance(error, NotImplementedError | ValueError)


@dataclasses.dataclass(frozen=True)
class MatmulCase:
    """Checks that an output element is bitwise equal at every shape and position."""

    kernel: MatmulBackend
    contraction_size: int
    shapes: tuple[tuple[int, ...], ...]  # of the output, each (*batch, rows, columns)
    is_transposed: bool = False
    is_rounded: bool = False  # It checks `compute_activation`.

    @property
    def uses_pallas(self) -> bool:
        return self.kernel.uses_pallas

    def find_error(self) -> str | None:
        rng, size = np.random.default_rng(0), (2, _PERIOD, self.contraction_size)
        # With widely spread magnitudes, any change of summation order changes the rounding.
        operands = (rng.normal(size=size) * rng.lognormal(sigma=2, size=size)).astype(np.float32)
        if self.is_rounded:
            # These outputs cancel to their rounding error, so that they show the order in bf16 too.
            half = self.contraction_size // 2
            operands[1, :, half : 2 * half] = operands[1, :, :half]
            operands[0, ::2, half : 2 * half] = -operands[0, ::2, :half]
        precision = self.kernel.precision

        stored = operands.astype(jnp.dtype(precision.compute_dtype)).view(precision.storage_dtype)

        def build_operands(shape: tuple[int, ...]) -> list[np.ndarray]:
            x, weight = map(_repeat_rows, stored, shape[-2:], strict=True)
            matrices = x, weight.T if self.is_transposed else weight
            return [np.broadcast_to(each, (*shape[:-2], *each.shape)) for each in matrices]

        def compute_output(operands: list[Array]) -> Array:
            x, weight = map(precision.from_storage_dtype, operands)
            if self.is_rounded:
                return precision.to_storage_dtype(self.kernel.compute_activation(x, weight))
            return self.kernel.compute_matmul(x, weight, self.is_transposed)

        inputs = [build_operands(shape) for shape in self.shapes]
        index = _find_variant_output(compute_output, inputs, has_periodic_columns=True)
        name = f"a matmul with contraction size {self.contraction_size}"
        return (
            None if index is None else f"{name} is bitwise different at shape {self.shapes[index]}"
        )


@dataclasses.dataclass(frozen=True)
class TokenwiseCase:
    """Checks that `function` of [tokens, width] is bitwise equal at every token count."""

    name: str
    function: Callable[[Array], Array]
    width: int
    token_counts: tuple[int, ...]
    uses_pallas = False

    def find_error(self) -> str | None:
        x = 3 * np.random.default_rng(0).standard_normal((_PERIOD, self.width), np.float32)
        counts = (_PERIOD, *self.token_counts)
        index = _find_variant_output(
            lambda tokens: self.function(tokens).reshape(len(tokens), -1),
            [_repeat_rows(x, count) for count in counts],
            has_periodic_columns=False,
        )
        if index is None:
            return None
        return f"{self.name} is bitwise different at {counts[index]} tokens"


def _find_variant_output(
    function: Callable[[Any], Array], inputs: Sequence[Any], has_periodic_columns: bool
) -> int | None:
    """Returns the first of `inputs` whose output [..., rows, columns] breaks the common period.

    The host builds and compares the arrays, which takes less time than compiling that would.
    """
    outputs = run_compiled(lambda inputs: [function(x) for x in inputs], inputs)
    largest = max(outputs, key=lambda output: min(output.shape[-2:]))
    period = largest.reshape(-1, *largest.shape[-2:])[0, :_PERIOD]

    def is_periodic(output: np.ndarray) -> bool:
        rows = _repeat_rows(period.T, output.shape[-1]).T if has_periodic_columns else period
        phases = range(min(_PERIOD, output.shape[-2]))
        return all((output[..., phase::_PERIOD, :] == rows[phase]).all() for phase in phases)

    return next((index for index, output in enumerate(outputs) if not is_periodic(output)), None)


def _repeat_rows(x: np.ndarray, row_count: int) -> np.ndarray:
    return np.tile(x[:_PERIOD], (ceil_div(row_count, _PERIOD), 1))[:row_count]


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    """Checks an attention kernel on two samples of one prompt.

    Prefill, decode and training must be bitwise equal, and the output and the gradients must be
    close to those of `reference`.
    """

    kernel: AttentionBackend
    reference: AttentionBackend
    head_shape: tuple[int, int, int]  # KV heads, query heads for each, head_dim
    prefix_tile_size: int  # in decode
    page_count: int = 3  # of the prompt, and of the longer sample

    @property
    def uses_pallas(self) -> bool:
        return self.kernel.uses_pallas

    @classmethod
    def from_shape(
        cls,
        kernel: AttentionBackend,
        reference: AttentionBackend,
        shape: AttentionShape,
        page_count: int = 3,
    ) -> AttentionCase:
        return cls(kernel, reference, shape[:3], shape.prefix_calls[0][1], page_count)

    def find_error(self) -> str | None:
        kernel, page_size, rng = self.kernel, self.kernel.page_size, np.random.default_rng(0)
        # With odd lengths, the samples' pages are unaligned in training.
        lengths = [*((self.page_count - 1) * page_size + extra for extra in (3, 6)), page_size + 1]
        *starts, token_count = np.cumsum([0, *lengths])
        packed_tables = [start + page_size * np.arange(self.page_count) for start in starts]
        paged_tables = list(page_size * rng.permutation(3 * self.page_count).reshape(3, -1))
        slots = [(table[:, None] + np.arange(page_size)).ravel() for table in paged_tables]
        slot_mapping = np.concatenate([s[:n] for s, n in zip(slots, lengths, strict=True)])
        kv_head_count, _, head_dim = self.head_shape
        q, output_grad = rng.normal(size=(2, token_count, *self.head_shape)).astype(np.float32)
        k, v = rng.normal(size=(2, token_count, kv_head_count, head_dim)).astype(np.float32)
        qkv = (q * (2 * head_dim**-0.5), k, v)

        def build_passes(tables: list[np.ndarray], *tile_sizes: int) -> AttentionPasses:
            prefix = [QuerySegment(lengths[0], sum(lengths[1:]), lengths[0], tables[0])]
            causal = map(QuerySegment, starts, lengths, [1] * 3, tables, strict=True)
            limits = token_count, self.page_count
            return (
                build_query_tiles(prefix, tile_sizes[0], *limits, is_causal=False),
                build_query_tiles(causal, tile_sizes[1], *limits, is_causal=True),
            )

        def compute_paged(qkv: Sequence[Array], passes: AttentionPasses) -> tuple[Array, Array]:
            shape = (2, kv_head_count, 3 * self.page_count * page_size, head_dim)
            empty = kernel.precision.to_storage_dtype(jnp.zeros(shape))
            cache = KVCache(empty, empty)
            cache = kernel.write_cache(cache, 1, jnp.asarray(slot_mapping), *qkv[1:])
            metadata = kernel.build_metadata(passes, token_count)
            return kernel.compute_forward(qkv[0], cache, 1, metadata, is_aligned=True)

        def compute_packed(qkv: Sequence[Array], passes: AttentionPasses) -> tuple[Array, Array]:
            cache, metadata = (
                kernel.pack_cache(*qkv[1:]),
                kernel.build_metadata(passes, token_count),
            )
            return kernel.compute_forward(qkv[0], cache, 0, metadata, is_aligned=False)

        training_passes = build_passes(packed_tables, page_size, page_size)
        expected = run_compiled(compute_packed, qkv, training_passes)
        phases = {"prefill": (page_size, page_size), "decode": (self.prefix_tile_size, 1)}
        for phase, tile_sizes in phases.items():
            actual = run_compiled(compute_paged, qkv, build_passes(paged_tables, *tile_sizes))
            if any(a.tobytes() != b.tobytes() for a, b in zip(actual, expected, strict=True)):
                return f"attention is bitwise different in {phase} and in training"
        return self._compare_with_reference(qkv, training_passes, output_grad)

    def _compare_with_reference(self, *inputs: Any) -> str | None:
        actual, expected = (
            run_compiled(functools.partial(compute_attention_with_gradients, attention), *inputs)
            for attention in (self.kernel, self.reference)
        )
        names = ("output", "query gradient", "key gradient", "value gradient")
        labels = [f"attention's {name}" for name in names]
        actual, expected = (dict(zip(labels, each, strict=True)) for each in (actual, expected))
        return find_inaccurate_result(actual, expected, self.kernel.precision)


def find_inaccurate_result(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], precision: Precision
) -> str | None:
    """Compares a kernel's named results with those of a different implementation."""
    for name, result in actual.items():
        reference = expected[name].astype(np.float32)
        tolerance = _REFERENCE_TOLERANCE[precision.compute_dtype] * np.abs(reference).max()
        if not np.abs(result.astype(np.float32) - reference).max() <= tolerance:
            return f"{name} is not close to the reference backend's"
    return None


def compute_attention_with_gradients(
    attention: AttentionBackend, qkv: Sequence[Array], passes: AttentionPasses, output_grad: Array
) -> tuple[Array, ...]:
    """Returns the output of packed attention, followed by the gradients of `qkv`."""
    metadata = attention.build_metadata(passes, len(output_grad))
    output, pullback = jax.vjp(lambda *x: compute_packed_attention(attention, *x, metadata), *qkv)
    return output, *pullback(output_grad)


def run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.device_get(jax.jit(function, compiler_options=get_compiler_options())(*arguments))
