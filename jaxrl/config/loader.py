"""Builds a config from the defaults, a recipe and overrides, in that order."""

import collections
import copy
import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
from ml_collections import ConfigDict

from jaxrl.config.schema import MAPPING_KEYS, PRESET, PRESETS, SETTINGS, Config, Section
from jaxrl.config.yaml_parser import MAX_DEPTH, parse_yaml
from jaxrl.errors import UsageError, suggest_name
from jaxrl.utils.imports import import_object

if TYPE_CHECKING:
    from jaxrl.run.storage import AnyPath

type Settings = Mapping[str, Any] | ConfigDict | Config  # nested, or keyed by dotted names

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package, and a checkout has them beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_SECTION_NAMES = {key.partition(".")[0] for key in SETTINGS if "." in key}
_format_value = reprlib.Repr(maxstring=200, maxother=200).repr


def list_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.py"))


def load_config(
    recipe: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Returns the validated settings of a built-in recipe, a Python file or a YAML file.

    With no `recipe`, it starts from the defaults. `overrides` maps dotted names, such as
    `optim.learning_rate`, to values.
    """
    config = ConfigDict(read_config(recipe, overrides).to_dict()).lock()
    for key in MAPPING_KEYS:
        config[key].unlock()  # The user chooses the keys of these.
    return config


def read_config(
    recipe: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Like `load_config`, but returns the typed config."""
    if recipe is None:
        return build_config(overrides or {})
    path = _find_recipe(os.fspath(recipe))
    # A run's config.yaml refers to its own directory, even after that has been moved.
    is_in_run = path.name == "config.yaml" and path.with_name("run.json").exists()
    location = {"run_dir": path.parent} if is_in_run else {}
    default_location = {"run_dir": f"runs/{path.stem}"}
    return build_config(default_location, _read_recipe(path), location, overrides or {})


def build_config(*layers: Settings) -> Config:
    """Applies each of `layers` in order to the defaults, and validates the result."""
    values: dict[str, Any] = {key: {} for key in MAPPING_KEYS}
    for layer in layers:
        for key, value in _expand_implied_settings(dict(flatten_settings(layer))).items():
            parent, _, name = key.rpartition(".")
            _validate_nested_value(key, value)
            if parent in MAPPING_KEYS and isinstance(values[parent], dict):
                values[parent] = values[parent] | {name: value}
            elif key in SETTINGS:
                values[key] = value
            elif key in _SECTION_NAMES:
                raise UsageError(f"{key} is a section, not a setting.{suggest_name(key, SETTINGS)}")
            else:
                suggestion = suggest_name(key, [*SETTINGS, PRESET])
                raise UsageError(f"There is no setting {key}.{suggestion}")
    values["run_dir"] = values.get("run_dir") or "runs/default"
    sections: dict[str, Any] = {name: {} for name in _SECTION_NAMES}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        sections.get(section, sections)[name] = value
    try:
        return copy.deepcopy(Config.model_validate(sections))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        requirement = first["msg"].replace("Input should", "must").removeprefix("Value error, ")
        key = ".".join(map(str, first["loc"]))
        raise UsageError(f"{key} {requirement}, not {_format_value(first['input'])}.") from None


def flatten_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each entry of `settings`."""
    for name, value in (settings.to_dict() if isinstance(settings, Config) else settings).items():
        key = f"{prefix}{name}"
        value = value.to_dict() if isinstance(value, ConfigDict | Section) else value
        is_leaf = key in SETTINGS or prefix.removesuffix(".") in SETTINGS
        if isinstance(value, Mapping) and not is_leaf and prefix.count(".") < MAX_DEPTH:
            yield from flatten_settings(value, f"{key}.")
        else:
            yield key, value


def parse_value(key: str, text: str) -> Any:
    """Parses a command-line value as YAML, unless the setting `key` is text."""
    if key in SETTINGS and isinstance(SETTINGS[key].default, str):
        return text
    try:
        return parse_yaml(text, key)
    except UsageError as error:
        raise UsageError(f"{key}: cannot parse {_format_value(text)}: {error}") from error


def _expand_implied_settings(layer: dict[str, Any]) -> dict[str, Any]:
    """Adds the settings of `algo.preset`, and resets `steps` or `epochs` if the other is set."""
    implied: dict[str, Any] = {}
    if PRESET in layer:
        name = str(layer.pop(PRESET)).lower()
        if name not in PRESETS:
            raise UsageError(f"{PRESET} must be one of {', '.join(PRESETS)}, not {name!r}.")
        implied = {key: SETTINGS[key].default for preset in PRESETS.values() for key in preset}
        implied |= PRESETS[name]
    if layer.get("epochs"):
        implied["steps"] = 0
    if layer.get("steps"):
        implied["epochs"] = 0
    return implied | layer


def _validate_nested_value(key: str, value: Any, depth: int = 0) -> None:
    """Rejects what a ConfigDict cannot hold: a cycle, or a key that is not dot-free text."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{key} is cyclic, or nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        for name in value:
            if not isinstance(name, str) or "." in name:
                raise UsageError(f"{key}: the key {name!r:.80} must be text without a dot.")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _validate_nested_value(key, item, depth + 1)


def _find_recipe(recipe: str) -> AnyPath:
    if "://" in recipe:
        from jaxrl.run import storage

        file = storage.resolve_path(recipe)
        with storage.wrap_io_errors(file, f"Cannot read {recipe}", UsageError):
            if file.suffix == ".py" or not file.is_file():
                raise UsageError(
                    f"{recipe} is not a YAML file, which a config in a bucket must be."
                )
        return file
    for path in (Path(recipe).expanduser(), RECIPES / f"{recipe}.py"):
        if path.is_file():
            return path
    raise UsageError(
        f"{recipe} is neither a config file nor a built-in recipe ({', '.join(list_recipes())})."
        + suggest_name(recipe, list_recipes())
    )


def _read_recipe(path: AnyPath) -> Mapping[str, Any] | ConfigDict:
    get_config = import_object(f"{path}:get_config", "config") if path.suffix == ".py" else None
    try:
        recipe = get_config() if get_config else parse_yaml(path.read_bytes())
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except Exception as error:
        raise UsageError(f"{path}: {type(error).__name__}: {error}") from error
    if not isinstance(recipe, Mapping | ConfigDict):
        raise UsageError(f"{path} must contain a mapping of settings, not {type(recipe).__name__}.")
    if not get_config:
        # A section whose entries are all commented out is null in YAML.
        recipe = {k: v for k, v in recipe.items() if v is not None or k not in _SECTION_NAMES}
        for key, count in collections.Counter(key for key, _ in flatten_settings(recipe)).items():
            if count > 1:
                raise UsageError(f"{path}: {key} is set both in a section and by its dotted name.")
    return recipe
