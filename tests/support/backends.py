"""Helpers for tests of the JAX core: test backends, sampling, and a dense attention reference."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxrl.backends.base import Backend
from jaxrl.backends.invariance import MatmulCase, compute_attention_with_gradients
from jaxrl.backends.registry import detect_platform, list_backends
from jaxrl.backends.xla_matmul import TiledMatmul
from jaxrl.models.inputs import BlockTable, TokenSegment, pack_tokens
from jaxrl.ops.arithmetic import ceil_div, get_compiler_options
from jaxrl.sampler.page_allocator import PageAllocator
from jaxrl.sampler.sampler import GenerationOptions
from tests.support.helpers import assert_exact_update

IS_HOPPER = detect_platform() == "hopper"
FULL_MESH = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}


@dataclasses.dataclass(frozen=True)
class SplitKMatmul(TiledMatmul):
    """Batch-variant on any device: like split-K, it sums in a different order for few rows."""

    def compute_matmul(self, x, weight, is_transposed=False):
        multiply, half = super().compute_matmul, x.shape[-1] // 2
        if x.ndim > 2 or len(x) > 64:
            return multiply(x, weight, is_transposed)
        return multiply(x[:, :half], weight[:, :half]) + multiply(x[:, half:], weight[:, half:])


def get_backend(name, dtype, platform=None):
    [backend] = (b for b in list_backends(platform or detect_platform(), dtype) if b.name == name)
    return backend


def build_split_k_backend(dtype):
    portable = get_backend("portable", dtype)
    return Backend("split-k", SplitKMatmul(**vars(portable.matmul)), portable.attention)


def list_matmul_cases(matmul):
    """Returns checks at the shapes of a linear layer and of attention's two matmuls."""
    return [
        MatmulCase(matmul, 576, ((1, 1536), (7, 72), (32, 1536), (300, 24), (1024, 1536))),
        MatmulCase(matmul, 64, ((16, 3, 1, 32), (16, 3, 24, 32), (16, 1, 96, 32))),
        MatmulCase(matmul, 32, ((16, 3, 1, 64), (16, 3, 96, 64)), is_transposed=True),
    ]


def build_interpreted_tpu_backend(dtype, has_small_blocks=True, **attention_options):
    """Small blocks have one shape, because the interpreter uses the CPU's batch-variant matmuls."""
    backend, matmul_options = get_backend("pallas", dtype, "tpu"), {}
    if has_small_blocks:
        sizes = {"page_size": 16, "pages_per_block": 2, "tiles_per_batch": 4, "fixed_block_q": 16}
        matmul_options = {"fixed_block_shape": (32, 128)}
        attention_options = sizes | attention_options
    return Backend(
        backend.name,
        dataclasses.replace(backend.matmul, interpret=True, **matmul_options),
        dataclasses.replace(backend.attention, interpret=True, **attention_options),
        dataclasses.replace(backend.tokenwise, interpret=True),
    )


@contextlib.contextmanager
def enable_gpu_kernels():
    """Runs Mosaic GPU kernels in Pallas's interpreter, unless there is a Hopper GPU."""
    if IS_HOPPER:
        yield
        return
    from jax.experimental.pallas import mosaic_gpu

    if not hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
        pytest.skip(f"jax {jax.__version__} cannot interpret GPU kernels")

    def add_matmul(_, accumulator, left, right):
        left = left[...].astype(right.dtype)
        return accumulator + jnp.dot(left, right[...], preferred_element_type=jnp.float32)

    # The interpreter has no MMA, and its WGMMA accumulators can only start at zero. Its mode is in
    # JAX's trace cache key, so no program that was traced with this patch is reused without it.
    with pytest.MonkeyPatch.context() as patch, mosaic_gpu.force_gpu_interpret_mode():
        for name in ("Mma", "Wgmma"):
            patch.setattr(f"jaxrl.backends.gpu.tensor_cores.{name}.add_matmul", add_matmul)
        yield


def inject_backends(monkeypatch, *backends, is_checked=True):
    """Makes `backends` the only candidates. Unless `is_checked`, the first is always selected."""
    module = "jaxrl.planning.backend_selection"
    monkeypatch.setattr(f"{module}.list_backends", lambda *_: list(backends))
    if not is_checked:
        monkeypatch.setattr(f"{module}.list_backend_cases", lambda *_: [])


def sample_episodes(trainer, groups, max_new_tokens):
    """Completes `groups` with the trainer's compiled sampler, and returns them as one list."""
    temperature, rng_seed = trainer.config.rollout.temperature, (0, 0, trainer.step)
    options = GenerationOptions(max_new_tokens, temperature, rng_seed)
    list(trainer.plan.build_sampler(trainer.learner.policy, options).generate_episodes(groups))
    return [episode for group in groups for episode in group]


