"""Second derivatives, against differences of the forces, ASE, and published elastic constants."""

import gc
import os
import warnings
import weakref

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from scipy.sparse import issparse

import mlpot
from mlpot.calculators.stillinger_weber import StillingerWeber
from mlpot.calculators.tersoff import Tersoff
from tests.helpers import Gaussians, message_passing, morse_pair, network, silicon_carbide
from tests.hessians.helpers import assert_close, by_differences, chain, small_carbide

pytestmark = pytest.mark.filterwarnings("error:.*second derivatives")


def sites(model):
    return mlpot.wrap_site(model.site_energy, model.cutoff)


def silicon(repeat=1, noise=0.15):
    atoms = bulk("Si", a=5.431, cubic=True).repeat(repeat)
    atoms.rattle(noise, seed=0)
    return atoms


POTENTIALS = {
    "pair": lambda: morse_pair(),
    "structure": lambda: mlpot.wrap(chain),
    "local": lambda: network().double(),
    "message passing": lambda: message_passing().double(),
    "torch model": lambda: Gaussians(4.0).double(),
    "sum": lambda: network().double() + morse_pair() + mlpot.wrap(chain),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POTENTIALS)
def test_every_form_matches_differences_of_the_forces(name):
    potential, atoms = POTENTIALS[name](), small_carbide()
    expected = by_differences(potential, atoms)
    assert_close(mlpot.hessian(potential, atoms), expected)
    sparse = mlpot.hessian(potential, atoms, sparse=True)
    assert issparse(sparse)
    assert_close(sparse.toarray(), expected)
    assert mlpot.laplacian(potential, atoms) == pytest.approx(np.trace(expected), rel=1e-6)
    vectors = np.random.default_rng(0).normal(size=(2, 12))
    assert_close(mlpot.hessian_vector_product(potential, atoms, vectors), vectors @ expected)
    product = mlpot.hessian_vector_product(potential, atoms, vectors[0].reshape(4, 3))
    assert_close(product, (expected @ vectors[0]).reshape(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "atoms", "tolerance"),
    [
        (lambda: sites(StillingerWeber()), silicon(), 1e-6),
        (lambda: sites(Tersoff()), silicon(noise=0.05), 1e-6),
        (network, small_carbide(), 2e-4),
    ],
    ids=["stillinger-weber", "tersoff", "network"],
)
def test_site_kernels_match_differences(make, atoms, tolerance, monkeypatch):
    potential = make()
    expected = by_differences(potential, atoms)
    monkeypatch.setattr("mlpot.hessians.routes.GeneralCurvature", None)
    assert_close(mlpot.hessian(potential, atoms, compile=True), expected, tolerance)
    assert_close(mlpot.hessian(potential, atoms, sparse=True).toarray(), expected, tolerance)
    assert mlpot.laplacian(potential, atoms) == pytest.approx(np.trace(expected), rel=tolerance)
    vector = np.random.default_rng(0).normal(size=len(expected))
    assert_close(mlpot.hessian_vector_product(potential, atoms, vector), expected @ vector, tolerance)


@pytest.mark.slow
def test_a_large_sparse_hessian_is_local_and_equals_the_dense_one(monkeypatch):
    potential, atoms = sites(StillingerWeber()), silicon(4, 0.03)
    dense = mlpot.hessian(potential, atoms)
    monkeypatch.setattr("mlpot.hessians.assembly._BLOCKS_BEFORE_MERGING", 100)
    monkeypatch.setattr("mlpot.hessians.blocks._ENTRIES_AT_ONCE", 5000)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        sparse = mlpot.hessian(potential, atoms, sparse=True)
    finally:
        torch.set_num_threads(threads)
    assert_close(sparse.toarray(), dense, 1e-12)
    assert sparse.nnz < 0.06 * dense.size


