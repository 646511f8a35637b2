"""A pair energy that cannot be traced, as polynomials on short intervals that are checked against it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols
from numpy.polynomial import chebyshev, polynomial
from torch import Tensor

from mlpot.compiler.places import Places
from mlpot.errors import WrapError
from mlpot.func.module_watch import places_read_by

# From (count,) distances in Å to as many energies in eV.
PairEnergy = Callable[[np.ndarray], np.ndarray]

# A place is a distance in the table's own unit, in which the knots are whole numbers. They are evenly spaced
# in the root of the distance, so they are closest where a pair energy is steepest.
_INTERVALS, _SHORTEST = 150, 0.0503  # the latter in cutoffs
_DEGREE = 7
# Within an interval, from its middle: where the polynomial is fitted, and where its error is then largest.
_NODES, _CHECKS = chebyshev.chebpts1(_DEGREE + 1) / 2, np.array([-0.5, 0, 0.5])
# Of the energy plus its change over 1 Å, and in eV. The slope's error is some thousand times that for each Å.
_RELATIVE, _ABSOLUTE = 2e-12, 1e-13
# A few places where the function changes form are found, and it may fail on a few intervals beyond those.
_MOST_BREAKS, _MOST_GAPS = 8, 4
# In eV. No pair comes where its energy is larger, so gaps do not count there.
_OUT_OF_REACH = 100.0


class NotSmoothError(WrapError):
    """No polynomials follow the function."""


class _Pieces(NamedTuple):
    """Of one pair of elements. Each interval has two, of which the second begins at its break."""

    coefficients: np.ndarray  # (intervals, 2, degree + 1), in the place less the middle's. NaN in a gap.
    breaks: np.ndarray  # (intervals,) from the middle


class _Witness(NamedTuple):
    """What the function gave for one pair of elements. The first sample is the most likely to tell."""

    energy: PairEnergy
    places: np.ndarray
    values: np.ndarray  # eV


class PairTable:
    """Gives NaN wherever it has not been found to follow the function. A copy or a pickle is empty."""

    def __init__(self, cutoff: float) -> None:
        self._cutoff, self._start = cutoff, (_SHORTEST * cutoff) ** 0.5
        self._step = (cutoff**0.5 - self._start) / _INTERVALS
        self._pieces: dict[tuple[int, int], _Pieces] = {}
        self._witnesses: list[_Witness] = []
        self._code: Any = None
        self._reads = Places()

    def __reduce__(self) -> tuple[Any, ...]:
        # What the function reads may have changed since, unwatched.
        return PairTable, (self._cutoff,)

    def __contains__(self, pair: tuple[int, int]) -> bool:
        return pair in self._pieces

    @property
    def shortest(self) -> float:
        """In Å: from here on it has every pair of elements, but for any gaps."""
        firsts = [np.isfinite(each.coefficients[:, 0, 0]).argmax() for each in self._pieces.values()]
        return float(self._distances(max(firsts, default=0)))

    def add(self, pair: tuple[int, int], energy: PairEnergy, code: Any) -> None:
        """It takes about 1,700 distances. `code` is the user's, behind `energy`. May raise NotSmoothError."""
        middles = np.arange(_INTERVALS) + 0.5
        fits, samples = map(np.array, zip(*(self._fit(energy, each, each) for each in middles), strict=True))
        pieces = _Pieces(np.stack([fits, fits], axis=1), np.ones(_INTERVALS))
        is_good = np.isfinite(fits[:, 0])
        for k in np.flatnonzero(is_good[:-2] & ~is_good[1:-1] & is_good[2:])[::-1][:_MOST_BREAKS] + 1:
            place = self._break(energy, k, fits[k - 1], fits[k + 1])
            sides = [self._fit(energy, place + side, middles[k])[0] for side in (-0.5 - 1e-11, 0.5 + 1e-11)]
            pieces.coefficients[k], pieces.breaks[k] = sides, place - middles[k]
        is_gap = np.isnan(pieces.coefficients).any(axis=(1, 2))
        # Below an eighth of the cutoff even a smooth power is too steep.
        matters = (np.abs(samples) < _OUT_OF_REACH) & (self._distances(middles) > self._cutoff / 8)
        if len(gaps := middles[is_gap & matters]) > _MOST_GAPS or is_gap[_INTERVALS // 2 :].all():
            low, high = self._distances(gaps[[0, -1]] if len(gaps) else np.array([0, _INTERVALS]))
            raise NotSmoothError(f"it is not smooth to 12 digits between {low:.3g} and {high:.3g} Å")
        places, values = middles[is_good], samples[is_good]
        order = np.lexsort([np.abs(self._distances(places) - 0.55 * self._cutoff), values == 0])
        self._witnesses.append(_Witness(energy, places[order], values[order]))
        self._pieces[pair], self._code, self._reads = pieces, code, places_read_by(code)

    def holds(self) -> bool:
        """Whether the function still gives what it gave.

        Opaque code may have state that cannot be watched, so it is called once for each pair of elements;
        and for every interval if something that it can read in Python has changed.
        """
        some = slice(1 if self._reads.are_unchanged() else None)
        for energy, places, values in self._witnesses:
            errors = np.abs(self._energies(energy, places[some]) - values[some])
            if not (errors <= _RELATIVE * np.abs(values[some]) + _ABSOLUTE).all():
                return False
        if not self._reads.are_unchanged():
            self._reads = places_read_by(self._code)
        return True

    def __call__(self, distances: Tensor, numbers_i: Tensor | None, numbers_j: Tensor | None) -> Tensor:
        """(pairs,) eV. Without numbers, those of the pair (0, 0)."""
        nothing = _Pieces(np.full((_INTERVALS, 2, _DEGREE + 1), np.nan), np.ones(_INTERVALS))
        coefficients, breaks = map(np.concatenate, zip(*self._pieces.values(), nothing, strict=True))
        places = (distances.sqrt() - self._start) * (1 / self._step)
        knots = places.detach().floor().clamp(0, _INTERVALS - 1)
        offsets, rows = places - knots - 0.5, knots.long()
        if numbers_i is not None and numbers_j is not None:
            rows = rows + self._first_rows(numbers_i, numbers_j)
        if (breaks < 1).any():
            rows = 2 * rows + (offsets >= distances.new_tensor(breaks)[rows]).long()
        else:
            coefficients = coefficients[:, 0]
        highest, *others = map(distances.new_tensor, coefficients.reshape(-1, _DEGREE + 1).T[::-1].copy())
        energies = highest[rows]
        for column in others:
            energies = energies * offsets + column[rows]
        return torch.where(places < 0, torch.nan, energies)

    def _first_rows(self, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        elements = sorted({number for pair in self._pieces for number in pair})
        kinds = np.full(len(chemical_symbols), len(elements))
        kinds[elements] = range(len(elements))
        firsts = np.full((len(elements) + 1,) * 2, len(self._pieces) * _INTERVALS)
        for k, (a, b) in enumerate(self._pieces):
            firsts[kinds[a], kinds[b]] = firsts[kinds[b], kinds[a]] = k * _INTERVALS
        kind_of = numbers_i.new_tensor(kinds)
        return numbers_i.new_tensor(firsts.ravel())[kind_of[numbers_i] * len(firsts) + kind_of[numbers_j]]

    def _distances(self, places: Any) -> Any:
        # Just inside, for a function that has the same cutoff itself.
        return np.minimum((self._start + self._step * places) ** 2, self._cutoff * (1 - 1e-14))

    def _energies(self, energy: PairEnergy, places: np.ndarray) -> np.ndarray:
        try:
            energies = energy(self._distances(places))
        except WrapError:
            return np.full(len(places), np.nan)
        return np.where(np.isfinite(energies), energies, np.nan)

    def _fit(self, energy: PairEnergy, middle: float, origin: float) -> tuple[np.ndarray, float]:
        """On one interval's width: the coefficients about `origin`, or NaN; and the energy in its middle."""
        values = self._energies(energy, middle + np.concatenate([_NODES, _CHECKS]))
        # Less one of them, so that a large constant costs the slope no digits.
        changes, size = values - values[0], np.abs(values).max()
        fit = np.linalg.solve(polynomial.polyvander(_NODES, _DEGREE), changes[: len(_NODES)])
        error = np.abs(polynomial.polyval(_CHECKS, fit) - changes[len(_NODES) :]).max()
        slope = np.ptp(values) / np.ptp(self._distances(middle + _CHECKS))
        if not error <= _RELATIVE * (size + slope) + _ABSOLUTE:
            return np.full(_DEGREE + 1, np.nan), values[-2]
        moved = np.array(
            [polynomial.polyval(origin - middle, polynomial.polyder(fit, k)) for k in range(len(fit))]
        )
        moved[0] += values[0]
        return moved / np.cumprod([1, *range(1, _DEGREE + 1)]), values[-2]

    def _break(self, energy: PairEnergy, interval: int, before: np.ndarray, after: np.ndarray) -> float:
        """The place within it where the function passes from the polynomial before it to the one after."""
        low, high = -0.5, 0.5
        for _ in range(42):
            offset = (low + high) / 2
            (value,) = self._energies(energy, np.array([interval + 0.5 + offset]))
            sides = polynomial.polyval(offset + 1, before), polynomial.polyval(offset - 1, after)
            low, high = (offset, high) if abs(sides[0] - value) < abs(sides[1] - value) else (low, offset)
        return interval + 0.5 + (low + high) / 2
