"""A potential on some of the atoms, and the electrostatic input of a network there."""

import copy
import json
import pickle
from itertools import product

import numpy as np
import pytest
import safetensors
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.units import Bohr, Hartree

import mlpot
from mlpot import testing
from mlpot.serving.samples import predict
from mlpot.terms.subset import Subset
from mlpot.terms.surroundings import surrounded
from tests.helpers import (
    Gaussians,
    assert_same,
    evaluate,
    message_passing,
    morse_pair,
    network,
    numerical_gradient,
    rewrite,
    served,
    silicon_carbide,
)
from tests.terms.helpers import REGION, embedded, solvated

pytestmark = pytest.mark.slow


def crowding(vectors):
    return np.sqrt(1 + np.sum((4 - np.linalg.norm(vectors, axis=1)) ** 3))


def chain(positions, cell):
    """It depends on the order of the atoms."""
    return np.sum(np.cos(np.linalg.norm(np.diff(positions, axis=0), axis=1))) + np.sum(cell**2) / 50


INNER = {
    "local": network,
    "message-passing": message_passing,
    "torch": lambda: Gaussians(4.0),
    "pair": lambda: morse_pair(trainable=["depth"]),
    "site": lambda: mlpot.wrap_site(crowding, 4.0),
    "structure": lambda: mlpot.wrap(chain),
    "sum": lambda: morse_pair() + network(),
}


def placed(results, members, count, weight=1.0):
    forces = np.zeros((count, 3))
    forces[members] = results["forces"]
    return {name: weight * value for name, value in (results | {"forces": forces}).items()}


@pytest.mark.parametrize("name", INNER)
def test_it_is_the_potential_on_those_atoms_alone(name):
    inner, atoms = INNER[name]().double(), solvated()
    subset = Subset(inner, REGION, weight=-0.5)
    expected = placed(evaluate(inner, atoms[REGION]), REGION, len(atoms), -0.5)
    assert_same(evaluate(subset, atoms), expected)
    assert subset(mlpot.Batch.from_atoms(atoms)).sum().item() == pytest.approx(expected["energy"], abs=1e-9)
    testing.check_stress(subset, atoms)


def test_an_ase_calculator_and_a_subset_can_be_inside():
    atoms = solvated()
    oxygens = atoms[atoms.numbers == 8]
    oxygens.calc = EMT()
    expected = {name: oxygens.calc.get_property(name, oxygens) for name in ("energy", "forces", "stress")}
    calculator = mlpot.MLPotCalculator(Subset(mlpot.wrap(EMT), tags=1, invert=True))
    calculator.get_stress(atoms)
    assert_same(calculator.results, placed(expected, atoms.numbers == 8, len(atoms)))
    nested = Subset(Subset(morse_pair(), [0, 2, 3]), REGION)
    assert_same(evaluate(nested, atoms), evaluate(Subset(morse_pair(), [6, 3, 4]), atoms))


@pytest.mark.parametrize("build", [network, message_passing])
def test_ml_mm_with_electrostatics_passes_the_physics_checks(build):
    region, atoms = Subset(embedded(build), tags=1), solvated()
    assert np.abs(evaluate(region, atoms)["forces"][atoms.numbers == 8]).min() > 1e-5
    testing.check_all(region + Subset(morse_pair(), tags=1, invert=True), atoms, compile=False)


@pytest.mark.parametrize("pbc", [True, (True, False, True), False], ids=["crystal", "slab", "cluster"])
def test_the_input_is_the_documented_potential_and_its_gradient(pbc):
    atoms, cutoff = solvated(), 7.0
    atoms.pbc = pbc
    atoms.cell = [[1, 0, 0], [0, 1, 0], [2, 0, 1]] @ atoms.cell.array
    steps = np.array(list(product(*(range(-9, 10) if periodic else [0] for periodic in atoms.pbc))))
    others = atoms[atoms.numbers == 8]

    def potential(point):
        r = np.linalg.norm(others.positions + (steps @ atoms.cell.array)[:, None] - point, axis=-1)
        x = np.minimum((r**4 + 0.7**4) ** 0.25 / cutoff, 1)
        damping = (1 - x) ** 4 * (1 + 9 / 4 * x + 3 * x**2 + 5 / 2 * x**3)
        return Hartree * Bohr * np.sum(others.get_initial_charges() * damping / (x * cutoff))

    expected = [[potential(p), *-numerical_gradient(potential, p)] for p in atoms.positions[REGION]]
    prepared = Subset(embedded(cutoff=cutoff), REGION).with_regions(mlpot.Batch.from_atoms(atoms))
    np.testing.assert_allclose(surrounded(prepared, cutoff).electrostatics, expected, atol=1e-7)


