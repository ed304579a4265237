"""Digests of code and arguments, so that a changed plug-in is never served a stale result."""

import ast
import dis
import functools
import hashlib
import inspect
import logging
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from importlib.metadata import distributions
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from fedsim.settings.plugins import Plugin
from fedsim.study.source import code_digest

_LIBRARIES = {
    "fedsim",
    "flwr",
    "flwr_datasets",
    "numpy",
    "opacus",
    "pandas",
    "scipy",
    "shap",
    "sklearn",
    "torch",
    "torchvision",
}
_PLAIN = None | int | float | complex | str | bytes | range | slice | Enum | PurePath | np.generic | np.dtype


class Unreadable(Exception):
    """Names the code or the value that cannot be digested."""


def plugin_digests(plugin: Plugin, group: str) -> tuple[str, str]:
    """Digest a plug-in twice: the user's source files behind it, and all that it depends on."""
    target = plugin.load(group)
    walk = _Walk()
    walk.read_installed(_package(_module_name(target)))
    walk.add([target, dict(plugin.arguments)])
    sources = "".join(sorted(set(walk.sources.values())))
    source_digest = hashlib.sha256(sources.encode()).hexdigest()[:16] if sources else ""
    return source_digest, source_digest + walk.digest.hexdigest()


def _module_name(value: object) -> str:
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _as_array(tensor: Any) -> np.ndarray:
    """Convert a tensor to an array, with floats as float64, since NumPy has no bfloat16."""
    return np.asarray((tensor.double() if tensor.is_floating_point() else tensor).numpy())


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Name the packages that pip has put into a folder, as with `--target`."""
    records = (distribution.read_text("RECORD") or "" for distribution in distributions(path=[str(folder)]))
    return frozenset(line.partition("/")[0] for record in records for line in record.splitlines())


def _is_library(package: str) -> bool:
    """Say whether an imported package was installed, and is no folder or file of the user's."""
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return _is_installed(file) or (file.stem == "__init__" and package in _installed_in(file.parents[1]))


def _user_search_path() -> list[Path]:
    """List the folders on the import path that hold no installed packages."""
    return [
        folder
        for folder in (Path(entry).absolute() for entry in ("", *sys.path))
        if not _is_installed(folder)
    ]


