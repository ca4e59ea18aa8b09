"""Writes a model's configuration files so that transformers 4 and 5 read the same values."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.models.registry import get_family


def save_config(config: Any, directory: Path, dtype: str) -> None:
    """Writes config.json for weights of `dtype`, with each renamed key under both of its names."""
    config, family = copy.deepcopy(config), get_family(config.model_type)
    config.architectures = [family.class_name]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        part.dtype = dtype
    config.save_pretrained(directory)
    with _edit_json(directory / "config.json") as values:
        values["torch_dtype"] = dtype
        text_values = values.get("text_config", values)
        text_values["tie_word_embeddings"] = config.tie_word_embeddings
        rope_scaling = dict(config.get_text_config().rope_parameters)
        text_values["rope_theta"] = rope_scaling.pop("rope_theta")
        is_scaled = rope_scaling != {"rope_type": "default"} or "text_config" in values
        text_values["rope_scaling"] = rope_scaling if is_scaled else None
        values.update({key: getattr(config, key) for key in family.legacy_config_keys})


def save_tokenizer(tokenizer: Any, directory: Path) -> None:
    tokenizer.save_pretrained(directory)
    with _edit_json(directory / "tokenizer_config.json") as values:
        # Version 4 lacks TokenizersBackend, and its Llama class rebuilds the tokenizer from a
        # SentencePiece file. Both versions load tokenizer.json unchanged under this name.
        if values["tokenizer_class"] in ("TokenizersBackend", "LlamaTokenizer"):
            values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values["model_input_names"] = tokenizer.model_input_names
        if isinstance(values.get("extra_special_tokens"), list):  # a mapping in version 4
            values["additional_special_tokens"] = values.pop("extra_special_tokens")
        if isinstance(tokenizer.chat_template, str):  # for versions before chat_template.jinja
            values["chat_template"] = tokenizer.chat_template


def save_generation_config(generation: Any, stop_ids: Sequence[int], directory: Path) -> None:
    path = directory / "generation_config.json"
    generation.to_json_file(path)
    with _edit_json(path) as values:
        values.pop("_from_model_config", None)  # lets version 4 replace this file by config.json
        original_ids = values.get("eos_token_id")
        original_ids = [original_ids] if isinstance(original_ids, int) else original_ids or []
        if added_ids := [index for index in stop_ids if index not in original_ids]:
            values["eos_token_id"] = [*original_ids, *added_ids]


def save_image_processor(processor: Any, files: Mapping[str, bytes], directory: Path) -> None:
    """Writes the source's processor `files`, updated with the pixel limits of `processor`."""
    processor.save_pretrained(directory)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    min_pixels, max_pixels = processor.size.shortest_edge, processor.size.longest_edge
    limits = {
        "size": {"shortest_edge": min_pixels, "longest_edge": max_pixels},
        # The PIL processor of version 4 reads only these two.
        "min_pixels": min_pixels,
        "max_pixels": max_pixels,
    }
    with _edit_json(directory / "preprocessor_config.json") as values:
        values.update(limits)
    if "processor_config.json" in files:
        with _edit_json(directory / "processor_config.json") as values:
            values.pop("chat_template", None)  # it would override chat_template.jinja
            values.get("image_processor", {}).update(limits)


@contextlib.contextmanager
def _edit_json(path: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(path.read_bytes())
    yield values
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
