"""Imports objects that a user specifies as `file.py:name` or `module:name`."""

import annotationlib
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
import tempfile
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxrl.errors import UsageError, suggest_name

Sources = dict[str, tuple[str, bytes]]  # module name: path and source
ModuleCache = dict[str, ModuleType]  # by location, so that several references run a file once
_pinned_sources: Sources = {}


def import_object(reference: str, setting: str, cache: ModuleCache | None = None) -> Any:
    """Imports `file.py:name` or `module:name`. Error messages start with `setting`."""
    location, _, name = reference.rpartition(":")
    module = import_location(location, setting, cache)
    if not hasattr(module, name):
        raise UsageError(f"{setting}: {location} has no {name}.{suggest_name(name, vars(module))}")
    return getattr(module, name)


def import_location(location: str, setting: str, cache: ModuleCache | None = None) -> ModuleType:
    """Imports a module by name, or runs a `.py` file that is not in `cache`."""
    cache, resolved = {} if cache is None else cache, resolve_location(location)
    if resolved in cache:
        return cache[resolved]
    is_file, source = location.endswith(".py"), dict(_pinned_sources.values()).get(resolved)
    if is_file and source is None and not Path(resolved).is_file():
        raise UsageError(f"{setting}: the file {location} does not exist.")
    try:
        cache[resolved] = (
            _run_file(Path(resolved), source) if is_file else importlib.import_module(location)
        )
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f", line {f.lineno}" for f in frames if f.filename == resolved][-1:])
        raise UsageError(
            f"{setting}: cannot import {location}{line}: {type(error).__name__}: {error}"
        ) from error
    return cache[resolved]


def resolve_location(location: str) -> str:
    """The absolute path of a `.py` file, or the module name unchanged."""
    return str(Path(location).expanduser().resolve()) if location.endswith(".py") else location


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters of `function`, even if its annotations name types that are not imported."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters


def pin_sources(sources: Sources) -> None:
    """Makes this process import `sources`, even if their files have changed."""
    _pinned_sources.update(sources)
    sys.meta_path.insert(0, _PinnedLoader)


def write_importable_module(name: str, source: str) -> Path:
    """Writes a temporary module that this process and its children can import."""
    directory = _create_module_directory().name
    if directory not in sys.path:
        sys.path.append(directory)
    path = Path(directory, f"{name}.py")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not path.exists():
        path.write_text(source, encoding="utf-8")
    return path


@functools.cache
def _create_module_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxrl-modules-", ignore_cleanup_errors=True)


class _PinnedLoader(importlib.machinery.SourceFileLoader):
    """The class is the meta path finder, and an instance loads one module."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in _pinned_sources:
            return None
        path = _pinned_sources[name][0]
        return importlib.util.spec_from_file_location(name, path, loader=cls(name, path))

    def get_code(self, name: str) -> CodeType:
        return compile(_pinned_sources[self.name][1], self.path, "exec")


def _run_file(file: Path, pinned_source: bytes | None) -> ModuleType:
    # As for a script, sibling modules are importable. They come last, and so shadow nothing.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    source = file.read_bytes() if pinned_source is None else pinned_source
    name = f"user_{zlib.crc32(bytes(file) + source):x}"
    if pinned_source is None:
        # multiprocessing's spawn and forkserver children import a function by its module's name.
        statements = f"__file__ = {str(file)!r}", f"exec(compile({source!r}, __file__, 'exec'))"
        write_importable_module(name, "\n".join(statements))
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Bypasses the loader, whose bytecode cache can miss an edit made within the same second.
    exec(compile(source, file, "exec"), vars(module))
    return module
