"""The embedded-atom method from LAMMPS tables, in eV and Å.

    E_i = F_i(sum_j rho_ij(r_ij)) + 1/2 sum_j phi_ij(r_ij)

Daw and Baskes, Phys. Rev. B 29, 6443 (1984). The density depends on both elements in the form of Finnis and
Sinclair, Philos. Mag. A 50, 45 (1984).
"""

from pathlib import Path

import numpy as np

from mlpot.calculators.eam_tables import read_eam
from mlpot.calculators.site_potential import SitePotential


class CubicTables:
    """Piecewise cubics through (..., points) `values` that are `step` apart and start at zero.

    The slopes at the knots are finite differences, as in LAMMPS. A true spline would give other energies.
    """

    def __init__(self, values: np.ndarray, step: float) -> None:
        self.step = step
        self.values = np.array(values, dtype=float)
        # mlpot compares a writable array at every step, in case it has changed.
        self.values.setflags(write=False)
        self.coefficients.setflags(write=False)

    @property
    def values(self) -> np.ndarray:
        """At the knots. Assigning new ones, as a fit does, makes the cubics anew."""
        return self._values

    @values.setter
    def values(self, values: np.ndarray) -> None:
        slopes = np.gradient(values, axis=-1)
        slopes[..., 2:-2] = (
            8 * (values[..., 3:-1] - values[..., 1:-3]) - (values[..., 4:] - values[..., :-4])
        ) / 12
        rise, left, right = np.diff(values), slopes[..., :-1], slopes[..., 1:]
        cubics = np.stack(
            [values[..., :-1], left, 3 * rise - 2 * left - right, left + right - 2 * rise], axis=-1
        )
        # One more, which is constant, serves all that is past the end. A test for that would cost more.
        beyond = values[..., -1:, None] * np.array([1.0, 0.0, 0.0, 0.0])
        self.coefficients = np.concatenate([cubics, beyond], axis=-2)
        self._values, self.intervals = values, values.shape[-1] - 1
        self.final_slopes = slopes[..., -1] / self.step

    def __call__(self, x: np.ndarray, *rows: np.ndarray) -> np.ndarray:
        """The tables picked by `rows`, one index for each leading axis, at `x`. Constant past their end."""
        return self.at(*self.locate(x), *rows)

    def locate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The interval of `x` and how far along it, which serve all tables on the same grid."""
        position = x * (1 / self.step)
        start = np.clip(np.floor(position), 0, self.intervals)
        return start.astype(int), position - start

    def at(self, interval: np.ndarray, t: np.ndarray, *rows: np.ndarray) -> np.ndarray:
        """The tables picked by `rows`, at a place from `locate`."""
        cubic = self.coefficients[(*rows, interval)]
        return cubic[..., 0] + t * (cubic[..., 1] + t * (cubic[..., 2] + t * cubic[..., 3]))


class EAM(SitePotential):
    """The potential in a funcfl (.eam), setfl (.eam.alloy) or Finnis-Sinclair (.eam.fs) file.

    For a file with another name, `style` is LAMMPS's pair style: "eam", "eam/alloy" or "eam/fs".

    Attributes:
        embedding: F, whose `values` are (elements, points).
        density: rho, whose `values` are (host, neighbor, points).
        pair_times_distance: r phi, whose `values` are (elements, elements, points).
    """

    def __init__(self, path: str | Path, style: str | None = None) -> None:
        tables = read_eam(path, style)
        super().__init__(tables.cutoff, tables.elements, str(path))
        self.embedding = CubicTables(tables.embedding, tables.density_step)
        self.density = CubicTables(tables.density, tables.distance_step)
        self.pair_times_distance = CubicTables(tables.pair_times_distance, tables.distance_step)
        self.maximum_density = tables.maximum_density

    def site_energy(
        self, vectors: np.ndarray, number: int | np.ndarray, neighbor_numbers: np.ndarray
    ) -> np.ndarray:
        """One atom's energy, from the (K, 3) vectors to its neighbors and their (K,) atomic numbers."""
        host, neighbors = self.rows[number], self.rows[neighbor_numbers]
        r = np.linalg.norm(vectors, axis=-1)
        inside, rows = r < self.cutoff, (host[..., None], neighbors)
        place = self.density.locate(r)
        density = np.where(inside, self.density.at(*place, *rows), 0.0).sum(axis=-1)
        # A file gives both one grid, but either table may have been replaced since.
        table = self.pair_times_distance
        if (table.step, table.intervals) != (self.density.step, self.density.intervals):
            place = table.locate(r)
        pair = np.where(inside, table.at(*place, *rows) / r, 0.0).sum(axis=-1)
        excess = np.maximum(density - self.maximum_density, 0.0)
        return self.embedding(density, host) + self.embedding.final_slopes[host] * excess + pair / 2
