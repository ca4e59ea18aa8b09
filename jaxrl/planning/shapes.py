"""Plans a run's compiled shapes. They depend on total memory, not free memory, so they repeat."""

import bisect
import dataclasses
import math
from typing import NamedTuple

from jaxrl.distributed.mesh import count_replicas
from jaxrl.learner.train_step import LearnerShapes
from jaxrl.models.vision_runner import VisionShapes
from jaxrl.ops.arithmetic import ceil_div, round_up
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.sampler.model_runner import SamplerShapes

_MAX_CPU_SLOTS = 256
_MAX_ACCELERATOR_SLOTS = 2048
_MIN_CPU_PREFILL_TOKENS = 128
_MIN_CPU_SLOTS = 4  # Idle slots take time on a CPU, so the last few sequences get their own bucket.


class CompiledShapes(NamedTuple):
    sampler: SamplerShapes
    learner: LearnerShapes
    vision: VisionShapes

    @property
    def layer_token_counts(self) -> tuple[int, ...]:
        """Every number of tokens with which a decoder layer runs."""
        sampler, learner, _ = self
        return tuple(
            sorted({*sampler.slot_buckets, sampler.prefill_tokens, *learner.token_buckets})
        )

    @property
    def head_token_counts(self) -> tuple[int, ...]:
        """Every number of tokens with which the LM head runs."""
        sampler, learner, _ = self
        chunk_sizes = (min(learner.logits_chunk_size, count) for count in learner.token_buckets)
        return tuple(sorted({*sampler.slot_buckets, *chunk_sizes}))


