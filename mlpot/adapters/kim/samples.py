"""Made-up crystals with a potential's own results, which a built model must give. See `samples.h`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii

from mlpot.core.batch import Batch
from mlpot.core.local import PairPotential
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, Sum, differentiate
from mlpot.core.results import Results
from mlpot.errors import InputError
from mlpot.kernels.samples import made_up_cluster

# Of the largest force. In float64 it allows for torch code that rounds a constant to float32 on the way.
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 2e-5}
# Of an atom's energy, which may be far larger than its changes.
_ENERGY_ROUNDINGS = {torch.float32: 1e-6, torch.float64: 1e-12}
# In eV/Å, for a crystal that feels next to no force.
_LEAST_FORCE = 1e-3
_SHEAR = np.array([[1, 0, 0], [0.11, 1.04, 0], [-0.07, 0.09, 0.97]])


class Sample(NamedTuple):
    atoms: Atoms
    images: int  # of the cell on either side, which hold all that is within reach
    results: Results[np.ndarray]
    tolerance: float  # eV/Å for a force, and eV for the virial per atom
    energy_tolerance: float  # eV for an atom


def samples_of(terms: Sequence[Potential], elements: Sequence[int], limit: int | None) -> list[Sample]:
    """In eager float64. No atom has more than `limit` neighbors in a term that has such a limit."""
    exact = placed_copy(Sum(terms), dtype=torch.float64)
    dtype = (
        torch.float32 if any(term.dtype == torch.float32 and term.cutoff for term in terms) else torch.float64
    )
    crowded = max((term.cutoff or 0 for term in terms if not isinstance(term, PairPotential)), default=0)
    samples = []
    for atoms in _crystals(exact, elements):
        while limit is not None and crowded and _most_neighbors(atoms, crowded) > limit:
            atoms.set_cell(1.03 * atoms.cell.array, scale_atoms=True)
        with torch.no_grad():
            batch = Batch.from_atoms(atoms, exact.cutoff)
            results = differentiate(exact.terms, batch).map(lambda tensor: tensor.numpy())
        # A function need not be defined at every distance.
        if not results.is_finite:
            continue
        largest = max(np.abs(results.forces).max(), np.abs(results.strain_gradients).max() / len(atoms))
        tolerance = _TOLERANCES[dtype] * max(largest, _LEAST_FORCE)
        rounding = _ENERGY_ROUNDINGS[dtype] * np.abs(results.energies).max()
        images = math.ceil(exact.reach * atoms.cell.reciprocal().lengths().max())
        samples.append(Sample(atoms, images, results, tolerance, tolerance + rounding))
    if not samples:
        raise InputError(
            "the potential is NaN or infinite on every made-up crystal, so nothing can be compared"
        )
    return samples


def _crystals(potential: Potential, elements: Sequence[int]) -> Iterator[Atoms]:
    """As dense as bonds make it, and as each term's cutoff suggests. Then a cluster in a vacuum."""
    cutoffs = {term.cutoff for term in potential.terms if term.cutoff}
    bond = min(2 * covalent_radii[list(elements)].mean(), 0.8 * max(cutoffs))
    for spacing in sorted({max(bond, 0.25 * max(cutoffs)), *(0.6 * cutoff for cutoff in cutoffs)}):
        atoms = made_up_cluster(elements, spacing).to_atoms()
        atoms.cell, atoms.pbc = np.eye(3) * spacing * np.cbrt(len(atoms)), True
        atoms.set_cell(atoms.cell.array @ _SHEAR, scale_atoms=True)
        atoms.wrap()
        yield atoms
    atoms = made_up_cluster(elements, 0.5 * min(cutoffs)).to_atoms()
    atoms.center(vacuum=potential.reach)
    atoms.pbc = True
    yield atoms


def _most_neighbors(atoms: Atoms, cutoff: float) -> int:
    return int(Batch.from_atoms(atoms, cutoff).neighborhood(cutoff).mask.sum(1).max())
