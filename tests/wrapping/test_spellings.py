"""However a pair potential is spelled, it gives the formula's forces, by a kernel like `wrap_pair`'s."""

import itertools
import math

import numpy as np
import pytest
from ase.build import bulk
from ase.neighborlist import neighbor_list

import mlpot
from benchmarks.spellings import CUTOFF, SHIFTED, SPELLINGS, pairs
from mlpot.core.geometry import Structure
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.samples import made_up_site
from tests.helpers import operations_of, used_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not vanish")]

EPSILON, SIGMA = 0.7, 1.1
PARAMS = {"epsilon": EPSILON, "sigma": SIGMA}


def lennard_jones(r, epsilon=EPSILON, sigma=SIGMA):
    return 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)


def crystal():
    atoms = bulk("Ar", a=1.7, cubic=True).repeat(4)
    atoms.rattle(0.05)
    return atoms


def kernels_after_a_right_step(potential, formula, atoms=None):
    """`formula` takes complex distances, which gives its slope, and the two atomic numbers."""
    atoms = atoms or crystal()
    first, second, r, vectors = neighbor_list("ijdD", atoms, CUTOFF)
    values, forces = formula(r + 1e-30j, *atoms.numbers[[first, second]]), np.zeros((len(atoms), 3))
    np.add.at(forces, first, (1e30 * values.imag / r)[:, None] * vectors)
    atoms.calc = mlpot.MLPotCalculator(potential, compile=True)
    assert atoms.get_potential_energy() == pytest.approx(values.real.sum() / 2, rel=1e-12)
    assert atoms.get_forces() == pytest.approx(forces, abs=1e-10)
    assert used_kernels(atoms.calc)
    return atoms.calc.evaluator.runners[0].local.kernels


def plain_and_guarded(kernels):
    (plain,) = kernels.by_count.values()
    kernels.is_guarded = True
    kernels.drop()
    return [operations_of(plain), operations_of(kernels.kernel_for(made_up_site(1, [18], CUTOFF)))]


@pytest.fixture(scope="module")
def least():
    kernels = kernels_after_a_right_step(pairs(**PARAMS), lambda r, *_: lennard_jones(r))
    plain, guarded = plain_and_guarded(kernels)
    assert plain == guarded
    return plain


def test_the_kernel_of_wrap_pair_has_one_division_and_no_root(least):
    assert least["division"] == 1 and not least["sqrt"] and least.total() <= 10


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gets_that_kernel(name, least):
    shift = lennard_jones(CUTOFF) * (name in SHIFTED)
    kernels = kernels_after_a_right_step(SPELLINGS[name](**PARAMS), lambda r, *_: lennard_jones(r) - shift)
    for found in plain_and_guarded(kernels):
        assert (found - least).total() <= (name in SHIFTED)
        assert found["division"] == 1


def loop_of(function):
    def energy(positions, symbols, box):
        total = 0.0
        for i, j in itertools.combinations(range(len(positions)), 2):
            d = positions[i] - positions[j]
            r = np.linalg.norm(d - box * np.round(d / box))
            if r < CUTOFF:
                total += function(r, symbols[i], symbols[j])
        return total

    return energy


def truncated_images(positions, box):
    total = 0.0
    for a, b in itertools.combinations(positions, 2):
        r2 = sum(
            (d - size * int(d / size + math.copysign(0.5, d))) ** 2
            for d, size in zip(a - b, box, strict=True)
        )
        total += lennard_jones(r2**0.5) * np.heaviside(CUTOFF**2 - r2, 0)
    return total


def all_images(positions, cell):
    total = 0.0
    for image in itertools.product((-1, 0, 1), repeat=3):
        r = np.linalg.norm(positions[:, None] - positions + np.array(image) @ cell, axis=-1)
        total += lennard_jones(r[(r > 1e-8) & (r < CUTOFF)]).sum() / 2
    return total


def by_ase(atoms):
    r = atoms.get_all_distances(mic=True)[np.triu_indices(len(atoms), 1)]
    return lennard_jones(r[r < CUTOFF]).sum()


def refuses_overlap(r, *_):
    if r < 0.3:
        raise ValueError("two atoms overlap")
    return lennard_jones(r)


@pytest.mark.parametrize(
    ("function", "choices"),
    [
        *((each, 0) for each in (truncated_images, all_images, by_ase)),
        (loop_of(refuses_overlap), 3),
        (loop_of(lambda r, *_: lennard_jones(r) if r > 0.01 else 0.0), 3),
        (loop_of(lambda r, *_: lennard_jones(np.clip(r, 0.001, None))), 3),
    ],
)
def test_other_images_cost_nothing_and_a_shortest_distance_one_test(function, choices, least):
    kernels = kernels_after_a_right_step(mlpot.wrap(function, cutoff=CUTOFF), lambda r, *_: lennard_jones(r))
    for found in plain_and_guarded(kernels):
        assert (found - least).total() <= choices and found["division"] == 1 and not found["sqrt"]


def test_all_pairs_of_elements_share_one_division():
    atoms, sizes = crystal(), {"Ar": 1.1, "Kr": 1.0}
    atoms.numbers[::3] = 36
    loop = loop_of(lambda r, a, b: lennard_jones(r, sigma=(sizes[a] + sizes[b]) / 2))
    kernels = kernels_after_a_right_step(
        mlpot.wrap(loop, cutoff=CUTOFF), lambda r, a, b: lennard_jones(r, sigma=1.2 - (a + b) / 360), atoms
    )
    for found in plain_and_guarded(kernels):
        assert found["division"] == 1 and not found["sqrt"]


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda r: 0.3 * (1 - np.exp(-2 * (r - 1.2))) ** 2 - 0.3, id="morse"),
        pytest.param(lambda r: 1000 * np.exp(-r / 0.2) - 2 / r**6, id="buckingham"),
        pytest.param(lambda r: np.exp(-1.5 * r) / r, id="yukawa"),
    ],
)
def test_other_potentials_take_one_root_and_one_division_either_way(formula):
    potentials = (
        mlpot.wrap_pair(formula, CUTOFF),
        mlpot.wrap(loop_of(lambda r, *_: formula(r)), cutoff=CUTOFF),
    )
    sets = [kernels_after_a_right_step(each, lambda r, *_: formula(r)) for each in potentials]
    first, *others = (found for each in sets for found in plain_and_guarded(each))
    assert first["sqrt"] == first["division"] == first["exp"] == 1
    assert others == [first] * 3


def test_a_second_order_kernel_gives_the_curvature():
    kernels, squares = KernelSet(SPELLINGS["whole_cell"](**PARAMS), order=2), np.linspace(0.8, 6.2, 9)
    kernels.prepare(Structure.from_atoms(crystal()))
    kernel, ones = kernels.kernel_for(made_up_site(1, [18], CUTOFF)), np.ones((9, 1))
    slopes, curvatures = kernel([squares[:, None], 18 * ones, 18 * ones, 0 * ones, 0 * ones, 2 * ones])
    sixth = SIGMA**6 / squares**3
    assert slopes == pytest.approx(8 * EPSILON * (3 * sixth - 6 * sixth**2) / squares, rel=1e-12)
    assert curvatures[:, 0] == pytest.approx(
        8 * EPSILON * (42 * sixth**2 - 12 * sixth) / squares**2, rel=1e-12
    )
    assert operations_of(kernel)["division"] == 1
