"""`wrap(energy, cutoff=...)`: sums over pairs, however written, against a sum over ASE's neighbor list."""

import math

import numpy as np
import pytest
import scipy.special
from ase import Atoms
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.neighborlist import neighbor_list
from scipy.spatial.distance import pdist

import mlpot
from mlpot.calculators import lennard_jones
from mlpot.core.references import find_code
from tests.helpers import (
    assert_same,
    evaluate,
    numerical_gradient,
    served,
    shared,
    silicon_carbide,
    used_kernels,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not vanish")]
BOX = np.array([5.2, 5.4, 5.6])


def crystal():
    atoms = bulk("Ar", cubic=True).repeat(3)
    atoms.set_cell(BOX, scale_atoms=True)
    atoms.rattle(0.05)
    return atoms


def pair(r2):
    return 4 * (r2**-6 - r2**-3)


def with_ifs_and_each_pair_twice(x, L):
    total = 0
    for i, a in enumerate(x):
        for j, b in enumerate(x):
            if i == j:
                continue
            r2 = 0.0
            for k in range(3):
                d = a[k] - b[k]
                while d > L[k] / 2:
                    d -= L[k]
                if d < -L[k] / 2:
                    d += L[k]
                r2 += d * d
            if math.sqrt(r2) <= 2.5:
                total += pair(r2) / 2
    return total


def with_its_own_box(x):
    d = x[:, None] - x
    r2 = np.sum(((d + BOX / 2) % BOX - BOX / 2) ** 2, axis=-1)
    np.fill_diagonal(r2, np.inf)
    return pair(r2).sum() / 2


def over_images(positions, cell):
    shifts = np.array(list(np.ndindex(3, 3, 3))) - 1
    r2 = np.sum((positions[:, None, None] - positions[:, None] + shifts @ cell) ** 2, axis=-1)
    return pair(r2[(r2 > 0) & (r2 < 9)]).sum() / 2


def flat(v):
    return pair(pdist(v.reshape(len(v) // 3, 3), "sqeuclidean")).sum()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lennard_jones.loop_energy,
        lennard_jones.cluster_energy,
        lennard_jones.box_energy,
        with_ifs_and_each_pair_twice,
        with_its_own_box,
        over_images,
        flat,
    ],
)
def test_lennard_jones_however_written(function, compile):
    atoms, reference = crystal(), LennardJones(rc=2.5)
    reference.calculate(atoms)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, cutoff=2.5, shift=True), compile=compile)
    assert_same(
        served(calculator, atoms), reference.results, names=("energy", "energies", "forces", "stress")
    )
    assert calculator.evaluator.members[0].verifier.opaque_reason is None and (
        not compile or used_kernels(calculator)
    )


def test_it_uses_every_image_of_a_small_skewed_cell_and_never_runs_the_loop_on_many_atoms():
    sizes = []

    def counted(x, box):
        sizes.append(len(x))
        return lennard_jones.loop_energy(x, box)

    calculator = mlpot.MLPotCalculator(mlpot.wrap(counted, cutoff=2.5, shift=True))
    energy = LennardJones(rc=2.5).get_potential_energy(bulk("Ar", a=1.6))
    assert calculator.get_potential_energy(bulk("Ar", a=1.6)) == pytest.approx(energy)
    assert calculator.get_potential_energy(bulk("Ar", a=1.6).repeat(20)) == pytest.approx(8000 * energy)
    assert max(sizes) == 24


@pytest.mark.parametrize(
    "name",
    [
        "double_loop_with_cutoff",
        "boolean_mask",
        "masked_assignment",
        "where_hides_division_by_zero",
        "tabulated",
        "infinite_diagonal",
    ],
)
def test_idioms(name):
    function = find_code(f"{shared('legacy/idioms.py')}:{name}")[0]
    atoms = Atoms("Ar20", crystal().positions[:20])
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, cutoff=7.5), compile=True)
    assert calculator.get_forces(atoms) == pytest.approx(
        -numerical_gradient(function, atoms.positions), abs=1e-6
    )
    assert used_kernels(calculator)


DEPTHS = {("C", "C"): 0.3, ("C", "Si"): 0.5, ("Si", "Si"): 0.1}


def mixture(coords, symbols, charges, screening=0.4):
    total = 0.0
    for i in range(len(coords)):
        for j in range(i):
            r = math.dist(coords[i], coords[j])
            total += DEPTHS[tuple(sorted((symbols[i], symbols[j])))] / r**4
            total += charges[i] * charges[j] * math.erfc(screening * r) / r
    return total


def test_species_charges_and_a_trainable_parameter(tmp_path):
    atoms = silicon_carbide(2)
    atoms.set_initial_charges(np.random.default_rng(0).normal(size=len(atoms)))
    i, j, r = neighbor_list("ijd", atoms, 5.0)
    depths = [DEPTHS[tuple(sorted((atoms[a].symbol, atoms[b].symbol)))] for a, b in zip(i, j, strict=True)]
    products = atoms.get_initial_charges()[i] * atoms.get_initial_charges()[j]

    def expected(screening):
        return np.sum(depths / r**4 + products * scipy.special.erfc(screening * r) / r) / 2

    potential = mlpot.wrap(mixture, cutoff=5.0, trainable=["screening"])
    potential(mlpot.Batch.from_atoms(atoms, 5.0)).sum().backward()
    assert next(potential.parameters()).grad.item() == pytest.approx(
        numerical_gradient(expected, np.array(0.4))
    )
    mlpot.save(potential, tmp_path / "model")
    calculator = mlpot.MLPotCalculator(tmp_path / "model", compile=True, trust_code=True)
    calculator.get_forces(atoms[atoms.numbers == 6])
    assert calculator.get_potential_energy(atoms) == pytest.approx(expected(0.4), rel=1e-10)
    assert_same(calculator.results, evaluate(potential, atoms))
    assert used_kernels(calculator)


