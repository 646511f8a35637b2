"""How far each element's atoms feel another's, found from calls of the code itself."""

from dataclasses import replace
from itertools import product

import numpy as np

from mlpot.errors import LiftError, WrapError
from mlpot.lifting.clusters import Clusters, edge_for
from mlpot.lifting.code import Code

# In Å, by the elements of a center and a neighbor.
Ranges = dict[tuple[int, ...], float]
# Relatively. Where an energy fades, rounding moves its end by less.
_ALIKE = 3e-5
# In Å. Elements that do not interact at this distance are taken never to.
_SHORTEST = 0.5
_DIRECTION = np.array([0.55, 0.58, 0.6]) / np.linalg.norm([0.55, 0.58, 0.6])


class RangeFinder:
    """Moves one atom toward another, up to `limit` Å away, while atoms of all elements stand by.

    Args:
        is_bonded: Whether those stand behind the second atom, as a term for angles needs, or far away.
    """

    def __init__(self, code: Code, clusters: Clusters, limit: float, is_bonded: bool) -> None:
        self._code, self._clusters, self._limit, self._is_bonded = code, clusters, limit, is_bonded
        self._apart: dict[tuple[int, ...], float] = {}
        count, nobody = len(clusters.elements), np.zeros((0, 3))
        ring, larger = (clusters.spacing * _ring(each) for each in (count, max(count, 3)))
        # Those that stand by, and those that move along. Some code fails for a lone atom, or for a lone bond.
        self._settings = [
            (ring - _DIRECTION * 1.25 * limit * (not is_bonded), nobody),
            (nobody, nobody),
            (larger, -larger),
        ]

    def ranges(self, least: Ranges) -> Ranges:
        """Zero for elements that do not interact, and `limit` for those that still do there."""
        found: Ranges = {}
        for pair in product(self._clusters.elements, repeat=2):
            known = (each for each in set(found.values()) if each and self.ends_at(pair, each, _ALIKE))
            if not self._is_bonded and pair[::-1] in found:
                found[pair] = found[pair[::-1]]
            elif least.get(pair) and not self.is_felt(pair, least[pair]):
                found[pair] = least[pair]
            else:
                found[pair] = max(next(known, None) or self._searched(pair), least.get(pair, 0.0))
        # One range needs no mask.
        return {
            pair: max(other for other in found.values() if other <= each * (1 + _ALIKE))
            for pair, each in found.items()
        }

    def ends_at(self, pair: tuple[int, ...], distance: float, precision: float = 1e-6) -> bool:
        if distance == self._limit:
            return self.is_felt(pair, distance)
        return not self.is_felt(pair, distance) and self.is_felt(pair, distance * (1 - precision))

    def is_felt(self, pair: tuple[int, ...], distance: float) -> bool:
        effect, force = self._effect(pair, distance)
        return force > 1e-14 or effect > 1e-15 * (4 * abs(self._apart[pair]) + 10)

    def _searched(self, pair: tuple[int, ...]) -> float:
        inside = outside = self._limit
        while not self.is_felt(pair, inside):
            inside, outside = 0.88 * inside, inside
            if inside < min(0.4 * self._clusters.spacing, _SHORTEST):
                return 0.0
        if inside == self._limit:
            return inside
        while outside - inside > 1e-13 * inside:
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if self.is_felt(pair, middle) else (inside, middle)
        if abs((rounded := float(f"{outside:.9g}")) - outside) < 1e-12 * outside:
            # A perfect lattice may have a shell right there, which counts if the code counts it.
            return rounded * (1 + 1e-13) if self._is_felt_at_exactly(pair, rounded) else rounded
        # An energy that ends as a square is lost in rounding while its force is not, but its root is a line.
        step = 1e-5
        near, far = (self._effect(pair, outside - k * step)[0] ** 0.5 for k in (1, 2))
        if 0 < 1.8 * near < far < 2.02 * near:
            return max(outside, outside - step + step * near / (far - near))
        return outside

    def _is_felt_at_exactly(self, pair: tuple[int, ...], distance: float) -> bool:
        """Along an axis from the origin, where no rounding moves the distance."""
        dimer = self._clusters.bare(pair, np.zeros((2, 3)), edge_for(1.25 * self._limit))
        try:
            near, at, far = (
                self._code.run(replace(dimer, positions=np.outer([0, distance * scale], [1, 0, 0])))[0].sum()
                for scale in (1 - 1e-9, 1, 1 + 1e-9)
            )
        except WrapError:
            return False
        return abs(at - near) < abs(at - far)

    def _effect(self, pair: tuple[int, ...], distance: float) -> tuple[float, float]:
        """On the energy, and on the code's own force. Some code fails for a lone bond, which is one too."""
        if pair not in self._apart:
            try:
                self._apart[pair] = self._at(pair, 1.5 * self._limit)[0]
            except WrapError:
                if len(self._settings) == 1:
                    raise
                self._settings, self._apart = self._settings[1:], {}
                return self._effect(pair, distance)
        try:
            energy, force = self._at(pair, distance)
        except WrapError:
            return np.inf, np.inf
        return abs(energy - self._apart[pair]), force

    def _at(self, pair: tuple[int, ...], distance: float) -> tuple[float, float]:
        """The energy, and the largest component of the code's own force on the atom that moves."""
        (fixed, carried), place = self._settings[0], distance * _DIRECTION
        numbers = [
            *pair,
            *(z for each in (fixed, carried) for z in np.resize(self._clusters.elements, len(each))),
        ]
        vectors = np.vstack([np.zeros(3), place, fixed, place + carried])
        cluster = self._clusters.bare(numbers, vectors, edge_for(1.25 * self._limit))
        energies, gradient = self._code.run(cluster)
        if not np.isfinite(energies).all():
            raise LiftError("it has no finite energy for atoms that are far apart")
        force = 0.0 if gradient is None or len(carried) else np.abs(gradient[1]).max()
        return float(energies.sum()), float(force)


def _ring(count: int) -> np.ndarray:
    """(count, 3) places behind an atom, about one unit from it."""
    angles = 2 * np.pi * np.arange(count) / count
    around = np.stack([np.cos(angles), np.sin(angles)], axis=1) @ np.linalg.svd(_DIRECTION[None])[2][1:]
    return 0.87 * max(1, count / 6) * around - 0.5 * _DIRECTION
