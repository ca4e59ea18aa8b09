"""The hardware floor of a step: the bytes and FLOPs that it needs, at the device's peak rates."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import Episode
from jaxrl.episode import count_packed_tokens, group_episodes
from jaxrl.layers.params import Component, filter_params, flatten_params, get_param_infos
from jaxrl.models.decoder import Decoder
from jaxrl.planning.plan import RunPlan
from jaxrl.run.throughput import count_step_flops


class DeviceRates(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


class StepWork(NamedTuple):
    prefill_flops: float
    decode_flops: float
    decode_bytes: float
    update_flops: float

    def compute_floor_seconds(self, rates: DeviceRates) -> tuple[float, float]:
        """Returns the floors of the rollout and of the update."""
        bandwidth, flop_rate = rates
        decode_seconds = max(self.decode_bytes / bandwidth, self.decode_flops / flop_rate)
        return self.prefill_flops / flop_rate + decode_seconds, self.update_flops / flop_rate


def measure_device_rates(size: int) -> DeviceRates:
    """Measures a streaming read and write, and a bf16 matmul of `size` x `size` matrices."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    array = jnp.zeros((8, size, size), jnp.float32)
    negate = jax.jit(jnp.negative, donate_argnums=0)
    multiply = jax.jit(lambda output, x: x @ x.T, donate_argnums=0, keep_unused=True)
    return DeviceRates(
        2 * array.nbytes / _measure_call_seconds(negate, array),
        2 * size**3 / _measure_call_seconds(lambda output: multiply(output, matrix), matrix + 1),
    )


def _measure_call_seconds(function: Callable[[jax.Array], jax.Array], buffer: jax.Array) -> float:
    """Returns the lowest mean of 10 queued calls, each of which reuses the previous `buffer`."""
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        for _ in range(10):
            buffer = function(buffer)
        buffer.block_until_ready()
        durations.append((time.perf_counter() - start_time) / 10)
    return min(durations)


def count_step_work(plan: RunPlan, episodes: Sequence[Episode]) -> StepWork:
    """Counts matmuls and attention, with each group's prompt computed and read once."""
    model, config, groups = plan.spec.abstract_model, plan.spec.config, group_episodes(episodes)
    lengths = np.array([len(episode.new_tokens) for episode in episodes], float)
    prefix_lengths = np.array([group[0].prefix_length for group in groups], float)
    flops_per_token = count_step_flops(model, 1, 0)[0]
    flops_per_key = sum(
        4 * len(indices) * layer.mixer.head_count * layer.mixer.head_dim
        for layer, indices in config.list_stacks()
    )
    completion_keys = (lengths * (lengths + 1) / 2).sum()
    prefix_keys = sum(e.prefix_length * len(e.new_tokens) for e in episodes)
    prefill_attention = flops_per_key * (prefix_lengths * (prefix_lengths + 1) / 2).sum()
    decode_attention = flops_per_key * (completion_keys + prefix_keys)
    vision_flops = sum(_count_vision_flops(model, group[0]) for group in groups)
    head_flops = 2 * config.vocab_size * config.hidden_size  # Prefix tokens need no logits.
    prefill_matmuls = prefix_lengths.sum() * (flops_per_token - head_flops)
    decode_matmuls = (count_packed_tokens(episodes) - prefix_lengths.sum()) * flops_per_token

    prefix_reads = sum(g[0].prefix_length * max(len(e.new_tokens) for e in g) for g in groups)
    batch_sizes = (lengths > np.arange(lengths.max())[:, None]).sum(-1)
    weight_bytes = _count_weight_bytes(model, batch_sizes)

    # A backward pass costs two forward passes, or one for the matmuls of frozen weights.
    reference_count = int(plan.config.algo.kl_coef > 0)
    matmul_pass_count = (2 if model.finetune.lora_rank else 3) + reference_count
    vision_pass_count = (3 if model.finetune.trains_vision else 1) + reference_count
    return StepWork(
        prefill_flops=prefill_matmuls + prefill_attention + vision_flops,
        decode_flops=decode_matmuls + decode_attention,
        decode_bytes=weight_bytes + plan.memory.estimate_cache(completion_keys + prefix_reads),
        update_flops=matmul_pass_count * (prefill_matmuls + decode_matmuls)
        + (3 + reference_count) * (prefill_attention + decode_attention)
        + vision_pass_count * vision_flops,
    )


def _count_weight_bytes(model: Decoder, batch_sizes: np.ndarray) -> float:
    """Returns the bf16 bytes that decode steps of `batch_sizes` read, if routing is uniform."""
    weight_count = len(batch_sizes) * count_step_flops(model, 1, 0)[0] / 2
    infos = get_param_infos(model)
    for name, weight in flatten_params(model).items():
        # A batch reads more experts than the one token that is counted above.
        fraction = infos[name].active_fraction
        weight_count += weight.size * (1 - (1 - fraction) ** batch_sizes - fraction).sum()
    return 2 * weight_count


def _count_vision_flops(model: Decoder, episode: Episode) -> float:
    if not (vision := model.config.vision):
        return 0

    def count_matmul_flops(component: Component) -> int:
        matrices = filter_params(model, lambda i: i.is_matmul_operand and i.component is component)
        return 2 * sum(matrix.size for matrix in matrices.values())

    flops_per_patch = count_matmul_flops(Component.VISION_BLOCKS)
    flops_per_patch += count_matmul_flops(Component.VISION_MERGERS) / vision.patches_per_token
    patch_counts = [image.token_count * vision.patches_per_token for image in episode.pictures]
    flops_per_key = 4 * vision.layer_count * vision.hidden_size
    return sum(count * (flops_per_patch + count * flops_per_key) for count in patch_counts)
