"""The GPU kernels: on a Hopper GPU if there is one, and otherwise in Pallas's interpreter."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.backends.base import KVCache
from jaxrl.backends.gpu.matmul import GpuMatmul
from jaxrl.backends.gpu.metadata import PackedMetadata
from jaxrl.backends.gpu.tokenwise import GpuTokenwise
from jaxrl.backends.invariance import AttentionCase, MatmulCase, check_batch_invariance
from jaxrl.backends.kernel_checks import FusedLayerCase, GroupedMatmulCase
from jaxrl.ops.attention_metadata import QuerySegment, build_query_tiles
from tests.support.backends import (
    IS_HOPPER,
    enable_gpu_kernels,
    get_backend,
    inject_backends,
    make_attention_inputs,
    pack_groups,
    run_compiled,
)
from tests.support.helpers import assert_exact_update, make_trainer
from tests.support.models import get_family_settings

BACKEND = get_backend("hopper", "bfloat16", "hopper")
build_metadata = jax.jit(PackedMetadata.from_passes, static_argnums=1)


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(1, 11), min_size=1, max_size=3), min_size=1, max_size=3))
def test_metadata_matches_dense_mask(groups):
    passes, mask = pack_groups(groups, page_size=4, token_count=128)
    metadata, query = jax.device_get(build_metadata(passes, 128)), np.arange(128)[:, None]
    start, end = metadata.query_range_by_key
    np.testing.assert_array_equal((start <= query) & (query < end), mask)
    np.testing.assert_array_equal(sum(each.kv_length for each in metadata.kv_ranges), mask.sum(-1))


@pytest.mark.skipif(not IS_HOPPER, reason="the interpreter is too slow for these sizes")
@pytest.mark.parametrize("name", ["hopper", "untiled"])
@pytest.mark.parametrize("head_shape", [(2, 2, 128), (2, 7, 64), (1, 12, 128)], ids=str)
def test_attention_passes_invariance_check(name, head_shape):
    attention = get_backend(name, "bfloat16").attention
    case = AttentionCase(attention, attention.reference, head_shape, 8, page_count=17)
    assert check_batch_invariance([case]) is None


@pytest.mark.slow
def test_decode_attention_equals_training_when_both_merge_the_same_splits():
    # The prompt has three splits of one page. With 22 heads, the samples need two query blocks.
    lengths, token_count, group_size = (130, 70, 3, 1), 204, 22
    passes, _ = pack_groups([lengths], page_size=64, token_count=token_count)
    q, k, v, _ = make_attention_inputs(token_count, 1, group_size, 16)
    ends = np.cumsum(lengths)
    tables = [320 - 64 * np.arange(3), 128 - 64 * np.arange(2), np.array([0]), np.array([384])]
    slots = np.concatenate(
        [(t[:, None] + np.arange(64)).ravel()[:n] for t, n in zip(tables, lengths, strict=True)]
    )
    samples = map(QuerySegment, range(3), [1] * 3, lengths[1:], tables[1:], strict=True)
    decode_passes = (
        build_query_tiles([QuerySegment(0, 3, lengths[0], tables[0])], 8, 4, 3, is_causal=False),
        build_query_tiles(samples, 1, 4, 3, is_causal=True),
    )

    def run_training(q):
        metadata = attention.build_metadata(passes, token_count)
        return attention.compute_forward(q, attention.pack_cache(k, v), 0, metadata, False)

    def run_decode(attention):
        def compute_output(q):
            empty = jax.numpy.zeros((2, 1, 448, 16), "bfloat16")
            cache = attention.write_cache(KVCache(empty, empty), 1, slots, k, v)
            metadata = attention.build_metadata(decode_passes, len(q))
            return attention.compute_forward(q, cache, 1, metadata, is_aligned=True)

        return run_compiled(compute_output, q[[*ends[1:] - 1, 0]])  # The last slot is idle.

    attention = dataclasses.replace(BACKEND.attention, pages_per_split=1)
    with enable_gpu_kernels():
        expected = [x[ends[1:] - 1].tobytes() for x in run_compiled(run_training, q)]
        output, logsumexp = run_decode(attention)
        _, unsplit_logsumexp = run_decode(BACKEND.attention)
    assert [output[:3].tobytes(), logsumexp[:3].tobytes()] == expected
    assert not output[3].any()
    assert unsplit_logsumexp[:3].tobytes() != expected[1]


@dataclasses.dataclass(frozen=True)
class WrongLayerTokenwise(GpuTokenwise):
    def prepare_scale(self, stacked_scale, layer_index):
        return super().prepare_scale(stacked_scale, layer_index - 1)


@dataclasses.dataclass(frozen=True)
class OverwritingMatmul(GpuMatmul):
    def add_grouped_weight_gradient(self, sums, *arguments):
        return super().add_grouped_weight_gradient(sums._replace(stack=0 * sums.stack), *arguments)


@pytest.mark.slow
def test_fused_layer_kernels_pass_their_check_unless_they_read_another_layer(monkeypatch):
    monkeypatch.setattr("jaxrl.backends.kernel_checks._TOKEN_COUNT", 64 if IS_HOPPER else 4)
    faulty = dataclasses.replace(BACKEND, tokenwise=WrongLayerTokenwise())
    with enable_gpu_kernels():
        errors = [
            FusedLayerCase(b, 96, 64, (2, 3, 32), True).find_error() for b in (BACKEND, faulty)
        ]
    assert errors == [None, "RMSNorm is bitwise different in inference and in training"]


@pytest.mark.slow
def test_grouped_matmul_passes_its_check_unless_it_overwrites_the_gradient_sum():
    faulty = OverwritingMatmul(**vars(BACKEND.matmul))
    with enable_gpu_kernels():
        assert GroupedMatmulCase(BACKEND.matmul, (64, 128), (64, 128)).find_error() is None
        assert "weight gradient" in GroupedMatmulCase(faulty, (64, 64), (64,)).find_error()


@pytest.mark.skipif(IS_HOPPER, reason="needs a device that Mosaic does not support")
def test_invariance_check_rejects_kernels_on_other_devices():
    error = check_batch_invariance([MatmulCase(BACKEND.matmul, 64, ((8, 64),))])
    assert "does not run on this device" in error


@(pytest.mark.slow if IS_HOPPER else pytest.mark.long)
@pytest.mark.usefixtures("single_bucket")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "lora"])
def test_logprobs_and_gradients_are_close_to_those_of_xla_backend(family, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if family == "qwen3_moe":  # Each token has all experts, so that rounding cannot reroute it.
        sizes |= {"moe_intermediate_size": 64, "num_experts": 3}
    settings, _ = get_family_settings(family, **sizes)
    settings |= {"rollout.prompts": 1, "rollout.group_size": 2, "rollout.max_new_tokens": 3}
    settings |= {"optim.b1": 0, "optim.clip_norm": 0, "mismatch.tolerance": 1}
    rows = [{"prompt": "x"}]
    inject_backends(monkeypatch, get_backend("portable", "bfloat16"), is_checked=False)
    reference = make_trainer(settings, train_data=rows)
    inject_backends(monkeypatch, BACKEND, is_checked=IS_HOPPER)
    if not IS_HOPPER:  # The interpreter takes time for each token, and does not support remat.
        monkeypatch.setattr(GpuMatmul, "token_multiple", 4)
        monkeypatch.setattr("jaxrl.planning.shapes._MIN_CPU_PREFILL_TOKENS", 24)
        monkeypatch.setattr("jaxrl.models.decoder.apply_remat", lambda function, *_: function)
    with enable_gpu_kernels():
        trainer = make_trainer(settings, train_data=rows)
        episodes = trainer.rollout()
        metrics = trainer.update(episodes)
    # The interpreter's matmuls are the CPU's, which are not batch-invariant.
    assert metrics["mismatch/max_abs"] <= (0 if IS_HOPPER else 0.02)
    assert reference.update(episodes)["mismatch/max_abs"] < 0.05
    actual, expected = (
        optax.tree.get(each.learner.optimizer_state, "mu") for each in (trainer, reference)
    )
    assert metrics["train/grad_norm"] > 0
    for name, gradient in expected.items():
        assert np.linalg.norm(actual[name] - gradient) <= 0.05 * np.linalg.norm(gradient), name


@pytest.mark.slow
@pytest.mark.usefixtures("single_bucket")
def test_unrolled_layers_and_padded_decode_are_exact(monkeypatch):
    """The decoder's GPU schedule, with XLA's kernels."""
    backend = dataclasses.replace(get_backend("portable", "bfloat16"), unrolls_layers=True)
    monkeypatch.setattr(type(backend.matmul), "token_multiple", 64)
    inject_backends(monkeypatch, backend, is_checked=False)
    trainer = make_trainer({"rollout.max_new_tokens": 8})
    assert_exact_update(trainer, trainer.rollout())
