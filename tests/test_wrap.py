import numpy as np
import pytest
import scipy.special
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.neighborlist import neighbor_list

import mlpot
from calculators import lennard_jones, morse
from mlpot.legacy import elementwise
from mlpot.references import find_code
from tests.helpers import evaluate, numerical_gradient, shared, silicon_carbide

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


def test_legacy_idioms_are_right_at_several_sizes(monkeypatch):
    file = shared("legacy/idioms.py")
    energies, sample = (find_code(f"{file}:{name}")[0] for name in ("ENERGIES", "sample_positions"))
    for name, function in energies.items():
        calculator = mlpot.MLPotCalculator(mlpot.wrap(function), compile=False)
        for count, seed in ((8, 0), (8, 1), (6, 3)):
            atoms = Atoms(f"H{count}", sample(count, seed))
            assert calculator.get_potential_energy(atoms) == pytest.approx(
                function(sample(count, seed)), rel=1e-10
            ), name
            slopes = numerical_gradient(function, atoms.positions)
            np.testing.assert_allclose(
                calculator.get_forces(atoms), -slopes, rtol=1e-5, atol=1e-6, err_msg=name
            )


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


def unsupported(x):
    return np.sum(np.fft.fft(x).real)


def unsupported_option(x):
    return np.sum(x, where=x > 0)


def loses_the_gradient(x):
    return sum(np.fromiter(iter(x[0]), float))


def hides_the_failure(x):
    try:
        return scipy.special.j0(x).sum()
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unsupported, r"test_wrap.py:\d+ \(`return np.sum\(np.fft.*fft is not supported"),
        (unsupported_option, "where"),
        (lambda x: x.byteswap().sum(), "byteswap is not supported"),
        (loses_the_gradient, "gradient would be lost"),
        (hides_the_failure, "j0 is not supported"),
        (lambda x: np.random.default_rng().random() * x.sum(), "random"),
        (lambda x: np.log(-np.sum(x**2)), "NaN"),
        (lambda x: (x.sum(), x), "one real number, but returned a tuple"),
        (lambda x: x.sum(axis=1), r"one real number, but returned an array of shape \(8,\)"),
        (lambda x: x[100, 0], "itself fails.*IndexError"),
        (lambda x: x.sum() * (type(x).__name__ == "ndarray"), "another energy"),
        (lambda x, box: x.sum(), r"params=\{'box'"),
        (lambda x, charges: x.sum(), "set_initial_charges"),
        (EMT(), "only a Python function"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(function, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(mlpot.wrap(function), silicon_carbide())


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda r: r - r.mean(), {}, "depends on the others"),
        (lambda r: np.sum(1 / r), {}, "for each distance"),
        (lambda r: 1 / r if r < 2 else 0.0, {}, "itself fails.*array of shape"),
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


def test_a_wrong_derivative_in_the_tracer_is_caught(monkeypatch):
    monkeypatch.setitem(elementwise.INEXACT, "exp", lambda x: torch.exp(0.99 * x + 0.01 * x.detach()))
    with pytest.raises(mlpot.MLPotError, match="disagrees with finite differences"):
        mlpot.wrap_pair(morse.pair_energy, 4.0)
    with pytest.raises(mlpot.MLPotError, match="disagrees with finite differences"):
        evaluate(mlpot.wrap(lambda x: np.exp(x).sum()), silicon_carbide())
