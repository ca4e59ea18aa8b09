"""The learner's compiled passes. They hold no state: obtain them through `get_programs`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxrl.distributed.mesh import (
    PER_REPLICA,
    REPLICA_AXES,
    get_gradient_specs,
    get_partition_specs,
    jit_sharded,
)
from jaxrl.layers.params import FlatParams, filter_params, flatten_params, replace_params
from jaxrl.learner.mismatch import MismatchStats
from jaxrl.learner.packing import PackedBatch
from jaxrl.learner.train_step import ModelWithImageEmbeddings, TokenOutputs, TrainStep
from jaxrl.models.decoder import Decoder
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_runner import BUFFER_SPEC


class GradientAccumulator(NamedTuple):
    """The device-side totals of one minibatch."""

    gradients: Any  # with a leading axis over each weight's copies
    loss: Any
    mismatch: Any


class TrainPrograms:
    def __init__(self, spec: ModelSpec, step: TrainStep) -> None:
        self._spec, self._step, mesh = spec, step, spec.mesh
        trainable = spec.abstract_model.get_trainable_params()
        policy, reference = (
            ModelWithImageEmbeddings(get_partition_specs(model), BUFFER_SPEC)
            for model in (spec.abstract_model, spec.abstract_reference)
        )
        accumulator = GradientAccumulator(get_gradient_specs(trainable), P(), P())
        self.compute_logprobs = _jit_logprobs(step, mesh, policy)
        self.compute_unfiltered_logprobs = _jit_logprobs(step.unfiltered, mesh, policy)
        self.compute_reference_logprobs = _jit_logprobs(step.unfiltered, mesh, reference)
        self.cast_reference = jit_sharded(
            self._cast_reference, mesh, (policy.model,), reference.model
        )
        self.create_accumulator = jit_sharded(
            _create_accumulator, mesh, (get_partition_specs(trainable),), accumulator
        )
        models = (policy, reference if step.objective.needs_reference else None)
        self.accumulate_gradients = jit_sharded(
            self._accumulate_gradients,
            mesh,
            in_specs=(accumulator, *models, PER_REPLICA, P()),
            out_specs=(accumulator, BUFFER_SPEC, P()),
            donate_argnums=[0],
        )

    def _cast_reference(self, model: Decoder) -> Decoder:
        matrices = filter_params(model, lambda info: info.is_matmul_operand)
        matrices = jax.tree.map(self._spec.backend.precision.to_storage_dtype, matrices)
        return replace_params(self._spec.abstract_reference, flatten_params(model) | matrices)

    def _accumulate_gradients(
        self,
        accumulator: GradientAccumulator,
        policy: ModelWithImageEmbeddings,
        reference: ModelWithImageEmbeddings | None,
        batch: PackedBatch,
        is_on_policy: Array,
    ) -> tuple[GradientAccumulator, Array | None, TokenOutputs]:
        sums = jax.tree.map(lambda copies: copies[0], accumulator.gradients)
        sums, image_grad, outputs = self._step.accumulate_gradients(
            sums, policy, reference, batch, is_on_policy
        )
        mismatch = MismatchStats.from_logprobs(
            outputs.logprobs,
            batch.targets.sampler_logprobs,
            batch.targets.is_sampled & is_on_policy,
        )
        terms = lax.psum((outputs.weighted_losses.sum(), mismatch), REPLICA_AXES)
        totals = jax.tree.map(jnp.add, (accumulator.loss, accumulator.mismatch), terms)
        accumulator = GradientAccumulator(jax.tree.map(lambda x: x[None], sums), *totals)
        # Every host reads the outputs of all replicas.
        return accumulator, image_grad, lax.all_gather(outputs, REPLICA_AXES)


def _jit_logprobs(step: TrainStep, mesh: Any, model_specs: ModelWithImageEmbeddings) -> Any:
    def compute_logprobs(model: ModelWithImageEmbeddings, batch: PackedBatch) -> Array:
        return lax.all_gather(step.compute_logprobs(model, batch), REPLICA_AXES)

    return jit_sharded(compute_logprobs, mesh, (model_specs, PER_REPLICA), P())


def _create_accumulator(params: FlatParams) -> GradientAccumulator:
    zeros = jax.tree.map(lambda param: jnp.zeros((1, *param.shape)), params)
    mismatch = MismatchStats(jnp.int32(0), jnp.int32(0), jnp.float32(0))
    return GradientAccumulator(zeros, jnp.float32(0), mismatch)
