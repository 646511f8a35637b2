"""A user's function or class in a model file: by name, or from a notebook by its source."""

import hashlib
import importlib
import inspect
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from mlpot.core.references.cells import is_typed
from mlpot.core.references.comparison import are_alike
from mlpot.core.references.scripts import Script, is_installed
from mlpot.errors import InputError

_FILE_MODULE_PREFIX, _SOURCE_MODULE_PREFIX = "_mlpot_file_", "_mlpot_source_"
# In a module made from a `StoredSource`, the variable that holds that.
_ORIGIN = "__mlpot_origin__"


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
        return {**vars(self), "relative_file": self.file and _relative(self.file, folder)}

    @classmethod
    def from_json(cls, entry: dict[str, Any], folder: Path) -> "CodeReference":
        if "source" in entry:
            places = [*(folder / each for each in entry["relative_folders"] if each), *entry["folders"]]
            folders = [str(Path(place).resolve()) for place in (*places, folder) if places]
            found = tuple(dict.fromkeys(filter(os.path.isdir, folders)))
            return StoredSource(None, entry["name"], None, None, entry["source"], found)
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


@dataclass(frozen=True)
class StoredSource(CodeReference):
    """Code that a model file holds as text."""

    source: str  # of a whole module
    folders: tuple[str, ...]  # in which the user's own modules that it imports may lie

    def __str__(self) -> str:
        return f"the stored source of {re.sub(r'^_[0-9]+_', '', self.name)}"

    def to_json(self, folder: Path) -> dict[str, Any]:
        relative = [_relative(each, folder) for each in self.folders]
        return {
            "name": self.name,
            "source": self.source,
            "folders": self.folders,
            "relative_folders": relative,
        }

    def _import(self) -> ModuleType:
        name = _SOURCE_MODULE_PREFIX + hashlib.sha256(self.source.encode()).hexdigest()[:16]
        return sys.modules.get(name) or self.run_as(name)

    def run_as(self, name: str) -> ModuleType:
        # For messages that quote a line. An entry with no time is never checked against a file.
        file, module = f"<{self} in {name}>", ModuleType(name)
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        vars(module)[_ORIGIN] = self
        return _run(module, self.source, file, self.folders, f"running {self}")


@dataclass(frozen=True, eq=False)
class TypedCode(CodeReference):
    """Code from a notebook. Its source is put together when it is saved, with the constants of that time."""

    code: Any
    owner: type | None = None  # for a method that is taken from this class

    def __str__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: dict[int, Any]) -> "TypedCode":
        return self

    def resolve(self) -> Any:
        return self.code

    def to_json(self, folder: Path) -> dict[str, Any]:
        try:
            return self._verified_source().to_json(folder)
        except InputError as error:
            raise InputError(
                f"{self.name} cannot be saved with its source, because {error}. Define it at the top of a "
                ".py file instead"
            ) from error

    def _verified_source(self) -> StoredSource:
        script = Script(self.owner or self.code)
        packages = [sys.modules[name.partition(".")[0]] for name in sorted(script.modules)]
        files = [Path(str(each.__file__)) for each in packages if not is_installed(each)]
        folders = tuple(dict.fromkeys(str(_import_root("", file.resolve())) for file in files))
        path = f"{script.name}.{self.code.__name__}" if self.owner else script.name
        stored = StoredSource(None, path, None, None, script.text, folders)
        trial = stored.run_as(f"{_SOURCE_MODULE_PREFIX}trial")
        del sys.modules[trial.__name__]
        for name, value in script.values.items():
            if not are_alike(value, vars(trial).get(name)):
                raise InputError(f"the source does not give `{name}` as it now is")
        return stored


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
    """How another process could get `code`, or None if it could not."""
    # An ASE calculator is stored as its class and parameters.
    is_calculator = hasattr(code, "get_potential_energy") and not isinstance(code, type)
    if not is_calculator and is_typed(code):
        return _typed_reference(code)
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


def _typed_reference(code: Any) -> CodeReference:
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    origin = getattr(module, _ORIGIN, None)
    # A model that was loaded is saved again with the text that it came with.
    if module is not None and origin is not None and _attribute(module, origin.name) is code:
        return origin
    named = code.func if isinstance(code, partial) else code
    return TypedCode(None, getattr(named, "__name__", type(named).__name__), None, None, code)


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


def _relative(path: str, folder: Path) -> str | None:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # another drive
        return None


def _digest(file: str | Path | None) -> str | None:
    if file is None or not Path(file).is_file():
        return None
    source = Path(file).read_bytes().replace(b"\r\n", b"\n")
    # Both names are the same modules, and version 0.1.0 took its digests with the shorter one.
    return hashlib.sha256(source.replace(b"\nfrom mlpot.calculators", b"\nfrom calculators")).hexdigest()


def _attribute(module: ModuleType, name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise InputError(f"{getattr(module, '__file__', module.__name__)} defines no {name!r}") from error


def _import_root(module: str, file: Path) -> Path | None:
    depth = module.count(".") + (file.name == "__init__.py")
    return file.parents[depth] if depth < len(file.parents) else None


@contextmanager
def _searching(*folders: str | Path | None) -> Iterator[None]:
    """Let code import its neighbors, as it could when it was run from its own folder."""
    added = [str(folder) for folder in folders if folder is not None]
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
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(path)
    # From the text that was hashed, since cached bytecode can miss a quick edit.
    return _run(module, source, str(path), [str(path.parent)], f"importing {path}")


def _run(
    module: ModuleType, source: str | bytes, file: str, folders: Sequence[str], action: str
) -> ModuleType:
    sys.modules[module.__name__] = module
    try:
        with _searching(*folders):
            exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module.__name__]
        raise InputError(f"{action} failed with {type(error).__name__}: {error}") from error
    # As in any import, the code may have put another module in its place.
    return sys.modules[module.__name__]
