"""Which atoms of a structure a `Subset` takes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.errors import InputError

Indices = int | str | Iterable[int]
Tags = int | Iterable[int]

# Seven digits at most, so that a slip cannot fill the memory.
_RANGE = re.compile(r"(\d{1,7})(?:-(\d{1,7}))?")


@dataclass(frozen=True)
class Selection:
    """By indices or by tags, and never both."""

    atoms: tuple[int, ...] | None
    tags: tuple[int, ...] | None
    invert: bool

    @classmethod
    def of(cls, atoms: Indices | None, tags: Tags | None, invert: bool = False) -> "Selection":
        """From what a user gives."""
        if (atoms is None) == (tags is None):
            raise InputError("choose the atoms either by their indices or by their tags")
        if atoms is None:
            return cls(None, tuple(sorted(set(_integers(tags, "tags")))), bool(invert))
        if isinstance(atoms, str):
            atoms = _from_ranges(atoms)
        elif (atoms := _items(atoms)) and all(isinstance(each, bool) for each in atoms):
            atoms = np.flatnonzero(atoms)
        indices = _integers(atoms, "indices of atoms")
        if len(set(indices)) < len(indices):
            raise InputError("the indices name an atom twice")
        return cls(indices, None, bool(invert))

    def arguments(self) -> dict[str, Any]:
        """Those of `of`, as plain data."""
        given = {"atoms": list(self.atoms)} if self.atoms else {"tags": list(self.tags or ())}
        return {**given, "invert": self.invert}

    def __str__(self) -> str:
        numbers = self.atoms or self.tags or ()
        shown = numbers if len(numbers) < 6 else (*numbers[:2], "...", numbers[-1])
        kind = "atoms" if self.tags is None else "atoms tagged"
        return f"{'all but ' * self.invert}{kind} {', '.join(map(str, shown))}"

    def members(self, structure: Structure) -> np.ndarray:
        """Their indices. Only an inverted selection may be empty, so that a mistyped one never passes."""
        chosen = self._by_index(structure) if self.tags is None else self._by_tag(structure)
        if not self.invert:
            return chosen
        return np.setdiff1d(np.arange(len(structure.numbers)), chosen, assume_unique=True)

    def _by_index(self, structure: Structure) -> np.ndarray:
        indices, count = np.array(self.atoms, np.int64), len(structure.numbers)
        if (beyond := (indices >= count) | (indices < -count)).any():
            raise InputError(f"atom {indices[beyond][0]} is selected, but the structure has {count} atoms")
        if indices.min() < 0 and len(np.unique(indices % count)) < len(indices):
            raise InputError(f"with {count} atoms, a negative index names an atom that is selected already")
        return indices % count

    def _by_tag(self, structure: Structure) -> np.ndarray:
        tags = structure.arrays.get("tags")
        if tags is None:
            raise InputError(
                "atoms are selected by tag, but the structure has none: call set_tags, or give the file a "
                "column `tags`"
            )
        chosen = np.flatnonzero(np.isin(tags, self.tags or ()))
        if not len(chosen):
            raise InputError(
                f"no atom has the tag {' or '.join(map(str, self.tags or ()))}; "
                f"the structure's tags are {np.unique(tags)[:10].tolist()}"
            )
        return chosen


def _items(given: Any) -> list[Any]:
    """As Python's own numbers, from one or several of NumPy's, torch's or its own."""
    items = given if isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0 else [given]
    return [each.tolist() if hasattr(each, "tolist") else each for each in items]


def _integers(given: Any, meaning: str) -> tuple[int, ...]:
    items = _items(given)
    if not items or any(type(each) is not int or abs(each) >= 2**63 for each in items):
        raise InputError(f"{meaning} must be one or more integers, not {given!r:.80}")
    return tuple(items)


def _from_ranges(text: str) -> list[int]:
    indices: list[int] = []
    for word in text.replace(",", " ").split():
        match = _RANGE.fullmatch(word)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f'expected indices and ranges such as "0-8,12", not {text!r:.80}')
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices
