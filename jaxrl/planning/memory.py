"""Estimates one device's peak memory in a rollout and in an update. All sizes are in bytes."""

import dataclasses
import functools
import math

import numpy as np

from jaxrl.backends.devices import Device
from jaxrl.config.schema import Config
from jaxrl.layers.params import Component, ParamInfo, filter_params, flatten_params, get_param_infos
from jaxrl.learner.train_step import LearnerShapes
from jaxrl.models.spec import ModelSpec
from jaxrl.ops.arithmetic import round_up
from jaxrl.sampler.model_runner import SamplerShapes

# The fraction of a device's memory pool that is planned. The rest covers fragmentation and errors
# in the estimates, which have been compared with the compiler's figures for GPUs but not for TPUs.
_PLANNED_FRACTIONS = {"gpu": 0.92, "tpu": 0.8, "cpu": 0.8}


@dataclasses.dataclass(frozen=True)
class MemoryEstimator:
    config: Config
    spec: ModelSpec
    device: Device
    is_training: bool = True  # If not, there is no optimizer state or reference model.

    @property
    def budget_bytes(self) -> float:
        return self.device.memory_bytes * _PLANNED_FRACTIONS[self.device.platform]

    @functools.cached_property
    def state_bytes(self) -> float:
        """The master weights and, in training, Adam's two moments and any reference model."""
        total, trainable = self._count_params(Component.ALL), self._trainable_count
        moment_bytes = 2 * 4 * trainable if self.is_training else 0
        if self.spec.finetune.lora_rank:
            return (total - trainable) * self._itemsize + 4 * trainable + moment_bytes
        has_reference = self.is_training and self.config.algo.kl_coef > 0
        return total * (4 + has_reference * self._itemsize) + moment_bytes

    @property
    def max_patches(self) -> int:
        """The vision encoder's largest batch, which holds the images of any one prompt."""
        vision, token_count = self.spec.config.vision, self.config.data.max_prompt_tokens
        return round_up(token_count, 128) * vision.patches_per_token if vision else 0

    def estimate_cache(self, token_count: float) -> float:
        return (
            token_count
            * self._itemsize
            * sum(
                len(indices) * layer.mixer.count_cache_values(self._tensor_size)
                for layer, indices in self.spec.config.list_stacks()
            )
        )

    def estimate_rollout(self, shapes: SamplerShapes) -> float:
        fsdp_size = self.spec.mesh.shape["fsdp"]
        gathered = fsdp_size * self._count_params(~(Component.VISION | Component.EXPERTS))
        if self.spec.finetune.lora_rank:
            copied = gathered if fsdp_size > 1 else self._trainable_count
        else:
            copied = gathered + self._count_params(Component.EXPERTS)
        prefill = 4 * shapes.prefill_tokens * self._layer_activations
        prefill += self._estimate_image_buffer(shapes.prefill_tokens)
        decode = 4 * 3 * shapes.max_slots * self.spec.config.vocab_size
        weights = self._itemsize * (copied + max(self._head_size, self._layer_size))
        cache = self.estimate_cache(shapes.page_count * self.spec.backend.page_size)
        return self.state_bytes + weights + cache + max(prefill, decode)

    def estimate_update(self, shapes: LearnerShapes) -> float:
        model, token_count = self.spec.config, shapes.max_tokens
        saved = (
            4 * model.hidden_size + shapes.saves_matmuls * self._itemsize * self._layer_activations
        )
        if self.spec.abstract_model.unrolls_gradient_pass(self.spec.backend):
            saved += self._itemsize * model.hidden_size  # the addend of the residual
        layer = 4 * (3 * token_count * self._layer_activations + 2 * self._layer_size)
        logits = min(token_count, shapes.logits_chunk_size) * model.vocab_size
        decoder = token_count * model.layer_count * saved + max(
            layer, 4 * 3 * (logits + self._head_size)
        )
        temporaries = max(decoder, self._estimate_vision_backward(shapes.saves_matmuls))
        buffers = 4 * self._trainable_count + 3 * self._estimate_image_buffer(token_count)
        return self.state_bytes + buffers + temporaries

    def _estimate_image_buffer(self, token_count: int) -> float:
        """The image embeddings of `token_count` tokens and one more prompt."""
        model, size = self.spec.config, token_count + self.config.data.max_prompt_tokens
        level_count = 1 + len(model.vision.deepstack_layers) if model.vision else 0
        return 4 * size * level_count * model.hidden_size

    def _estimate_vision_backward(self, saves_matmuls: bool) -> float:
        if not ((vision := self.spec.config.vision) and self.spec.finetune.trains_vision):
            return 0
        activations = (6 * vision.hidden_size + vision.intermediate_size) / self._tensor_size
        saved = 4 * vision.hidden_size + saves_matmuls * self._itemsize * activations
        patch_bytes = vision.layer_count * saved + 4 * 3 * activations
        return self.max_patches * patch_bytes + 4 * self._count_params(Component.VISION)

    def _count_params(self, components: Component) -> int:
        """Returns the number of weights of `components` on one device."""
        return sum(size for info, size in self._shard_sizes if info.component in components)

    @functools.cached_property
    def _shard_sizes(self) -> list[tuple[ParamInfo, int]]:
        infos = get_param_infos(self.spec.abstract_model)
        params = flatten_params(self.spec.abstract_model).items()
        return [(infos[n], math.prod(p.sharding.shard_shape(p.shape))) for n, p in params]

    @property
    def _trainable_count(self) -> int:
        return sum(size for info, size in self._shard_sizes if info.is_trainable)

    @functools.cached_property
    def _layer_size(self) -> float:
        """The weights of one layer, without experts, after they are gathered over `fsdp`."""
        params = filter_params(self.spec.abstract_model, lambda i: i.component is Component.LAYERS)
        return (
            sum(p.size for p in params.values()) / self.spec.config.layer_count / self._tensor_size
        )

    @property
    def _head_size(self) -> float:
        return self.spec.config.vocab_size * self.spec.config.hidden_size / self._tensor_size

    @property
    def _layer_activations(self) -> float:
        model = self.spec.config
        return max(
            s.count_activations(model.hidden_size, self._tensor_size) for s in model.layer_pattern
        )

    @property
    def _tensor_size(self) -> int:
        return self.spec.mesh.shape["tensor"]

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.config.model.dtype).itemsize
