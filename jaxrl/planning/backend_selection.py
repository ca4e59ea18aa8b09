"""Selects a run's backend, by checking batch invariance at the run's own shapes."""

import functools
import logging
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.backends.base import AttentionShape, Backend, CheckCase
from jaxrl.backends.invariance import MatmulCase, TokenwiseCase, check_batch_invariance
from jaxrl.backends.kernel_checks import FusedLayerCase, GroupedMatmulCase
from jaxrl.backends.registry import PORTABLE, detect_platform, list_backends
from jaxrl.errors import UsageError
from jaxrl.layers.params import (
    Component,
    filter_params,
    flatten_params,
    get_param_infos,
    list_fusion_groups,
)
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_inputs import PATCH_TILE_SIZE
from jaxrl.ops import arithmetic
from jaxrl.ops.logits import SamplingParams, process_logits
from jaxrl.planning.shapes import CompiledShapes
from jaxrl.sampler.model_runner import DECODE_PREFIX_TILE_SIZE

log = logging.getLogger(__name__)


def list_candidates(dtype: str, requested: str, previous: str | None) -> list[Backend]:
    """Returns the backends to try, in order, for `model.kernels=requested`.

    `auto` starts at the backend that the run used before, if `previous` exists for `dtype`.
    """
    backends = list_backends(detect_platform(), dtype)
    names = [backend.name for backend in backends]
    if requested == "auto":
        return backends[names.index(previous) if previous in names else 0 :]
    if requested not in names:
        raise UsageError(
            f"model.kernels={requested} is not available on this hardware with "
            f"model.dtype={dtype}. Use one of auto, {', '.join(names)}."
        )
    return [backends[names.index(requested)]]


def select_backend(
    candidates: Sequence[Backend], list_cases: Callable[[Backend], list[CheckCase]]
) -> Backend:
    """Returns the first candidate that passes. The portable one, as the last resort, only warns."""
    for backend in candidates:
        cases = [] if arithmetic.is_plain_arithmetic() else list_cases(backend)
        if not (error := check_batch_invariance(cases)):
            return backend
        log.warning("The %s backend failed the batch-invariance check: %s.", backend.name, error)
    if backend.name != PORTABLE:
        raise UsageError(
            f"model.kernels={backend.name} failed the batch-invariance check: {error}. "
            "Set model.kernels=auto to use the fastest backend that passes."
        )
    return backend


