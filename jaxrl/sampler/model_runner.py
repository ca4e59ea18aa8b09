"""The sampler's device programs: weight preparation, prefill, and multi-step decode."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxrl.distributed.collectives import all_gather_inputs
from jaxrl.distributed.mesh import (
    PER_DEVICE,
    PER_REPLICA,
    REPLICA_AXES,
    get_partition_specs,
    jit_sharded,
)
from jaxrl.layers.params import (
    Component,
    FlatParams,
    filter_params,
    flatten_params,
    fuse_matrices,
    list_fusion_groups,
    replace_params,
)
from jaxrl.models.decoder import Caches, Decoder
from jaxrl.models.inputs import PADDING_INDEX, PackedTokens
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_runner import BUFFER_SPEC
from jaxrl.ops.attention_metadata import QueryTiles
from jaxrl.ops.logits import SamplingParams, build_repetition_mask, process_logits

MAX_DECODE_STEPS_PER_CALL = 64
MIN_DECODE_STEPS_PER_REFILL = 8  # It amortizes the host sync and the prefill of a refill.
DECODE_PREFIX_TILE_SIZE = 8  # samples of a group that read their shared prefix together


@dataclasses.dataclass(frozen=True)
class SamplerShapes:
    """The compiled sizes of one replica's sampler."""

    slot_buckets: tuple[int, ...]  # decode batch sizes, ascending
    prefill_tokens: int
    page_count: int
    max_length: int  # of an episode, including its prompt

    @property
    def max_slots(self) -> int:
        return self.slot_buckets[-1]


class DecodeBatch(NamedTuple):
    """The state of the running sequences. Between calls, only the KV cache stays on the device."""

    token_ids: Any  # [slots] the last token, whose keys and values are not cached yet
    positions: Any  # [slots] its index in the episode
    rope_deltas: Any  # [slots] its position minus its M-RoPE position
    remaining_tokens: Any  # [slots] 0 in an idle slot
    prefix_lengths: Any  # [slots]
    block_tables: Any  # [slots, pages] of the completion
    prefix_tiles: QueryTiles
    rng_key_data: Any  # [slots, n] the integers from which an episode's key is derived
    token_history: Any  # [slots, max_length] for the repetition penalty, or else [slots, 0]


class DecodeOptions(NamedTuple):
    """How to sample, and when to return to the host. Each field has one value per replica."""

    inverse_temperature: Any
    is_greedy: Any
    max_steps: Any  # at most MAX_DECODE_STEPS_PER_CALL, and equal on all replicas
    refill_threshold: Any  # Return when any replica has at most this many running sequences.
    shrink_threshold: Any  # Return when all replicas have at most this many.


class DecodeOutput(NamedTuple):
    token_ids: Any  # [slots, MAX_DECODE_STEPS_PER_CALL]
    logprobs: Any  # [slots, MAX_DECODE_STEPS_PER_CALL]
    token_counts: Any  # [slots]


