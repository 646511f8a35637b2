"""Checks find wrapped code and networks at any depth."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT

import mlpot
from mlpot.core import verifier
from mlpot.terms.offsets import Offsets
from tests.helpers import Gaussians, assert_same, evaluate, network, silicon_carbide
from tests.user_terms import Halved, Yukawa

pytestmark = pytest.mark.slow

DEPTH = 1.0


class ByForward(Halved):
    def forward(self, batch):
        return self.held["inner"].forward(batch) / 2


class Magnetic(Calculator):
    implemented_properties = ["energy", "forces"]

    def calculate(self, atoms=None, properties=None, system_changes=()):
        super().calculate(atoms, properties, system_changes)
        energy = atoms.get_initial_magnetic_moments().sum() + np.sum(atoms.positions**2)
        self.results = {"energy": energy, "forces": -2 * atoms.positions}


def decay(r):
    return DEPTH * np.exp(-r)


def with_oxygen():
    atoms = silicon_carbide()
    atoms.numbers[3] = 8
    return atoms


@pytest.mark.parametrize("inner", [network, lambda: Offsets([6, 14])])
@pytest.mark.parametrize("around", [Halved, ByForward, lambda term: Halved(mlpot.Subset(term, "0-5"))])
def test_an_unknown_element_is_refused(inner, around):
    potential = around(inner())
    with pytest.raises(mlpot.MLPotError, match="atom 3 is O"):
        evaluate(potential, with_oxygen())
    with pytest.raises(mlpot.MLPotError, match="atom 3 is O"):
        potential(mlpot.Batch.from_atoms([silicon_carbide(), with_oxygen()], 4.5))


def test_a_graph_is_not_given_an_unknown_element(without_inductor):
    inner = Yukawa()
    inner.elements = (6, 14)
    calculator = mlpot.MLPotCalculator(Halved(inner).double(), compile=True)
    calculator.get_forces(silicon_carbide())
    assert calculator.evaluator.routes()[0].backend == "compiled"
    with pytest.raises(mlpot.MLPotError, match="atom 3 is O"):
        calculator.get_forces(with_oxygen())


def test_a_model_may_keep_an_element_from_its_part():
    class AsCarbon(Halved):
        def forward(self, batch):
            return super().forward(replace(batch, numbers=torch.where(batch.numbers == 8, 6, batch.numbers)))

    as_carbon = with_oxygen()
    as_carbon.numbers[3] = 6
    expected = evaluate(network().double(), as_carbon)["forces"] / 2
    assert evaluate(AsCarbon(network()).double(), with_oxygen())["forces"] == pytest.approx(expected)


def test_changed_details_are_seen():
    atoms, calculator = molecule("O2"), mlpot.MLPotCalculator(Halved(mlpot.wrap(Magnetic())), compile=False)
    first = calculator.get_potential_energy(atoms)
    atoms.set_initial_magnetic_moments([0, 0])
    assert calculator.get_potential_energy(atoms) == pytest.approx(first - 1)


@pytest.mark.parametrize("compile", [False, True])
def test_a_changed_global_is_seen_at_once(compile, without_inductor, monkeypatch):
    calculator = mlpot.MLPotCalculator(Halved(mlpot.wrap_pair(decay, 4.0)).double(), compile=compile)
    first = calculator.get_potential_energy(silicon_carbide())
    monkeypatch.setitem(globals(), "DEPTH", 2.0)
    assert calculator.get_potential_energy(silicon_carbide()) == pytest.approx(2 * first)


def test_a_change_that_cannot_be_watched_is_found_later(without_inductor, tmp_path, monkeypatch):
    monkeypatch.setattr(verifier, "RECHECK_RATIO", 1e-9)
    (path := tmp_path / "depth").write_text("1")
    inner = mlpot.wrap_pair(lambda r: float(path.read_text()) * np.exp(-r), 4.0)
    calculator, atoms = mlpot.MLPotCalculator(Halved(inner).double(), compile=True), silicon_carbide()
    first = calculator.get_potential_energy(atoms)
    path.write_text("2")
    atoms.positions += 0.1
    with pytest.warns(UserWarning, match="stopped agreeing"):
        assert calculator.get_potential_energy(atoms) == pytest.approx(2 * first)
    atoms.positions += 0.1
    with warnings.catch_warnings(action="error"):
        assert calculator.get_potential_energy(atoms) == pytest.approx(2 * first)


def test_a_graph_that_has_the_elements_built_in_serves_no_others(without_inductor):
    def energy(positions, numbers):
        return np.sum(numbers[:, None] * positions**2)

    calculator = mlpot.MLPotCalculator(Halved(mlpot.wrap(energy)).double(), compile=True)
    for atoms in (silicon_carbide(), with_oxygen()):
        assert calculator.get_potential_energy(atoms) == pytest.approx(
            energy(atoms.positions, atoms.numbers) / 2
        )


def test_what_a_part_lacks_the_whole_lacks():
    potential = Halved(mlpot.wrap(lambda positions: np.sum(positions**2)))
    assert set(evaluate(potential, silicon_carbide())) == {"energy", "free_energy", "forces"}


def test_check_reports_the_inner_route():
    crystal = bulk("Cu", cubic=True)
    report = mlpot.check(Halved(mlpot.wrap(EMT())), crystal)
    assert (report.ok, report.route, report.reason) == (True, "own-forces", "it is an ASE calculator")
    # A subset calls it on a structure of its own, so there it is lifted.
    report = mlpot.check(mlpot.Subset(mlpot.wrap(EMT()), [0, 1, 2]), crystal)
    assert (report.ok, report.route) == (True, "compiled") and "within 5.877 Å" in report.reason


def test_a_model_may_set_its_own_name_and_flags():
    model = Halved(Yukawa())
    model.name, model.has_stress = "mine", False
    with pytest.raises(NotImplementedError, match="mine has no stress"):
        mlpot.MLPotCalculator(model, compile=False).get_stress(silicon_carbide())


class Mixture(mlpot.Potential):
    def __init__(self, *parts):
        super().__init__(4.5)
        self.potentials, self.inner_potentials = (
            torch.nn.ModuleList(parts[:1]),
            torch.nn.ModuleList(parts[1:]),
        )
        self.scale = 1.0

    def forward(self, batch):
        return self.scale * sum(part(batch) for part in (*self.potentials, *self.inner_potentials))


def test_a_model_may_call_its_parts_potentials():
    parts, atoms = (network().double(), Yukawa().double()), silicon_carbide()
    assert_same(evaluate(Mixture(*parts), atoms), evaluate(sum(parts), atoms))
    with pytest.raises(mlpot.MLPotError, match="atom 3 is O"):
        evaluate(Mixture(*parts), with_oxygen())


@pytest.mark.filterwarnings("error:.*stopped agreeing")
def test_a_shallow_copy_is_evaluated_and_not_its_original():
    model = Mixture(mlpot.wrap_pair(decay, 4.0)).double()
    doubled = copy.copy(model)
    doubled.scale = 2.0
    first, second = (evaluate(each, silicon_carbide())["forces"] for each in (model, doubled))
    assert second == pytest.approx(2 * first)


def test_a_model_may_call_a_subset_only_where_there_are_tags():
    class IfTagged(Halved):
        def forward(self, batch):
            return super().forward(batch) if "tags" in batch.structures[0].arrays else batch.numbers * 1.0

    subset, atoms = mlpot.Subset(mlpot.wrap_pair(decay, 4.0), tags=1), silicon_carbide()
    assert evaluate(IfTagged(subset), atoms)["energy"] == atoms.numbers.sum()
    with pytest.raises(mlpot.MLPotError, match="set_tags"):
        evaluate(Halved(subset), atoms)


def test_a_model_that_the_last_release_pickled_runs_and_is_saved(tmp_path):
    model = Gaussians(3.5).double()
    state = {name: value for name, value in vars(model).items() if name != "verifier"}
    state["_constructor_call"] = state.pop("constructor_call")
    unpickled = Gaussians.__new__(Gaussians)
    unpickled.__setstate__(state)
    mlpot.save(unpickled, tmp_path / "model.mlpot")
    for each in (unpickled, mlpot.load(tmp_path / "model.mlpot", trust_code=True)):
        assert_same(evaluate(each, silicon_carbide()), evaluate(model, silicon_carbide()))


def test_a_users_model_is_one_graph_to_dynamo():
    model, batch = Gaussians(3.5), mlpot.Batch.from_atoms(silicon_carbide(), 3.5)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


def test_potentials_in_a_plain_container_are_warned_of():
    model = Halved(Yukawa())
    del model.held
    model.held = {"inner": Yukawa()}
    with pytest.warns(UserWarning, match="plain dict `held`"):
        evaluate(model, silicon_carbide())


def test_a_check_of_the_users_own_does_not_replace_that_of_the_elements():
    class Careless(Gaussians):
        def check_inputs(self, batch):
            pass

    model = Careless(3.5)
    model.elements = (6, 14)
    for potential in (model, Halved(model)):
        with pytest.raises(mlpot.MLPotError, match="atom 3 is O"):
            evaluate(potential, with_oxygen())
