"""Runs the vision encoder on the mesh, for the sampler and the learner.

The encoder writes to an image embedding buffer on each replica, which the decoder indexes. The two
are therefore compiled separately, and an image can span two prefill calls.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.stages import Traced

from jaxrl.data.image_processor import ImagePreprocessor
from jaxrl.distributed import multihost
from jaxrl.distributed.mesh import (
    PER_REPLICA,
    REPLICA_AXES,
    concatenate_replicas,
    get_gradient_specs,
    get_partition_specs,
    jit_sharded,
    list_local_replicas,
)
from jaxrl.layers.params import Component, FlatParams, flatten_params
from jaxrl.models.decoder import Decoder
from jaxrl.models.inputs import ImagePlacement
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_encoder import VisionEncoder
from jaxrl.models.vision_inputs import PackedPatches, count_padded_patches, pack_patches
from jaxrl.ops.arithmetic import gather_unique, scatter_unique

BUFFER_SPEC = P(None, REPLICA_AXES)  # [1 + DeepStack levels, tokens, hidden]
type ReplicaImages = Sequence[Sequence[ImagePlacement]]  # for each local replica


@dataclasses.dataclass(frozen=True)
class VisionShapes:
    patch_buckets: tuple[int, ...]  # compiled batch sizes, ascending; empty without vision
    buffer_size: int  # image tokens on each replica
    saves_matmuls: bool


class VisionRunner:
    """For a model without vision, there are no batches and the buffer is None."""

    def __init__(self, spec: ModelSpec, shapes: VisionShapes) -> None:
        self.spec, self.shapes = spec, shapes
        self._trainable = spec.abstract_model.get_trainable_params(Component.VISION)
        mesh, sums = spec.mesh, get_gradient_specs(self._trainable)
        inputs = get_partition_specs(spec.abstract_model.visual), PER_REPLICA
        self._create_buffer = jit_sharded(self._create_image_buffer, mesh, (), BUFFER_SPEC)
        self._forward = jit_sharded(
            self._run_vision, mesh, (BUFFER_SPEC, *inputs), BUFFER_SPEC, [0]
        )
        self._backward = jit_sharded(
            self._add_vision_gradient, mesh, (sums, *inputs, BUFFER_SPEC), sums, [0]
        )

    def pack_batches(
        self, preprocessor: ImagePreprocessor | None, images: ReplicaImages
    ) -> list[PackedPatches]:
        """Packs `images` into batches whose number and sizes are equal on all hosts."""
        batches: list[PackedPatches] = []
        if not self.spec.config.vision:
            return batches
        splits = itertools.zip_longest(*map(self._split_images, images), fillvalue=())
        for split in itertools.chain(splits, itertools.repeat(((),) * len(images))):
            if not (patch_count := multihost.all_reduce_max(max(map(self._count_patches, split)))):
                break
            buckets = [size for size in self.shapes.patch_buckets if size >= patch_count]
            batches.append(self.pack_batch(preprocessor, split, min(buckets, default=patch_count)))
        return batches

    def pack_batch(
        self, preprocessor: ImagePreprocessor | None, images: ReplicaImages, patch_count: int
    ) -> PackedPatches:
        config, page_size = self.spec.config.vision, self.spec.backend.page_size
        assert config
        parts = [
            pack_patches(config, preprocessor, each, patch_count, page_size) for each in images
        ]
        return concatenate_replicas(self.spec.mesh, parts)

    def encode_images(
        self, model: Decoder, batches: Sequence[PackedPatches], buffer: Array | None = None
    ) -> Array | None:
        """Writes the embeddings of `batches` to `buffer`, or to a new one, and returns it."""
        if model.visual and buffer is None:
            buffer = self._create_buffer()
        for patches in batches:
            buffer = self._forward(buffer, model.visual, patches)
        return buffer

    def accumulate_gradients(
        self,
        gradient_sums: FlatParams,
        model: Decoder,
        batches: Sequence[PackedPatches],
        buffer_grad: Array | None,
    ) -> FlatParams:
        """Backpropagates `buffer_grad` through the encoder, and adds to `gradient_sums`."""
        sums = {name: gradient_sums[name] for name in self._trainable}
        for patches in batches if sums else ():
            sums = self._backward(sums, model.visual, patches, buffer_grad)
        return gradient_sums | sums

    def get_abstract_buffer(self) -> jax.ShapeDtypeStruct | None:
        return self._create_buffer.eval_shape() if self.spec.config.vision else None

    def trace_programs(self, models: Sequence[Decoder], sums: FlatParams) -> Iterator[Traced]:
        """Yields the forward pass of each of `models` and the backward pass of the first."""
        no_images = [()] * len(list_local_replicas(self.spec.mesh))
        for patch_count in self.shapes.patch_buckets:
            buffer, patches = (
                self.get_abstract_buffer(),
                self.pack_batch(None, no_images, patch_count),
            )
            for model in models:
                yield self._forward.trace(buffer, model.visual, patches)
            if vision_sums := {name: sums[name] for name in self._trainable}:
                yield self._backward.trace(vision_sums, models[0].visual, patches, buffer)

    def _count_patches(self, placements: Sequence[ImagePlacement]) -> int:
        assert self.spec.config.vision
        return count_padded_patches(self.spec.config.vision, (each.image for each in placements))

    def _split_images(self, placements: Sequence[ImagePlacement]) -> Iterator[list[ImagePlacement]]:
        batch: list[ImagePlacement] = []
        for placement in placements:
            if batch and self._count_patches([*batch, placement]) > self.shapes.patch_buckets[-1]:
                yield batch
                batch = []
            batch.append(placement)
        yield batch

    def _create_image_buffer(self) -> Array:
        config = self.spec.config
        assert config.vision
        level_count = 1 + len(config.vision.deepstack_layers)
        return jnp.zeros((level_count, self.shapes.buffer_size, config.hidden_size))

    def _run_vision(self, buffer: Array, encoder: VisionEncoder, patches: PackedPatches) -> Array:
        embeddings = encoder(self.spec.backend, patches, self.shapes.saves_matmuls)
        return scatter_unique(buffer, np.s_[:, patches.buffer_indices], embeddings)

    def _add_vision_gradient(
        self, sums: FlatParams, encoder: VisionEncoder, patches: PackedPatches, buffer_grad: Array
    ) -> FlatParams:
        _, pullback = jax.vjp(
            lambda encoder: encoder(self.spec.backend, patches, self.shapes.saves_matmuls), encoder
        )
        output_grad = gather_unique(buffer_grad, np.s_[:, patches.buffer_indices])
        # The output is replicated over `tensor`, so each device contributes a fraction.
        [gradients] = pullback(output_grad / lax.axis_size("tensor"))
        return jax.tree.map(jnp.add, sums, flatten_params({"visual": gradients}))
