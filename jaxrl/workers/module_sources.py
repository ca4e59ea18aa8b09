"""Reads the source of a user's module and of the local modules that it imports."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxrl.utils.imports import Sources

# Code that uses one of these can reach a definition without naming it.
_REFLECTION_NAMES = {"globals", "vars", "getmembers", "__dict__", "__subclasses__"}
_DYNAMIC_IMPORT_NAMES = {"import_module", "__import__"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LIBRARY_PREFIXES = tuple(
    f"{directory}/"
    for directory in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
        Path(__file__).parents[1],
    )
)


def is_local_file(path: str | None) -> bool:
    """Whether `path` is Python source outside the standard library, site-packages and jaxrl."""
    return bool(path and path.endswith(".py") and not path.startswith(_LIBRARY_PREFIXES))


class ModuleGraph:
    """The top-level statements that some definitions depend on, across local modules."""

    def __init__(self) -> None:
        self.files: Sources = {}
        self._names: set[str] = set()  # identifiers that the included statements use
        self._excluded: dict[str, list[tuple[int, ast.stmt]]] = {}
        self._included: dict[str, dict[int, str]] = {}
        self._root_packages: set[str] = set()

    def add_definitions(self, module_name: str, names: Iterable[str]) -> None:
        """Includes `names` of a module. Its package is treated as local even if it is installed."""
        self._root_packages.add(module_name.partition(".")[0])
        self.add_references([module_name], names)

    def add_references(self, module_names: Iterable[str], names: Iterable[str]) -> None:
        """Includes `names` of the local modules among `module_names`."""
        self._names.update(names)
        for module_name in module_names:
            self._add_module(module_name)

    def list_statements(self) -> list[str]:
        """Each module's included statements, without comments, docstrings, layout or paths."""
        while required := [
            (module_name, entry)
            for module_name, entries in self._excluded.items()
            for entry in entries
            if self._is_required(entry[1])
        ]:
            for module_name, entry in required:
                self._excluded[module_name].remove(entry)
                self._include_statement(module_name, *entry)
        return sorted(
            "\n".join(text for _, text in sorted(statements.items()))
            for statements in self._included.values()
        )

    def _add_module(self, name: str) -> None:
        if "." in name:
            self._add_module(name.rpartition(".")[0])
        if name in self.files or not (spec := find_spec(name)) or not spec.origin:
            return
        is_root = name.partition(".")[0] in self._root_packages and spec.origin.endswith(".py")
        if is_root or is_local_file(spec.origin):
            # A module that cannot be read fails when the user's code imports it, if it ever does.
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self.files[name] = spec.origin, Path(spec.origin).read_bytes()
                self._excluded[name] = list(enumerate(ast.parse(self.files[name][1]).body))
                self._included[name] = {}

    def _is_required(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Constant()):
                return False
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), _, []):
                return False
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                has_effect = value and any(isinstance(n, ast.Call) for n in ast.walk(value))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                has_effect = bool(statement.decorator_list)  # a decorator may register it
            case _:
                return True
        return bool(has_effect or name in self._names or self._names & _REFLECTION_NAMES)

    def _include_statement(self, module_name: str, index: int, statement: ast.stmt) -> None:
        nodes = list(ast.walk(statement))
        for node in nodes:
            if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        self._included[module_name][index] = ast.unparse(statement)
        is_package = self.files[module_name][0].endswith("__init__.py")
        package = module_name if is_package else module_name.rpartition(".")[0]
        names = {name for node in nodes for name in _list_identifiers(node)}
        if any(map(_is_dynamic_attribute_access, nodes)):
            names.add("getmembers")
        imported = [name for node in nodes for name in _list_imports(node, package)]
        if names & _DYNAMIC_IMPORT_NAMES:
            imported += [module for name in names for module in _expand_module_prefix(name)]
        self.add_references(imported, names)


def read_local_sources(graph: ModuleGraph) -> Sources:
    """`graph.files`, plus the local modules that are loaded or in the same directories."""
    specs = [getattr(module, "__spec__", None) for module in sys.modules.copy().values()]
    for name, (path, _) in graph.files.items():
        package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
        siblings = pkgutil.iter_modules([str(Path(path).parent)], package and f"{package}.")
        specs += [find_spec(sibling.name) for sibling in siblings]
    files = {}
    for spec in specs:
        if spec and spec.origin and is_local_file(spec.origin):
            with contextlib.suppress(OSError):  # deleted since it was imported
                files[spec.name] = spec.origin, Path(spec.origin).read_bytes()
    return files | graph.files


def find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing parent packages."""
    parent_name = name.rpartition(".")[0]
    with contextlib.suppress(ImportError, ValueError, KeyError):
        if not parent_name or name in sys.modules:
            return importlib.util.find_spec(name)
        if (parent := find_spec(parent_name)) and parent.submodule_search_locations:
            return importlib.machinery.PathFinder.find_spec(name, parent.submodule_search_locations)
    return None


def _list_identifiers(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) | ast.Constant(str(name)):
            return [name]
    return []


def _is_dynamic_attribute_access(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("getattr"), [_, name, *_]):
            return not isinstance(name, ast.Constant)
    return False


def _list_imports(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):  # a relative import outside a package
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _expand_module_prefix(text: str) -> list[str]:
    """The modules that a string in a dynamic import may name: for `graders.`, all submodules."""
    name = text.removesuffix(".")
    if not all(part.isidentifier() for part in name.split(".")) or not (spec := find_spec(name)):
        return []
    locations = spec.submodule_search_locations if text.endswith(".") else None
    return [name, *(module.name for module in pkgutil.iter_modules(locations or [], text))]
