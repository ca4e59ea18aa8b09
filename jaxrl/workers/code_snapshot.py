"""Captures the code of a reward or tool: its sources for workers, and a fingerprint for resumes.

Importable definitions are hashed by their source. Those of a notebook, a main script or a closure
are hashed by their bytecode and by the values that it refers to. Fingerprints are stored in
run.json, so a change to the hashed text makes existing runs report changed code.
"""

import dis
import enum
import functools
import hashlib
import inspect
import numbers
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.utils.imports import ModuleCache, Sources, import_object, resolve_location
from jaxrl.workers.module_sources import ModuleGraph, is_local_file, read_local_sources

_MUTATING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}
_MAX_DEPTH = 120  # of nested objects, within the recursion limit
_LAYOUT_OPCODES = {"NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_NAME_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
_CLASS_METADATA = {"__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}


type CodeLoader = Callable[[ModuleCache], Any]


class CodeSnapshot(NamedTuple):
    value: Any  # the function, class or instance, as loaded in the trainer
    load: CodeLoader  # loads it again in a worker
    sources: Sources
    fingerprint: str = ""


def import_code(reference: str, setting: str, modules: ModuleCache) -> CodeSnapshot:
    """Imports and captures `file.py:name` or `module:name`. Errors name `setting`."""
    value = import_object(reference, setting, modules)
    location, _, name = reference.rpartition(":")
    location = resolve_location(location)
    load = functools.partial(import_object, f"{location}:{name}", setting)
    return capture_code(value, (modules[location].__name__, name))._replace(load=load)


def capture_code(value: Any, definition: tuple[str, str] | None = None) -> CodeSnapshot:
    """Captures `value`, which workers unpickle. `definition` is its module name and attribute."""
    hasher = _Hasher()
    if definition and definition[0] != "__main__" and not _is_builtin(definition[0]):
        hasher.graph.add_definitions(definition[0], [definition[1]])
        description = definition[1]
    else:
        description = hasher.describe_value(value)
    fingerprint = hash_text("\n".join([description, *hasher.graph.list_statements()]))
    return CodeSnapshot(value, lambda _: value, read_local_sources(hasher.graph), fingerprint)


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class _Hasher:
    def __init__(self) -> None:
        self.graph = ModuleGraph()
        self._visited: dict[int, Any] = {}  # keeps the objects alive, so that their ids stay unique
        self._descriptions: dict[int, str] = {}
        self._depth = 0

    def describe_value(self, value: Any) -> str:
        """Text that changes with the behavior of `value`, and has no address or path."""
        if isinstance(value, int) and not isinstance(value, enum.Enum):
            return hex(value)  # decimal conversion has a length limit
        if isinstance(value, str | bytes | numbers.Number | range | enum.Enum | None):
            return repr(value)
        if id(value) not in self._visited and self._depth < _MAX_DEPTH:
            self._visited[id(value)] = value
            self._depth += 1
            self._descriptions[id(value)] = hash_text(repr(self._describe_parts(value)))
            self._depth -= 1
        return self._descriptions.get(id(value), "cycle")

    def _describe_parts(self, value: Any) -> Any:
        describe = self.describe_value
        match value:
            case list() | tuple():
                return [*map(describe, value)]
            case set() | frozenset():
                return sorted(map(describe, value))
            case dict():
                return sorted((describe(key), describe(item)) for key, item in value.items())
            case re.Pattern():
                return value.pattern, value.flags
            case np.ndarray() if not value.dtype.hasobject:
                return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
            case functools.partial():
                return describe((value.func, value.args, value.keywords))
            case types.MethodType():
                return describe((value.__func__, value.__self__))
            case property():
                return describe((value.fget, value.fset))
            case functools.cached_property():
                return describe(value.func)
            case types.ModuleType():
                self.graph.add_references([value.__name__], [])
                return value.__name__
            case types.CodeType():
                return self._describe_code(value)
            case types.FunctionType() | types.BuiltinFunctionType() | type():
                return self._describe_definition(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return describe(value.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped)
        # A library's object, such as a client or a lock, holds state and not the user's logic.
        attributes = getattr(value, "__dict__", {}) if _is_user_defined(type(value)) else {}
        state_names = _find_state_attributes(type(value)) if attributes else set()
        return describe(
            (type(value), {k: v for k, v in attributes.items() if k not in state_names})
        )

    def _describe_definition(self, value: Any) -> Any:
        module_name, name = value.__module__ or "", value.__qualname__
        module = sys.modules.get(module_name)
        if module_name != "__main__" and getattr(module, name, None) is value:
            self.graph.add_references([module_name], [name])
            return name
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if not (isinstance(value, type) and _is_user_defined(value)):
            return name
        ignored = _CLASS_METADATA | _find_state_attributes(value)
        members = {
            key: member
            for key, member in vars(value).items()
            if key not in ignored and (not key.startswith("__") or key in ("__init__", "__call__"))
        }
        return self.describe_value((value.__bases__, members))

    def _describe_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        instructions = list(_walk_instructions(code))
        scope = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                scope[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                scope.pop(name, None)
        names = {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        names = (names | {*code.co_freevars}) - _find_mutated(instructions, _NAME_LOADS)
        values = {n: scope[n] for n in sorted(names) if n in scope and not n.startswith("__")}
        attributes = [i.argval for i in instructions if i.opname in ("LOAD_ATTR", "IMPORT_FROM")]
        imports = [i.argval for i in instructions if i.opname == "IMPORT_NAME" and i.argval]
        submodules = [f"{module}.{name}" for module in imports for name in attributes]
        submodules += [
            f"{value.__name__}.{name}"
            for value in values.values()
            if isinstance(value, types.ModuleType) and hasattr(value, "__path__")
            for name in attributes
        ]
        self.graph.add_references([*imports, *submodules], attributes)
        return self.describe_value((code, function.__defaults__, function.__kwdefaults__, values))

    def _describe_code(self, code: types.CodeType) -> Any:
        instructions = [i for i in dis.get_instructions(code) if i.opname not in _LAYOUT_OPCODES]
        return code.co_varnames, [
            (
                instruction.opname,
                self.describe_value(instruction.argval)
                if instruction.opcode not in (*dis.hasjrel, *dis.hasjabs)
                else sum(other.offset < instruction.argval for other in instructions),
            )
            for instruction in instructions
        ]


def _is_builtin(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("jaxrl", *sys.stdlib_module_names)


def _is_user_defined(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__" or module is None:
        return True
    if cls.__module__ == "builtins":  # also the module of a class that `exec` defines
        return any(isinstance(member, types.FunctionType) for member in vars(cls).values())
    return is_local_file(getattr(module, "__file__", None))


def _walk_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_instructions(constant)


def _find_mutated(instructions: list[dis.Instruction], load_opcodes: set[str]) -> set[str]:
    """Names that the code assigns or mutates: counters and caches, which are not configuration."""
    stores = {opcode.replace("LOAD", "STORE") for opcode in load_opcodes}
    # In `cache[key] = x` and `calls.append(x)`, the load starts where the mutation starts.
    starts = {
        _get_start(instruction)
        for instruction in instructions
        if instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
        or (instruction.opname == "LOAD_ATTR" and instruction.argval in _MUTATING_METHODS)
    }
    return {
        instruction.argval
        for instruction in instructions
        if instruction.opname in stores
        or (instruction.opname in load_opcodes and _get_start(instruction) in starts)
    }


def _find_state_attributes(cls: type) -> set[str]:
    """Attributes that a method other than the constructor assigns or mutates."""
    members: Mapping[str, Any] = {k: v for base in cls.__mro__ for k, v in vars(base).items()}
    return {
        attribute
        for name, member in members.items()
        if isinstance(member, types.FunctionType) and name not in ("__init__", "__post_init__")
        for attribute in _find_mutated(list(_walk_instructions(member.__code__)), {"LOAD_ATTR"})
    }


def _get_start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    assert instruction.positions
    return instruction.positions.lineno, instruction.positions.col_offset
