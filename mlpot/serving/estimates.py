"""A network's uncertainties and extrapolation grades, for the atoms of a structure."""

import numpy as np
from ase import Atoms

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.neighbors import find_neighbors
from mlpot.networks.base import Network
from mlpot.networks.domain import Surroundings
from mlpot.networks.last_layer import Calibration

# The share of its grade that an atom hands on, and the share of the cutoff within which it does.
_HANDED_ON, _NEAR = 0.5, 0.75


def distances_in(
    batch: Batch, features: np.ndarray, network: Network, calibration: Calibration
) -> np.ndarray:
    """(atoms,) from the training data, as `calibration` takes them. `features` is (atoms, width)."""
    return calibration.distances(features, Surroundings.in_batch(batch, network.radius, network.species_of))


def with_neighbors(grades: np.ndarray, atoms: Atoms, cutoff: float) -> np.ndarray:
    """(atoms,) a copy in which those near an atom that is far outside the data are flagged too.

    Their forces come from its energy as well. The largest grade stays as it is, and unless that is high, no
    neighbors are searched.
    """
    handed = np.where(_HANDED_ON * grades > 1, _HANDED_ON * grades, 0)
    if not handed.any():
        return grades.copy()
    table = find_neighbors(Structure.from_atoms(atoms), _NEAR * cutoff)
    received = handed[table.indices.numpy()].max(1, where=table.filled.numpy(), initial=0)
    return np.maximum(grades, received)


def with_estimates(atoms: Atoms, uncertainties: np.ndarray | None, grades: np.ndarray | None) -> Atoms:
    """The same `atoms`, now with each atom's and the largest, of those that there are."""
    if uncertainties is not None:
        atoms.arrays["uncertainties"], atoms.info["uncertainty"] = uncertainties, float(uncertainties.max())
    if grades is not None:
        atoms.arrays["extrapolation_grades"], atoms.info["extrapolation_grade"] = grades, float(grades.max())
    return atoms