def test_a_charge_fades_out_smoothly_and_leaves_the_plain_network():
    model, plain = Subset(embedded().double(), [0, 1]), Subset(network().double(), [0, 1])

    def at(distance):
        return Atoms("SiCO", [[0, 0, 0], [-1.9, 0, 0], [distance, 0, 0]], charges=[0, 0, 1])

    assert np.abs(evaluate(model, at(3.0))["forces"][2]).max() > 1e-3
    for distance in (5.9995, 6.5):
        assert_same(evaluate(model, at(distance)), evaluate(plain, at(distance)), 1e-7)
    ion = Subset(embedded(), [0])
    testing.check_forces(ion, at(3.0))
    assert np.abs(evaluate(ion, at(3.0))["forces"][2]).max() > 1e-4


def test_frames_of_a_batch_may_differ_in_size_and_lack_a_solvent():
    model = Subset(embedded().double(), tags=1) + Subset(morse_pair(), tags=1, invert=True)
    frames = [solvated()[REGION], solvated(1, (2, 1, 1)), solvated(2)[REGION], solvated(3)[1:]]
    frames[3].pbc = False
    with torch.inference_mode():
        energy, forces, stress = predict(model, mlpot.Batch.from_atoms(frames))
    for atoms, *found in zip(frames, energy, forces.split(list(map(len, frames))), stress, strict=True):
        expected = placed(evaluate(model.terms[0], atoms), slice(None), len(atoms))
        if len(others := np.flatnonzero(atoms.numbers == 8)):
            rest = placed(evaluate(morse_pair(), atoms[others]), others, len(atoms))
            expected = {name: expected[name] + rest[name] for name in ("energy", "forces", "stress")}
        assert_same({"energy": found[0] * len(atoms), "forces": found[1], "stress": found[2]}, expected)


def test_one_calculator_follows_moves_tags_and_charges():
    model = Subset(embedded().double(), tags=1) + Subset(morse_pair(), tags=1, invert=True)
    calculator, atoms = mlpot.MLPotCalculator(model, compile=False), solvated(repeat=(2, 1, 1))
    for step in range(12):
        atoms.rattle(0.05, seed=step)
        if step == 4:
            atoms.wrap()
        elif step == 6:
            atoms.set_cell(0.9 * atoms.cell.array, scale_atoms=True)
        elif step == 8:
            calculator = pickle.loads(pickle.dumps(copy.deepcopy(calculator)))
        assert_same(served(calculator, atoms), evaluate(model, atoms))
    for name in ("tags", "initial_charges"):
        before = served(calculator, atoms)["energy"]
        atoms.arrays[name][0] = 0
        assert served(calculator, atoms)["energy"] == pytest.approx(
            evaluate(model, atoms)["energy"], abs=1e-9
        )
        assert served(calculator, atoms)["energy"] != before


@pytest.mark.parametrize("name", ["embedded", "pair", "structure"])
def test_a_graph_serves_other_regions_and_sizes(name, without_inductor):
    model = Subset((embedded if name == "embedded" else INNER[name])().double(), tags=1, weight=2)
    calculator = mlpot.MLPotCalculator(model, compile=True)
    frames = [solvated(), solvated(1)[::-1], solvated(2, (2, 1, 1))[1:], solvated(3)[1:3]]
    for atoms in frames:
        assert_same(served(calculator, atoms), evaluate(model, atoms))
    (runner,) = calculator.evaluator.runners
    assert runner.policy.obstacle is None and runner.compilations == (2 if name == "structure" else 1)


class Doubled(mlpot.Potential):
    def __init__(self, inner):
        super().__init__(inner.cutoff)
        self.inner = inner

    def forward(self, batch):
        return 2 * self.inner(batch)


def test_a_graph_never_keeps_the_first_selection(without_inductor):
    subset = Subset(Gaussians(4.0).double(), tags=1, weight=0.5)
    calculator = mlpot.MLPotCalculator(Doubled(subset).double(), compile=True)
    with pytest.warns(UserWarning, match="outside the graph"):
        for atoms in (solvated(), solvated(1)[::-1]):
            assert_same(served(calculator, atoms), evaluate(Subset(subset.potential, tags=1), atoms))


