"""Accumulates gradients over micro-batches, and applies them if the mismatch gate passes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Traced

from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import get_programs
from jaxrl.episode import count_packed_tokens, group_episodes
from jaxrl.errors import UsageError
from jaxrl.layers.params import flatten_params, replace_params
from jaxrl.learner import mismatch
from jaxrl.learner.batcher import Batcher
from jaxrl.learner.optimizer import GatedOptimizer, OptimizerOptions
from jaxrl.learner.packing import PackedBatch, compute_loss_weights
from jaxrl.learner.programs import TrainPrograms
from jaxrl.learner.train_step import ModelWithImageEmbeddings, TokenOutputs, TrainStep
from jaxrl.models.decoder import Decoder
from jaxrl.models.vision_inputs import PackedPatches
from jaxrl.objectives.base import TrainingExample
from jaxrl.policy import Policy

_SUMMED_METRICS = ("train/skipped", "train/rows")  # over minibatches; the others are averaged


class TrainState(NamedTuple):
    model: Decoder
    optimizer: Any  # the state for the trainable weights, by name


class Learner:
    """Updates `policy.model`. Its own state is abstract until `initialize_state`."""

    def __init__(self, policy: Policy, step: TrainStep, config: Config) -> None:
        self.policy, self._step, self._config = policy, step, config
        self._batcher = Batcher(policy, step.shapes.token_buckets)
        self._programs = get_programs(TrainPrograms, policy.spec, step)
        optim, tolerance = config.optim, config.mismatch.tolerance
        options = OptimizerOptions(
            optim.b1, optim.b2, optim.weight_decay, optim.clip_norm, tolerance
        )
        self._optimizer = get_programs(GatedOptimizer, policy.spec, options)
        self.optimizer_state = self._optimizer.abstract_state
        has_reference = config.algo.kl_coef or step.objective.needs_reference
        self.reference = policy.spec.abstract_reference if has_reference else None
        self.has_partial_update = False  # An update failed after applying some of its minibatches.

    @property
    def state(self) -> TrainState:
        return TrainState(self.policy.model, self.optimizer_state)

    def initialize_state(
        self, load_initial_model: Callable[[], Decoder], load_optimizer: Callable[[Any], Any] | None
    ) -> None:
        """Creates any reference model, and loads or creates the optimizer state."""
        model = self.policy.model
        if self.reference and model.finetune.lora_rank:  # The frozen base needs no copy.
            self.reference = replace_params(self.reference, flatten_params(model))
        elif self.reference:
            self.reference = self._programs.cast_reference(load_initial_model())
        if load_optimizer:
            self.optimizer_state = load_optimizer(self.optimizer_state)
        else:
            self.optimizer_state = self._optimizer.create_state(model.get_trainable_params())

    def trace_programs(self) -> Iterator[Traced]:
        """Yields the passes that a step needs at every size, and then the optimizer step."""
        model, programs, vision = self.policy.model, self._programs, self.policy.vision_runner
        params, image_embeddings = model.get_trainable_params(), vision.get_abstract_buffer()
        policy = ModelWithImageEmbeddings(model, image_embeddings)
        reference = self.reference and ModelWithImageEmbeddings(self.reference, image_embeddings)
        loss_reference = reference if self._step.objective.needs_reference else None
        accumulator = programs.create_accumulator.eval_shape(params)
        models = [model, self.reference] if self.reference else [model]
        yield from vision.trace_programs(models, accumulator.gradients)
        for batch in map(self._batcher.build_empty_batch, self._step.shapes.token_buckets):
            yield programs.accumulate_gradients.trace(
                accumulator, policy, loss_reference, batch, np.True_
            )
            if self._config.mismatch.check_all:
                yield programs.compute_logprobs.trace(policy, batch)
            if reference and not loss_reference:
                yield programs.compute_reference_logprobs.trace(reference, batch)
                if self._step != self._step.unfiltered:
                    yield programs.compute_unfiltered_logprobs.trace(policy, batch)
        state = (params, self.optimizer_state)
        yield self._optimizer.apply_gradients.trace(state, accumulator, np.float32(0))

    def compute_logprobs(self, examples: Sequence[TrainingExample]) -> list[np.ndarray]:
        """Returns the training pass's log-probs of each example's targets."""
        return self._run_forward(self._programs.compute_logprobs, self.policy.model, examples)

    def compute_sequence_kl(self, examples: Sequence[TrainingExample]) -> list[float]:
        """Returns k1 for on-policy `examples`: the summed log-ratio of policy to reference."""
        assert self.reference
        logprobs: list[Any] = [example.sampler_logprobs for example in examples]
        if self._step != self._step.unfiltered:
            program = self._programs.compute_unfiltered_logprobs
            logprobs = self._run_forward(program, self.policy.model, examples)
        program = self._programs.compute_reference_logprobs
        pairs = zip(logprobs, self._run_forward(program, self.reference, examples), strict=True)
        return [float((policy - reference).sum(dtype=float)) for policy, reference in pairs]

    def update_policy(
        self, examples: Sequence[TrainingExample], learning_rate: float
    ) -> dict[str, float]:
        """Takes one optimizer step for each minibatch of groups. The first one is gated."""
        algo, groups = self._config.algo, group_episodes(examples)
        if not groups:
            raise UsageError("There are no episodes to train on.")
        mismatch_metrics = {}
        sampled = [example for example in examples if example.sampler_logprobs is not None]
        if self._config.mismatch.check_all and sampled:
            logprobs = dict(zip(sampled, self.compute_logprobs(sampled), strict=True))
            mismatch_metrics = mismatch.validate_logprobs(logprobs, self._config.mismatch.tolerance)
        minibatches = np.array_split(np.arange(len(groups)), min(algo.minibatches, len(groups)))
        history: list[dict[str, float]] = []
        for indices in minibatches * algo.epochs:
            minibatch = [groups[index] for index in indices]
            metrics, gate_metrics = self._run_minibatch(minibatch, learning_rate, not history)
            history.append(metrics)
            mismatch_metrics, self.has_partial_update = gate_metrics | mismatch_metrics, True
        self.has_partial_update = False
        return {
            **mismatch_metrics,
            **{name: float(np.mean([each[name] for each in history])) for name in history[0]},
            **{name: sum(each[name] for each in history) for name in _SUMMED_METRICS},
            "train/learning_rate": learning_rate,
        }

    def _run_minibatch(
        self, groups: list[list[TrainingExample]], learning_rate: float, is_on_policy: bool
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the training metrics and the mismatch metrics."""
        config, objective, model = self._config, self._step.objective, self.policy.model
        included = [[example for example in group if not example.is_excluded] for group in groups]
        weights = compute_loss_weights(
            [example for group in included for example in group],
            config.algo.average,
            config.rollout.max_new_tokens,
        )
        examples = [example for g in included if objective.has_gradient(g) for example in g]
        if not examples:  # There is no gradient, but one group is still checked.
            examples, weights = groups[0], {}
        reference = self.reference if objective.needs_reference else None
        accumulator = self._programs.create_accumulator(model.get_trainable_params())

        def accumulate_gradients(batch: PackedBatch, patches: list[PackedPatches]) -> TokenOutputs:
            nonlocal accumulator
            models = [each and self._encode_images(each, patches) for each in (model, reference)]
            accumulator, image_grad, outputs = self._programs.accumulate_gradients(
                accumulator, *models, batch, np.bool_(is_on_policy)
            )
            gradients = self.policy.vision_runner.accumulate_gradients(
                accumulator.gradients, model, patches, image_grad
            )
            accumulator = accumulator._replace(gradients=gradients)
            return outputs

        outputs = list(self._batcher.run_program(accumulate_gradients, examples, weights))
        state = (model.get_trainable_params(), self.optimizer_state)
        (params, self.optimizer_state), status = self._optimizer.apply_gradients(
            state, accumulator, np.float32(learning_rate)
        )
        self.policy.model = replace_params(model, params)
        status, loss, stats = jax.device_get((status, accumulator.loss, accumulator.mismatch))
        pairs = zip(examples, outputs, strict=True)
        logprobs = {e: output.logprobs for e, output in pairs if e.sampler_logprobs is not None}
        if not status.is_matched:
            raise mismatch.build_mismatch_error(stats, logprobs, config.mismatch.tolerance)
        metrics = {
            f"train/{name}": float(np.concatenate([each.metrics[name] for each in outputs]).mean())
            for name in outputs[0].metrics
        } | {
            "train/loss": float(loss),
            "train/grad_norm": float(status.grad_norm),
            "train/skipped": int(not status.is_finite),
            "train/rows": count_packed_tokens(examples),
        }
        return metrics, mismatch.compute_mismatch_metrics(
            stats, logprobs
        ) if stats.checked_count else {}

    def _run_forward(
        self, program: Callable[..., Array], model: Decoder, examples: Sequence[TrainingExample]
    ) -> list[np.ndarray]:
        outputs = self._batcher.run_program(
            lambda batch, patches: program(self._encode_images(model, patches), batch), examples, {}
        )
        return list(outputs)

    def _encode_images(
        self, model: Decoder, patches: list[PackedPatches]
    ) -> ModelWithImageEmbeddings:
        return ModelWithImageEmbeddings(
            model, self.policy.vision_runner.encode_images(model, patches)
        )
