"""A region in a solvent, and networks that see or give charges."""

import numpy as np
import torch

from mlpot.networks.embedded import with_electrostatics
from mlpot.terms import Coulomb
from tests.helpers import network, silicon_carbide

REGION = [6, 1, 3, 4, 0]


def solvated(seed=0, repeat=1):
    """Silicon and carbon tagged 1, among charged oxygen, which no network here knows."""
    atoms = silicon_carbide(repeat, seed)
    atoms.set_tags([int(index in REGION) for index in range(len(atoms))])
    atoms.numbers[atoms.get_tags() == 0] = 8
    atoms.set_initial_charges(np.random.default_rng(seed).uniform(-0.8, 0.8, len(atoms)))
    atoms.positions[1] += [2, 0, -1] @ atoms.cell.array
    return atoms


def embedded(build=network, cutoff=6.0):
    model = with_electrostatics(build(), cutoff)
    torch.nn.init.normal_(model.field_weights, std=0.02, generator=torch.Generator().manual_seed(0))
    return model


def learned(**options):
    """Untrained, but with charges and weights that change markedly with the geometry."""
    term = Coulomb("learned", elements=["H", "O", "Na", "Cl"], **options)
    with torch.no_grad():
        term.network.readout.mul_(30)
    return term
