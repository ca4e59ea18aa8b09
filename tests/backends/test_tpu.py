"""The TPU kernels, in Pallas's interpreters."""

import copy
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.backends.base import (
    AttentionShape,
    Backend,
    KVCache,
    RopeInputs,
    StackedWeight,
    TokenwiseBackend,
)
from jaxrl.backends.invariance import MatmulCase, check_batch_invariance
from jaxrl.backends.kernel_checks import FusedLayerCase, GroupedMatmulCase
from jaxrl.backends.registry import list_backends
from jaxrl.backends.tpu.attention import TpuAttention
from jaxrl.backends.tpu.cache import write_slot_runs
from jaxrl.backends.tpu.matmul import TpuMatmul, get_block_k, select_block_shape
from jaxrl.backends.tpu.tokenwise import TpuTokenwise
from jaxrl.models.inputs import PADDING_INDEX
from jaxrl.ops.arithmetic import get_compiler_options
from jaxrl.ops.moe_dispatch import ExpertTiles
from jaxrl.planning.backend_selection import select_backend
from tests.support.backends import (
    assert_matches_dense_attention,
    build_interpreted_tpu_backend,
    get_backend,
    inject_backends,
    make_attention_inputs,
    pack_groups,
    run_compiled,
)
from tests.support.helpers import assert_exact_update, make_trainer, mark_long, to_bytes

SHAPE = AttentionShape(2, group_size=3, head_dim=16, causal_calls=[], prefix_calls=[(8, 8)])
slow, long = pytest.mark.slow, pytest.mark.long


def test_backends_with_pallas_matmul_are_tried_first():
    first, *others = list_backends("tpu", "bfloat16")
    assert all(each.uses_pallas for each in (first.matmul, first.attention, first.tokenwise))
    assert first.attention.get_block_size() == 512
    names = ["pallas-dot", "pallas-attention", "untiled", "tiled-attention", "portable"]
    assert [backend.name for backend in others] == names


@long
@pytest.mark.parametrize(
    ("dtype", "head_shape"),
    [("bfloat16", (2, 2, 128)), ("float32", (2, 9, 64))],
    ids=["two heads per step", "two steps per tile"],
)
def test_attention_matches_dense_softmax_at_tpu_block_sizes(dtype, head_shape):
    backend = build_interpreted_tpu_backend(dtype, has_small_blocks=False, tiles_per_batch=2)
    passes, mask = pack_groups([(5, 128), (531, 1, 520)], backend.page_size, 1192)
    assert_matches_dense_attention(backend.attention, passes, mask, head_shape)


def test_attention_matches_dense_softmax_with_simulated_tpu_memory():
    # In this slower interpreter buffers start as NaN, and an access out of bounds is an error.
    backend = build_interpreted_tpu_backend("float32", tiles_per_batch=2, fixed_block_q=0)
    passes, mask = pack_groups([(35, 3, 7)], backend.page_size, 48)
    with pltpu.force_tpu_interpret_mode():
        assert_matches_dense_attention(backend.attention, passes, mask, (1, 2, 16))


@pytest.mark.parametrize("dtype", ["float32", *mark_long("bfloat16")])
def test_attention_is_independent_of_token_offset_and_other_sequences(dtype):
    attention, token_count = build_interpreted_tpu_backend(dtype).attention, 160

    @jax.jit(compiler_options=get_compiler_options())
    def compute_attention(q, k, v, passes):
        cache, metadata = attention.pack_cache(k, v), attention.build_metadata(passes, token_count)
        return attention.compute_forward(q, cache, 0, metadata, is_aligned=False)

    qkv = make_attention_inputs(token_count, *SHAPE[:3])[:3]
    expected = compute_attention(*qkv, pack_groups([(21, 37)], 16, token_count)[0])
    # The same prompt and sample, after another group and with another sample between them.
    indices = np.r_[10:31, 50:87]
    batched_qkv = [100 * x for x in make_attention_inputs(token_count, *SHAPE[:3], seed=1)[:3]]
    for target, source in zip(batched_qkv, qkv, strict=True):
        target[indices] = source[:58]
    passes, _ = pack_groups([(3, 7), (21, 19, 37, 60)], 16, token_count)
    actual = jax.device_get(compute_attention(*batched_qkv, passes))
    assert to_bytes([x[indices] for x in actual]) == to_bytes([x[:58] for x in expected])


