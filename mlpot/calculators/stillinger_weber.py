"""The Stillinger-Weber potential, in eV and Å: Stillinger and Weber, Phys. Rev. B 31, 5262 (1985).

    E_i = 1/2 sum_j A epsilon [B (sigma / r_ij)^p - (sigma / r_ij)^q] exp(sigma / (r_ij - a sigma))
        + sum_j<k lambda epsilon (cos theta_jik - costheta0)^2 u(r_ij) u(r_ik)
    u(r) = exp(gamma sigma / (r - a sigma))

As in LAMMPS, what depends on r_ij comes from the entry "i j j", and the rest from "i j k". Where a file's
"i j j" and "j i i", or "i j k" and "i k j", disagree, LAMMPS's energy depends on the order of the atoms.
This takes the mean of the two.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mlpot.calculators.site_potential import SitePotential
from mlpot.calculators.triplet_parameters import Entry, Triplet, read_triplets

# In the order of a .sw file. The paper's epsilon is 50 kcal/mol.
SILICON = {
    "epsilon": 2.1683,
    "sigma": 2.0951,
    "a": 1.8,
    "lambda": 21.0,
    "gamma": 1.2,
    "costheta0": -1 / 3,
    "A": 7.049556277,
    "B": 0.6022245584,
    "p": 4.0,
    "q": 0.0,
    "tol": 0.0,
}
PAIR_NAMES = ("epsilon", "sigma", "a", "gamma", "A", "B", "p", "q")


class StillingerWeber(SitePotential):
    """The potential in a LAMMPS .sw file, or without one the paper's silicon.

    `labels` picks a file's entries and maps chemical symbols to their labels, as in {"Si": "Si(a)"}.

    Attributes:
        pairs: epsilon, sigma, a, gamma, A, B, p and q, each (elements, elements) with the center first.
        angle_strength: lambda times epsilon, (elements, elements, elements).
        ideal_cosine: costheta0, likewise.
    """

    def __init__(self, path: str | Path | None = None, labels: Mapping[str, str] | None = None) -> None:
        elements: tuple[int, ...] = (14,)
        triplets = {name: np.full((1, 1, 1), value) for name, value in SILICON.items()}
        if path is not None:
            elements, triplets = read_triplets(path, list(SILICON), _find_fault, labels)
        self.pairs = {name: np.einsum("ijj->ij", triplets[name]).copy() for name in PAIR_NAMES}
        self.tolerances = np.einsum("ijj->ij", triplets["tol"]).copy()
        self.angle_strength = triplets["lambda"] * triplets["epsilon"]
        self.ideal_cosine = triplets["costheta0"]
        super().__init__(self._reach(), elements, str(path or "the default Stillinger-Weber set"))

    def _reach(self) -> float:
        return _pair_cutoffs(self.pairs, self.tolerances).max()

    def site_energy(
        self, vectors: np.ndarray, number: int | np.ndarray, neighbor_numbers: np.ndarray
    ) -> np.ndarray:
        """One atom's energy, from the (K, 3) vectors to its neighbors and their (K,) atomic numbers."""
        center, neighbors = self.rows[number][..., None], self.rows[neighbor_numbers]
        pair = {name: table[center, neighbors] for name, table in self.pairs.items()}
        r = np.linalg.norm(vectors, axis=-1)
        inside = r < _pair_cutoffs(self.pairs, self.tolerances)[center, neighbors]
        # Past the cutoff the exponent would change sign and overflow, so it gets a harmless gap there.
        exponent = pair["sigma"] / np.where(inside, r - pair["a"] * pair["sigma"], -1.0)
        ratio = np.where(inside, pair["sigma"] / r, 1.0)
        well = pair["A"] * pair["epsilon"] * (pair["B"] * ratio ** pair["p"] - ratio ** pair["q"])
        two_body = np.where(inside, well * np.exp(exponent), 0.0)

        triplet = center[..., None], neighbors[..., :, None], neighbors[..., None, :]
        directions = vectors / r[..., None]
        cosines = directions @ np.swapaxes(directions, -1, -2)
        fade = np.where(inside, np.exp(pair["gamma"] * exponent), 0.0)
        bending = self.angle_strength[triplet] * (cosines - self.ideal_cosine[triplet]) ** 2
        distinct = ~np.eye(r.shape[-1], dtype=bool)
        three_body = np.where(distinct, bending * fade[..., :, None] * fade[..., None, :], 0.0)
        return (two_body.sum(axis=-1) + three_body.sum(axis=(-2, -1))) / 2


def _pair_cutoffs(pairs: dict[str, np.ndarray], tol: np.ndarray) -> np.ndarray:
    """a sigma, or for a positive `tol` the distance where both exponentials have fallen to it."""
    shortened = tol > 0
    tolerance = np.where(shortened, np.minimum(tol, 0.01), 0.01)  # LAMMPS allows no more
    shortening = np.where(shortened, np.minimum(pairs["gamma"], 1.0) / np.log(tolerance), 0.0)
    return pairs["sigma"] * (pairs["a"] + shortening)


def _find_fault(triplet: Triplet, entry: Entry) -> str | None:
    for name, value in entry.items():
        if value < 0 and name != "costheta0":
            return f"{name} must not be negative"
    return None
