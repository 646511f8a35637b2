"""`wrap_site`, against the function itself run on each atom of ASE's neighbor list."""

import itertools
import math

import numpy as np
import pytest
from ase import Atoms, units
from ase.neighborlist import neighbor_list

import mlpot
import mlpot.testing
from tests.helpers import evaluate, numerical_gradient, silicon_carbide, used_kernels

pytestmark = pytest.mark.slow

CUTOFF = 3.3
WEIGHTS = np.arange(15.0) / 10


def uneven():
    """Its atoms have from none to a dozen neighbors."""
    return Atoms(silicon_carbide(2)[:11], pbc=False) + Atoms("C", [[20, 0, 0]])


def total(function, atoms, **params):
    i, j, vectors = neighbor_list("ijD", atoms, CUTOFF)
    takes_numbers = "number" in function.__code__.co_varnames
    facts = [(atoms.numbers[k], atoms.numbers[j[i == k]]) * takes_numbers for k in range(len(atoms))]
    return np.array([function(vectors[i == k], *facts[k], **params) for k in range(len(atoms))], float)


def counts_its_neighbors(vectors):
    if len(vectors) == 0:
        return -1.5
    return np.sum(np.mean(vectors, axis=0) ** 2) + len(vectors) * np.min(np.sum(vectors**2, axis=1))


def angles_by_indices(vectors, number, neighbor_numbers, strength=0.3):
    r = np.linalg.norm(vectors, axis=1)
    j, k = np.triu_indices(len(r), 1)
    cosines = np.einsum("ij,ij->i", vectors[j], vectors[k]) / r[j] / r[k]
    fade = WEIGHTS[neighbor_numbers] * (CUTOFF - r) ** 2
    return strength * WEIGHTS[number] * np.sum(fade[j] * fade[k] * (cosines + 1 / 3) ** 2)


def masked_diagonal(vectors):
    gaps = np.linalg.norm(vectors[:, None] - vectors, axis=-1)
    return np.sum(np.where(gaps > 0, 1 / gaps, 0)) + np.sum(gaps[gaps < 3] ** 2) + np.prod(np.cos(vectors))


def branches_once(vectors):
    density = np.sum(np.exp(-np.linalg.norm(vectors, axis=1)))
    return -math.sqrt(density) if density > 0.3 else density**2


def loops_and_branches(vectors, number, neighbor_numbers):
    bonds = [
        v
        for v, other in zip(vectors, neighbor_numbers, strict=True)
        if math.hypot(*v) < 2.5 or other == number
    ]
    return {6: 1.0, 14: 2.0}[int(number)] * sum(math.cos(a @ b) for a, b in itertools.combinations(bonds, 2))


def opaque(vectors):
    return np.sum(np.cos(np.frombuffer(vectors.tobytes())))


@pytest.mark.filterwarnings("ignore:.*(finite differences|eager mode)")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("function", "compiles"),
    [
        (counts_its_neighbors, True),
        (angles_by_indices, True),
        (masked_diagonal, True),
        (branches_once, True),
        (loops_and_branches, False),
        (opaque, False),
    ],
)
def test_each_atom_gets_its_own_true_neighbors(function, compiles, compile):
    atoms, calculator = uneven(), mlpot.MLPotCalculator(mlpot.wrap_site(function, CUTOFF), compile=compile)
    assert calculator.get_property("energies", atoms) == pytest.approx(total(function, atoms), rel=1e-10)
    slopes = numerical_gradient(lambda x: total(function, Atoms(atoms.numbers, x)).sum(), atoms.positions)
    assert calculator.get_forces(atoms) == pytest.approx(-slopes, abs=1e-6)
    assert used_kernels(calculator) == (compile and compiles)
    assert (calculator.evaluator.members[0].verifier.opaque_reason is None) == (function is not opaque)


def test_physics_parameters_units_and_saving(tmp_path):
    atoms = silicon_carbide()
    potential = mlpot.wrap_site(
        angles_by_indices, CUTOFF, trainable=["strength"], units=("kJ/mol", "Angstrom")
    )
    mlpot.testing.check_all(potential, atoms)
    assert mlpot.check(potential, atoms).route == "compiled"
    potential(mlpot.Batch.from_atoms(atoms, CUTOFF)).sum().backward()
    expected = total(angles_by_indices, atoms, strength=1.0).sum() * units.kJ / units.mol
    assert next(potential.parameters()).grad.item() == pytest.approx(expected)
    mlpot.save(potential, tmp_path / "model")
    assert evaluate(mlpot.load(tmp_path / "model", trust_code=True), atoms)["energy"] == pytest.approx(
        0.3 * expected
    )


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda vectors: np.sum(vectors[:1] ** 2), "order of the neighbors"),
        (lambda vectors: np.sum(vectors**2, axis=1), "one atom's energy"),
        (lambda vectors: np.log(-np.sum(vectors**2)), "NaN"),
        (lambda vectors, k: 0.0, "params={'k'"),
    ],
)
def test_what_is_no_site_energy_is_refused(function, message, compile):
    with pytest.raises(mlpot.MLPotError, match=message):
        mlpot.MLPotCalculator(mlpot.wrap_site(function, CUTOFF), compile=compile).get_forces(
            silicon_carbide()
        )
