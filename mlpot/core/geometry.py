"""One structure as NumPy arrays, and the checks that it makes sense."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from ase.geometry import minkowski_reduce
from scipy.spatial import KDTree

from mlpot.errors import InputError

# Atoms closer than this, in Å, are at one point.
COINCIDENT_DISTANCE = 1e-6
# Momenta change at every step, and no potential depends on them.
_NOT_DETAILS = ("positions", "numbers", "initial_charges", "momenta")


@dataclass(frozen=True, eq=False)
class Structure:
    """A private copy of all in an `Atoms` that an energy may depend on."""

    positions: np.ndarray  # (atoms, 3) Å
    numbers: np.ndarray  # (atoms,)
    cell: np.ndarray  # (3, 3) Å, one lattice vector in each row
    pbc: np.ndarray  # (3,)
    charges: np.ndarray | None  # (atoms,) e; None where the Atoms has no initial charges
    # What only some wrapped code reads: masses, tags, magnetic moments, a total charge and the like.
    arrays: dict[str, np.ndarray]
    info: dict[str, Any]
    # Whether atoms were left out, so that a total in `info` is not its own.
    is_part: bool = False

    @classmethod
    def from_atoms(cls, atoms: Atoms) -> "Structure":
        if not hasattr(atoms, "positions"):
            raise InputError(f"expected one ase.Atoms, not a {type(atoms).__name__}")
        if len(atoms) == 0:
            raise InputError("the structure has no atoms")
        if not np.isfinite(atoms.positions).all():
            broken = np.flatnonzero(~np.isfinite(atoms.positions).all(axis=1))
            raise InputError(f"NaN or infinite positions for atoms {broken[:10].tolist()}")
        if not np.isfinite(atoms.cell.array).all():
            raise InputError(f"the cell holds NaN or infinity: {atoms.cell.array.tolist()}")
        charges = atoms.arrays.get("initial_charges")
        return cls(
            positions=np.array(atoms.positions, dtype=np.float64, order="C"),
            numbers=atoms.numbers.astype(np.int64),
            cell=np.array(atoms.cell.array, dtype=np.float64, order="C"),
            pbc=atoms.pbc.copy(),
            charges=None if charges is None else charges.astype(np.float64),
            arrays={name: array.copy() for name, array in atoms.arrays.items() if name not in _NOT_DETAILS},
            info=dict(atoms.info),
        )

    def to_atoms(self, positions: np.ndarray | None = None, cell: np.ndarray | None = None) -> Atoms:
        """A new `Atoms`, with its own geometry unless another is given."""
        positions, cell = (self.positions, self.cell) if positions is None else (positions, cell)
        atoms = Atoms(self.numbers, positions, cell=cell, pbc=self.pbc, charges=self.charges, info=self.info)
        atoms.arrays.update({name: array.copy() for name, array in self.arrays.items()})
        return atoms

    def part(self, members: np.ndarray) -> "Structure":
        """The atoms with these indices alone, in the same cell."""
        charges = None if self.charges is None else self.charges[members]
        arrays = {name: array[members] for name, array in self.arrays.items()}
        is_part = self.is_part or len(members) < len(self.numbers)
        atoms = self.positions[members], self.numbers[members]
        return Structure(*atoms, self.cell, self.pbc, charges, arrays, self.info, is_part)

    def details(self) -> tuple[Any, ...]:
        """`arrays` and `info`, in a form that can be compared and hashed."""
        return _fingerprint(self.arrays, self.info)

    def require_charges(self, reader: str) -> None:
        if self.charges is None:
            raise InputError(f"{reader} takes charges, but the structure has none: call set_initial_charges")

    @property
    def elements(self) -> list[int]:
        """The atomic numbers that are present, in order."""
        return np.flatnonzero(np.bincount(self.numbers)).tolist()

    @cached_property
    def volume(self) -> float:
        return volume_of(self.cell)


def numbers_of(elements: Iterable[str | int] | str) -> list[int]:
    """From symbols or atomic numbers, or from text such as "H,C,O"."""
    if isinstance(elements, str):
        elements = elements.replace(",", " ").split()
    if not isinstance(elements, Iterable):
        raise InputError(f'elements must be a list such as ["H", "O"], not {elements!r}')
    return [_number_of(element) for element in elements]


def _number_of(element: Any) -> int:
    if isinstance(element, str) and element in atomic_numbers:
        return atomic_numbers[element]
    if not isinstance(element, str | bool) and element in range(len(chemical_symbols)):
        return int(element)
    raise InputError(f"{element!r} is neither the symbol of an element nor an atomic number")


def volume_of(cell: np.ndarray) -> float:
    """ASE's volume in Å³, which is zero unless the cell has three independent vectors."""
    volume = abs(float(np.linalg.det(cell)))
    return volume if volume > 1e-12 * np.linalg.norm(cell, axis=1).prod() else 0.0


