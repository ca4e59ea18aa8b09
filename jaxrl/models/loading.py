"""Loads weights onto the mesh from Hugging Face safetensors, or initializes them randomly."""

import concurrent.futures
import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from jaxrl.errors import UsageError
from jaxrl.layers.params import Component, Role, flatten_params, replace_params
from jaxrl.models.decoder import Decoder
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.tensor_names import INDEX_FILE, WeightMapping, map_weights
from jaxrl.utils.progress_bars import TransientProgressBar

_SINGLE_FILE = "model.safetensors"
_FLOAT_DTYPES: dict[str, Any] = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
_ALIGNMENT = 64  # JAX's CPU devices use a host array in place if it is aligned to this many bytes.
# transformers 5 stacks a layer's experts, and concatenates the gate and up matrices by rows.
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# (tensor name, role, shape in the model, slices) -> that part of the tensor
type _TensorReader = Callable[[str, Role, tuple[int, ...], tuple[slice, ...]], np.ndarray]


def load_initial_weights(
    abstract_model: Decoder, pretrained: PretrainedModel, is_random: bool, seed: int
) -> Decoder:
    """`seed` initializes only the adapters. Random base weights depend only on tensor names."""
    if is_random or not pretrained.has_weights:
        return _build_model(abstract_model, _create_random_tensor, seed)
    return load_weights(abstract_model, pretrained.download_weights(), seed)


def load_weights(abstract_model: Decoder, directory: Path, seed: int = 0) -> Decoder:
    """Reads only each device's shard of each weight, so that no host holds the whole model."""
    tensors = dict(_split_fused_experts(_open_tensors(directory), directory))
    _validate_tensors(map_weights(abstract_model).values(), tensors, directory)

    def read_tensor(name: str, _: Role, shape: tuple[int, ...], slices: Any) -> np.ndarray:
        return tensors[name].reshape(shape)[slices]

    return _build_model(abstract_model, read_tensor, seed)


def _create_random_tensor(name: str, role: Role, shape: tuple[int, ...], slices: Any) -> np.ndarray:
    values = _create_rng(name).standard_normal(shape, np.float32)[slices]
    return values * shape[-1] ** -0.5 if len(shape) == 2 else values * 0.1 + (role is Role.SCALE)


def _build_model(abstract_model: Decoder, read_tensor: _TensorReader, seed: int) -> Decoder:
    def create_adapter(name: str, role: Role, shape: tuple[int, ...], slices: Any) -> np.ndarray:
        """As in PEFT, A is uniform and B is zero, so that the model equals its base."""
        bound = shape[-1] ** -0.5 * (role is Role.LORA_A)
        return _create_rng(name, seed).uniform(-bound, bound, shape)[slices]

    def read_shard(param: Any, mapping: WeightMapping, slices: Any) -> np.ndarray:
        axis_count, role = len(mapping.info.stack.axes), mapping.info.role
        reader: _TensorReader = create_adapter if mapping.info.is_adapter else read_tensor
        ranges = [range(size)[part] for size, part in zip(param.shape, slices, strict=True)]
        dtype = jnp.bfloat16 if param.dtype == np.uint16 else param.dtype
        values = _allocate_aligned([*map(len, ranges)], dtype)

        def read_slice(index: tuple[int, ...]) -> None:
            name = mapping.tensor_names[tuple(r[i] for r, i in zip(ranges, index, strict=False))]
            values[index] = reader(name, role, param.shape[axis_count:], slices[axis_count:])

        list(pool.map(read_slice, np.ndindex(values.shape[:axis_count])))
        return values.view(param.dtype)

    params, mappings = flatten_params(abstract_model), map_weights(abstract_model)
    total = sum(param.size for param in params.values())
    bar = TransientProgressBar(desc="Loading", total=total, unit=" weights", unit_scale=True)
    with bar, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, param in params.items():
            callback = functools.partial(read_shard, param, mappings[name])
            params[name] = jax.make_array_from_callback(param.shape, param.sharding, callback)
            bar.update(param.size)
    return replace_params(abstract_model, params)


def _allocate_aligned(shape: list[int], dtype: Any) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _ALIGNMENT)


def _create_rng(tensor_name: str, *seed: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(tensor_name.encode()), *seed])


def _open_tensors(directory: Path) -> Iterator[tuple[str, Any]]:
    try:
        file_names = {_SINGLE_FILE}
        if not (directory / _SINGLE_FILE).exists() and (directory / INDEX_FILE).exists():
            file_names = set(
                json.loads((directory / INDEX_FILE).read_bytes())["weight_map"].values()
            )
        for file_name in sorted(file_names):
            yield from _map_file(directory / file_name)
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        message = f"model.name: cannot read the safetensors in {directory}: {error}"
        raise UsageError(message) from error


def _map_file(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields views of the mapped file. The library validates it, but would copy each tensor."""
    names, data = safetensors.safe_open(path, framework="numpy").keys(), np.memmap(path, mode="r")
    header_end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:header_end].tobytes())
    for name in names:
        (start, end), dtype = header[name]["data_offsets"], header[name]["dtype"]
        if dtype not in _FLOAT_DTYPES:
            raise ValueError(f"{name} is {dtype}, not one of {', '.join(_FLOAT_DTYPES)}.")
        values = np.asarray(data[header_end + start : header_end + end])
        yield name, values.view(_FLOAT_DTYPES[dtype]).reshape(header[name]["shape"])


def _split_fused_experts(
    tensors: Iterable[tuple[str, Any]], directory: Path
) -> Iterator[tuple[str, Any]]:
    """Replaces each fused expert tensor with one slice per expert and matrix."""
    for name, tensor in tensors:
        layer, _, suffix = name.partition(".mlp.experts.")
        if not (matrices := _FUSED_EXPERTS.get(suffix)):
            yield name, tensor
            continue
        shape = tensor.shape
        if len(shape) != 3 or shape[1] % len(matrices):
            raise UsageError(
                f"model.name: {name} in {directory} has shape {shape}, "
                f"not (experts, {len(matrices)} * output size, input size)."
            )
        for index, expert in enumerate(tensor):
            for matrix, values in zip(matrices, np.split(expert, len(matrices)), strict=True):
                yield f"{layer}.mlp.experts.{index}.{matrix}.weight", values


def _validate_tensors(
    mappings: Iterable[WeightMapping], tensors: Mapping[str, Any], directory: Path
) -> None:
    """Rejects missing and unexpected `tensors`, and wrong shapes."""
    expected = {n: m for m in mappings if not m.info.is_adapter for n in m.tensor_names.values()}
    for name, mapping in expected.items():
        if name not in tensors:
            raise UsageError(f"model.name: {directory} lacks the tensor {name}.")
        if tensors[name].shape != mapping.tensor_shape:
            raise UsageError(
                f"model.name: {name} in {directory} has shape {tensors[name].shape}, "
                f"but config.json requires floats of shape {mapping.tensor_shape}."
            )
    for name in sorted(tensors.keys() - expected.keys()):
        if name == "lm_head.weight":
            [embedding] = [
                n for n, m in expected.items() if m.info.component is Component.EMBEDDING
            ]
            if not np.array_equal(tensors[name], tensors[embedding]):
                raise UsageError(
                    f"model.name: {directory} sets tie_word_embeddings, but its {name} differs "
                    "from its embedding. Set tie_word_embeddings=false in config.json to use both."
                )
        elif not name.endswith("rotary_emb.inv_freq"):  # Older checkpoints store this table.
            raise UsageError(
                f"model.name: {directory} has a tensor that is not implemented: {name}."
            )
