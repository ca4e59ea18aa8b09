"""The supported model families, by `model_type`."""

from typing import Any

from jaxrl.errors import UsageError
from jaxrl.models.config import ModelConfig
from jaxrl.models.families import llama, qwen, qwen3_vl
from jaxrl.models.families.base import ModelFamily, validate_options

FAMILIES = {
    family.model_type: family
    for family in (llama.LLAMA, qwen.QWEN2, qwen.QWEN3, qwen.QWEN3_MOE, qwen3_vl.QWEN3_VL)
}


def get_family(model_type: str | None) -> ModelFamily:
    if model_type is None or model_type not in FAMILIES:
        raise UsageError(
            f"model.name: the architecture {model_type!r} is not implemented. "
            f"The supported values of model_type are {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def read_model_config(config: Any) -> ModelConfig:
    """Converts a transformers config, and rejects whatever its family does not implement."""
    family = get_family(config.model_type)
    # FSDP2 prefixes the name of the class that it wraps, and trainers save that name.
    names = [n.removeprefix("FSDP").replace("LLaMA", "Llama") for n in config.architectures or ()]
    validate_options({"architectures": names or None}, {"architectures": ([family.class_name],)})
    return family.read_config(config)
