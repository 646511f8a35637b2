"""The electrostatic potential and field that the charges around a region make at its atoms."""

import torch
from ase.units import Bohr, Hartree

from mlpot.core.batch import vectors_of
from mlpot.networks.embedded import SOFT_CORE, SurroundedBatch
from mlpot.terms.regions import RegionBatch, fields_of


def surrounded(batch: RegionBatch, cutoff: float) -> SurroundedBatch:
    """Each charge q adds q S(x) / r, with x = r / cutoff and S = 1 - 7x/4 + 21x⁵/4 - 7x⁶ + 5x⁷/2.

    That is zero at the cutoff with three derivatives, so the field gives continuous forces and Hessians.
    Near by it differs from q / r by a constant, which cancels over a neutral molecule.
    """
    table = batch.surroundings
    assert table is not None
    components = vectors_of(batch, table, batch.members)
    squares = components[0].square() + components[1].square() + components[2].square()
    softened = (squares.square() + SOFT_CORE**4).sqrt().sqrt()
    x = (softened / cutoff).clamp(max=1)
    strengths = torch.where(table.filled, batch.charges[table.indices], 0) * (Hartree * Bohr / cutoff)
    potential = strengths * (1 / x - 7 / 4 + x**4 * (21 / 4 + x * (5 / 2 * x - 7)))
    radial = strengths * (x**3 * (21 + x * (15 * x - 35)) - 1 / (x * x)) * squares / (cutoff * softened**3)
    columns = [values.sum(1) for values in (potential, *(radial * each for each in components))]
    return SurroundedBatch(**fields_of(batch.region()), electrostatics=torch.stack(columns, dim=1))