@long
def test_attention_check_passes_with_blocks_of_512_keys():
    options = {"has_small_blocks": False, "tiles_per_batch": 2, "fixed_block_q": 32}
    attention = build_interpreted_tpu_backend("bfloat16", **options).attention
    assert check_batch_invariance(attention.list_check_cases(SHAPE._replace(group_size=1))) is None


@pytest.mark.parametrize(
    ("block_size", "slots"),
    [
        # Runs that cross blocks, single slots, a block that is revisited, and padding.
        (16, np.r_[37:60, PADDING_INDEX, 3, 255, 5, 60:70, 256:258, 100, PADDING_INDEX]),
        (128, np.r_[250:256, 7:140, PADDING_INDEX]),
        (16, np.full(8, PADDING_INDEX)),
    ],
    ids=["decode blocks", "pages", "only padding"],
)
def test_cache_write_changes_only_its_slots(block_size, slots):
    rng = np.random.default_rng(0)
    cache = rng.normal(size=(2, 3, 2, 256, 8)).astype(jnp.bfloat16)
    kv = rng.normal(size=(2, len(slots), 2, 8)).astype(jnp.bfloat16)
    write = functools.partial(write_slot_runs, block_size=block_size, interpret=True)
    with pltpu.force_tpu_interpret_mode():
        actual = run_compiled(write, KVCache(*cache), 1, slots.astype(np.int32), [*kv])
    cache[:, 1][:, :, slots[slots < 256]] = kv[:, slots < 256].swapaxes(1, 2)
    assert to_bytes([*actual]) == to_bytes([*cache])


@pytest.mark.parametrize("shape", [(3, 40, 72), (530, 1300, 1100)], ids=str)
def test_matmul_matches_numpy_at_tpu_block_sizes(shape):
    # Sums of small integers are exact in any order.
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-8, 8, (n, shape[2])).astype(np.float32) for n in shape[:2])
    matmul = build_interpreted_tpu_backend("bfloat16", has_small_blocks=False).matmul
    np.testing.assert_array_equal(run_compiled(matmul.compute_matmul, x, weight), x @ weight.T)


def test_matmul_reads_stacked_weight_in_place_and_writes_bf16():
    matmul = get_backend("pallas", "bfloat16", "tpu").matmul

    def apply_layer(x, stack, index):
        return matmul.compute_activation(x, matmul.prepare_weight(stack, index, len(x)))

    x, stack = jnp.zeros((8, 1100)), jnp.zeros((3, 40, 1100), jnp.bfloat16)
    jaxpr = jax.make_jaxpr(apply_layer)(x, stack, 1).jaxpr
    [call] = (equation for equation in jaxpr.eqns if equation.primitive.name == "pallas_call")
    assert call.invars[-1] is jaxpr.invars[1]
    assert call.outvars[0].aval.dtype == jnp.bfloat16


@pytest.mark.parametrize("output_itemsize", [2, 4])
@pytest.mark.parametrize("token_count", [4096, 6144, 16384])
def test_matmul_blocks_reach_560_flops_per_operand_byte(token_count, output_itemsize):
    for weight_shape in [(4096, 1024), (896, 4864), (1536, 8960), (3584, 18944), (151936, 4096)]:
        block_k = get_block_k(weight_shape[1])
        m, n = select_block_shape(token_count, weight_shape[0], block_k, 2, output_itemsize)
        assert m * n / (m + n) >= 560, weight_shape


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_matmul_is_batch_invariant(dtype):
    matmul = build_interpreted_tpu_backend(dtype).matmul
    shapes = ((1, 130), (7, 128), (70, 300))
    assert check_batch_invariance([MatmulCase(matmul, 1152, shapes, is_rounded=True)]) is None


