"""Noticing that a run has left the densities and coordinations of its start, or its training data."""

import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from ase.data.vdw_alvarez import vdw_radii
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mlpot.core.geometry import widest_vacuum
from mlpot.core.neighbors import MAXIMUM_NEIGHBORS, pairs_within
from mlpot.networks.base import TrainingRange

GRAMS_PER_CM3 = 1e27 / units.kg

# A factor on the density, which melting stays within.
_FROM_TRAINING_DENSITY = 1.25
# Shares of the start's density or neighbors. A liquid thins out to about a third of its solid before it ends.
_THINNEST, _DENSEST = 0.4, 2.0
# In sums of covalent radii: within which atoms are bonded; and a collapse, of one pair or of most atoms.
BONDED, _COLLAPSED = 1.25, np.array([0.5, 0.65])
# In Å: they touch within this of their van der Waals radii; and no bond stretches by that and holds.
_TOUCHING, _LEAST_STRETCH = 0.7, 1.5
_CONTACT_RADII = np.nan_to_num(np.pad(vdw_radii, (0, 119 - len(vdw_radii)), constant_values=np.nan), nan=2.5)
# With fewer neighbors, a chain that folds or a small cluster that opens changes their number as much.
_FEWEST_TO_COMPARE = 8
# Extrapolation grades that are worth a warning: of one atom, and of more than this share and this count. In
# a long run of many atoms, a hard collision takes a few of them to 4 or so, and does no harm.
_GRADE_OF_ONE, _GRADE_OF_MANY, _MANY_SHARE, _MANY_COUNT = 10.0, 2.0, 0.02, 3
# The share of a run's time that the neighbor searches may take.
_TIME_SHARE = 0.025


