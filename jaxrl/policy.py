"""The weights that the sampler and the learner share."""

import dataclasses

from jaxrl.data.image_processor import ImagePreprocessor
from jaxrl.models.decoder import Decoder
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_inputs import PackedPatches
from jaxrl.models.vision_runner import ReplicaImages, VisionRunner


@dataclasses.dataclass(eq=False)
class Policy:
    spec: ModelSpec  # the architecture, the mesh and the backend
    model: Decoder  # the master weights, or `spec.abstract_model` to trace programs without them
    vision_runner: VisionRunner
    image_preprocessor: ImagePreprocessor | None

    def pack_images(self, images: ReplicaImages) -> list[PackedPatches]:
        return self.vision_runner.pack_batches(self.image_preprocessor, images)
