import functools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from jaxrl.distributed.mesh import jit_sharded
from jaxrl.ops.arithmetic import plain_arithmetic
from jaxrl.ops.logits import SamplingParams, process_logits
from jaxrl.ops.truncation import find_min_kept_logit
from jaxrl.ops.vocabulary import VocabularyShard
from tests.support.backends import assert_counts_fit, run_compiled


def compute_probabilities(logits, params, **keywords):
    def compute_all(logits):
        distribution = process_logits(logits, params, **keywords)
        return distribution.compute_logprobs(np.arange(len(logits))), distribution.weights[0] > 0

    logprobs, is_kept = run_compiled(compute_all, np.tile(np.float32(logits), (len(logits), 1)))
    return np.exp(logprobs) * is_kept


def test_temperature_scales_logits():
    probabilities = compute_probabilities([2, 0], SamplingParams(2, temperature=0.5))
    assert np.log(probabilities[0]) == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("option", [{"top_p": 0.7}, {"top_k": 2}], ids=str)
def test_filtered_distribution_is_renormalized(option):
    probabilities = compute_probabilities(np.log([0.5, 0.3, 0.2]), SamplingParams(3, **option))
    assert probabilities == pytest.approx([0.625, 0.375, 0])


def test_forced_token_is_not_filtered():
    probabilities = compute_probabilities(
        np.log([0.5, 0.3, 0.2]), SamplingParams(3, top_k=1), forced_token_ids=np.full(3, 2)
    )
    assert probabilities == pytest.approx([5 / 7, 0, 2 / 7])


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_k": 200, "top_p": 0.95}], ids=str
)
def test_sampled_tokens_follow_distribution(options):
    logits, params = np.random.default_rng(0).normal(size=600), SamplingParams(590, **options)

    def sample_tokens(logits):
        distribution = process_logits(logits, params)
        keys = jax.random.split(jax.random.key(0), (60_000, 1))
        return jax.vmap(distribution.sample_tokens)(keys)[:, 0]

    counts = np.bincount(run_compiled(sample_tokens, np.float32([logits])), minlength=600)
    assert_counts_fit(counts, compute_probabilities(logits, params).astype(float))


LOGITS = 4 * np.random.default_rng(0).standard_normal((40, 4104), np.float32)


@pytest.fixture(params=["cpu", "accelerator"])
def platform_branch(request, monkeypatch):
    """Runs a test with the CPU's branch of each reduction, and with that of other platforms."""
    if request.param == "accelerator":
        monkeypatch.setattr("jax.lax.platform_dependent", lambda *x, cpu, default: default(*x))


def test_weight_sum_is_accurate_and_independent_of_row_order_and_batch(platform_branch):
    weights = np.exp(LOGITS - LOGITS.max(-1, keepdims=True))[:, :4096]
    reordered = weights.reshape(40, -1, 256)[:, ::-1, ::-1].reshape(40, -1)
    sum_weights = functools.partial(run_compiled, VocabularyShard(4096).sum_weights)
    expected = sum_weights(weights)
    np.testing.assert_allclose(expected, weights.sum(-1, dtype=float), rtol=2e-7)
    assert sum_weights(reordered).tobytes() == expected.tobytes()
    assert sum_weights(reordered[:3]).tobytes() == expected[:3].tobytes()
    with plain_arithmetic():
        assert sum_weights(reordered).tobytes() != sum_weights(weights).tobytes()


@pytest.mark.parametrize("vocab_size", [2**18, 2**18 + 1, 2**20])
def test_uniform_distribution_does_not_overflow(vocab_size):
    total = run_compiled(VocabularyShard(vocab_size).sum_weights, np.ones((1, vocab_size), "f"))
    assert total == vocab_size


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (40, 0.8), (300, 0.999), (0, 0.9)])
def test_cutoff_keeps_the_same_ids_as_sorting(top_k, top_p, platform_branch):
    shard = VocabularyShard(LOGITS.shape[1])
    find_cutoff = jax.jit(lambda logits: find_min_kept_logit(logits, shard, top_k, top_p))

    @settings(max_examples=15)
    @given(st.integers(0, 39), st.floats(0.1, 2), st.booleans())
    def check_row(row, scale, is_in_one_column):
        logits = np.sort(LOGITS[row] * np.float32(scale))[::-1]
        logits = logits - logits[0]
        cumulative = scipy.special.softmax(logits[: top_k or None].astype(float)).cumsum()
        expected = logits[min(np.searchsorted(cumulative, top_p), len(cumulative) - 1)]
        order = np.arange(len(logits))
        order = np.argsort(np.argsort(order % 256, stable=True)) if is_in_one_column else order
        assert find_cutoff(logits[None, order]).item() == expected

    check_row()


@pytest.mark.parametrize("options", [{}, {"top_k": 9, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_sharded_vocabulary_gives_the_same_tokens_and_logprobs(options):
    if jax.device_count() < 8:
        pytest.skip("needs more devices")
    params = SamplingParams(4100, temperature=0.7, **options)

    def sample_tokens(logits, shard=None):
        distribution = process_logits(logits, params, shard=shard)
        keys = jax.random.split(jax.random.key(0), len(logits))
        token_ids = distribution.sample_tokens(keys, np.arange(len(logits))[:, None] < 4)
        return token_ids, distribution.compute_logprobs(token_ids)

    mesh = jax.sharding.Mesh(jax.devices()[:8], "tensor")
    sample_shard = functools.partial(sample_tokens, shard=VocabularyShard(513, "tensor"))
    token_ids, logprobs = jit_sharded(sample_shard, mesh, P(None, "tensor"), P())(LOGITS)
    expected_ids, expected_logprobs = run_compiled(sample_tokens, LOGITS)
    np.testing.assert_array_equal(token_ids, expected_ids)
    np.testing.assert_array_equal(token_ids[:4], LOGITS[:4, :4100].argmax(-1))
    assert logprobs.tobytes() == expected_logprobs.tobytes()