@pytest.mark.slow
def test_a_compiled_graph_serves_other_sizes_and_notices_a_changed_attribute():
    class Scaled(Gaussians):
        factor = 1.0

        def forward(self, batch):
            return self.factor * super().forward(batch)

    potential = Scaled(4.0).double()
    for atoms in (small_carbide(), silicon_carbide()):
        expected = by_differences(potential, atoms)
        assert_close(mlpot.hessian(potential, atoms, compile=True), expected)
    assert potential.verifier.built.graphs.count == 1
    potential.factor = 2.0
    assert_close(mlpot.hessian(potential, atoms), 2 * expected)
    gone = weakref.ref(potential)
    del potential
    gc.collect()
    assert gone() is None


class Springs:
    stiffness = 1.0

    def energy(self, vectors, scale=1.0):
        return scale * self.stiffness * np.sum((np.linalg.norm(vectors, axis=1) - 3.0) ** 4)


def test_a_kernel_does_not_outlive_its_weights_or_what_it_read():
    springs, atoms = Springs(), silicon(noise=0.05)
    potential = mlpot.wrap_site(springs.energy, 3.0, trainable=["scale"])
    first = mlpot.hessian(potential, atoms, compile=True)
    next(potential.parameters()).data *= 2
    assert_close(mlpot.hessian(potential, atoms, compile=True), 2 * first)
    springs.stiffness = 3.0
    assert_close(mlpot.hessian(potential, atoms, compile=True), 6 * first)


def test_nor_what_cannot_be_watched(monkeypatch):
    atoms, springs = silicon(noise=0.05), Springs()
    monkeypatch.setenv("STRENGTH", "1")
    potential = mlpot.wrap_site(lambda vectors: int(os.getenv("STRENGTH")) * springs.energy(vectors), 3.0)
    first = mlpot.hessian(potential, atoms, compile=True)
    monkeypatch.setenv("STRENGTH", "3")
    with pytest.warns(UserWarning, match="stopped agreeing"):
        assert_close(mlpot.hessian(potential, atoms, compile=True), 3 * first)


def straight_angle(positions):
    first, second = positions[0] - positions[1], positions[2] - positions[1]
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    return 2.0 * (np.arccos(np.clip(cosine, -1, 1)) - np.pi) ** 2


