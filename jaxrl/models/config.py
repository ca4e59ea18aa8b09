"""The family-independent description of a model's architecture."""

import dataclasses
import math

from jaxrl.layers.attention import AttentionSpec
from jaxrl.layers.mlp import MLPSpec
from jaxrl.layers.moe import MoESpec
from jaxrl.layers.norms import NormSpec
from jaxrl.layers.rope import RopeSpec


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    feed_forward: MLPSpec | MoESpec
    norm: NormSpec

    def count_activations(self, hidden_size: int, shard_count: int) -> float:
        parts = (self.mixer, self.feed_forward)
        return sum(part.count_activations(hidden_size, shard_count) for part in parts)


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    patch_shape: tuple[int, ...]  # channels, frames, height and width
    merge_size: int  # An image token is a square of patches with this side.
    position_grid_size: int  # the side of the table of learned positions
    deepstack_layers: tuple[int, ...]  # Their outputs are added to the decoder's first layers.
    image_token_id: int
    rope: RopeSpec  # for each of height and width

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.head_count

    @property
    def patch_size(self) -> int:
        """The number of values in a patch."""
        return math.prod(self.patch_shape)

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    def get_local_head_count(self, shard_count: int) -> int:
        return self.head_count if self.head_count % shard_count else self.head_count // shard_count


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    model_type: str  # the key of its `ModelFamily`
    layer_count: int
    # Layer i has `layer_pattern[i % len(layer_pattern)]`. It is at most `layer_count` long.
    layer_pattern: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    final_norm: NormSpec
    tie_word_embeddings: bool
    vision: VisionConfig | None = None

    def list_stacks(self) -> list[tuple[LayerSpec, range]]:
        """Returns each entry of `layer_pattern`, with the indices of the layers that have it."""
        return [
            (spec, range(position, self.layer_count, len(self.layer_pattern)))
            for position, spec in enumerate(self.layer_pattern)
        ]
