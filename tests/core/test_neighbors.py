import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st

import mlpot
from mlpot.core.geometry import Structure
from mlpot.core.neighbors import NeighborCache
from tests.helpers import silicon_carbide


def sorted_rows(rows):
    return rows[np.lexsort(rows.round(6).T)]


@given(st.integers(0, 10_000), st.tuples(st.booleans(), st.booleans(), st.booleans()), st.integers(1, 12))
def test_pairs_equal_ase_in_any_cell(seed, pbc, count):
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(2, 7, 3)) + random.uniform(-0.6, 0.6, (3, 3))
    if pbc[0] and pbc[1]:
        cell[1] += random.integers(-4, 5) * cell[0]
    atoms = Atoms(f"H{count}", random.uniform(-6, 9, (count, 3)), cell=cell, pbc=pbc)
    found = mlpot.Batch.from_atoms(atoms, 4.0).neighborhood(4.0)
    rows = np.column_stack([found.mask.nonzero()[:, 0], found.indices[found.mask], found.vectors[found.mask]])
    expected = np.column_stack(neighbor_list("ijD", atoms, 4.0))
    np.testing.assert_allclose(sorted_rows(rows), sorted_rows(expected), atol=1e-9)


def test_table_is_kept_until_an_atom_has_moved_half_the_skin():
    cache, atoms = NeighborCache(4.0, 0.5, torch.device("cpu")), silicon_carbide()
    first = cache.table_for(Structure.from_atoms(atoms))
    atoms.positions[0, 0] += 0.24
    assert cache.table_for(Structure.from_atoms(atoms)) is first
    atoms.positions[0, 0] += 0.02
    assert cache.table_for(Structure.from_atoms(atoms)) is not first


def test_asking_beyond_the_batchs_cutoff_is_an_error():
    with pytest.raises(mlpot.MLPotError, match="only within 3 Å"):
        mlpot.Batch.from_atoms(silicon_carbide(), 3.0).neighborhood(4.0)
