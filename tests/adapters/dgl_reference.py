"""What a module gives on real DGL with no help from mlpot: ASE's neighbors, and ordinary autograd."""

import copy
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.neighborlist import neighbor_list
from ase.stress import full_3x3_to_voigt_6_stress

from mlpot.adapters.dgl.library import import_dgl

if find_spec("dgl") is None:
    pytest.skip("needs DGL: pip install 'mlpot[dgl]'", allow_module_level=True)
dgl = import_dgl()

CUTOFF = 3.4
FIELDS = {
    "ndata": {"Z": "numbers", "pos": "positions"},
    "edata": {"d": "distances", "r": "vectors", "offset": "offsets"},
}


def shaken_molecule(name="CH3CH2OH"):
    atoms = molecule(name)
    atoms.rattle(0.05, seed=1)
    return atoms


def on_real_dgl(module, atoms, call=lambda module, graph: module(graph)):
    """Energy, forces and strain gradient, as tensors that backpropagate to the weights."""
    first, second, shifts = map(torch.from_numpy, neighbor_list("ijS", atoms, CUTOFF))
    start = torch.tensor(atoms.positions, requires_grad=True)
    strain = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
    deformation = torch.eye(3) + strain
    positions, offsets = start @ deformation, shifts.double() @ torch.tensor(atoms.cell.array) @ deformation
    vectors = positions[second] + offsets - positions[first]
    graph = dgl.graph((first, second), num_nodes=len(atoms))
    graph.ndata.update(Z=torch.tensor(atoms.numbers), pos=positions)
    graph.edata.update(d=vectors.norm(dim=1), r=vectors, offset=offsets)
    energy = call(module, graph).sum()
    gradient, virial = torch.autograd.grad(energy, [start, strain], create_graph=True)
    return energy, -gradient, virial


def expected_results(module, atoms, **options):
    """As a calculator has them."""
    found = on_real_dgl(copy.deepcopy(module).double().eval(), atoms, **options)
    energy, forces, virial = (tensor.detach().numpy() for tensor in found)
    results = {"energy": energy, "forces": forces}
    if atoms.pbc.any():
        results["stress"] = full_3x3_to_voigt_6_stress(np.array(virial)) / atoms.get_volume()
    return results
