"""Reads everything about a model except its weights, from the hub or a local directory."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import StrictDataclassError

from jaxrl.config.schema import DataConfig
from jaxrl.data import template
from jaxrl.data.image_processor import ImagePreprocessor, compute_size_limits
from jaxrl.errors import UsageError
from jaxrl.models import metadata_files, presets, tiny
from jaxrl.models.config import ModelConfig
from jaxrl.models.registry import get_family, read_model_config
from jaxrl.utils import hub
from jaxrl.utils.progress_bars import TransientProgressBar

# transformers' processor reads these. Saving them again would need PyTorch, so they are copied.
# chat_template.json is not, because it would override the tokenizer's template.
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


@dataclasses.dataclass(frozen=True)
class PretrainedModel:
    name: str  # the hub id or directory of the weights
    hf_config: Any  # transformers' objects are kept complete, for export
    generation_config: Any
    tokenizer: Any
    model_config: ModelConfig
    image_processor: Any = None
    processor_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    revision: str = ""  # the hub commit; empty for a local or built-in model

    @classmethod
    def from_name(cls, name: str, revision: str | None = None) -> PretrainedModel:
        """For a hub id, `revision` selects the commit. The default is `main`."""
        if not name:
            raise UsageError("model.name is not set. Set it to a hub id or a directory.")
        if _is_builtin(name):
            has_vision = name == tiny.VISION_NAME
            tokenizer = tiny.build_tokenizer(has_vision)
            config = tiny.build_config(tokenizer, has_vision)
            return cls._from_builtin(config, tokenizer, tiny.MIN_PIXELS)

        directory = _download_files(
            name, revision, "*.json", "*.jinja", "merges.txt", "tokenizer.model"
        )
        if not (directory / "config.json").is_file():
            raise UsageError(f"model.name: {name} has no config.json.")
        try:
            return cls._from_directory(name, directory)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, StrictDataclassError) as error:
            raise UsageError(f"model.name: cannot read {name}: {error}") from error

    @classmethod
    def from_preset(cls, name: str) -> PretrainedModel:
        """Returns one of `MODEL_PRESETS`, without weights, a tokenizer or stop tokens."""
        return cls._from_builtin(presets.build_config(name), None, presets.MIN_PIXELS)

    @classmethod
    def _from_directory(cls, name: str, directory: Path) -> PretrainedModel:
        get_family(transformers.PreTrainedConfig.get_config_dict(directory)[0].get("model_type"))
        config = transformers.AutoConfig.from_pretrained(directory)
        model_config = read_model_config(config)
        # transformers would build an empty tokenizer instead of raising.
        if not any(directory.glob("tokenizer*")):
            raise UsageError(f"model.name: {name} has no tokenizer files.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        if (directory / "generation_config.json").is_file():
            generation = transformers.GenerationConfig.from_pretrained(directory)
        else:
            generation = transformers.GenerationConfig.from_model_config(config)
        # The PIL variant needs no PyTorch.
        processor = model_config.vision and transformers.Qwen2VLImageProcessorPil.from_pretrained(
            directory
        )
        paths = filter(Path.is_file, map(directory.joinpath, _PROCESSOR_FILES))
        files = {path.name: path.read_bytes() for path in paths}
        # The hub cache names each snapshot directory after its commit.
        commit = "" if Path(name).expanduser().is_dir() else directory.name
        return cls(name, config, generation, tokenizer, model_config, processor, files, commit)

    @classmethod
    def _from_builtin(cls, config: Any, tokenizer: Any, min_pixels: int) -> PretrainedModel:
        model_config = read_model_config(config)
        generation = tokenizer and transformers.GenerationConfig.from_model_config(config)
        processor = model_config.vision and transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": min_pixels, "longest_edge": 2**24},
            patch_size=model_config.vision.patch_shape[-1],
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        return cls("", config, generation, tokenizer, model_config, processor)

    def __post_init__(self) -> None:
        if (vision := self.model_config.vision) and (processor := self.image_processor):
            actual = (processor.temporal_patch_size, processor.patch_size, processor.merge_size)
            expected = (*vision.patch_shape[1:3], vision.merge_size)
            if actual != expected or not processor.do_resize:
                raise UsageError(
                    f"model.name: the image processor of {self.name} must resize, and have the "
                    f"temporal patch, patch and merge sizes of config.json, {expected}. "
                    f"It has {actual} and do_resize={processor.do_resize}."
                )

    def apply_data_settings(self, data: DataConfig) -> PretrainedModel:
        """Returns a copy with `data.template_kwargs` and `data.max_pixels` as its defaults."""
        tokenizer, processor = copy.copy(self.tokenizer), copy.copy(self.image_processor)
        if tokenizer is not None:
            tokenizer.chat_template = template.build_template(tokenizer, data.template_kwargs)
        if processor is not None:
            limits = compute_size_limits(processor, data.max_pixels)
            processor.size = dataclasses.replace(processor.size, **limits)
        return dataclasses.replace(self, tokenizer=tokenizer, image_processor=processor)

    def build_image_preprocessor(self, max_pixels: int) -> ImagePreprocessor | None:
        if not (vision := self.model_config.vision):
            return None
        return ImagePreprocessor(self.image_processor, max_pixels, vision.image_token_id)

    @property
    def has_weights(self) -> bool:
        return bool(self.name) and not _is_builtin(self.name)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Every EOS id in the model's files, and the chat template's end-of-turn ids.

        A model that declares no EOS id has none, and always generates to the token limit.
        """
        sources = (self.hf_config.get_text_config(), self.generation_config, self.tokenizer)
        declared = [getattr(source, "eos_token_id", None) for source in sources]
        lists = [ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None]
        stop_ids = {token_id for ids in lists for token_id in ids}
        if stop_ids and self.tokenizer is not None:
            stop_ids |= template.find_stop_ids(self.tokenizer)
        return tuple(sorted(stop_ids))

    @property
    def tokenizer_vocab_size(self) -> int:
        """The number of ids that the tokenizer can decode. The LM head may have more rows."""
        if self.tokenizer is None:
            return self.model_config.vocab_size
        return min(max(self.tokenizer.get_vocab().values()) + 1, self.model_config.vocab_size)

    def save(self, directory: Path, dtype: str = "float32") -> None:
        """Writes the files that `from_name` reads, for weights of `dtype`."""
        metadata_files.save_config(self.hf_config, directory, dtype)
        self.save_preprocessing(directory)

    def save_preprocessing(self, directory: Path) -> None:
        """Writes the tokenizer, chat template, stop ids and image processor."""
        metadata_files.save_tokenizer(self.tokenizer, directory)
        metadata_files.save_generation_config(self.generation_config, self.stop_ids, directory)
        if self.image_processor:
            metadata_files.save_image_processor(
                self.image_processor, self.processor_files, directory
            )

    def download_weights(self) -> Path:
        patterns = ("model*.safetensors", "model.safetensors.index.json")
        return _download_files(self.name, self.revision, *patterns)


def _is_builtin(name: str) -> bool:
    return name in tiny.NAMES and not Path(name, "config.json").exists()


def _download_files(name: str, revision: str | None, *patterns: str) -> Path:
    """Returns the directory `name`, or a hub snapshot with the files that match `patterns`."""
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": TransientProgressBar}
    return hub.call_with_retries(
        lambda: Path(huggingface_hub.snapshot_download(name, revision=revision or None, **options)),
        f"model.name: {name} is not a directory, and the hub did not supply it",
    )
