"""The first structures to label, which are made with no potential at all."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, zip_longest
from typing import TypeVar

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mlpot.core.geometry import Structure, refuse_coincident_atoms
from mlpot.core.neighbors import pairs_within
from mlpot.data.formats.common import errors_at
from mlpot.data.structures import ESTIMATES, Frame
from mlpot.errors import InputError
from mlpot.networks.periodic_table import electronegativities
from mlpot.simulation.md.start import moving_copy
from mlpot.training.presets import PRESETS
from mlpot.validation.structures import (
    Phase,
    at_rest,
    deformed,
    element_pairs,
    first_of_each_element,
    fragment,
    is_molecular,
    low_planes,
    nearest_distances,
    phase_of,
    repeated,
    repeats_for,
    require_phase,
    shaken,
    slab_of,
    unit_cell,
    with_vacancy,
)

# The width in Å of a cell to label, and its fewest and most atoms. A smaller one cannot melt or diffuse.
_CELL = 7.0, 30, 130
# The user's own is kept from this width and count on, since twice the atoms may cost eight times as much.
_LARGE_ENOUGH = 6.0, 24
# At least: two lengths in Å, and a count.
_SLAB_THICKNESS, _SLAB_WIDTH, _SLAB_ATOMS = 8.0, 5.0, 20
# In lengths of a bond, the most telling first.
_DIMER_LENGTHS = (0.95, 1.35, 0.78, 1.8, 1.13, 2.4)
# On a cell's lengths, likewise.
_SCALES = (1.25, 0.88, 1.6, 1.1, 0.8, 1.4, 2.0, 0.94)
# Where all of a molecule's bonds are short at once, a network may dig a hole that no dimer shows.
_CRUSHED = 0.68
# Beyond this network's cutoff, a label tells it nothing.
_NETWORK = PRESETS["fast"]
# Of the shortest distance: the most that atoms are shaken by, and how close that may bring two.
_AMPLITUDE, _CLOSEST = 0.09, 0.72
_STRAIN = 0.03
# Elements are swapped if their electronegativities differ by less.
_ALIKE = 0.75
_SHAKEN = 20

_Item = TypeVar("_Item")


class Start:
    """One of the user's structures, and the cells that are made from it.

    Attributes:
        cell: It, large enough for MD.
        unit: Of a crystal of atoms with no constraints, the conventional cell. Otherwise None.
    """

    def __init__(self, atoms: Atoms, phase: Phase | None = None) -> None:
        self.given, self.phase, own = atoms, phase or phase_of(atoms), at_rest(atoms)
        # Only these last in a file.
        own.info = {name: x for name, x in own.info.items() if isinstance(x, str | int | float | np.number)}
        self.is_molecular, self._own = is_molecular(own), own
        is_kept = (
            own.constraints
            or self.phase == "molecule"
            or repeats_for(own, *_LARGE_ENOUGH, _CELL[2]).max() == 1
        )
        self.cell = own if is_kept else repeated(own, *_CELL)
        has_defects = self.phase == "crystal" and not (own.constraints or self.is_molecular)
        self.unit = unit_cell(own) if has_defects else None
        self._bond = nearest_distances(own).min()

    @property
    def is_bulk(self) -> bool:
        return self.phase in ("crystal", "liquid")

    def slabs(self) -> list[Atoms]:
        if self.unit is None:
            return []
        # Code that takes the nearest image, or has fixed k-points, is right only in cells like the user's.
        width = max(_SLAB_WIDTH, 0.9 / self._own.cell.reciprocal().lengths().max())
        most = max(_CELL[2], 2 * len(self.cell))
        slabs = [slab_of(self.unit, plane, _SLAB_THICKNESS) for plane in low_planes(self.unit)]
        slabs = [repeated(slab, width, _SLAB_ATOMS, 4 * most) for slab in slabs]
        return [slab for slab in slabs if len(slab) <= most]

    def vacancies(self, inward: float = 0.0) -> list[Atoms]:
        sites = [] if self.unit is None else first_of_each_element(self.cell)
        return [with_vacancy(self.cell, site, inward) for site in sites]

    def shake(self, atoms: Atoms, strength: float, random: np.random.Generator) -> Atoms:
        """`strength` is from 0 to 1. A draw that crushes two atoms is repeated more gently."""
        atoms = atoms.copy()
        atoms.set_constraint()
        least = _CLOSEST * min(self._bond, nearest_distances(atoms).min())
        while len(
            pairs_within(result := shaken(atoms, strength * _AMPLITUDE * self._bond, random), least)[0]
        ):
            strength *= 0.9
        return result

    def strained(self, random: np.random.Generator) -> Iterator[tuple[str, Atoms]]:
        for index, strength in enumerate(random.permutation(np.linspace(0.1, 1, _SHAKEN))):
            # Not all are sheared, which code that knows only a box's lengths refuses.
            strain = random.normal(0, _STRAIN / 2, (3, 3)) * (self.is_bulk and index % 4 > 0)
            scale = random.normal(1, _STRAIN if self.is_bulk else _STRAIN / 3)
            atoms = deformed(self.cell, scale * np.eye(3) + (strain + strain.T) / 2)
            yield "shaken", self.shake(atoms, strength, random)

    def scaled(self, random: np.random.Generator) -> Iterator[tuple[str, Atoms]]:
        # One atom with no neighbor in range would be taken for the free atom.
        cell = self._own if len(self._own) > 1 else self._own.repeat((2, 1, 1))
        for scale in (*_SCALES[:5], *[_CRUSHED] * self.is_molecular, *_SCALES[5:]):
            if scale * self._bond < 0.97 * max(_NETWORK.cutoff, _NETWORK.bonds_in_cutoff * self._bond):
                yield "scaled", self.shake(deformed(cell, scale), 0.2, random)

    def defective(self, random: np.random.Generator) -> Iterator[tuple[str, Atoms]]:
        kinds = {
            "surface": self.slabs(),
            "vacancy": self.vacancies(),
            "swapped": list(self._swapped(random)),
            "interstitial": list(self._interstitials(random)),
        }
        for kind, atoms in _in_turn([[(kind, each) for each in frames] for kind, frames in kinds.items()]):
            yield kind, self.shake(atoms, 0.3, random)

    def _swapped(self, random: np.random.Generator) -> Iterator[Atoms]:
        numbers = self.cell.numbers
        # A cluster is one molecule too, but it has no hydrogen, and may be an alloy.
        if (
            1 in numbers
            or len(numbers) < _LARGE_ENOUGH[1]
            or (self.is_molecular and self.phase != "molecule")
        ):
            return
        for pair in combinations(np.unique(numbers), 2):
            if np.ptp(electronegativities(pair)) < _ALIKE:
                first, second = (random.permutation(np.flatnonzero(numbers == each)) for each in pair)
                fewer = min(len(first), len(second))
                for count in sorted({1, (fewer + 1) // 2}):
                    atoms, sites = self.cell.copy(), np.r_[first[:count], second[:count]]
                    atoms.positions[sites] = atoms.positions[np.roll(sites, count)]
                    yield atoms

    def _interstitials(self, random: np.random.Generator) -> Iterator[Atoms]:
        for site in [] if self.unit is None else first_of_each_element(self.cell):
            atoms, tries = self.cell + self.cell[[site]], random.random((300, 3)) @ self.cell.cell.array
            room = []
            for atoms.positions[-1] in tries:
                room.append(atoms.get_distances(-1, range(len(self.cell)), mic=True).min())
            atoms.positions[-1] = tries[np.argmax(room)]
            yield atoms


def starts_in(frames: Iterable[Frame], phase: Phase | None = None) -> list[Start]:
    starts = []
    for atoms, place in frames:
        with errors_at(place):
            refuse_coincident_atoms(Structure.from_atoms(atoms))
            if len(atoms) == 1 and phase_of(atoms) == "molecule":
                raise InputError(
                    "one free atom has no forces to learn: give a crystal, a liquid or a molecule"
                )
            require_phase(atoms, phase)
            # For constraints and masses that MD refuses.
            moving_copy(atoms)
            starts.append(Start(atoms, phase))
    return starts


def _in_turn(groups: Sequence[Sequence[tuple[str, Atoms]]]) -> list[tuple[str, Atoms]]:
    return [item for row in zip_longest(*groups) for item in row if item is not None]


def evenly_mixed(groups: Sequence[Sequence[_Item]]) -> list[_Item]:
    """One list, in any beginning of which each group has its share."""
    spread = [((index + 0.5) / len(group), item) for group in groups for index, item in enumerate(group)]
    return [item for _, item in sorted(spread, key=lambda each: each[0])]


def _dimers(starts: Sequence[Start]) -> Iterator[tuple[str, Atoms]]:
    pairs = {}
    for atoms in (start.cell for start in starts):
        # Radii misjudge rare gases, and models in reduced units.
        radii, nearest = covalent_radii[atoms.numbers], nearest_distances(atoms)
        first, second, distances = pairs_within(atoms, 1.01 * nearest.max())
        reach = max(_NETWORK.cutoff, 2 * nearest.min())
        tightest = (distances / (radii[first] + radii[second])).min(initial=np.inf)
        factor = tightest if np.isfinite(tightest) and not 0.7 < tightest < 1.3 else 1.0
        for pair in element_pairs(atoms):
            pairs[tuple(atoms.numbers[list(pair)])] = atoms, pair, factor * radii[list(pair)].sum(), reach
    for length in _DIMER_LENGTHS:
        for atoms, pair, bond, reach in pairs.values():
            if length * bond < reach:
                yield "dimer", fragment(atoms, pair, length * bond)


def first_structures(starts: Sequence[Start], count: int, random: np.random.Generator) -> list[Atoms]:
    """At most `count`, each with its `config_type`. However many are left off the end, the rest are a mix."""
    lone = {
        a.numbers[k]: fragment(a, (k,)) for a in (s.cell for s in starts) for k in first_of_each_element(a)
    }
    some = starts[:count]
    strained, scaled, defective = (
        _in_turn([list(make(start, random)) for start in some])
        for make in (Start.strained, Start.scaled, Start.defective)
    )
    rest = evenly_mixed([strained[2:], scaled, defective, list(_dimers(some))])
    frames = [*strained[:2], *(("free atom", atoms) for atoms in lone.values()), *rest][:count]
    return [named(atoms, kind) for kind, atoms in frames]


def named(atoms: Atoms, kind: str) -> Atoms:
    """A copy to be labelled: with no results, velocities or constraints, and with this `config_type`."""
    copy = atoms.copy()
    copy.set_constraint()
    for name in ("momenta", "step", "time_fs", "source_file", *ESTIMATES):
        copy.arrays.pop(name, None)
        copy.info.pop(name, None)
    copy.info = {name: x for name, x in copy.info.items() if not name.startswith("relax_")}
    copy.info["config_type"] = kind
    return copy
