"""Each atom's share of the stress."""

from dataclasses import replace

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlpot.core.batch import Batch, search_batch
from mlpot.core.derivatives import UNIT_STRAINS, shared_pair_virials
from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential, cutoffs_of, device_of, differentiate
from mlpot.errors import InputError


def atom_stresses(potential: Potential, atoms: Atoms) -> np.ndarray:
    """(atoms, 6) eV/Å³, over the whole cell's volume, so that they add up to the stress."""
    structure = Structure.from_atoms(atoms)
    with torch.inference_mode(False), torch.no_grad():
        batch = search_batch(structure, cutoffs_of(potential)).to(device_of(potential))
        batch = replace(batch, wants_stress=True)
        shares = [_shares(term, batch.narrowed(term.cutoff)) for term in potential.terms]
    return torch.stack(shares).sum(0).cpu().numpy() / structure.volume


def _shares(term: Potential, batch: Batch) -> Tensor:
    """(atoms, 6) eV."""
    # This also settles which route wrapped code takes.
    total = differentiate([term], batch).strain_gradients[0]
    shares = shared_pair_virials(term, batch)
    shares = _derivatives_of_atom_energies(term, batch) if shares is None else shares
    if not (shares.sum(0) - total).abs().max() <= 1e-4 * shares.abs().sum() + 1e-6:
        raise InputError(f"the stress of {term.name} cannot be shared out among the atoms")
    return shares


def _derivatives_of_atom_energies(term: Potential, batch: Batch) -> Tensor:
    """By strain. For a sum over pairs this is the same split, and it needs no list of them."""

    def energies(strain: Tensor) -> Tensor:
        positions, cells = (each + each @ strain for each in (batch.positions, batch.cells))
        return term(replace(batch, positions=positions, cells=cells)).double()

    strains = batch.positions.new_tensor(UNIT_STRAINS)
    return torch.stack([torch.func.jvp(energies, (0 * each,), (each,))[1] for each in strains], dim=1)