def test_ways_to_select():
    atoms = solvated()
    expected = evaluate(morse_pair(), atoms[REGION])["energy"]
    choices = [{"atoms": each} for each in ("0-1, 3-4,6", atoms.numbers != 8, (0, 1, 3, 4, -2), iter(REGION))]
    for choice in [
        *choices,
        {"tags": [1, 7]},
        {"tags": 0, "invert": True},
        {"atoms": [2, 5, 7], "invert": True},
    ]:
        found = evaluate(Subset(morse_pair() + morse_pair(), **choice), atoms)["energy"]
        assert found == pytest.approx(2 * expected, abs=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"atoms": [0], "tags": 1}, "either"),
        ({"atoms": []}, "one or more integers"),
        ({"atoms": [0.5]}, "one or more integers"),
        ({"atoms": [[0, 1], [2]]}, "one or more integers"),
        ({"atoms": [1, 1]}, "twice"),
        ({"atoms": [7, -1]}, "selected already"),
        ({"atoms": "3-1"}, "ranges"),
        ({"atoms": [8]}, "atom 8 is selected.*8 atoms"),
        ({"tags": 2}, r"no atom has the tag 2.*\[0, 1\]"),
        ({"tags": 0}, "tagged 0.*is O, an element"),
        ({"tags": 1, "weight": 0}, "weight"),
    ],
)
def test_bad_selections_are_named(options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        evaluate(Subset(network(), **options), solvated())


@pytest.mark.parametrize("name", ["tags", "initial_charges"])
def test_missing_tags_or_charges_are_named(name):
    atoms = solvated()
    del atoms.arrays[name]
    with pytest.raises(mlpot.MLPotError, match=f"call set_{name}"):
        evaluate(Subset(embedded(), tags=1), atoms)


def test_networks_on_a_region_load_without_trust(tmp_path):
    model = Subset(embedded(), np.array(REGION)) + Subset(
        embedded(message_passing).double(), tags=1, weight=-2
    )
    mlpot.save(model, tmp_path / "first")
    mlpot.save(mlpot.load(tmp_path / "first"), tmp_path / "second")
    assert_same(evaluate(tmp_path / "second", solvated()), evaluate(model, solvated()), 0)


@pytest.mark.parametrize("place", ["argument", "keyword", "tuple"])
def test_nested_code_runs_only_with_trust(tmp_path, place):
    code, path = tmp_path / "code.py", tmp_path / "model"
    code.write_text("def energy(r, scale=1.0):\n    return scale / r\n")
    inner = mlpot.wrap_pair(f"{code}:energy", 4.0, trainable=["scale"])
    next(inner.parameters()).data += 0.5
    model = Subset(Subset(inner, [0, 2, 3]), REGION)
    mlpot.save(model, path)
    assert_same(evaluate(path, solvated(), trust_code=True), evaluate(model, solvated()), 0)

    def move(stored):
        entry = stored["terms"][0]
        if place == "keyword":
            entry["keywords"]["potential"] = entry["arguments"].pop()
        elif place == "tuple":
            entry["arguments"] = [{"tuple": entry["arguments"], "potential": []}]

    rewrite(path, move)
    code.write_text("raise SystemExit('it was imported')")
    with pytest.raises(mlpot.MLPotError, match=r"code\.py:energy.*trust_code=True"):
        mlpot.load(path)


def test_a_users_class_may_hold_a_potential(tmp_path):
    model, atoms = Doubled(morse_pair() + network()), silicon_carbide()
    mlpot.save(model, tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "pt") as stored:
        (entry,) = json.loads(stored.metadata()["mlpot"])["terms"]
    assert [term["kind"] for term in entry["arguments"][0]["potential"]] == ["wrapped_pair", "local_network"]
    assert_same(evaluate(tmp_path / "model", atoms, trust_code=True), evaluate(model, atoms), 0)
    del model.inner
    with pytest.raises(mlpot.MLPotError, match="as a submodule"):
        mlpot.save(model, tmp_path / "model")
    with pytest.raises(mlpot.MLPotError, match="cannot be saved"):
        mlpot.save(Subset(mlpot.wrap_pair(lambda r: 1 / r, 3.0), [0]), tmp_path / "model")