class _Walk:
    """Digests the user's modules, the code as loaded, and every value that this code refers to.

    The user's own code is whatever lies outside installed packages.
    """

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.sources: dict[Path, str] = {}
        self._modules: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}

    def _note(self, *parts: object) -> None:
        self.digest.update(repr(parts).encode())

    def _is_users(self, module_name: str) -> bool:
        """Say whether a module is the user's code, and not a library's."""
        package = _package(module_name)
        if package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__"):
            return False
        file = getattr(sys.modules.get(module_name), "__file__", None) or ""
        return not (_is_installed(Path(file)) or _is_library(package))

    def read_installed(self, package: str) -> None:
        """Digest the files of the plug-in's own package, if it is installed: a new copy may keep its version.

        Their bytes will do. To parse and follow all the code of one like timm takes a minute.
        """
        if package in _LIBRARIES or not _is_library(package):
            return
        first = Path(sys.modules[package].__file__ or "")
        for file in first.parent.rglob("*.py") if first.stem == "__init__" else [first]:
            self.sources[file] = hashlib.sha256(file.read_bytes()).hexdigest()

    def _read(self, module_name: str, wanted_for: str) -> None:
        """Digest the source of a user's module, and of the user's modules that it refers to."""
        if module_name in self._modules or not self._is_users(module_name):
            return
        self._modules.add(module_name)
        module = sys.modules.get(module_name)
        file = Path(getattr(module, "__file__", None) or "")
        if file.is_file():
            self._read_file(file, file.parents[module_name.count(".") + (file.stem == "__init__")])
        elif not hasattr(module, "__path__"):  # a namespace package has no source of its own
            raise Unreadable(f"the source of {wanted_for}")
        for value in list(vars(module).values()):
            if isinstance(value, ModuleType) or inspect.isclass(value) or inspect.isfunction(value):
                self._read(_module_name(value), wanted_for)

    def _read_file(self, file: Path, root: Path) -> None:
        """Digest a source file, and the user's files that it imports.

        Imports are read from the source: a constant, or an import inside a function, leaves no global module.
        """
        if file in self.sources:
            return
        source = file.read_bytes()
        tree = ast.parse(source) if file.suffix == ".py" else None
        self.sources[file] = code_digest(tree) if tree else hashlib.sha256(source).hexdigest()
        for statement in ast.walk(tree) if tree else ():
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                continue
            level, origin = getattr(statement, "level", 0), getattr(statement, "module", None)
            for base in [file.parents[level - 1]] if level else [root, *_user_search_path()]:
                for alias in statement.names:
                    place, names = base, f"{origin or ''}.{alias.name}".strip(".").split(".")
                    for part in names:
                        place /= part
                        for candidate in (place.with_name(f"{part}.py"), place / "__init__.py"):
                            if candidate.is_file() and (level or self._is_users(names[0])):
                                self._read_file(candidate, root if level else base)

    def add(self, value: Any) -> None:
        """Add any value to the digest, with all that it holds."""
        if isinstance(value, _PLAIN):
            return self._note(value)
        if id(value) in self._seen and not isinstance(value, tuple):
            return self._note("again", self._seen[id(value)][0])
        self._seen.setdefault(id(value), (len(self._seen), value))
        if isinstance(value, ModuleType | type) or inspect.isroutine(value):
            return self._add_code(value)
        self.add(type(value))
        if isinstance(value, Plugin):
            self.add([value.load("plug-in"), dict(value.arguments)])
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note(value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
        elif "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            self.add([str(value.dtype), _as_array(value.detach().cpu())])
        elif isinstance(value, Mapping):
            self._add_all(value.items())
        elif isinstance(value, set | frozenset):
            self._add_all(sorted(value, key=repr))
        elif isinstance(value, list | tuple | deque | np.ndarray):
            self._add_all(value)
        elif isinstance(value, property):
            self._add_all((value.fget, value.fset))
        elif not isinstance(value, logging.Logger):
            self._add_state(value)

    def _add_all(self, values: Any) -> None:
        for value in values:
            self.add(value)
        self._note("end")

    def _add_state(self, value: Any) -> None:
        """Add an object by the state that pickle would store."""
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            raise Unreadable(f"a value of the type {type(value).__name__}") from None
        self._add_all([reduced] if isinstance(reduced, str) else reduced[1:3])

    def _add_code(self, value: Any) -> None:
        """Add a module, class or function: a library's by name and version, the user's by its code."""
        if isinstance(value, staticmethod | classmethod):
            return self.add(value.__func__)
        if inspect.ismethod(value):
            return self._add_all((value.__func__, value.__self__))
        module_name = _module_name(value)
        name = getattr(value, "__qualname__", module_name)
        self._note(module_name, name)
        if not hasattr(value, "__module__") and not isinstance(value, ModuleType):
            return None
        if not self._is_users(module_name):
            return self._note(str(getattr(sys.modules.get(_package(module_name)), "__version__", "")))
        self._read(module_name, name)
        if inspect.isclass(value):
            self._add_all(value.__bases__)
            self._add_all(
                (key, item)
                for key, item in vars(value).items()
                if inspect.isroutine(item) or not key.startswith(("__", "_abc_"))
            )
        elif inspect.isfunction(value):
            names = self._add_bytecode(value.__code__)
            used = {key: value.__globals__[key] for key in names if key in value.__globals__}
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            self._add_all((value.__defaults__, value.__kwdefaults__, closure, used))
            for module in used.values():
                if isinstance(module, ModuleType) and self._is_users(module.__name__):
                    self.add({key: vars(module)[key] for key in names if key in vars(module)})
        elif hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__)

    def _add_bytecode(self, code: CodeType) -> list[str]:
        """Add a function's bytecode, and return the names that it uses.

        The source alone is not enough: the file may have changed since it was imported.
        """
        names = list(code.co_names)
        # By instruction, since a docstring is a constant that none loads, and shifts the others' numbers.
        for step in dis.get_instructions(code):
            value = step.argval
            if isinstance(value, CodeType):
                names += self._add_bytecode(value)
            elif step.opname != "NOP":
                self._note(step.opname, sorted(map(repr, value)) if isinstance(value, frozenset) else value)
        return names
