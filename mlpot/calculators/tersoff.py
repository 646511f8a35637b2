"""The Tersoff bond-order potential, in eV and Å.

    E_i = 1/2 sum_j f(r_ij) [A exp(-lambda1 r_ij) - b_ij B exp(-lambda2 r_ij)]
    b_ij = (1 + (beta zeta_ij)^n)^(-1 / 2n)
    zeta_ij = sum_k f(r_ik) g(theta_jik) exp((lambda3 (r_ij - r_ik))^m)
    g(theta) = gamma (1 + c^2 / d^2 - c^2 / (d^2 + (cos theta - costheta0)^2))

Tersoff, Phys. Rev. B 37, 6991 (1988), and for several elements Phys. Rev. B 39, 5566 (1989). As in LAMMPS,
the terms of zeta come from the entry "i j k", and the rest from "i j j".
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mlpot.calculators.site_potential import SitePotential
from mlpot.calculators.triplet_parameters import Entry, Triplet, read_triplets

# From the 1988 paper, in the order of a .tersoff file.
SILICON = {
    "m": 3.0,
    "gamma": 1.0,
    "lambda3": 1.3258,
    "c": 4.8381,
    "d": 2.0417,
    "costheta0": 0.0,
    "n": 22.956,
    "beta": 0.33675,
    "lambda2": 1.3258,
    "B": 95.373,
    "R": 3.0,
    "D": 0.2,
    "lambda1": 3.2394,
    "A": 3264.7,
}
PAIR_NAMES = ("n", "beta", "lambda2", "B", "lambda1", "A")
TRIPLET_NAMES = ("m", "gamma", "lambda3", "c", "d", "costheta0", "R", "D")
# The exponential in zeta stops at 1e30, as in LAMMPS. The bond order is zero to rounding by then.
LARGEST_EXPONENT = 69.0776


class Tersoff(SitePotential):
    """The potential in a LAMMPS .tersoff file, or without one the silicon of the 1988 paper.

    `labels` picks a file's entries and maps chemical symbols to their labels, as in {"Si": "Si(D)"}.

    Attributes:
        pairs: n, beta, lambda2, B, lambda1 and A, each (elements, elements) with the center first.
        triplets: m, gamma, lambda3, c, d, costheta0, R and D, each (elements, elements, elements).
    """

    def __init__(self, path: str | Path | None = None, labels: Mapping[str, str] | None = None) -> None:
        elements: tuple[int, ...] = (14,)
        tables = {name: np.full((1, 1, 1), value) for name, value in SILICON.items()}
        if path is not None:
            elements, tables = read_triplets(path, list(SILICON), _find_fault, labels)
        self.pairs = {name: np.einsum("ijj->ij", tables[name]).copy() for name in PAIR_NAMES}
        self.triplets = {name: tables[name] for name in TRIPLET_NAMES}
        super().__init__(self._reach(), elements, str(path or "the default Tersoff set"))

    def _reach(self) -> float:
        return (self.triplets["R"] + self.triplets["D"]).max()

    def site_energy(
        self, vectors: np.ndarray, number: int | np.ndarray, neighbor_numbers: np.ndarray
    ) -> np.ndarray:
        """One atom's energy, from the (K, 3) vectors to its neighbors and their (K,) atomic numbers."""
        center, neighbors = self.rows[number][..., None], self.rows[neighbor_numbers]
        pair = {name: table[center, neighbors] for name, table in self.pairs.items()}
        pair |= {name: self.triplets[name][center, neighbors, neighbors] for name in ("R", "D")}
        index = center[..., None], neighbors[..., :, None], neighbors[..., None, :]
        triplet = {name: table[index] for name, table in self.triplets.items()}
        r = np.linalg.norm(vectors, axis=-1)
        zeta = _coordination(r, vectors / r[..., None], triplet)
        repulsion = pair["A"] * np.exp(-pair["lambda1"] * r)
        attraction = pair["B"] * np.exp(-pair["lambda2"] * r) * _bond_order(pair["beta"] * zeta, pair["n"])
        return (_fade(r, pair["R"], pair["D"]) * (repulsion - attraction)).sum(axis=-1) / 2


def _fade(r: np.ndarray, middle: np.ndarray, half_width: np.ndarray) -> np.ndarray:
    """f(r), which falls from 1 to 0 within `half_width` of `middle`."""
    return (1 - np.sin(np.pi / 2 * np.clip((r - middle) / half_width, -1.0, 1.0))) / 2


def _coordination(r: np.ndarray, directions: np.ndarray, triplet: dict[str, np.ndarray]) -> np.ndarray:
    """zeta for each bond, from (K,) lengths, (K, 3) unit vectors and (K, K) parameters."""
    offset = (directions @ np.swapaxes(directions, -1, -2) - triplet["costheta0"]) ** 2
    # g over a common denominator: its two fractions reach 1e8 for carbon, and would cancel.
    angular = triplet["gamma"] * (
        1 + (triplet["c"] / triplet["d"]) ** 2 * offset / (triplet["d"] ** 2 + offset)
    )
    stretch = triplet["lambda3"] * (r[..., :, None] - r[..., None, :])
    exponent = np.minimum(np.where(triplet["m"] == 3, stretch**3, stretch), LARGEST_EXPONENT)
    terms = _fade(r[..., None, :], triplet["R"], triplet["D"]) * angular * np.exp(exponent)
    return np.where(np.eye(r.shape[-1], dtype=bool), 0.0, terms).sum(axis=-1)


def _bond_order(x: np.ndarray, n: np.ndarray) -> np.ndarray:
    """(1 + x^n)^(-1 / 2n), with a finite value and slope for all x >= 0."""
    # A lone bond has x = 0, where x^n has an infinite slope for n < 1.
    crowded = x > 0
    x = np.where(crowded, x, 1.0)
    # Taking out a factor keeps x^n from overflowing.
    scale = np.maximum(x, 1.0)
    return np.where(crowded, (scale**-n + (x / scale) ** n) ** (-0.5 / n) / np.sqrt(scale), 1.0)


def _find_fault(triplet: Triplet, entry: Entry) -> str | None:
    if entry["m"] not in (1, 3):
        return "m must be 1 or 3"
    for name, value in entry.items():
        if value < 0 and name not in ("lambda3", "costheta0"):
            return f"{name} must not be negative"
    # Only the entries "i j j" use n, and files leave it zero in the others.
    for name in ("d", "D", "n") if triplet[1] == triplet[2] else ("d", "D"):
        if entry[name] == 0:
            return f"{name} must be positive"
    return "D must not exceed R" if entry["D"] > entry["R"] else None