def list_backend_cases(
    spec: ModelSpec, shapes: CompiledShapes, backend: Backend
) -> list[CheckCase]:
    """Returns a check of every matmul and attention call, at every shape that the run uses."""
    cases, shard_count = _list_matmul_cases(spec, shapes, backend), spec.mesh.shape["tensor"]
    slot_buckets = shapes.sampler.slot_buckets
    packed_counts = (shapes.sampler.prefill_tokens, *shapes.learner.token_buckets)
    packed_calls = [(count, backend.page_size) for count in packed_counts]
    causal_calls = [(count, 1) for count in slot_buckets] + packed_calls
    prefix_calls = [(count, DECODE_PREFIX_TILE_SIZE) for count in slot_buckets] + packed_calls
    for layer in spec.config.layer_pattern:
        head_count, kv_head_count = layer.mixer.get_local_head_counts(shard_count)
        heads = (kv_head_count, head_count // kv_head_count, layer.mixer.head_dim)
        cases += backend.attention.list_check_cases(
            AttentionShape(*heads, causal_calls, prefix_calls)
        )
        if backend.tokenwise.uses_pallas:
            size = layer.feed_forward.intermediate_size
            sizes = spec.config.hidden_size, size if size % shard_count else size // shard_count
            cases.append(FusedLayerCase(backend, *sizes, heads, bool(layer.mixer.qk_norm)))
    if vision := spec.config.vision:
        heads = (vision.get_local_head_count(shard_count), 1, vision.head_dim)
        calls = [(count, PATCH_TILE_SIZE) for count in shapes.vision.patch_buckets]
        cases += backend.attention.list_check_cases(AttentionShape(*heads, [], calls))
    return cases


def _list_matmul_cases(
    spec: ModelSpec, shapes: CompiledShapes, backend: Backend
) -> list[CheckCase]:
    model = spec.abstract_model
    params, infos = flatten_params(model), get_param_infos(model)

    def list_token_counts(name: str) -> Sequence[int]:
        component, vision = infos[name].component, spec.config.vision
        if vision and component in Component.VISION:
            divisor = vision.patches_per_token if component is Component.VISION_MERGERS else 1
            return [count // divisor for count in shapes.vision.patch_buckets]
        if component is Component.EXPERTS:
            experts = getattr(model, infos[name].stack.path.rstrip("."))
            loads = map(experts.get_mean_load, shapes.layer_token_counts)
            return [*map(backend.matmul.get_expert_tile_size, loads)]
        return (
            shapes.layer_token_counts if component is Component.LAYERS else shapes.head_token_counts
        )

    groups = list_fusion_groups(model)
    matmuls: list[tuple[list[str], Sequence[int]]] = [
        (names, shapes.layer_token_counts) for names in groups
    ]
    sampler_counts = [*shapes.sampler.slot_buckets, shapes.sampler.prefill_tokens]
    cases: list[CheckCase] = []
    for name in filter_params(model, lambda info: info.is_matmul_operand):
        if infos[name].component is Component.EXPERTS and backend.matmul.uses_pallas:
            tile_sizes = tuple(sorted(set(list_token_counts(name))))
            cases.append(GroupedMatmulCase(backend.matmul, params[name].shape[-2:], tile_sizes))
        elif not (infos[name].fusion_key and backend.matmul.fuses_in_training):
            matmuls.append(([name], list_token_counts(name)))
        elif params[name].dtype == backend.precision.storage_dtype:
            matmuls.append(([name], sampler_counts))  # The sampler fuses only what it copies.

    # A backend with kernels of its own may use another one for a rounded result.
    output_shapes: dict[tuple[int, bool], set[tuple[int, ...]]] = {}
    for names, token_counts in matmuls:
        info, contraction_size = infos[names[0]], params[names[0]].shape[-1]
        is_head = info.component in Component.EMBEDDING | Component.HEAD
        is_rounded = backend.matmul.uses_pallas and not (info.has_epilogue or is_head)
        column_count = sum(params[n].sharding.shard_shape(params[n].shape)[-2] for n in names)
        # Decode pads its tokens.
        multiple, slot_buckets = backend.matmul.token_multiple, shapes.sampler.slot_buckets
        padded_counts = [
            arithmetic.round_up(n, multiple) for n in token_counts if n in slot_buckets
        ]
        output_shapes.setdefault((contraction_size, is_rounded), set()).update(
            (token_count, column_count) for token_count in (*token_counts, *padded_counts)
        )
    return cases + [
        MatmulCase(backend.matmul, size, tuple(sorted(each)), is_rounded=is_rounded)
        for (size, is_rounded), each in output_shapes.items()
    ]


def list_tokenwise_cases(
    spec: ModelSpec, shapes: CompiledShapes, sampling: SamplingParams
) -> list[CheckCase]:
    """Returns checks of the operations that all backends share. Only `jaxrl.check` runs them."""

    def compute_logprobs(logits: Array) -> Array:
        distribution = process_logits(logits, sampling, repetition_mask=logits > 1)
        return distribution.compute_logprobs(logits.argmax(-1))

    def apply_rope(x: Array) -> Array:
        x, angles = jnp.split(x, 2, -1)
        return arithmetic.apply_rope(x, *jnp.split(angles, 2, -1))

    config = spec.config
    layer_case = functools.partial(TokenwiseCase, token_counts=shapes.layer_token_counts)
    cases: list[CheckCase] = [
        layer_case("RMSNorm", lambda x: arithmetic.apply_rms_norm(x, x, 1e-6), config.hidden_size),
        TokenwiseCase("log-softmax", compute_logprobs, config.vocab_size, shapes.head_token_counts),
    ]
    for layer in config.layer_pattern:
        cases.append(layer_case("RoPE", apply_rope, 2 * layer.mixer.head_dim))
        cases.append(layer_case("SiLU", jax.nn.silu, layer.feed_forward.intermediate_size))
    if vision := config.vision:
        patch_case = functools.partial(TokenwiseCase, token_counts=shapes.vision.patch_buckets)
        size = vision.hidden_size
        cases += [
            patch_case("LayerNorm", lambda x: arithmetic.apply_layer_norm(x, x, x, 1e-6), size),
            patch_case("tanh GELU", arithmetic.apply_gelu_tanh, vision.intermediate_size),
            patch_case("GELU", arithmetic.apply_gelu, size),
        ]
    return cases
