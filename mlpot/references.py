"""Naming a user's function or class in a model file, and finding it again."""

import hashlib
import importlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from mlpot.errors import InputError

_FILE_MODULE_PREFIX = "_mlpot_file_"


@dataclass(frozen=True)
class CodeReference:
    """Where a piece of Python code lives."""

    module: str | None  # None for a file that was run or loaded by its path
    name: str  # dotted, within the module
    file: str | None
    sha256: str | None  # of the whole file, since helpers and constants count as much as the function

    def __str__(self) -> str:
        return f"{self.module or self.file}:{self.name}"

    def to_json(self, folder: Path) -> dict[str, Any]:
        """As stored in a model in `folder`. The relative path lets the two be moved together."""
        try:
            relative = self.file and Path(os.path.relpath(self.file, folder)).as_posix()
        except ValueError:  # another drive
            relative = None
        return {**vars(self), "relative_file": relative}

    @classmethod
    def from_json(cls, entry: dict[str, Any], folder: Path) -> "CodeReference":
        file = entry["file"]
        if file is not None:
            places = [folder / (entry["relative_file"] or file), Path(file), folder / Path(file).name]
            file = str(next((place for place in places if place.is_file()), Path(file)).resolve())
        return cls(entry["module"], entry["name"], file, entry["sha256"])

    def resolve(self) -> Any:
        """Import the code, which runs it, and warn if it is not what it was."""
        module = self._import()
        if self.sha256 is not None and _digest(getattr(module, "__file__", None)) != self.sha256:
            warnings.warn(
                f"the source of {self} has changed since the model was saved, so its energies may differ",
                stacklevel=2,
            )
        return _attribute(module, self.name)

    def _import(self) -> ModuleType:
        if self.module is not None:
            present = self.file is not None and Path(self.file).is_file()
            try:
                with _searching(_import_root(self.module, Path(self.file or "")) if present else None):
                    module = importlib.import_module(self.module)
                # An unrelated module of the same name must not stand in for the file.
                if not present or _digest(module.__file__) in (self.sha256, _digest(self.file)):
                    return module
            except ImportError as error:
                if not present:
                    raise InputError(
                        f"cannot import {self} ({error}): install it, or put its file beside the model"
                    ) from error
        return _import_file(Path(self.file or ""))


def find_code(specification: str) -> tuple[Any, CodeReference]:
    """The object that "file.py:name" or "package.module:name" stands for."""
    location, _, name = specification.rpartition(":")
    if not location or not name:
        raise InputError(f'expected "file.py:function" or "package.module:function", not {specification!r}')
    if location.endswith(".py"):
        module = _import_file(Path(location))
    else:
        try:
            with _searching(Path.cwd()):
                module = importlib.import_module(location)
        except ImportError as error:
            raise InputError(f"cannot import {location!r} for {specification!r}: {error}") from error
    return _attribute(module, name), _reference_in(module, name)


def reference_to(code: Any) -> CodeReference | None:
    """How another process could import `code`, or None if it could not."""
    owner, suffix = (code.__self__, f".{code.__name__}") if inspect.ismethod(code) else (code, "")
    module = sys.modules.get(
        getattr(code.func if isinstance(code, partial) else code, "__module__", None) or ""
    )
    if module is None or getattr(code, "__name__", "") == "<lambda>":
        return None
    if module.__name__ == "__main__" and not Path(getattr(module, "__file__", "")).is_file():
        return None
    candidates = dict(vars(module))
    qualified = getattr(owner, "__qualname__", "")
    if "." in qualified and "<locals>" not in qualified:
        with suppress(InputError):
            candidates[qualified] = _attribute(module, qualified)
    names = [name for name, value in candidates.items() if value is owner]
    return _reference_in(module, (qualified if qualified in names else names[0]) + suffix) if names else None


def warn_if_unguarded_script(reference: CodeReference) -> None:
    """Loading imports the file, which would run all of a script that has no main guard."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or reference.file != str(Path(script).resolve()):
        return
    if not re.search(rb"__name__\s*==\s*['\"]__main__", Path(script).read_bytes()):
        warnings.warn(
            f"{reference.name} is defined in the script {script}, which loading the model will run again. "
            "Move it to its own file, or put the script's work under `if __name__ == '__main__':`.",
            stacklevel=2,
        )


def _reference_in(module: ModuleType, name: str) -> CodeReference:
    file = getattr(module, "__file__", None)
    by_path = module.__name__ == "__main__" or module.__name__.startswith(_FILE_MODULE_PREFIX)
    return CodeReference(
        None if by_path else module.__name__, name, file and str(Path(file).resolve()), _digest(file)
    )


def _digest(file: str | Path | None) -> str | None:
    if file is None or not Path(file).is_file():
        return None
    return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _attribute(module: ModuleType, name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise InputError(f"{getattr(module, '__file__', module.__name__)} defines no {name!r}") from error


def _import_root(module: str, file: Path) -> Path | None:
    depth = module.count(".") + (file.name == "__init__.py")
    return file.parents[depth] if depth < len(file.parents) else None


@contextmanager
def _searching(folder: Path | None) -> Iterator[None]:
    """Let code import its neighbors, as it could when it was run from its own folder."""
    added = [] if folder is None else [str(folder)]
    sys.path.extend(added)
    try:
        yield
    finally:
        for entry in added:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(entry)]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"cannot find the Python file {path}")
    path = path.resolve()
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is not None and Path(script).resolve() == path:
        return sys.modules["__main__"]
    source = path.read_bytes()
    name = _FILE_MODULE_PREFIX + hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            # From the text that was hashed, since cached bytecode can miss a quick edit.
            with _searching(path.parent):
                exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"importing {path} failed with {type(error).__name__}: {error}") from error
    return sys.modules[name]
