"""Everything that determines how a model's programs are traced."""

import dataclasses
import functools
from typing import Any

from jaxrl.backends.base import Backend
from jaxrl.config.schema import PolicyConfig
from jaxrl.layers.params import FinetuneConfig
from jaxrl.models.config import ModelConfig
from jaxrl.models.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Hashable, so that it can be part of the key of `get_programs`."""

    config: ModelConfig
    finetune: FinetuneConfig
    mesh: Any  # a `Mesh`, or an `AbstractMesh` for memory estimates
    backend: Backend

    @classmethod
    def from_config(
        cls, config: ModelConfig, settings: PolicyConfig, mesh: Any, backend: Backend
    ) -> ModelSpec:
        finetune = FinetuneConfig.from_config(settings, backend.precision.storage_dtype)
        return cls(config, finetune, mesh, backend)

    @functools.cached_property
    def abstract_model(self) -> Decoder:
        return Decoder(self.config, self.mesh, self.finetune)

    @functools.cached_property
    def abstract_reference(self) -> Decoder:
        """The model without adapters, with its matrices in the storage dtype."""
        # The vision programs take either model, so both encoders need equal parameter metadata.
        trains_vision, dtype = self.finetune.trains_vision, self.backend.precision.storage_dtype
        finetune = FinetuneConfig(trains_vision=trains_vision, matrix_dtype=dtype)
        return Decoder(self.config, self.mesh, finetune)