class ModelRunner:
    """Holds compiled programs and no state. Obtain it through `get_programs`."""

    def __init__(
        self,
        spec: ModelSpec,
        sampling: SamplingParams,
        stop_ids: tuple[int, ...],
        shapes: SamplerShapes,
    ) -> None:
        self.spec, self.sampling, self.stop_ids, self.shapes = spec, sampling, stop_ids, shapes
        model, mesh = spec.abstract_model, spec.mesh
        # The vision encoder runs once per image, so it reads the master weights.
        matrices = filter_params(
            model, lambda info: info.is_matmul_operand and info.component not in Component.VISION
        )
        self._copied = {
            name: param
            for name, param in matrices.items()
            if param.dtype != spec.backend.precision.storage_dtype
            or param.sharding.shard_shape(param.shape)[-1] < param.shape[-1]
        }
        self._fused = [g for g in list_fusion_groups(model) if self._copied.keys() >= set(g)]
        master_specs = get_partition_specs(self._copied)
        copy_specs: FlatParams = {name: P(*each[:-1], None) for name, each in master_specs.items()}
        copy_specs |= {name: None for _, *others in self._fused for name in others}
        inputs = (replace_params(get_partition_specs(model), copy_specs), PER_DEVICE, PER_REPLICA)
        self._prepare = jit_sharded(
            self._copy_weights, mesh, (master_specs,), (copy_specs, PER_DEVICE)
        )
        self.prefill = jit_sharded(self._run_prefill, mesh, (*inputs, BUFFER_SPEC), PER_DEVICE, [1])
        self.decode = jit_sharded(
            self._run_decode, mesh, (*inputs, PER_REPLICA), (PER_DEVICE, PER_REPLICA), [1]
        )

    def prepare_model(self, model: Decoder) -> tuple[Decoder, Caches]:
        """Returns `model` cast, gathered and fused for inference, and empty KV caches."""
        params = flatten_params(model)
        is_abstract = any(isinstance(param, jax.ShapeDtypeStruct) for param in params.values())
        prepare = self._prepare.eval_shape if is_abstract else self._prepare
        copies, caches = prepare({name: params[name] for name in self._copied})
        return replace_params(model, copies), caches

    def _copy_weights(self, master: FlatParams) -> tuple[FlatParams, Caches]:
        backend, copies = self.spec.backend, dict[str, Any]()
        for name, weight in master.items():
            weight = backend.precision.to_storage_dtype(
                backend.precision.from_storage_dtype(weight)
            )
            copies[name] = all_gather_inputs(weight, self._copied[name].shape[-1])
        copies |= fuse_matrices(copies, self._fused)
        slot_count = self.shapes.page_count * backend.page_size
        return copies, self.spec.abstract_model.create_caches(backend, slot_count)

    def _run_prefill(
        self, model: Decoder, caches: Caches, tokens: PackedTokens, image_embeddings: Array | None
    ) -> Caches | None:
        return model(self.spec.backend, tokens, image_embeddings, caches).caches

    def _run_decode(
        self, model: Decoder, caches: Caches, batch: DecodeBatch, options: DecodeOptions
    ) -> tuple[Caches, DecodeOutput]:
        backend, options = self.spec.backend, DecodeOptions(*(field[0] for field in options))
        rng_keys = jax.vmap(_derive_episode_key)(batch.rng_key_data)

        def run_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, step, caches, batch, output = carry
            hidden_states, caches, _ = model(backend, self._pack_tokens(batch), caches=caches)
            logits = backend.matmul.compute_matmul(hidden_states, model.gather_head(backend))
            logits = logits[: len(batch.token_ids)]
            token_ids, logprobs = self._sample_tokens(logits, batch, rng_keys, options)
            output = DecodeOutput(
                output.token_ids.at[:, step].set(token_ids),
                output.logprobs.at[:, step].set(logprobs),
                output.token_counts + (batch.remaining_tokens > 0),
            )
            batch = self._append_tokens(batch, token_ids)
            return _should_continue(batch, options, step + 1), step + 1, caches, batch, output

        shape = (len(batch.token_ids), MAX_DECODE_STEPS_PER_CALL)
        output = DecodeOutput(
            jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape[0], jnp.int32)
        )
        carry = (True, 0, caches, batch, output)
        _, _, caches, _, output = lax.while_loop(lambda carry: carry[0], run_step, carry)
        return caches, output

    def _pack_tokens(self, batch: DecodeBatch) -> PackedTokens:
        slots, is_running = np.arange(len(batch.token_ids)), batch.remaining_tokens > 0
        index = batch.positions - batch.prefix_lengths
        page, offset = divmod(index, self.spec.backend.page_size)
        slot_mapping = jnp.where(
            is_running, batch.block_tables[slots, page] + offset, PADDING_INDEX
        )
        lengths = is_running.astype(jnp.int32)
        tiles = QueryTiles(
            slots, lengths, index + 1, batch.block_tables, tile_size=1, is_causal=True
        )
        positions = jnp.repeat((batch.positions - batch.rope_deltas)[:, None], 3, 1)
        padding = (0, -len(slots) % self.spec.backend.matmul.token_multiple)
        return PackedTokens(
            jnp.pad(batch.token_ids, padding),
            jnp.pad(positions, (padding, (0, 0))),
            jnp.pad(slot_mapping, padding, constant_values=PADDING_INDEX),
            (batch.prefix_tiles, tiles),
        )

    def _sample_tokens(
        self, logits: Array, batch: DecodeBatch, rng_keys: Array, options: DecodeOptions
    ) -> tuple[Array, Array]:
        mask, shard = None, self.spec.abstract_model.vocabulary_shard
        if self.sampling.has_repetition_penalty:
            is_context = jnp.arange(batch.token_history.shape[1]) <= batch.positions[:, None]
            mask = build_repetition_mask(batch.token_history, is_context, shard)
        distribution = process_logits(
            logits, self.sampling, options.inverse_temperature, mask, shard=shard
        )
        token_keys = jax.vmap(jax.random.fold_in)(rng_keys, batch.positions)
        token_ids = distribution.sample_tokens(token_keys, options.is_greedy)
        return token_ids, distribution.compute_logprobs(token_ids)

    def _append_tokens(self, batch: DecodeBatch, token_ids: Array) -> DecodeBatch:
        is_running = batch.remaining_tokens > 0
        positions, history = batch.positions + is_running, batch.token_history
        is_stopped = jnp.isin(token_ids, jnp.asarray(self.stop_ids, jnp.int32))
        if self.sampling.has_repetition_penalty:
            history = history.at[jnp.arange(len(token_ids)), positions].set(token_ids)
        return batch._replace(
            token_ids=token_ids,
            positions=positions,
            remaining_tokens=jnp.where(is_running & ~is_stopped, batch.remaining_tokens - 1, 0),
            token_history=history,
        )


def _derive_episode_key(key_data: Array) -> Array:
    key = jax.random.key(0, impl="threefry2x32")
    for value in key_data:
        key = jax.random.fold_in(key, value)
    return key


def _should_continue(batch: DecodeBatch, options: DecodeOptions, step_count: Array) -> Array:
    """All replicas agree on the result, so that they run the same number of steps."""
    running_count = (batch.remaining_tokens > 0).sum()
    can_refill = (running_count <= options.refill_threshold) & (
        step_count >= MIN_DECODE_STEPS_PER_REFILL
    )
    votes = jnp.stack([can_refill, running_count > options.shrink_threshold]).astype(jnp.int32)
    any_can_refill, any_is_busy = lax.psum(votes, REPLICA_AXES) > 0
    return (step_count < options.max_steps) & any_is_busy & ~any_can_refill
