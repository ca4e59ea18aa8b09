"""Runs a device program over training examples, one micro-batch at a time."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxrl.distributed.mesh import concatenate_replicas, count_replicas, list_local_replicas
from jaxrl.errors import UsageError
from jaxrl.learner.packing import MicroBatch, PackedBatch, pack_examples, split_micro_batches
from jaxrl.models.vision_inputs import PackedPatches
from jaxrl.objectives.base import TrainingExample
from jaxrl.policy import Policy


@dataclasses.dataclass
class Batcher:
    policy: Policy
    token_buckets: tuple[int, ...]

    def run_program(
        self,
        program: Callable[[PackedBatch, list[PackedPatches]], Any],
        examples: Sequence[TrainingExample],
        loss_weights: Mapping[TrainingExample, float],
    ) -> Iterator[Any]:
        """Yields each example's part of the output of `program`, a tree of [replicas, targets].

        Packing and unpacking overlap the device's work. A micro-batch is dispatched only after the
        previous one has finished, because dispatching allocates its memory.
        """
        spec, buckets = self.policy.spec, self.token_buckets
        max_length = max((len(example.tokens) - 1 for example in examples), default=0)
        if max_length > buckets[-1]:  # Only user-built examples can exceed the planned length.
            buckets += (2 ** math.ceil(math.log2(max_length)),)
        batches = split_micro_batches(
            examples, buckets, count_replicas(spec.mesh), spec.backend.page_size
        )
        previous_batch, output = MicroBatch(0, []), None
        for batch in batches:
            inputs = self._pack_inputs(batch, loss_weights)
            previous_output = jax.block_until_ready(output)
            output = program(*inputs)
            yield from _unpack_outputs(previous_batch, previous_output)
            previous_batch = batch
        yield from _unpack_outputs(previous_batch, output)

    def build_empty_batch(self, token_count: int) -> PackedBatch:
        batch = MicroBatch(token_count, [[]] * count_replicas(self.policy.spec.mesh))
        return self._pack_inputs(batch, {})[0]

    def _pack_inputs(
        self, batch: MicroBatch, loss_weights: Mapping[TrainingExample, float]
    ) -> tuple[PackedBatch, list[PackedPatches]]:
        mesh, page_size = self.policy.spec.mesh, self.policy.spec.backend.page_size
        parts = [
            pack_examples(batch.examples_by_replica[i], loss_weights, batch.token_count, page_size)
            for i in list_local_replicas(mesh)
        ]
        packed, images = zip(*parts, strict=True)
        image_tokens = max(sum(each.image.token_count for each in replica) for replica in images)
        if image_tokens > (buffer_size := self.policy.vision_runner.shapes.buffer_size):
            raise UsageError(
                f"A micro-batch has {image_tokens} image tokens, but the embedding buffer holds "
                f"{buffer_size}. Increase data.max_prompt_tokens."
            )
        return concatenate_replicas(mesh, packed), self.policy.pack_images(images)


def _unpack_outputs(batch: MicroBatch, output: Any) -> Iterator[Any]:
    leaves, structure = jax.tree.flatten(jax.device_get(output))
    for replica, examples in enumerate(batch.examples_by_replica):
        offsets = itertools.accumulate((len(e.target_indices) for e in examples), initial=0)
        for start, end in itertools.pairwise(offsets):
            yield jax.tree.unflatten(
                structure, [leaf[replica, start:end].copy() for leaf in leaves]
            )
