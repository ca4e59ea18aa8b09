"""Every backend computes the same values. Pallas kernels are interpreted without their hardware."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.arithmetic import round_up
from jaxrl.ops.attention_metadata import QuerySegment, build_query_tiles
from tests.support.backends import (
    assert_matches_dense_attention,
    build_interpreted_tpu_backend,
    enable_gpu_kernels,
    get_backend,
    pack_groups,
    run_compiled,
)

slow = pytest.mark.slow
# The "xla" backends have no kernels, so they run on any device.
BACKENDS = [
    ("local", "untiled", "bfloat16"),
    ("local", "portable", "float32"),
    ("tpu", "pallas", "float32"),
    ("hopper", "hopper", "bfloat16"),
    pytest.param(("local", "untiled", "float32"), marks=slow),
    pytest.param(("local", "tiled-attention", "bfloat16"), marks=slow),
    pytest.param(("xla", "untiled", "bfloat16"), marks=slow),
    pytest.param(("ampere", "mma-dot", "bfloat16"), marks=slow),
    pytest.param(("tpu", "pallas", "bfloat16"), marks=slow),
]


@pytest.fixture(params=BACKENDS, ids="-".join)
def backend(request):
    platform, name, dtype = request.param
    if platform == "tpu":
        yield build_interpreted_tpu_backend(dtype)
    elif platform in ("hopper", "ampere"):
        with enable_gpu_kernels():
            yield get_backend(name, dtype, platform)
    else:
        yield get_backend(name, dtype, None if platform == "local" else platform)


@pytest.mark.parametrize("shape", [(3, 40, 72), (130, 128, 256)], ids=str)
def test_matmul_matches_numpy_for_matrix_and_stacked_weight(backend, shape):
    row_count, column_count, contraction_size = shape
    # Sums of small integers are exact in any order.
    rng, matmul, precision = np.random.default_rng(0), backend.matmul, backend.precision
    x = rng.integers(-8, 8, (row_count, contraction_size)).astype(np.float32)
    stack = rng.integers(-8, 8, (3, column_count, contraction_size)).astype(np.float32)

    def compute_outputs(x, stack):
        weight = matmul.prepare_weight(precision.to_compute_dtype(stack), jnp.int32(1), len(x))
        return matmul.compute_matmul(x, stack[1]), matmul.compute_matmul(x, weight)

    for output in run_compiled(compute_outputs, x, stack):
        np.testing.assert_array_equal(output, x @ stack[1].T)


def test_attention_matches_dense_softmax_with_shared_prefixes(backend):
    page_size = backend.page_size
    groups = [(page_size + 3, 1, page_size + 6), (5, 9)]
    passes, mask = pack_groups(groups, page_size, round_up(sum(map(sum, groups)), 16))
    assert_matches_dense_attention(backend.attention, passes, mask, (1, 3, 16))


def test_attention_matches_dense_softmax_within_each_image(backend):
    page_size = backend.page_size
    image_index = np.repeat([0, 1, 2], [70, 12, 6])  # The last six patches are padding.
    segments = [
        QuerySegment(start, length, length, np.arange(start, start + length, page_size))
        for start, length in ((0, 70), (70, 12))
    ]
    passes = (build_query_tiles(segments, 128, max_tiles=4, max_pages=5, is_causal=False),)
    mask = (image_index == image_index[:, None]) & (image_index < 2)
    assert_matches_dense_attention(backend.attention, passes, mask, (1, 1, 72))