def sample_lengths(trainer, lengths):
    """Returns two samples of each of `lengths`, with a different prompt for each length."""
    episodes = []
    for group, (prompt, length) in enumerate(zip(trainer.task.train, lengths, strict=False)):
        episodes += sample_episodes(trainer, [prompt.create_episodes(group, 2)], length)
    for episode in episodes:
        episode.reward, episode.advantage = 0.0, episode.sample - 0.5
    return episodes


def run_exact_steps(trainer):
    """Runs two steps, so that the second uses trained weights. Returns the episodes of each."""
    rollouts = []
    for _ in range(2):
        rollouts.append(trainer.rollout())
        assert_exact_update(trainer, rollouts[-1])
    return rollouts


def record_freed_lengths(monkeypatch):
    """Returns a list that receives the length of each block table that is freed or evicted."""
    free_pages, lengths = PageAllocator.free_pages, []

    def record_and_free(allocator, table):
        lengths.append(table.length)
        free_pages(allocator, table)

    monkeypatch.setattr(PageAllocator, "free_pages", record_and_free)
    return lengths


def run_compiled(function, *arguments):
    # The lambda prevents a cache hit on a trace with other compiler options.
    program = jax.jit(lambda *x: function(*x), compiler_options=get_compiler_options())
    return jax.device_get(program(*arguments))


def pack_groups(groups, page_size, token_count):
    """Returns attention passes and a dense mask. A group is a prompt length and sample lengths."""
    segments, mask, offset = [], np.zeros((token_count, token_count), bool), 0
    for lengths in groups:
        prefix, prefix_span = None, slice(offset, offset + lengths[0])
        for length in lengths:
            span = slice(offset, offset + length)
            table = BlockTable(np.arange(offset, offset + length, page_size), prefix, length)
            segments.append(TokenSegment(np.zeros(length, np.int32), table))
            mask[span, prefix_span] = True
            mask[span, span] = np.tri(length, dtype=bool)
            prefix, offset = prefix or table, offset + length
    tokens = pack_tokens(segments, token_count, ceil_div(token_count, page_size), page_size)
    return tokens.attention_passes, mask


def make_attention_inputs(token_count, kv_head_count, group_size, head_dim, seed=0):
    """Returns queries, keys, values and an output gradient, all representable in bf16."""
    rng = np.random.default_rng(seed)
    q, output_grad = rng.normal(size=(2, token_count, kv_head_count, group_size, head_dim))
    k, v = rng.normal(size=(2, token_count, kv_head_count, head_dim))
    inputs = (q / head_dim**0.5, k, v, output_grad)
    return [x.astype(jnp.bfloat16).astype(np.float32) for x in inputs]


def compute_dense_attention(mask, q, k, v, output_grad):
    """Returns the output and the gradients of `q`, `k` and `v`, computed by NumPy in float64."""
    einsum = functools.partial(np.einsum, dtype=float, optimize=True)
    weights = np.exp(einsum("qhgd,khd->hgqk", q, k)) * mask
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    weight_grad = einsum("qhgd,khd->hgqk", output_grad, v)
    score_grad = weights * (weight_grad - (weights * weight_grad).sum(-1, keepdims=True))
    return (
        einsum("hgqk,khd->qhgd", weights, v),
        einsum("hgqk,khd->qhgd", score_grad, k),
        einsum("hgqk,qhgd->khd", score_grad, q),
        einsum("hgqk,qhgd->khd", weights, output_grad),
    )


def assert_matches_dense_attention(attention, passes, mask, head_shape):
    """Compares the output and the gradients, relative to the largest value of each."""
    *qkv, output_grad = inputs = make_attention_inputs(len(mask), *head_shape)
    compute = functools.partial(compute_attention_with_gradients, attention)
    results = run_compiled(compute, qkv, passes, output_grad)
    tolerance = {"bfloat16": 1e-2, "float32": 1e-5}[attention.precision.compute_dtype]
    for actual, expected in zip(results, compute_dense_attention(mask, *inputs), strict=True):
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def assert_counts_fit(counts, probabilities):
    """Applies a chi-squared test. No outcome with probability 0 may occur."""
    assert not counts[probabilities == 0].any()
    counts, probabilities = counts[probabilities > 0], probabilities[probabilities > 0]
    expected_counts = probabilities / probabilities.sum() * counts.sum()
    assert scipy.stats.chisquare(counts, expected_counts).pvalue > 0.01