@dataclasses.dataclass(frozen=True)
class ShapePlanner:
    memory: MemoryEstimator
    max_prompt_length: int  # in the data
    is_multi_turn: bool  # If so, episodes keep their pages while they wait for tools.

    def plan_shapes(self) -> CompiledShapes:
        learner = self._plan_learner()
        sampler, max_patches = self._plan_sampler(learner), self.memory.max_patches
        if not max_patches:
            return CompiledShapes(sampler, learner, VisionShapes((), 0, saves_matmuls=False))
        prefill_size = sampler.prefill_tokens + self.memory.config.data.max_prompt_tokens
        buckets, buffer_size = (
            build_bucket_sizes(max_patches, 256, 4),
            max(learner.max_tokens, prefill_size),
        )
        return CompiledShapes(
            sampler, learner, VisionShapes(buckets, buffer_size, learner.saves_matmuls)
        )

    def _plan_sampler(self, learner: LearnerShapes) -> SamplerShapes:
        memory, config, page_size = (
            self.memory,
            self.memory.config,
            self.memory.spec.backend.page_size,
        )
        rollout, replica_count = config.rollout, count_replicas(memory.spec.mesh)
        max_new_tokens = max(rollout.max_new_tokens, config.eval.max_new_tokens)
        prompt_pages = ceil_div(self.max_prompt_length, page_size)
        completion_pages = ceil_div(max_new_tokens, page_size)

        def build_shapes(slot_count: int) -> SamplerShapes:
            # While a group's last samples finish, the next groups' prompts are already cached.
            prompt_count = min(slot_count, 2 * ceil_div(slot_count, rollout.group_size))
            min_prefix_pages = ceil_div(config.data.max_prompt_tokens, page_size)
            tail = (_MIN_CPU_SLOTS,) if self._is_cpu and slot_count >= 8 * _MIN_CPU_SLOTS else ()
            # There are enough buckets for the last long episodes to decode in at most 64 slots.
            bucket_count = max(3, 1 + math.ceil(math.log2(slot_count / 64)))
            cpu_prefill_tokens = 512 if self.max_prompt_length > 256 else _MIN_CPU_PREFILL_TOKENS
            return SamplerShapes(
                slot_buckets=(*tail, *build_bucket_sizes(slot_count, 16, bucket_count)),
                prefill_tokens=cpu_prefill_tokens if self._is_cpu else 2048,
                page_count=slot_count * completion_pages
                + max(prompt_count * prompt_pages, min_prefix_pages),
                max_length=config.data.max_prompt_tokens + max_new_tokens,
            )

        episode_count = ceil_div(rollout.prompts, replica_count) * rollout.group_size
        max_slots = min(episode_count, _MAX_CPU_SLOTS if self._is_cpu else _MAX_ACCELERATOR_SLOTS)
        fitting_count = bisect.bisect_right(
            range(1, max_slots + 1),
            memory.budget_bytes,
            key=lambda slot_count: memory.estimate_rollout(build_shapes(slot_count)),
        )
        shapes = build_shapes(ceil_div(rollout.slots, replica_count) or max(fitting_count, 1))
        # Extra pages serve evaluation, whose prompts are not shared, and episodes that await tools.
        useful_pages = max(
            shapes.max_slots * (prompt_pages + completion_pages),
            self.is_multi_turn * build_shapes(episode_count).page_count,
        )
        max_bytes = memory.budget_bytes
        if self._is_cpu and memory.is_training and not self.is_multi_turn:
            # Host memory is not preallocated, so extra pages must not raise the run's peak.
            max_bytes = min(max_bytes, memory.estimate_update(learner))
        extra_pages = int(
            (max_bytes - memory.estimate_rollout(shapes)) / memory.estimate_cache(page_size)
        )
        planned_pages = max(shapes.page_count, min(shapes.page_count + extra_pages, useful_pages))
        page_count = ceil_div(rollout.cache_tokens, page_size) or planned_pages
        return dataclasses.replace(shapes, page_count=max(page_count, build_shapes(1).page_count))

    def _plan_learner(self) -> LearnerShapes:
        memory, config, rollout = self.memory, self.memory.config, self.memory.config.rollout
        group_tokens = self.max_prompt_length + rollout.group_size * rollout.max_new_tokens
        group_count = ceil_div(rollout.prompts, count_replicas(memory.spec.mesh))
        rollout_tokens = round_up(group_count * group_tokens, 256)
        episode_tokens = self.max_prompt_length + rollout.max_new_tokens

        def build_shapes(token_count: int, saves_matmuls: bool) -> LearnerShapes:
            token_count = round_up(max(min(token_count, rollout_tokens), episode_tokens), 32)
            chunk_size = 256 if self._is_cpu else 2048
            return LearnerShapes(build_bucket_sizes(token_count, 256, 4), chunk_size, saves_matmuls)

        if not memory.is_training:
            return build_shapes(episode_tokens, saves_matmuls=False)
        # Under LoRA, activations are most of the memory, and gradient accumulation is cheap.
        max_tokens = (1152 if config.model.lora_rank else 1536) if self._is_cpu else 16384
        if group_tokens <= max_tokens < 4 * self.max_prompt_length:
            max_tokens -= max_tokens % group_tokens  # The rest could not hold another prompt.
        halvings = [max_tokens >> shift for shift in range(max_tokens.bit_length())]
        sizes = [config.optim.micro_batch_tokens] if config.optim.micro_batch_tokens else halvings
        # Up to four times fewer tokens cost less than recomputing the matmuls.
        options = [build_shapes(n, True) for n in sizes[:3]] + [
            build_shapes(n, False) for n in sizes
        ]
        fitting = (each for each in options if memory.estimate_update(each) <= memory.budget_bytes)
        return next(fitting, options[-1])

    @property
    def _is_cpu(self) -> bool:
        return self.memory.device.platform == "cpu"


def build_bucket_sizes(max_size: int, min_size: int, max_count: int) -> tuple[int, ...]:
    """Returns `max_size` and its successive halves, rounded up to 16, in ascending order."""
    halves = {round_up(max_size >> shift, 16) for shift in range(1, max_count)}
    return (*sorted(size for size in halves if min_size <= size < max_size), max_size)