def details_of(atoms: Atoms) -> tuple[Any, ...]:
    """As `Structure.details`."""
    return _fingerprint({k: array for k, array in atoms.arrays.items() if k not in _NOT_DETAILS}, atoms.info)


def _fingerprint(*mappings: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(
        (name, value.tobytes() if isinstance(value, np.ndarray) else repr(value))
        for mapping in mappings
        for name, value in mapping.items()
    )


def full_basis(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """The periodic vectors of `cell`, with orthonormal ones across them in the open rows. (3, 3)"""
    if not pbc.any():
        return np.eye(3)
    _, spans, directions = np.linalg.svd(cell[pbc])
    if spans[-1] <= 1e-12 * spans[0]:
        raise InputError(
            f"pbc is {pbc.tolist()}, but the cell {cell.tolist()} has no volume along the periodic axes: "
            "give a cell, or turn pbc off"
        )
    basis = cell.copy()
    basis[~pbc] = directions[pbc.sum() :]
    return basis


def compact_basis(cell: np.ndarray, pbc: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`full_basis` with the shortest vectors of the same lattice, and the integer matrix that makes them."""
    basis, reduction = full_basis(cell, pbc), np.eye(3, dtype=np.int64)
    # The reduction costs more than a small search, so only skewed cells get it.
    if np.linalg.norm(basis, axis=1).prod() > 2 * abs(np.linalg.det(basis)):
        _, reduction = minkowski_reduce(basis, pbc)
    return reduction @ basis, reduction


@dataclass(frozen=True, eq=False)
class Folded:
    """A structure moved into the most compact cell of its lattice, where a search is cheapest."""

    basis: np.ndarray  # (3, 3) Å
    fractions: np.ndarray  # (atoms, 3): from 0 to 1 along periodic axes, from 0 upward along open ones
    wraps: np.ndarray  # (atoms, 3): the whole vectors of `basis` taken off each atom
    reduction: np.ndarray  # (3, 3) integers: the periodic rows of `basis` are those of `reduction @ cell`

    @classmethod
    def of(cls, structure: Structure) -> "Folded":
        pbc = structure.pbc
        basis, reduction = compact_basis(structure.cell, pbc)
        fractions = structure.positions @ np.linalg.inv(basis)
        wraps = np.where(pbc, np.floor(fractions), 0.0)
        fractions = fractions - np.where(pbc, wraps, fractions.min(axis=0))
        return cls(basis, fractions, wraps, reduction)


def coincidence_error(first: int, second: int) -> InputError:
    return InputError(f"atoms {min(first, second)} and {max(first, second)} are at the same point")


def refuse_coincident_atoms(structure: Structure) -> None:
    """Raise if two atoms are at one point, for callers that build no neighbor list."""
    positions = structure.positions
    if structure.pbc.any():
        folded = Folded.of(structure)
        # The nudge puts an atom on a face of the cell beside its twin on the opposite face.
        nudged = np.where(structure.pbc, (folded.fractions + 1e-9) % 1, folded.fractions)
        positions = nudged @ folded.basis
    distances, indices = KDTree(positions).query(positions, k=2, distance_upper_bound=COINCIDENT_DISTANCE)
    crowded = np.flatnonzero(np.isfinite(distances[:, 1]))
    if len(crowded):
        raise coincidence_error(*indices[crowded[0]].tolist())


def widest_gaps(positions: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between planes of atoms parallel to each face of a periodic cell: (3,) Å, and (3,) their middles as
    fractions of the cell's vectors.
    """
    inverse = np.linalg.inv(cell)
    fractions = np.sort(positions @ inverse % 1, axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1)
    widest = gaps.argmax(axis=0), range(3)
    return gaps[widest] / np.linalg.norm(inverse, axis=0), fractions[widest] + gaps[widest] / 2


def widest_vacuum(atoms: Atoms) -> float:
    """In Å, of a cell that is periodic in all directions."""
    return float(widest_gaps(atoms.positions, atoms.cell.array)[0].max())
