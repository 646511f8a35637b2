"""Noticing when a global, attribute or table that a traced call read has changed since."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

# Comparing a larger array at every step would cost too much. The periodic comparison still covers it.
_LARGEST_ARRAY = 10_000


class Reads:
    """What one traced call read."""

    def __init__(self) -> None:
        self._entries: list[tuple[Hashable, str, Callable[[], Any], Callable[[], bool]]] = []

    def add(
        self, holder: Any, name: str, read: Callable[[], Any], written: Callable[[], bool] = bool
    ) -> None:
        """`written` tells afterwards whether the call itself changed it, as it does a counter or scratch."""
        self._entries.append(((id(holder), name), name, read, written))

    def add_entry(self, holder: Any, name: str, original: Any, copy: Any) -> None:
        """One name of a namespace, whose stand-in is already in `copy`."""
        first = copy[name]
        self.add(holder, name, partial(original.get, name), lambda: copy.get(name) is not first)

    def add_array(self, original: np.ndarray, copy: np.ndarray) -> None:
        kind = type(copy)
        if original.size <= _LARGEST_ARRAY:
            self.add(original, "an array", original.tobytes, lambda: type(copy) is not kind)

    def unwritten(self) -> dict[Hashable, tuple[str, Callable[[], Any]]]:
        return {key: (name, read) for key, name, read, written in self._entries if not written()}


class Watch:
    """A compiled graph has such values built in, and must not outlive them."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[str, Callable[[], Any], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a potential has no compiled graphs, so it has nothing to watch.
        return Watch, ()

    def include(self, reads: Reads) -> None:
        self._seen = {
            key: (name, read, read()) for key, (name, read) in reads.unwritten().items()
        } | self._seen

    def remember(self) -> None:
        self._seen = {key: (name, read, read()) for key, (name, read, _) in self._seen.items()}

    def changed(self) -> str | None:
        """The name of something that is not as it was remembered."""
        for name, read, seen in self._seen.values():
            if (now := read()) is not seen and not _same(now, seen):
                return name
        return None


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_same, now, before))
    return isinstance(now, bytes | int | float | str | np.generic) and bool(now == before)
