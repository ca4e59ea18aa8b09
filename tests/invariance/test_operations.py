"""Each operation gives a token bitwise equal results in any batch.

Some CPUs are batch-invariant at these shapes by coincidence. Each test therefore also has an
expectation that the plain operation violates on every CPU.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl.backends.invariance import MatmulCase, TokenwiseCase
from jaxrl.backends.precision import Precision
from jaxrl.backends.xla_matmul import XlaMatmul
from jaxrl.ops.arithmetic import (
    apply_rms_norm,
    get_compiler_options,
    plain_arithmetic,
    prevent_fma,
    sum_fixed_order,
)
from jaxrl.planning.backend_selection import select_backend
from tests.support.backends import (
    build_split_k_backend,
    get_backend,
    list_matmul_cases,
    run_compiled,
)

INPUT = np.random.default_rng(0).normal(size=(300, 4099)).astype(np.float32)


class RowCountDependentPrecision(Precision):
    """Models a BLAS library whose summation order depends on the number of rows."""

    def compute_fast_matmul(self, x, weight, is_transposed=False):
        shift = x.shape[-2] % 7  # Rotating the contraction axis changes only the order.
        x, weight = jnp.roll(x, shift, -1), jnp.roll(weight, shift, -2 if is_transposed else -1)
        return super().compute_fast_matmul(x, weight, is_transposed)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_portable_matmul_is_batch_invariant(dtype):
    matmul = get_backend("portable", dtype).matmul
    assert [case.find_error() for case in list_matmul_cases(matmul)] == [None] * 3


@pytest.mark.parametrize("batch_shape", [(), (4, 3)], ids=["linear", "attention"])
def test_portable_matmul_is_batch_invariant_with_row_count_dependent_kernel(batch_shape):
    precision = RowCountDependentPrecision("float32")
    tiled = dataclasses.replace(get_backend("portable", "float32").matmul, precision=precision)
    shapes = tuple((*batch_shape, row_count, 64) for row_count in (1, 24, 300))
    assert MatmulCase(tiled, 64, shapes).find_error() is None
    untiled = XlaMatmul(precision, tiled.column_multiple)
    assert "bitwise different" in MatmulCase(untiled, 64, shapes).find_error()


def test_backend_selection_takes_first_invariant_backend_and_warns(caplog):
    portable = get_backend("portable", "bfloat16")
    invariant = dataclasses.replace(portable, name="invariant")
    candidates = [build_split_k_backend("bfloat16"), invariant, portable]
    assert select_backend(candidates, lambda each: list_matmul_cases(each.matmul)[:1]) is invariant
    assert "The split-k backend failed the batch-invariance check" in caplog.text


def sum_in_tree_order(x):
    """The specified order for the last axis: add up to 8 zero-padded equal slices, and repeat."""
    while x.shape[-1] > 1:
        part_count = min(8, x.shape[-1])
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % part_count)])
        x = functools.reduce(np.add, np.split(padded, part_count, -1))
    return x[..., 0]


def sum_sequentially(x):
    return np.cumsum(x, -1)[..., -1]


def compute_rms_norm(x):
    return apply_rms_norm(x, 1.1, 1e-6)


# The references sum in NumPy. `rsqrt` is the device's, since its results vary.
def compute_reference_sum(x, sum_last_axis):
    return sum_last_axis(x)


def compute_reference_rms_norm(x, sum_last_axis):
    mean_square = sum_last_axis(x * x) * np.float32(1 / x.shape[-1])
    factor = run_compiled(lax.rsqrt, mean_square + np.float32(1e-6))[:, None]
    return run_compiled(lambda x, factor: x * factor * 1.1, x, factor)


@pytest.mark.parametrize(
    ("operation", "compute_reference"),
    [
        (sum_fixed_order, compute_reference_sum),
        (compute_rms_norm, compute_reference_rms_norm),
    ],
    ids=["sum", "rms_norm"],
)
def test_reduction_has_specified_order_at_every_row_count(operation, compute_reference):
    expected = compute_reference(INPUT, sum_in_tree_order)
    for row_count in (300, 1, 3, 32):
        assert (
            run_compiled(operation, INPUT[:row_count]).tobytes() == expected[:row_count].tobytes()
        )
    # The controls: these inputs distinguish the specified order from NumPy's and from XLA's.
    controls = [compute_reference(INPUT, sum_sequentially)]
    with plain_arithmetic():
        controls.append(run_compiled(operation, INPUT))
    for control in controls:
        assert control.tobytes() != expected.tobytes()
        np.testing.assert_allclose(control, expected, atol=1e-3)


def test_tokenwise_check_detects_batch_variant_reduction():
    def sum_in_two_parts(x):
        return sum(map(sum_fixed_order, jnp.split(x, [len(x)], -1)))

    assert TokenwiseCase("sum", sum_fixed_order, 577, (1, 32)).find_error() is None
    assert "bitwise different" in TokenwiseCase("sum", sum_in_two_parts, 577, (1, 32)).find_error()


@pytest.mark.parametrize("length", [1, 2, 9, 65, 577])
def test_sum_fixed_order_has_value_and_gradient_of_sum(length):
    x = np.arange(2 * length, dtype=np.float32).reshape(2, length)
    np.testing.assert_array_equal(run_compiled(sum_fixed_order, x), x.sum(-1))
    gradient = run_compiled(jax.grad(lambda x: sum_fixed_order(x).sum()), x)
    np.testing.assert_array_equal(gradient, np.ones_like(x))


def test_prevent_fma_rounds_product_before_addition():
    a, b, c = INPUT[:3]
    actual = run_compiled(lambda a, b, c: prevent_fma(a * b) + c, a, b, c)
    fused = (a.astype(float) * b + c).astype(np.float32)
    assert actual.tobytes() == (a * b + c).tobytes() != fused.tobytes()
    assert np.isnan(run_compiled(prevent_fma, np.float32("nan")))


def test_exp_is_batch_invariant_when_adjacent_to_reduction():
    def compute_weights(x):
        return jnp.exp(x - x.max(-1, keepdims=True))

    logits = np.random.default_rng(0).standard_normal((1536, 64), np.float32)
    expected = run_compiled(jnp.exp, logits - logits.max(-1, keepdims=True))
    for row_count in (1536, 32):
        actual = run_compiled(compute_weights, logits[:row_count])
        assert actual.tobytes() == expected[:row_count].tobytes()
    # YNNPACK's `exp` equals XLA's on some CPUs, so its absence is also checked in the program.
    program = jax.jit(compute_weights, compiler_options=get_compiler_options())
    assert "ynn_fusion" not in program.lower(logits).compile().as_text()
