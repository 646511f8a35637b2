"""Noticing when a global or an attribute that a user's torch modules can read has changed."""

import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from mlpot.compiler.places import Places
from mlpot.errors import NotOneGraphError
from mlpot.func.reads import TORCH_CONTAINERS, Reads, is_library
from mlpot.tracer.context import CALCULATORS, package_of


class ModuleWatch:
    """Weights are left out, since graphs take them as inputs.

    Args:
        is_private: Whether nobody else holds the module. Its own attributes are then not looked at again,
            though what they refer to is.

    Attributes:
        places: While they are unchanged, `changed` is False. None until it has first been asked.
    """

    def __init__(self, is_private: bool = False) -> None:
        self._is_private = is_private
        self.places: Places | None = None
        self._reads: Reads | None = None
        self._key: Hashable = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a module has no graphs and no results, so it has nothing to watch.
        return ModuleWatch, ()

    def changed(self, module: nn.Module) -> bool:
        """Since it was last asked."""
        if self.places is not None and self.places.are_unchanged():
            return False
        is_first, before, alive = self.places is None, self._key, self._reads
        own = [part for part in module.modules() if not is_library(type(part).__module__)]
        homes = {CALCULATORS, *(package_of(type(part).__module__) for part in own)}
        self.places, self._key = Places(), None
        with suppress(NotOneGraphError):
            names, private = alive.names if alive else (), own if self._is_private else []
            self._reads = reads = _OwnReads(private, tuple(own), names, partial(_is_foreign, homes))
            weights = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
            constants = [each for each in reads.tensors if id(each) not in weights]
            self.places = reads.places
            self._key = reads.key, *(reads.places.tensor(each, "a tensor") for each in constants)
        return not is_first and self._key != before


def places_read_by(function: Any) -> Places:
    """What it may read, by its bytecode and without running it. None of it, if that is too much to watch."""
    homes = {CALCULATORS, package_of(getattr(function, "__module__", None))}
    with suppress(NotOneGraphError):
        return _OwnReads([], (function,), (), partial(_is_foreign, homes)).places
    return Places()


class _OwnReads(Reads):
    def __init__(self, private: list[nn.Module], *arguments: Any) -> None:
        # Copying a module copies these, so they are as private as it is.
        self._private = {id(vars(module)) for module in private}
        self._private |= {id(vars(module)[name]) for module in private for name in TORCH_CONTAINERS}
        super().__init__(*arguments)

    def _places_for(self, container: Any) -> Places:
        return Places() if id(container) in self._private else self.places

    def _visit_new(self, value: Any, label: str) -> None:
        # mlpot's own objects look after themselves, and keep notes that no result depends on.
        if package_of(type(value).__module__) != "mlpot":
            super()._visit_new(value, label)


def _is_foreign(homes: set[str], module_name: Any) -> bool:
    """Following other installed packages, such as DGL, would find thousands of values to compare."""
    if is_library(module_name) or package_of(module_name) in homes:
        return is_library(module_name)
    return "-packages" in (getattr(sys.modules.get(module_name), "__file__", None) or "")
