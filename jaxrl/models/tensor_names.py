"""The mapping between a model's stacked parameters and the tensors of a checkpoint."""

from typing import NamedTuple

import numpy as np

from jaxrl.layers.params import ParamInfo, flatten_params, get_param_infos
from jaxrl.models.decoder import Decoder
from jaxrl.models.registry import get_family

INDEX_FILE = "model.safetensors.index.json"


class WeightMapping(NamedTuple):
    info: ParamInfo
    tensor_names: dict[tuple[int, ...], str]  # by index into the parameter's stacked axes
    tensor_shape: tuple[int, ...]


def map_weights(model: Decoder) -> dict[str, WeightMapping]:
    """Returns the checkpoint tensors of each parameter. Loading and export both use it."""
    get_tensor_name = get_family(model.config.model_type).get_tensor_name
    infos, mappings = get_param_infos(model), {}
    for name, param in flatten_params(model).items():
        stack = infos[name].stack
        template = stack.name_template + name.removeprefix(stack.path)
        tensor_names = {
            index: get_tensor_name(
                template.format(*(axis[i] for (_, axis), i in zip(stack.axes, index, strict=True)))
            )
            for index in np.ndindex(param.shape[: len(stack.axes)])
        }
        shape = infos[name].checkpoint_shape or param.shape[len(stack.axes) :]
        mappings[name] = WeightMapping(infos[name], tensor_names, shape)
    return mappings