class _Pairs(NamedTuple):
    """Each pair once, periodic images included."""

    first: np.ndarray
    second: np.ndarray
    distances: np.ndarray  # Å

    def where(self, kept: np.ndarray) -> "_Pairs":
        return _Pairs(*(column[kept] for column in self))

    def sums(self, radii: np.ndarray) -> np.ndarray:
        return radii[self.first] + radii[self.second]

    def neighbors(self, count: int) -> np.ndarray:
        return np.bincount(self.first, minlength=count) + np.bincount(self.second, minlength=count)

    def closeness(self, radii: np.ndarray) -> np.ndarray:
        """The least and the median distance from an atom to its nearest, in sums of `radii`, up to 1."""
        nearest, shares = np.ones(len(radii)), self.distances / self.sums(radii)
        np.minimum.at(nearest, self.first, shares)
        np.minimum.at(nearest, self.second, shares)
        return np.sort(nearest)[[0, len(nearest) // 2]]

    def pieces(self, count: int) -> np.ndarray:
        return pieces_of(self.first, self.second, count)


def pieces_of(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """(count,) the number of the connected piece that each atom is in, from the (links,) two ends."""
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]


def _pairs_within(atoms: Atoms, radius: float) -> _Pairs | None:
    """None where the cell is too small to list them."""
    if atoms.pbc.all() and 4.2 * radius**3 * len(atoms) > MAXIMUM_NEIGHBORS * atoms.cell.volume:
        return None
    return _Pairs(*pairs_within(atoms, radius))


class _Start:
    """What holds together at the start, judged by the elements' radii. Of a gas of atoms, nothing does.

    Attributes:
        gap: In Å. Pieces this far apart have parted: about twice the longest link that any piece needs.
        pieces: How many there are: molecules, and one body that most atoms are in. None for a gas of atoms.
        neighbors: The mean number within `gap`, if there is such a body and they are enough to compare.
        vacuum: In Å, the widest beside that body in a periodic cell.
        is_bulk: Whether that body fills a periodic cell, so that its density means something.
        cores: (atoms,) Å, the radii that a collapse is judged by.
        collapsed: The `closeness` in those that is one.
    """

    def __init__(self, atoms: Atoms, cutoff: float) -> None:
        self.gap, self.collapsed, self.is_bulk = 2.0, np.zeros(2), bool(atoms.pbc.all())
        # A model in reduced units has atoms far smaller than the element that they are named after.
        self.cores = np.minimum(covalent_radii[atoms.numbers], cutoff / 4)
        self.vacuum = 0.0
        self.pieces: int | None = None
        self.neighbors: float | None = None
        count, radii = len(atoms), _CONTACT_RADII[atoms.numbers] + _TOUCHING / 2
        if (pairs := _pairs_within(atoms, min(2 * radii.max(), cutoff))) is None:
            return
        pairs = pairs.where(pairs.distances < pairs.sums(radii))
        shares = pairs.distances / pairs.sums(covalent_radii[atoms.numbers])
        self.collapsed = _COLLAPSED * pairs.closeness(self.cores)
        touching = pairs.pieces(count)
        body = touching == np.bincount(touching).argmax()
        is_condensed = len(shares) > 0 and body.sum() > count / 2
        links = pairs.where((shares < BONDED) | (body[pairs.first] & is_condensed))
        if np.count_nonzero(links.neighbors(count)) > count / 2:
            self.pieces = links.pieces(count).max() + 1
            longest = max(links.distances.min(), 0.1)
            while links.where(links.distances <= longest).pieces(count).max() + 1 > self.pieces:
                longest *= 1.1
            self.gap = longest + max(longest, _LEAST_STRETCH)
        if is_condensed and (near := _pairs_within(atoms, self.gap)) is not None:
            mean = 2 * len(near.first) / count
            self.neighbors = mean if mean >= _FEWEST_TO_COMPARE else None
        if is_condensed and atoms.pbc.all():
            self.vacuum = widest_vacuum(atoms)
        self.is_bulk = self.is_bulk and is_condensed and self.vacuum < self.gap


class SurroundingsWatch:
    """Warns once when the run leaves its start, and once when it leaves the training data.

    Args:
        atoms: The run's own, while they are at their start.
        cutoff: The potential's, in Å, or infinity.
        ranges: Of the training data of each model that has a record of them.

    Attributes:
        found: Each warning so far, under "start" or "training data".
    """

    def __init__(
        self, atoms: Atoms, cutoff: float, ranges: Sequence[TrainingRange], moves_cell: bool
    ) -> None:
        self._atoms, self._ranges, self._moves_cell = atoms, ranges, moves_cell
        self._start, self._volume = _Start(atoms, cutoff), atoms.cell.volume
        self._mass, self._next_search, self._search_seconds = atoms.get_masses().sum(), 0.0, 0.0
        self.found: dict[str, str] = {}

    def look(
        self, step: int, now: float, grades: np.ndarray | None = None, *, thoroughly: bool = False
    ) -> None:
        """At any (atoms,) extrapolation `grades` and the density every time, and at the neighbors when `now`
        allows: it is `time.monotonic()`.
        """
        if grades is not None and "training data" not in self.found:
            self._note("training data", step, self._grades_against_training(grades))
        searches = thoroughly or now >= self._next_search
        if self._start.is_bulk and (searches or self._moves_cell):
            (a, b, c), (d, e, f), (g, h, i) = self._atoms.cell.array.tolist()
            # Spelled out, since NumPy's determinant would be a tenth of a small step.
            volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
            self._note("training data", step, self._density_against_training(volume))
            self._note("start", step, self._density_against_start(volume))
        if searches:
            start = time.monotonic()
            self._search(step)
            # The quicker of two, so that one pause of the process does not blind it for forty times as long.
            earlier, self._search_seconds = self._search_seconds, time.monotonic() - start
            self._next_search = now + min(earlier, self._search_seconds) / _TIME_SHARE

    def _note(self, reference: str, step: int, change: str | None) -> None:
        if change and reference not in self.found:
            when = f"by step {step:,} the run has left" if step else "the run starts outside"
            doubt = ", so its forces may be wrong" * (reference != "start")
            self.found[reference] = f"{when} the conditions of its {reference}{doubt}: {change}"
            warnings.warn(self.found[reference], stacklevel=2)

    def _grams(self, volume: float) -> str:
        return f"{self._mass / volume * GRAMS_PER_CM3:.3g}"

    def _density_against_start(self, volume: float) -> str | None:
        if _THINNEST < self._volume / volume < _DENSEST:
            return None
        return f"the density has gone from {self._grams(self._volume)} to {self._grams(volume)} g/cm³"

    def _grades_against_training(self, grades: np.ndarray) -> str | None:
        atom = int(grades.argmax())
        if grades[atom] <= _GRADE_OF_MANY:
            return None
        many = max(_MANY_SHARE * len(grades), min(_MANY_COUNT, len(grades) / 2))
        if grades[atom] <= _GRADE_OF_ONE and np.count_nonzero(grades > _GRADE_OF_MANY) <= many:
            return None
        return (
            f"{self._named(atom)} has an extrapolation grade of {grades[atom]:.3g}, and "
            f"{np.count_nonzero(grades > 1):,} of the {len(grades):,} atoms are above 1, where the data end"
        )

    def _density_against_training(self, volume: float) -> str | None:
        density = len(self._atoms) / volume
        for low, high in (known.density for known in self._ranges if known.density):
            if not low / _FROM_TRAINING_DENSITY < density < high * _FROM_TRAINING_DENSITY:
                return (
                    f"the density is {density:.3g} atoms/Å³ ({self._grams(volume)} g/cm³), and the data had "
                    f"{low:.3g} to {high:.3g}"
                )
        return None

    def _search(self, step: int) -> None:
        radii = [self._start.gap] * ("start" not in self.found)
        radii += [known.cutoff for known in self._ranges if "training data" not in self.found]
        if radii and (pairs := _pairs_within(self._atoms, max(radii))) is not None:
            if "training data" not in self.found:
                self._note("training data", step, self._neighbors_against_training(pairs))
            if "start" not in self.found:
                near = pairs.where(pairs.distances < self._start.gap)
                self._note("start", step, self._neighbors_against_start(near))

    def _named(self, atom: int) -> str:
        return f"atom {atom} ({self._atoms.symbols[atom]})"

    def _neighbors_against_training(self, pairs: _Pairs) -> str | None:
        for known in self._ranges:
            counts = pairs.where(pairs.distances < known.cutoff).neighbors(len(self._atoms))
            least, most = known.neighbors
            # Wide, since whole shells of a crystal cross the cutoff as it warms or melts.
            outside = np.maximum(least / 2 - counts, counts - (1.5 * most + 4))
            if outside.max() > 0:
                atom = int(outside.argmax())
                return (
                    f"{self._named(atom)} has {counts[atom]} neighbors within {known.cutoff:g} Å, and the "
                    f"data had {least} to {most}"
                )
        return None

    def _neighbors_against_start(self, pairs: _Pairs) -> str | None:
        start, count = self._start, len(self._atoms)
        if (pairs.closeness(start.cores) < start.collapsed).any():
            closest = (pairs.distances / pairs.sums(start.cores)).argmin()
            first, second, distance = (column[closest] for column in pairs)
            return f"{self._named(first)} and {self._named(second)} have collapsed to {distance:.2g} Å apart"
        mean = 2 * len(pairs.first) / count
        if start.neighbors and not _THINNEST < mean / start.neighbors < _DENSEST:
            return (
                f"the mean number of neighbors within {start.gap:.1f} Å has gone from "
                f"{start.neighbors:.0f} to {mean:.0f}"
            )
        # A vapor can be too dense to be in pieces.
        if start.vacuum > 1.5 * start.gap and widest_vacuum(self._atoms) < start.gap / 2:
            return f"atoms have filled its vacuum of {start.vacuum:.0f} Å"
        if start.pieces and (pieces := pairs.pieces(count)).max() + 1 > start.pieces:
            sizes = np.bincount(pieces)
            return (
                f"it is evaporating or falling apart, with {len(sizes):,} pieces where there "
                f"{'was 1' if start.pieces == 1 else f'were {start.pieces:,}'}. The smallest, with "
                f"{self._named(int(sizes[pieces].argmin()))}, has no neighbors within {start.gap:.1f} Å"
            )
        return None
