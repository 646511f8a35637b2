"""Noticing when a global, attribute or table that a traced call read has changed since."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Comparing a larger array at every step would cost too much. The periodic comparison still covers it.
_LARGEST_ARRAY = 10_000
_MISSING = object()


class Watch:
    """A compiled graph has such values built in, and must not outlive them."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Callable[[], Any], Callable[[], bool]]] = []
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        self._seen: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a potential has no compiled graphs, so it has nothing to watch.
        return Watch, ()

    def add(self, name: str, read: Callable[[], Any], written: Callable[[], bool] = bool) -> None:
        """`written` tells afterwards whether the call itself changed it, as it does a counter or scratch."""
        self._entries.append((name, read, written))

    def add_entry(self, name: str, original: Any, copy: Any) -> None:
        """One name of a namespace, whose stand-in is already in `copy`."""
        first = copy[name]
        self.add(name, lambda: original.get(name, _MISSING), lambda: copy.get(name) is not first)

    def add_array(self, original: np.ndarray, copy: np.ndarray) -> None:
        kind = type(copy)
        if original.size <= _LARGEST_ARRAY:
            self.add("an array", original.tobytes, lambda: type(copy) is not kind)

    def start(self) -> None:
        """Once the traced call has ended."""
        self._readers = [(name, read) for name, read, written in self._entries if not written()]
        self._entries = []
        self.remember()

    def remember(self) -> None:
        self._seen = [read() for _, read in self._readers]

    def changed(self) -> str | None:
        """The name of something that is not as it was remembered."""
        for (name, read), seen in zip(self._readers, self._seen, strict=True):
            if not _same(read(), seen):
                return name
        return None


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_same, now, before))
    return isinstance(now, int | float | str | bytes | np.generic) and bool(now == before)
