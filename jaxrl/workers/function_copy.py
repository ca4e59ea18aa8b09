"""Pickles a notebook's functions for a worker, with the globals that their `eval` calls may use."""

import inspect
import io
import types
from typing import Any

import cloudpickle

_EVALUATING_NAMES = {"eval", "exec", "globals"}


class _RecordingPickler(cloudpickle.Pickler):
    """Records the namespaces of notebook and main-script functions that evaluate code."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, types.FunctionType)
            and value.__globals__.get("__name__") == "__main__"
            and _EVALUATING_NAMES.intersection(value.__code__.co_names)
        ):
            self.namespaces[id(value.__globals__)] = value.__globals__
        return super().reducer_override(value)


def pickle_with_globals(value: Any) -> bytes:
    """Pickles a tuple whose first item is `value`.

    cloudpickle copies only the globals that bytecode names, and functions from one namespace share
    them again when loaded. So each further item is a function that names the additional globals.
    """
    pickler = _RecordingPickler()
    pickler.dump(value)
    return cloudpickle.dumps((value, *map(_build_referring_function, pickler.namespaces.values())))


def _build_referring_function(namespace: dict[str, Any]) -> Any:
    names = [
        name
        for name, value in namespace.items()
        if name.isidentifier() and not name.startswith("_") and _is_import_or_scalar(value)
    ]
    return eval(f"lambda: [{', '.join(names)}]", namespace)


def _is_import_or_scalar(value: Any) -> bool:
    if isinstance(value, types.ModuleType | str | int | float | complex):
        return True
    is_definition = inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.isclass(value)
    # jaxrl's definitions are excluded because importing them loads JAX, which takes seconds.
    return is_definition and str(value.__module__).split(".")[0] not in ("__main__", "jaxrl")
