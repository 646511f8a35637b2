"""Labelled frames as NumPy arrays, whether they are held in memory or on disk."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.geometry import find_mic

from mlpot.core.geometry import Structure
from mlpot.data.labels import labels_of, weights_of
from mlpot.errors import InputError


class Frame(NamedTuple):
    """All that training needs of one structure."""

    structure: Structure
    labels: dict[str, np.ndarray]  # those it has of energy () eV, forces (atoms, 3) eV/Å, stress (6,) eV/Å³
    weights: tuple[float, float, float]  # of energy, forces and stress in the loss
    place: str  # the words that say where it came from


def labelled(placed: Iterable[tuple[Atoms, str]], source: str) -> Iterator[Frame]:
    """Each of `placed` as a frame. Between them they must have something to learn from or compare with."""
    keys: set[str] = set()
    found = False
    for atoms, place in placed:
        try:
            frame = Frame(Structure.from_atoms(atoms), labels_of(atoms), weights_of(atoms), place)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        found = found or "energy" in frame.labels or "forces" in frame.labels
        if not found:
            keys.update(atoms.info, atoms.arrays)
        yield frame
    if not found:
        raise InputError(
            f"{source} has no energies or forces. Its keys are {', '.join(sorted(keys))}; the energy_key and "
            "forces_key options choose among those of a file. An Atoms needs them in its calculator's "
            "results, as from SinglePointCalculator or mlpot.predict."
        )


def numbered(atoms: Iterable[Atoms], source: str) -> Iterator[tuple[Atoms, str]]:
    """Each with its place, if the results in its calculator are its own."""
    for index, each in enumerate(atoms):
        place = f"{source}, frame {index}"
        if getattr(each.calc, "results", None) and _has_moved(each):
            if not isinstance(each.calc, SinglePointCalculator):
                raise InputError(
                    f"{place}: the results in its calculator are those of another geometry, as when frames "
                    "share one. mlpot.predict(mlpot.wrap(calculator), frames) gives each its own"
                )
            # Not refused, since a user may have converted the positions and the results alike.
            warnings.warn(f"{source}: some frames were changed after they were labelled", stacklevel=2)
        yield each, place


def _has_moved(atoms: Atoms) -> bool:
    """Since its calculator last ran, by more than a shift of all atoms or a wrap into the cell."""
    known: Any = getattr(atoms.calc, "atoms", None)
    if known is atoms:
        return bool(atoms.calc.check_state(atoms))
    if known is None or np.array_equal(known.positions, atoms.positions):
        return False
    if len(known) != len(atoms):
        return True
    moves = atoms.positions - known.positions
    return bool(find_mic(moves - moves[0], atoms.cell, atoms.pbc)[1].max() > 1e-6)


@dataclass(frozen=True, eq=False)
class Frames(Sequence[Frame]):
    """Some of the frames of a list or a cache, at a cost of twelve bytes each."""

    store: Sequence[Frame]
    indices: np.ndarray  # (frames,) into `store`
    sizes: np.ndarray  # (frames,) atoms in each
    elements: list[int]  # the atomic numbers in all of `store`, in order

    @classmethod
    def held(cls, frames: Iterable[Frame]) -> "Frames":
        """All of `frames`, in memory."""
        store = list(frames)
        sizes = np.array([len(frame.structure.numbers) for frame in store], np.int32)
        elements = sorted({number for frame in store for number in frame.structure.elements})
        return cls(store, np.arange(len(store)), sizes, elements)

    @classmethod
    def numbered(cls, atoms: Iterable[Atoms], source: str) -> "Frames":
        return cls.held(labelled(numbered(atoms, source), source))

    @property
    def in_memory(self) -> bool:
        return isinstance(self.store, list)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.subset(index) if isinstance(index, slice) else self.store[self.indices[index]]

    def subset(self, chosen: np.ndarray | slice) -> "Frames":
        return Frames(self.store, self.indices[chosen], self.sizes[chosen], self.elements)

    def followed_by(self, other: "Frames") -> "Frames":
        """In memory only if both are. No frame is read or copied."""
        store: Sequence[Frame] = _Concatenation(self, other)
        sizes, elements = np.append(self.sizes, other.sizes), sorted({*self.elements, *other.elements})
        store = list(store) if self.in_memory and other.in_memory else store
        return Frames(store, np.arange(len(sizes)), sizes, elements)

    def split(self, count: int, seed: int) -> tuple["Frames", "Frames"]:
        """The frames to train on, and up to `count` others chosen at random."""
        held_out = np.zeros(len(self), bool)
        seen: set[int] = set()
        for index in np.random.default_rng(seed).permutation(len(self)):
            if count == 0:
                break
            # Training keeps isolated atoms and one frame of every element, or the model could not know them.
            elements = self[index].structure.elements if len(seen) < len(self.elements) else []
            if seen.issuperset(elements) and self.sizes[index] > 1:
                held_out[index] = True
                count -= 1
            seen.update(elements)
        return self.subset(~held_out), self.subset(held_out)


@dataclass(frozen=True, eq=False)
class _Concatenation(Sequence[Frame]):
    first: Frames
    second: Frames

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: Any) -> Any:
        return self.first[index] if index < len(self.first) else self.second[index - len(self.first)]
