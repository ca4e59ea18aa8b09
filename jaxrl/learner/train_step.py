"""The forward and backward pass over one micro-batch. It runs under `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.base import Backend
from jaxrl.layers.params import Component, FlatParams, replace_params
from jaxrl.learner.packing import PackedBatch, Targets
from jaxrl.models.decoder import Decoder
from jaxrl.objectives.base import LossInputs, LossOutputs, Objective
from jaxrl.ops.arithmetic import ceil_div, gather_unique, pad_to_multiple
from jaxrl.ops.logits import SamplingParams, build_repetition_mask, process_logits


@dataclasses.dataclass(frozen=True)
class LearnerShapes:
    """The compiled sizes of one replica's training pass."""

    token_buckets: tuple[int, ...]  # micro-batch sizes, ascending
    logits_chunk_size: int  # tokens whose logits are in memory at once
    saves_matmuls: bool  # for the backward pass, instead of recomputing them

    @property
    def max_tokens(self) -> int:
        return self.token_buckets[-1]


class ModelWithImageEmbeddings(NamedTuple):
    model: Decoder
    image_embeddings: Any  # of a micro-batch, from this model's vision encoder


class TokenStats(NamedTuple):
    """The first fields of `LossInputs`, which are differentiable."""

    logprobs: Array
    unfiltered_logprobs: Array
    entropy: Array


class TokenOutputs(NamedTuple):
    logprobs: Any
    weighted_losses: Any
    metrics: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TrainStep:
    backend: Backend
    sampling: SamplingParams
    objective: Objective
    shapes: LearnerShapes

    @property
    def unfiltered(self) -> TrainStep:
        return dataclasses.replace(self, sampling=self.sampling.unfiltered)

    def compute_logprobs(self, policy: ModelWithImageEmbeddings, batch: PackedBatch) -> Array:
        """Returns the log-prob of each target, computed from the tokens alone."""
        hidden_states, head, _ = self._compute_hidden_states(policy, batch, {})
        head = self.backend.precision.materialize_operand(head)

        def compute_chunk(_: Array, hidden_states: Array, targets: Targets) -> tuple[Array, None]:
            logits = self.backend.matmul.compute_matmul(hidden_states, head)
            return self._compute_token_stats(policy.model, batch, logits, targets).logprobs, None

        return self._map_chunks(compute_chunk, hidden_states, batch.targets)[0]

    def accumulate_gradients(
        self,
        gradient_sums: FlatParams,
        policy: ModelWithImageEmbeddings,
        reference: ModelWithImageEmbeddings | None,
        batch: PackedBatch,
        is_on_policy: Array,
    ) -> tuple[FlatParams, Array | None, TokenOutputs]:
        """Adds the loss's gradient to `gradient_sums`, and returns that of the image embeddings.

        The LM head runs forward and backward one chunk at a time, so the complete logits never
        exist. The layers then run backward once.
        """
        model = policy.model
        reference_logprobs = reference and self.unfiltered.compute_logprobs(reference, batch)
        stacked_sums = {n: gradient_sums[n] for n in model.get_trainable_params(Component.STACKS)}
        unstacked = model.get_trainable_params(Component.EMBEDDING | Component.HEAD)

        def run_decoder(params: FlatParams, sums: FlatParams, image_embeddings: Any) -> Any:
            policy = ModelWithImageEmbeddings(replace_params(model, params), image_embeddings)
            return self._compute_hidden_states(policy, batch, sums)

        (hidden_states, head, _), pullback = jax.vjp(
            run_decoder, unstacked, stacked_sums, policy.image_embeddings
        )
        (hidden_grad, outputs), head_grad = self._differentiate_head(
            model, head, hidden_states, batch, reference_logprobs, is_on_policy
        )
        head_grad = jnp.zeros_like(head) if head_grad is None else head_grad.T
        gradients, stacked_sums, image_grad = pullback((hidden_grad, head_grad, stacked_sums))
        sums = (
            gradient_sums | stacked_sums | {n: gradient_sums[n] + gradients[n] for n in unstacked}
        )
        trains_vision = model.get_trainable_params(Component.VISION)
        return sums, lax.psum(image_grad, "tensor") if trains_vision else None, outputs

    def _differentiate_head(
        self,
        model: Decoder,
        head: Array,
        hidden_states: Array,
        batch: PackedBatch,
        reference_logprobs: Any,
        is_on_policy: Array,
    ) -> tuple[tuple[Array, TokenOutputs], Array | None]:
        """Returns the gradient of `hidden_states`, the outputs, and the gradient of `head.T`."""
        matmul, precision = self.backend.matmul, self.backend.precision
        head = precision.materialize_operand(head)
        trains_head = model.get_trainable_params(Component.EMBEDDING | Component.HEAD)

        compute_stats = functools.partial(self._compute_token_stats, model, batch)

        # A sequence-level loss sees each chunk among the precomputed statistics of all others.
        context = None
        if self.objective.is_sequence_level:
            all_stats, _ = self._map_chunks(
                lambda _, x, targets: (
                    compute_stats(matmul.compute_matmul(x, head), targets),
                    None,
                ),
                hidden_states,
                batch.targets,
            )
            context = self._pad_to_chunks((all_stats, batch.targets, reference_logprobs))

        def compute_chunk_loss(
            local_logits: Array, start: Array, targets: Targets, reference_logprobs: Array | None
        ) -> tuple[Array, TokenOutputs]:
            stats = compute_stats(local_logits, targets)
            inputs: tuple[Any, Any, Any] = (stats, targets, reference_logprobs)
            if context:
                inputs = (_update_chunk(context[0], stats, start), context[1], context[2])
            outputs = self._compute_weighted_loss(*inputs, is_on_policy)
            # The loss is replicated over `tensor`, so each device contributes a fraction.
            loss = outputs.token_losses.sum() / lax.axis_size("tensor")
            losses, metrics = (
                _slice_chunk(outputs, start, len(local_logits)) if context else outputs
            )
            return loss, TokenOutputs(stats.logprobs, losses, metrics | {"entropy": stats.entropy})

        def differentiate_chunk(start: Array, hidden_states: Array, *constants: Any) -> Any:
            logits_grad, outputs = jax.grad(compute_chunk_loss, has_aux=True)(
                matmul.compute_matmul(hidden_states, head), start, *constants
            )
            logits_grad = precision.materialize_operand(logits_grad)
            hidden_grad = precision.compute_fast_matmul(logits_grad, head, is_transposed=True)
            # Summing it transposed avoids transposing `logits_grad` in each chunk.
            head_grad = precision.compute_weight_gradient(hidden_states, logits_grad)
            return (hidden_grad, outputs), head_grad if trains_head else None

        return self._map_chunks(
            differentiate_chunk, hidden_states, batch.targets, reference_logprobs
        )

    def _compute_hidden_states(
        self, policy: ModelWithImageEmbeddings, batch: PackedBatch, gradient_sums: FlatParams
    ) -> tuple[Array, Array, FlatParams]:
        """Returns the hidden state that predicts each target, the LM head and `gradient_sums`."""
        model, targets = policy.model, batch.targets
        hidden_states, _, gradient_sums = model(
            *(self.backend, batch.tokens, policy.image_embeddings),
            gradient_sums=gradient_sums,
            saves_matmuls=self.shapes.saves_matmuls,
        )
        indices = jnp.where(targets.loss_mask, targets.logit_index, len(hidden_states))
        return gather_unique(hidden_states, indices), model.gather_head(self.backend), gradient_sums

    def _compute_token_stats(
        self, model: Decoder, batch: PackedBatch, logits: Array, targets: Targets
    ) -> TokenStats:
        """XLA removes the statistics that a caller does not use."""
        mask, shard = None, model.vocabulary_shard
        if self.sampling.has_repetition_penalty:
            index, each = (
                jnp.arange(len(batch.tokens.token_ids)),
                Targets(*(x[:, None] for x in targets)),
            )
            is_prefix = (each.prefix_start <= index) & (index < each.prefix_end)
            is_completion = (each.completion_start <= index) & (index <= each.logit_index)
            is_context = is_prefix | is_completion
            mask = build_repetition_mask(batch.tokens.token_ids, is_context, shard)
        distribution = process_logits(
            logits,
            self.sampling,
            repetition_mask=mask,
            forced_token_ids=targets.token_ids,
            shard=shard,
        )
        logprobs = unfiltered_logprobs = distribution.compute_logprobs(targets.token_ids)
        unfiltered = process_logits(logits, self.sampling.unfiltered, shard=shard)
        if self.sampling != self.sampling.unfiltered:
            unfiltered_logprobs = unfiltered.compute_logprobs(targets.token_ids)
        return TokenStats(logprobs, unfiltered_logprobs, unfiltered.compute_entropy())

    def _compute_weighted_loss(
        self, stats: TokenStats, targets: Targets, reference_logprobs: Any, is_on_policy: Array
    ) -> LossOutputs:
        inputs = LossInputs(
            **stats._asdict(),
            sampler_logprobs=targets.sampler_logprobs,
            reference_logprobs=reference_logprobs,
            advantages=targets.advantages,
            sequence_ids=targets.completion_start,
            loss_mask=targets.loss_mask,
            is_on_policy=is_on_policy,
        )
        losses, metrics = self.objective.compute_loss(inputs)
        return LossOutputs(jnp.where(targets.loss_mask, losses * targets.loss_weights, 0), metrics)

    def _pad_to_chunks(self, tree: Any) -> Any:
        chunk_size = self.shapes.logits_chunk_size
        return jax.tree.map(lambda x: pad_to_multiple(x, min(chunk_size, len(x)), 0), tree)

    def _map_chunks(
        self,
        function: Callable[..., tuple[Any, Any]],
        hidden_states: Array,
        targets: Targets,
        *others: Any,
    ) -> tuple[Any, Any]:
        """Calls `function(start, *chunks)` on each chunk of the arguments that has a target.

        It returns a pair: per-target results, which are concatenated, and a term, which is summed.
        """
        target_count = len(hidden_states)
        chunk_size = min(self.shapes.logits_chunk_size, target_count)
        inputs = self._pad_to_chunks((hidden_states, targets, *others))

        def call_function(start: Array | int) -> tuple[Any, Any]:
            return function(start, *_slice_chunk(inputs, start, chunk_size))

        def run_chunk(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            results, term = call_function(start := index * chunk_size)
            return _update_chunk(carry[0], results, start), jax.tree.map(jnp.add, carry[1], term)

        results, term = jax.eval_shape(call_function, 0)
        zeros = (
            jax.tree.map(lambda x: jnp.zeros((len(inputs[0]), *x.shape[1:]), x.dtype), results),
            jax.tree.map(jnp.zeros_like, term),
        )
        chunk_count = ceil_div(targets.loss_mask.sum(), chunk_size)
        results, total = lax.fori_loop(0, chunk_count, run_chunk, zeros)
        return jax.tree.map(lambda x: x[:target_count], results), total


def _slice_chunk[Tree](tree: Tree, start: Array | int, size: int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tree)


def _update_chunk[Tree](tree: Tree, chunk: Tree, start: Array) -> Tree:
    return jax.tree.map(
        lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0), tree, chunk
    )