def test_smooth_energies_with_singular_parts_get_their_true_curvature():
    line = Atoms("OCO", [[-1.25, 0, 0], [0, 0, 0], [1.25, 0, 0]])
    # The angle is (y0 - 2 y1 + y2) / 1.25, and the same in z.
    bend = np.array([1, -2, 1]) / 1.25
    with pytest.warns(UserWarning, match="differences of its forces.*singular"):
        found = mlpot.hessian(mlpot.wrap(straight_angle), line)
    assert_close(found, np.kron(4 * np.outer(bend, bend), np.diag([0, 1, 1])), 1e-5)

    with pytest.warns(UserWarning, match="differences of its forces.*singular"):
        found = mlpot.hessian(mlpot.wrap_pair(lambda r: np.abs(r - 1.25) ** 2, 2.0), line[:2])
    assert_close(found, np.kron([[2, -2], [-2, 2]], np.diag([1, 0, 0])), 1e-5)

    off_center = mlpot.wrap_site(lambda vectors: np.linalg.norm(vectors.sum(axis=0)) ** 2, 2.0)
    with pytest.warns(UserWarning, match="differences of its forces.*singular"):
        found = mlpot.hessian(off_center, line, compile=True)
    shifts = np.array([[-1, 1, 0], [1, -2, 1], [0, 1, -1]])
    assert_close(found, np.kron(2 * shifts.T @ shifts, np.eye(3)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make", [network, message_passing, morse_pair])
def test_lines_axes_padding_and_lone_atoms(make):
    potential = make().double()
    atoms = Atoms("CSiC2", [[0, 0, 0], [1.9, 0, 0], [3.8, 0, 0], [0, 30, 0]])
    assert_close(mlpot.hessian(potential, atoms), by_differences(potential, atoms))
    assert not mlpot.hessian(potential, atoms[:1]).any()
    assert mlpot.hessian(potential, atoms[:1], sparse=True).shape == (3, 3)


def test_an_opaque_calculator_gets_differences_of_its_own_forces():
    atoms = molecule("H2O")
    assert_close(mlpot.hessian(mlpot.wrap(EMT()), atoms), by_differences(mlpot.wrap(EMT()), atoms), 1e-4)


def test_the_callers_state_is_kept_and_inference_mode_changes_nothing():
    potential, atoms = Gaussians(4.0).double(), small_carbide()
    potential.layer = torch.nn.Sequential(torch.nn.Dropout(0.5), potential.layer)
    potential.layer.in_features = 8
    with torch.inference_mode():
        found = mlpot.hessian(potential, atoms)
    assert all(module.training for module in potential.modules())
    assert_close(found, by_differences(potential, atoms))


@pytest.mark.slow
def test_the_stochastic_laplacian_is_within_its_own_error():
    potential, atoms = morse_pair(), silicon_carbide()
    matrix = by_differences(potential, atoms)
    value, error = mlpot.estimate_laplacian(potential, atoms, 200)
    # Hutchinson's variance is twice the sum of the squares off the diagonal.
    assert error == pytest.approx((2 * np.sum(np.triu(matrix, 1) ** 2) * 2 / 200) ** 0.5, rel=0.25)
    assert abs(value - np.trace(matrix)) < 3 * error


def test_silicon_has_its_published_elastic_constants():
    # E. R. Cowley's of 1988, as LAMMPS's ELASTIC example quotes them.
    expected = np.diag([151.4 - 76.4] * 3 + [56.4] * 3)
    expected[:3, :3] += 76.4
    for atoms in (bulk("Si", a=5.43095), bulk("Si", a=5.43095, cubic=True)):
        found = mlpot.elastic_constants(sites(StillingerWeber()), atoms) / units.GPa
        np.testing.assert_allclose(found, expected, atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("relax", [False, True])
def test_elastic_constants_are_the_derivatives_of_the_stress_in_a_strained_cell(relax):
    potential, atoms = sites(StillingerWeber()) + morse_pair(), bulk("Si", a=5.3)
    calculator = mlpot.MLPotCalculator(potential, compile=False)

    def deformed(start, strain, relaxing):
        moved = start.copy()
        moved.set_cell(start.cell @ (np.eye(3) + strain), scale_atoms=True)
        moved.calc = calculator
        if relaxing:
            BFGS(moved, logfile=None).run(1e-7)
        return moved

    atoms = deformed(atoms, np.array([[0, 0.02, 0], [0.02, 0.01, -0.01], [0, -0.01, 0]]), True)
    columns = []
    for row, column in [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]:
        strain = np.zeros((3, 3))
        strain[row, column] = 5e-5
        ahead, behind = (deformed(atoms, s * (strain + strain.T), relax).get_stress() for s in (1, -1))
        columns.append((ahead - behind) / 2e-4)
    assert_close(mlpot.elastic_constants(potential, atoms, relax=relax), np.transpose(columns), 2e-4)


def test_bad_input_is_named():
    potential, atoms = morse_pair(), small_carbide()
    for call, message in [
        (lambda: mlpot.hessian(chain, atoms), "mlpot.wrap"),
        (lambda: mlpot.hessian(network(), molecule("H2O")), "atom 0 is O, an element"),
        (lambda: mlpot.hessian(potential, bulk("Ar").repeat(19)), "sparse=True"),
        (lambda: mlpot.hessian_vector_product(potential, atoms, np.ones(5)), r"\(\.\.\., 12\)"),
        (lambda: mlpot.estimate_laplacian(potential, atoms, 1), "at least 2"),
        (lambda: mlpot.elastic_constants(potential, molecule("H2O")), "periodic cell"),
        (lambda: mlpot.elastic_constants(mlpot.wrap(chain), atoms), "no stress"),
    ]:
        with pytest.raises(mlpot.MLPotError, match=message):
            call()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mlpot.elastic_constants(potential, atoms)
    assert "relax the atoms first" in str(caught[0].message)
