import math

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.neighborlist import neighbor_list
from scipy.interpolate import interp1d

import mlpot
from mlpot.calculators import lennard_jones, morse
from tests.helpers import evaluate, numerical_gradient, silicon_carbide

SIZES = np.zeros(15)
SIZES[[6, 14]] = 1.4, 1.9


def mixture(r, numbers_i, numbers_j, depth=0.1):
    return lennard_jones.pair_energy(r, depth, (SIZES[numbers_i] + SIZES[numbers_j]) / 2)


class Springs:
    def __init__(self):
        self.stiffness = 2.0

    def energy(self, positions):
        self.last = np.diff(positions, axis=0)
        return self.stiffness * np.sum(self.last**2)


@pytest.mark.parametrize("shift", [False, True])
def test_pair_function_of_the_species(shift):
    atoms = silicon_carbide()
    i, j, r = neighbor_list("ijd", atoms, 4.0)
    pairs = atoms.numbers[i], atoms.numbers[j]
    expected = np.bincount(i, mixture(r, *pairs) - shift * mixture(4.0, *pairs)) / 2
    assert evaluate(mlpot.wrap_pair(mixture, 4.0, shift=shift), atoms)["energies"] == pytest.approx(expected)


def test_only_trainable_params_are_parameters_and_get_the_right_gradient():
    atoms = silicon_carbide()
    potential = mlpot.wrap_pair(morse.pair_energy, 4.0, params={"depth": 0.3}, trainable=["stiffness"])
    assert potential.params == {"depth": 0.3, "stiffness": 1.5}
    (parameter,) = potential.parameters()
    potential(mlpot.Batch.from_atoms(atoms, 4.0)).sum().backward()
    r = neighbor_list("d", atoms, 4.0)
    slope = numerical_gradient(lambda value: morse.pair_energy(r, 0.3, value).sum() / 2, np.array(1.5))
    assert parameter.grad.item() == pytest.approx(slope)


def test_params_may_be_attributes_and_the_object_is_left_alone():
    springs, atoms = Springs(), Atoms("H2", [[0, 0, 0], [0, 0, 2]])
    potential = mlpot.wrap(springs.energy, params={"stiffness": 5.0}, trainable=["stiffness"])
    assert evaluate(potential, atoms)["energy"] == pytest.approx(20)
    assert vars(springs) == {"stiffness": 2.0}
    assert globals()["np"] is __import__("numpy")


def test_function_is_called_per_structure_and_cannot_change_the_callers_arrays():
    def spread(positions, symbols):
        positions -= positions.mean(axis=0)
        return np.sum(positions**2) * symbols.count("C")

    frames = [silicon_carbide(), silicon_carbide(seed=1)[:5]]
    batch = mlpot.Batch.from_atoms(frames)
    energies = batch.sum_per_structure(mlpot.wrap(spread)(batch))
    assert energies.tolist() == pytest.approx(
        [spread(a.get_positions(), a.get_chemical_symbols()) for a in frames]
    )
    assert torch.equal(batch.positions[:8], torch.tensor(silicon_carbide().positions))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.random.default_rng().random() * x.sum(), "random"),
        (lambda x: np.log(-np.sum(x**2)), "NaN"),
        (lambda x: (x.sum(), x), 'returns="energy,forces"'),
        (lambda x: x.sum(axis=0), r"one for each of the 8 atoms, but returned an array of shape \(3,\)"),
        (lambda x: None, "real numbers, but returned a NoneType"),
        (lambda x: x[100, 0], "itself fails.*test_wrap.py.*IndexError"),
        (lambda x: np.linalg.norm(x[20] - x[0]), "itself fails.*IndexError"),
        (lambda x, stiffness: x.sum(), r"params=\{'stiffness'.*bind=\{'stiffness'"),
        (lambda x, charges: x.sum(), "set_initial_charges"),
        (lambda x, box: np.sum(x % box), "orthorhombic"),
        (Springs, "only a function"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(function, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(mlpot.wrap(function), silicon_carbide())


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda r: r - r.mean(), {}, "depends on the others"),
        (lambda r: np.ones(3), {}, "for each distance"),
        (morse.pair_energy, {"units": ("kcal", "Angstrom")}, "not a unit of energy.*kcal/mol"),
        (morse.pair_energy, {"returns": "forces"}, "returns must be"),
        (lambda r, numbers_i: numbers_i / r, {}, "swap places"),
        (morse.pair_energy, {"params": {"depht": 1}}, "no parameter 'depht'"),
        (morse.pair_energy, {"params": {"depth": "1"}}, "must be a number"),
        (morse.pair_energy, {"trainable": ["width"]}, "no starting value"),
        (morse.pair_energy, {"cutoff": -1}, "cutoff must be"),
    ],
)
def test_what_is_no_pair_energy_is_refused(function, options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(mlpot.wrap_pair(function, **{"cutoff": 4.0} | options), silicon_carbide())


def one_at_a_time(r, numbers_i, numbers_j, depth=0.1):
    if r < 0.4:
        raise ValueError("too close")
    if r > 3.5:
        return 0.0
    return depth * math.exp(-r) * (1 if numbers_i == numbers_j else -3)


def test_pair_function_of_one_distance_compiles():
    atoms = silicon_carbide()
    i, j, r = neighbor_list("ijd", atoms, 4.0)
    calculator = mlpot.MLPotCalculator(mlpot.wrap_pair(one_at_a_time, 4.0, trainable=["depth"]), compile=True)
    expected = sum(map(one_at_a_time, r, atoms.numbers[i], atoms.numbers[j])) / 2
    assert calculator.get_potential_energy(atoms) == pytest.approx(expected, rel=1e-12)
    assert calculator.evaluator.runners[0].compilations == 1
    with pytest.raises(mlpot.MLPotError, match="too close"):
        calculator.get_forces(Atoms("C2", [[0, 0, 0], [0, 0, 0.3]]))


def test_pair_function_with_masks_or_a_bounded_table_compiles():
    table = interp1d(np.linspace(1, 4, 50), np.exp(-np.linspace(1, 4, 50)), "cubic")

    def masked(r):
        energies = np.zeros_like(r)
        energies[r < 3] = table(r[r < 3])
        return energies

    atoms = silicon_carbide()
    calculator = mlpot.MLPotCalculator(mlpot.wrap_pair(masked, 4.0), compile=True)
    assert calculator.get_potential_energy(atoms) == pytest.approx(
        masked(neighbor_list("d", atoms, 4.0)).sum() / 2
    )
    assert calculator.evaluator.runners[0].compilations == 1


def test_returns_energy_takes_the_first_item_of_a_list():
    def total_and_parts(x):
        parts = np.sum(x**2), np.sum(x**4)
        return [sum(parts), *parts]

    atoms = molecule("H2O")
    x, potential = atoms.positions, mlpot.wrap(total_and_parts, returns="energy")
    assert evaluate(potential, atoms)["forces"] == pytest.approx(-2 * x - 4 * x**3)
    pair = mlpot.wrap_pair(lambda r: [1 / r], 3.0, returns="energy")
    assert evaluate(pair, atoms[:2])["energy"] == pytest.approx(1 / atoms.get_distance(0, 1))


def test_a_sum_has_the_finest_dtype_of_its_terms():
    double, single = mlpot.wrap_pair(np.exp, 3.0), mlpot.wrap_pair(np.exp, 3.0).float()
    assert [(double + double).dtype, (single + double).dtype] == [torch.float64] * 2
    assert (single + single).dtype == torch.float32
