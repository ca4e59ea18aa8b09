"""The throughput and model FLOPs utilization of a step."""

from collections.abc import Mapping, Sequence

from jaxrl.episode import Episode, count_packed_tokens
from jaxrl.layers.params import Component, flatten_params, get_param_infos
from jaxrl.models.decoder import Decoder


def compute_throughput(
    model: Decoder, peak_flops: float, episodes: Sequence[Episode], metrics: Mapping[str, float]
) -> dict[str, float]:
    """`peak_flops` is the total of all devices, or 0 if it is unknown."""
    seconds = metrics["time/step"]
    throughput = {"time/tokens_per_second": metrics["rollout/tokens"] / seconds}
    if peak_flops:
        flops = count_step_flops(model, count_packed_tokens(episodes), metrics["train/rows"])
        throughput["time/mfu"] = sum(flops) / seconds / peak_flops
    return throughput


def count_step_flops(
    model: Decoder, sampled_tokens: float, trained_tokens: float
) -> tuple[float, float]:
    """Returns the FLOPs of the decoder's weight matmuls, in the rollout and in the update."""
    components = Component.STACKS | Component.HEAD
    if model.config.tie_word_embeddings:
        components |= Component.EMBEDDING
    infos = get_param_infos(model)
    active_count = sum(
        param.size * infos[name].active_fraction
        for name, param in flatten_params(model).items()
        if infos[name].is_matmul_operand and infos[name].component in components
    )
    pass_count = 2 if model.finetune.lora_rank else 3  # Frozen weights have no gradient.
    return 2 * active_count * sampled_tokens, 2 * active_count * pass_count * trained_tokens
