"""Noticing when a global, attribute or table that a traced call read has changed since."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from mlpot.compiler.places import CONTAINERS, Places
from mlpot.tracer.context import package_of

_NUMBERS = (bytes, int, float, complex, str, np.generic)
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, CodeType)
# Their objects lead to half the interpreter, or change by themselves, and hold no parameter of an energy.
_NO_PARAMETERS = frozenset(
    "logging io _io threading _thread random numba llvmlite matplotlib tqdm weakref pathlib re".split()  # noqa: SIM905
    + ["mlpot", "vesin"]
)
# In one object that the tracer does not copy. Any more would slow every step.
_MOST_PARTS = 1000

Look = Callable[[Places], Any]


class Reads:
    """What one traced call read.

    `written` tells afterwards whether the call itself changed it, as it does a counter or scratch memory.
    """

    def __init__(self) -> None:
        self._looks: dict[Hashable, tuple[Look, Callable[[], bool]]] = {}

    def add(self, holder: Any, name: Hashable, look: Look, written: Callable[[], bool] = bool) -> None:
        self._looks[id(holder), name] = look, written

    def add_attribute(self, owner: Any, name: str) -> None:
        self.add(owner, name, lambda places: places.attribute(owner, name))

    def add_entry(self, holder: Any, name: Any, original: Any, copy: Any) -> None:
        """One name of a namespace, whose stand-in is already in `copy`, unless it has no value."""
        first = copy.get(name)
        self.add(
            holder,
            name,
            lambda places: places.entry(original, name),
            lambda: not _same(copy.get(name), first),
        )

    def add_size(self, owner: Any, copy: Any) -> None:
        """Of its attributes, since a new one may hide the class's, or replace a default."""
        size = len(vars(copy))
        look = partial(Places.size, container=vars(owner), label="an attribute")
        self.add(owner, len, look, lambda: len(vars(copy)) != size)

    def add_contents(self, original: Any, copy: Any) -> None:
        """Of a container. If the call adds to it, as to a log or a cache, only what it had is watched."""
        label = "a dictionary" if isinstance(original, dict) else f"a {type(original).__name__}"
        size = len(original)
        self.add(original, label, lambda places: places.contents(original, label), lambda: len(copy) != size)
        if isinstance(original, dict):
            self.add(original, dict, partial(_entries, original, list(original)), lambda: len(copy) == size)

    def add_array(self, original: np.ndarray, copy: np.ndarray) -> None:
        kind = type(copy)
        self.add(
            original, "", lambda places: places.array(original, "an array"), lambda: type(copy) is not kind
        )

    def add_state(self, value: Any) -> None:
        """All the data in an object that is used as it is, such as a spline."""
        if _may_hold_parameters(value):
            self.add(value, "", partial(_state, value))

    def unwritten(self) -> dict[Hashable, Look]:
        return {key: look for key, (look, written) in self._looks.items() if not written()}


class Watch:
    """A graph has such values built in, and neither it nor a kept result may outlive them."""

    def __init__(self) -> None:
        self._looks: dict[Hashable, Look] = {}
        self.places = Places()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a potential has no graphs and no results, so it has nothing to watch.
        return Watch, ()

    def include(self, reads: Reads) -> None:
        for key, look in reads.unwritten().items():
            if self._looks.setdefault(key, look) is look:
                look(self.places)

    def remember(self) -> None:
        """Take all as it is now. That hides a change, so ask for one before doing what may cause another."""
        if not self.places.are_unchanged():
            self.places = Places()
            for look in self._looks.values():
                look(self.places)

    def changed(self) -> str | None:
        """The name of something that no longer has the value that was remembered."""
        for label, now, before in self.places.changes():
            if not _same(now, before):
                return label
        self.remember()
        return None


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_same, now, before))
    return isinstance(now, _NUMBERS) and bool(now == before)


def _entries(dictionary: dict[Any, Any], keys: list[Any], places: Places) -> None:
    for key in keys[:_MOST_PARTS]:
        places.entry(dictionary, key)


def _may_hold_parameters(value: Any) -> bool:
    package = package_of(type(value).__module__)
    return not (value is None or isinstance(value, _NUMBERS + _CODE) or package in _NO_PARAMETERS)


def _state(root: Any, places: Places) -> None:
    label, waiting, seen = f"a {type(root).__name__}", [root], {id(root)}
    # The list grows as it is walked, so the nearest parts come first.
    for count, value in enumerate(waiting):
        if count == _MOST_PARTS:
            return
        for part in _parts(value, label, places):
            if id(part) not in seen and _may_hold_parameters(part):
                seen.add(id(part))
                waiting.append(part)


def _parts(value: Any, label: str, places: Places) -> Iterator[Any]:
    # Asked for first, since Python makes an object's dictionary only then, and holds other things before.
    namespace = getattr(value, "__dict__", None)
    if isinstance(value, np.ndarray):
        places.array(value, label)
        yield from [namespace, *value.flat] if value.dtype == object else [namespace]
    elif isinstance(value, torch.Tensor):
        places.tensor(value, label)
    elif type(value) in CONTAINERS:
        yield from places.contents(value, label)
    elif type(value) is tuple:
        yield from value
    else:
        with suppress(TypeError, ValueError):
            memoryview(value).release()
            places.value(lambda: bytes(memoryview(value)), label)
        yield from places.items(lambda: tuple(gc.get_referents(value)), label)