def test_a_branch_that_no_sample_took_is_still_right():
    def energy(x):
        return sum({"near": 7.0 * r, "far": 1 / r}["near" if r < 0.1 else "far"] for r in pdist(x))

    calculator = mlpot.MLPotCalculator(mlpot.wrap(energy, cutoff=3.0), compile=True)
    for distance, force in ((2.0, 0.25), (0.05, -7), (0.06, -7)):
        assert calculator.get_forces(Atoms("H2", [[0, 0, 0], [0, 0, distance]]))[1, 2] == pytest.approx(force)


def test_opaque_code_is_lifted_too():
    atoms = bulk("Ar", a=1.6)
    potential = mlpot.wrap(lambda x: flat(np.frombuffer(x.tobytes())), cutoff=2.5, shift=True)
    expected = LennardJones(rc=2.5).get_stress(atoms)
    assert evaluate(potential, atoms)["stress"] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -np.sqrt(np.sum(pdist(x) ** -2)),
        lambda x: lennard_jones.cluster_energy(x) + 1e-3 * np.sum(x[:, 2]),
        lambda x: np.sum(np.linalg.norm(np.diff(x, axis=0), axis=1) ** -2),
        lambda x: np.sum(np.exp(-pdist(x))) + 0.1 * np.sqrt(len(x)),
        lambda x, cell: np.sum(np.exp(-pdist(x))) + 1e9 * len(x) * (len(x) - 1) / np.linalg.det(cell),
    ],
)
def test_what_is_not_a_sum_over_pairs_is_refused(function):
    with pytest.raises(mlpot.MLPotError, match="not a sum over pairs.*wrap_site"):
        evaluate(mlpot.wrap(function, cutoff=2.5), crystal())


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.repeat((2, 1, 1)),
        lambda a: Atoms(a, cell=BOX * 1.01),
        lambda a: Atoms(a, pbc=False),
        lambda a: Atoms(a, pbc=[True, True, False]),
    ],
)
@pytest.mark.parametrize("function", [with_its_own_box, lambda x: lennard_jones.loop_energy(x, BOX)])
def test_a_box_of_its_own_must_be_the_cell(function, change):
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, cutoff=2.5), compile=True)
    calculator.get_forces(crystal())
    with pytest.raises(mlpot.MLPotError, match="box built into it"):
        calculator.get_forces(change(crystal()))


def over_coordination(x):
    """Of an atom's neighbors, so that it is no sum over sites either."""
    bonds = (np.linalg.norm(x[:, None] - x, axis=-1) < 1.45) - np.eye(len(x))
    return np.sum(np.exp(-pdist(x))) + np.sum(np.sqrt(bonds @ np.maximum(bonds.sum(axis=1) - 9, 0)))


def without_tagged_pairs(atoms):
    i, j = np.triu_indices(len(atoms), 1)
    return np.sum(np.exp(-pdist(atoms.positions)) * (atoms.get_tags()[i] * atoms.get_tags()[j] == 0))


@pytest.mark.parametrize(
    "function",
    [
        over_coordination,
        without_tagged_pairs,
        lambda x: np.sum(np.exp(-pdist(x))) + np.sum(np.minimum(x[:, 2], 0) ** 2),
        lambda x, box: np.sum(np.exp(-pdist(x)) - np.exp(-min(float(box[0]) / 2, 4.0))),
    ],
)
def test_what_shows_only_in_the_true_structure_is_refused_too(function):
    atoms = crystal()
    atoms.set_tags([1, 1] + [0] * 106)
    with pytest.raises(mlpot.MLPotError, match="not a sum over pairs"):
        evaluate(mlpot.wrap(function, cutoff=5.0), atoms)


def test_a_box_of_its_own_is_found_where_like_atoms_do_not_interact():
    def unlike(x, numbers):
        return sum(
            lennard_jones.loop_energy(x[[i, j]], BOX)
            for i in range(len(x))
            for j in range(i)
            if numbers[i] != numbers[j]
        )

    atoms, potential = crystal(), mlpot.wrap(unlike, cutoff=2.5)
    atoms.numbers[::3] = 2
    assert evaluate(potential, atoms)["energy"] == pytest.approx(unlike(atoms.positions, atoms.numbers))
    with pytest.raises(mlpot.MLPotError, match="box built into it"):
        evaluate(potential, Atoms(atoms, cell=1.3 * BOX))


def test_the_user_is_told_how_much_is_cut():
    # The tail of Lennard-Jones is -8π density / (3 cutoff³) for each atom, nearly.
    with pytest.warns(
        UserWarning, match=r"up to 0.0163 eV is cut from a pair, or about -0.36\d eV for each atom"
    ):
        evaluate(mlpot.wrap(lennard_jones.cluster_energy, cutoff=2.5), crystal())


@pytest.mark.filterwarnings("error")
def test_nothing_is_said_where_nothing_is_cut():
    assert evaluate(mlpot.wrap(lennard_jones.loop_energy, cutoff=2.5), crystal())["energy"] < 0
