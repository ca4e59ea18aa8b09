"""Exports a model for transformers, or its adapters for PEFT."""

import functools
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax import Array

from jaxrl.distributed import multihost
from jaxrl.errors import UsageError
from jaxrl.layers.params import flatten_params
from jaxrl.models.decoder import Decoder
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.tensor_names import INDEX_FILE, map_weights

EXPORT_DTYPES = ("float32", "bfloat16")
_MAX_SHARD_BYTES = 5 * 10**9


class _LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def validate_output_directory(name: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(name):
        raise UsageError(f"{name} is not a local directory. Export to one, and then copy it.")
    directory = Path(name).expanduser().absolute()
    if directory.is_file() or any(directory.glob("*")):
        raise UsageError(f"{name} is not empty. Export to a new directory.")
    return directory


def export_model(
    pretrained: PretrainedModel,
    model: Decoder,
    output_directory: str | os.PathLike[str],
    dtype: str,
    adapter_base: str | None = None,
) -> None:
    """Atomically writes the weights, the config, the tokenizer and the chat template.

    Adapters are merged into the weights, or written alone if `adapter_base` names their base.
    """
    if adapter_base is not None and not model.finetune.lora_rank:
        raise UsageError("This run has no adapters to export: its model.lora_rank is 0.")
    if dtype not in EXPORT_DTYPES:
        raise UsageError(f"dtype must be one of {', '.join(EXPORT_DTYPES)}, not {dtype!r}.")
    if multihost.get_host_count() > 1:
        raise UsageError("The weights span several hosts. Export a checkpoint with jaxrl.export.")
    directory = validate_output_directory(output_directory)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging = Path(temporary_directory, directory.name)
            if adapter_base is None:
                pretrained.save(staging, dtype)
                _write_weights(model, staging, np.dtype(dtype))
            else:
                pretrained.save_preprocessing(staging)
                _write_adapters(model, staging, np.dtype(dtype), adapter_base, pretrained.revision)
            staging.replace(directory)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot write {directory}: {error}") from error


def _write_weights(model: Decoder, directory: Path, dtype: np.dtype[Any]) -> None:
    """Writes in shards, so that the host holds only one shard at a time."""
    tensors = dict(_iterate_tensors(model, is_adapter=False))
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_MAX_SHARD_BYTES,
    )
    for file_name, names in split.filename_to_tensors.items():
        _write_tensors({name: tensors[name] for name in names}, directory / file_name, dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (directory / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _write_adapters(
    model: Decoder, directory: Path, dtype: np.dtype[Any], base: str, revision: str
) -> None:
    tensors = {f"base_model.model.{n}.weight": t for n, t in _iterate_tensors(model, True)}
    _write_tensors(tensors, directory / "adapter_model.safetensors", dtype)
    base_path = Path(base).expanduser()
    config = {
        "peft_type": "LORA",
        "task_type": None if model.config.vision else "CAUSAL_LM",
        "base_model_name_or_path": str(base_path.resolve()) if base_path.is_dir() else base,
        "revision": None if base_path.is_dir() else revision or None,
        "r": model.finetune.lora_rank,
        "lora_alpha": model.finetune.lora_alpha,
        "target_modules": sorted({name.split(".")[-2] for name in model.get_trainable_params()}),
    }
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _write_tensors(tensors: Mapping[str, _LazyTensor], path: Path, dtype: np.dtype[Any]) -> None:
    arrays = {n: t.read().astype(dtype, copy=False).reshape(t.shape) for n, t in tensors.items()}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})


def _iterate_tensors(model: Decoder, is_adapter: bool) -> Iterator[tuple[str, _LazyTensor]]:
    """Yields the adapters' tensors, or else the base model's with any adapters merged."""
    params = flatten_params(model)

    def read_tensor(name: str, index: tuple[int, ...]) -> np.ndarray:
        values = _copy_to_host(params[name], index)
        lora_a, lora_b = (name.removesuffix("weight") + suffix for suffix in ("lora_A", "lora_B"))
        if lora_a not in params:
            return values
        delta = _copy_to_host(params[lora_b], index) @ _copy_to_host(params[lora_a], index)
        return values.astype(np.float32) + delta * model.finetune.lora_scale

    for name, (info, tensor_names, shape) in map_weights(model).items():
        for index, tensor_name in tensor_names.items() if info.is_adapter == is_adapter else ():
            yield tensor_name, _LazyTensor(shape, functools.partial(read_tensor, name, index))


def _copy_to_host(param: Array, index: tuple[int, ...]) -> np.ndarray:
    if [device.platform for device in param.devices()] == ["cpu"]:
        values = np.asarray(param)[index]  # A view, with no copy.
    else:  # An array caches its host buffer, so this reads from a temporary array.
        values = np.asarray(param[index] if index else jnp.array(param))
    return values.view(jnp.bfloat16) if values.dtype == np.uint16 else values