class ReversesContractionInSmallTiles(TpuMatmul):
    def compute_grouped_matmul(self, x, weights, tiles, is_backward=False):
        if tiles.get_tile_size(x) == 32 and not is_backward:
            x, weights = x[:, ::-1], weights._replace(stack=weights.stack[..., ::-1])
        return super().compute_grouped_matmul(x, weights, tiles, is_backward)


@pytest.mark.parametrize(
    ("matmul_type", "dtype", "error"),
    [
        (TpuMatmul, "bfloat16", None),
        pytest.param(
            ReversesContractionInSmallTiles,
            "float32",
            "the grouped matmul is bitwise different at tile sizes (32, 64)",
            marks=slow,
        ),
    ],
)
def test_grouped_matmul_check_passes_only_with_fixed_order(matmul_type, dtype, error):
    matmul = matmul_type(**vars(build_interpreted_tpu_backend(dtype).matmul))
    assert check_batch_invariance([GroupedMatmulCase(matmul, (136, 1100), (32, 64))]) == error


@pytest.mark.parametrize("expert_ids", [[0, 0, 2, 3], [3, 3, 3, 3]], ids=["routed", "no tokens"])
def test_grouped_matmul_matches_numpy_with_simulated_tpu_memory(expert_ids):
    rng, expert_ids = np.random.default_rng(0), np.int32(expert_ids)
    shapes = (4, 16, 128), (4, 16, 256), (2, 3, 256, 128)
    x, output_grad, stack = (rng.integers(-4, 4, shape).astype(np.float32) for shape in shapes)
    x[expert_ids == 3] = np.nan  # Unused tiles are undefined.
    tiles = ExpertTiles(expert_ids, np.searchsorted(expert_ids, range(4)).astype(np.int32))
    matmul = build_interpreted_tpu_backend("bfloat16", has_small_blocks=False).matmul

    def run_experts(x, output_grad, weights, tiles):
        gradient = matmul.add_grouped_weight_gradient(weights, output_grad, x, tiles)
        return matmul.compute_grouped_matmul(x, weights, tiles).reshape(4, 16, -1), gradient

    inputs = x.reshape(64, -1), output_grad.reshape(64, -1), StackedWeight(stack, 1), tiles
    with pltpu.force_tpu_interpret_mode():
        output, gradient = run_compiled(run_experts, *inputs)
    expected_gradient = stack.copy()
    for tile, expert in enumerate(expert_ids[expert_ids < 3]):
        product = (x[tile] @ stack[1, expert].T).astype(jnp.bfloat16)
        np.testing.assert_array_equal(output[tile], product.astype(np.float32))
        expected_gradient[1, expert] += output_grad[tile].T @ x[tile]
    np.testing.assert_array_equal(gradient, expected_gradient)


class OneUlpOffWithAddend(TpuTokenwise):
    def compute_rms_norm(self, epsilon, x, addend, scale):
        normed, total = super().compute_rms_norm(epsilon, x, addend, scale)
        return normed, total if addend is None else jnp.nextafter(total, jnp.inf)


@pytest.mark.parametrize(
    ("tokenwise_type", "dtype", "has_qk_norm", "error"),
    [
        (TpuTokenwise, "bfloat16", True, None),
        pytest.param(TpuTokenwise, "float32", False, None, marks=long),
        pytest.param(
            OneUlpOffWithAddend,
            "bfloat16",
            False,
            "the residual sum is bitwise different in inference and in training",
            marks=slow,
        ),
    ],
)
def test_fused_layer_check_passes_only_with_equal_bits(tokenwise_type, dtype, has_qk_norm, error):
    backend = build_interpreted_tpu_backend(dtype)
    backend = dataclasses.replace(backend, tokenwise=tokenwise_type(**vars(backend.tokenwise)))
    case = FusedLayerCase(backend, 160, 24, SHAPE[:3], has_qk_norm)
    assert check_batch_invariance([case]) == error


@slow
def test_tokenwise_values_and_gradients_match_xla_over_several_blocks():
    def compute_loss(tokenwise, x, addend, scale, head_scales, angles):
        normed, total = tokenwise.compute_rms_norm(1e-6, x, addend, scale)
        qkv = tokenwise.compute_swiglu(normed + total).reshape(len(x), 4, 8)
        heads = tokenwise.compute_rope(1, 1e-6, RopeInputs(qkv, *angles, tuple(head_scales)))
        return jnp.sin(jnp.concatenate(heads, 1)).sum()

    rng = np.random.default_rng(0)
    shapes = (130, 64), (130, 64), 64, (2, 8), (2, 130, 1, 4)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    differentiate = jax.value_and_grad(compute_loss, (1, 2, 3, 4))
    actual, expected = (
        jax.tree.leaves(run_compiled(functools.partial(differentiate, tokenwise), *inputs))
        for tokenwise in (build_interpreted_tpu_backend("float32").tokenwise, TokenwiseBackend())
    )
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, atol=1e-4 * np.abs(reference).max())


class OneUlpOffInDecode(TpuAttention):
    def _run_forward_blocks(self, batch, *arguments):
        state = super()._run_forward_blocks(batch, *arguments)
        if batch.tiles.tile_size > 1:
            return state
        return state._replace(accumulator=jnp.nextafter(state.accumulator, jnp.inf))


class MasksLastKey(TpuAttention):
    def _run_forward_blocks(self, batch, *arguments):
        batch = copy.copy(batch)
        batch.kv_lengths -= 1
        return super()._run_forward_blocks(batch, *arguments)


class OmitsPrefixFromGradients(TpuAttention):
    def build_metadata(self, passes, token_count):
        return super().build_metadata(passes[1:], token_count)._replace(passes=passes)


@pytest.mark.parametrize(
    ("attention_type", "reason"),
    [
        (OneUlpOffInDecode, "bitwise different in decode and in training"),
        pytest.param(MasksLastKey, "output is not close", marks=long),
        pytest.param(OmitsPrefixFromGradients, "query gradient is not close", marks=long),
    ],
)
def test_backend_selection_rejects_faulty_attention(attention_type, reason, caplog):
    correct = build_interpreted_tpu_backend("float32")
    faulty = Backend("faulty", correct.matmul, attention_type(**vars(correct.attention)))
    portable = get_backend("portable", "float32", "tpu")

    def list_cases(backend):
        return backend.attention.list_check_cases(SHAPE) if backend is faulty else []

    assert select_backend([faulty, portable], list_cases) is portable
    assert reason in caplog.text


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a device without Mosaic")
def test_invariance_check_rejects_kernels_on_other_devices():
    backend = get_backend("pallas", "float32", "tpu")
    cases = [MatmulCase(backend.matmul, 64, ((8, 64),)), *backend.attention.list_check_cases(SHAPE)]
    for case in cases:
        assert "does not run on this device" in check_batch_invariance([case])


@pytest.mark.parametrize(
    ("dtype", "settings", "step_count"),
    [
        pytest.param(
            "bfloat16",
            {"rollout.prompts": 3, "optim.micro_batch_tokens": 192},
            1,
            marks=slow,
        ),
        pytest.param(
            "bfloat16", {"mesh.fsdp": 2, "mesh.tensor": 2, "algo.kl_coef": 0.1}, 2, marks=long
        ),
        pytest.param("float32", {}, 2, marks=long),
    ],
    ids=["bfloat16", "mesh and KL", "float32"],
)
def test_update_is_exact_with_pallas_backend(dtype, settings, step_count, monkeypatch):
    # The startup check repeats the tests above, so only the long cases run it.
    inject_backends(monkeypatch, build_interpreted_tpu_backend(dtype), is_checked=step_count > 1)
    trainer = make_trainer(settings | {"model.dtype": dtype, "rollout.max_new_tokens": 20})
    assert trainer.plan.spec.backend.name == "pallas"
    for _ in range(step_count):
        assert_exact_update(trainer, trainer.rollout())
