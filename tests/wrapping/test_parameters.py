"""Parameters inside dictionaries, records and objects: naming, bounding and saving them."""

import copy
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators import emt
from ase.calculators.lj import LennardJones
from ase.calculators.morse import MorsePotential
from ase.calculators.tersoff import Tersoff, TersoffParameters
from scipy.interpolate import CubicSpline

import mlpot
from mlpot.calculators import morse, stillinger_weber, tersoff
from mlpot.calculators.buckingham import Buckingham
from mlpot.core.store import describe
from tests.helpers import assert_same, evaluate, silicon_carbide, used_kernels

DIMER = Atoms("Si2", [[0, 0, 0], [2.0, 0, 0]])


class Term(NamedTuple):
    power: int
    size: float


@dataclass(frozen=True, slots=True)
class Tail:
    size: float
    is_on: bool = True


def table():
    return {
        "plain": 1.0,
        14: {"lambda": 2.0, "Si-O": 3, 0.5: 4.0},
        ("Si", "O"): (5.0, 6),
        "terms": [Term(8, 7.0)],
        "tail": Tail(8.0),
        "grid": np.array([[9.0, 10.0], [11.0, 12.0]]),
        "indices": (0, 1),
        "label": "text",
    }


def series(r, p):
    """Each number multiplies another power of the distance."""
    sizes = [p["plain"], *p[14].values(), *p["Si", "O"], p["terms"][0].size, p["tail"].size]
    sizes += [p["grid"][i, j] for i in p["indices"] for j in p["indices"]]
    return sum(size * r**-power for power, size in enumerate(sizes, 1))


def wrapped(trainable, params=(), **options):
    return mlpot.wrap_pair(series, 3.0, params={"p": table(), **dict(params)}, trainable=trainable, **options)


def version_of(potential, folder):
    return describe(potential, folder)["format_version"]


@pytest.mark.parametrize(
    ("name", "powers"),
    [
        ("p.plain", [1]),
        ("p['plain']", [1]),
        ("p[14].lambda", [2]),
        ("p.14[Si-O]", [3]),
        ("p[14][0.5]", [4]),
        ("p[Si, O]", [5, 6]),
        ("p[('Si', 'O')][-1]", [6]),
        ("p.terms[*].size", [7]),
        ("p.terms[0][1]", [7]),
        ("p.tail", [8]),
        ("p.grid[1, 0]", [11]),
        ("p.grid[:, 1]", [10, 12]),
        ("p.grid[*][0]", [9, 11]),
        ("p", range(1, 13)),
    ],
)
def test_a_name_reaches_its_numbers_and_they_are_saved(name, powers, tmp_path):
    potential = wrapped([name])
    potential(mlpot.Batch.from_atoms(DIMER, 3.0)).sum().backward()
    gradients = torch.cat([tensor.grad.flatten() for tensor in potential.parameters()])
    assert gradients.tolist() == pytest.approx([2.0**-power for power in powers])
    for tensor in potential.parameters():
        tensor.data += 100
    expected = sum((power + 100 * (power in powers)) * 2.0**-power for power in range(1, 13))
    mlpot.save(potential, tmp_path / "model")
    loaded = mlpot.load(tmp_path / "model", trust_code=True)
    for each in (potential, loaded, copy.deepcopy(potential), pickle.loads(pickle.dumps(potential))):
        assert evaluate(each, DIMER)["energy"] == pytest.approx(expected, rel=1e-13)
        assert series(2.0, each.params["p"]) == pytest.approx(expected, rel=1e-13)
    assert loaded.trainable == potential.trainable and version_of(potential, tmp_path) == 3


def test_the_names_that_it_gives_can_be_given_back():
    names = wrapped(["p"]).trainable
    assert names[:5] == ["p.plain", "p[14].lambda", "p[14]['Si-O']", "p[14][0.5]", "p[Si, O][0]"]
    assert wrapped(names).trainable == wrapped(["p", *names]).trainable == names


def test_params_replace_parts_and_leave_the_users_values_alone():
    given = table()
    params = {"p": given, "p.grid[0]": 0, "p.terms[0]": [8, 0.0], "p.tail.size": 0.0}
    potential = mlpot.wrap_pair(series, 3.0, params=params, trainable=["p.plain"])
    expected = sum(power * 2.0**-power for power in (1, 2, 3, 4, 5, 6, 11, 12))
    assert evaluate(potential, DIMER)["energy"] == pytest.approx(expected)
    assert repr(given) == repr(table())


def test_bounds_go_to_all_below_a_name_and_are_saved(tmp_path):
    bounds = {"p": (0, None), "p[14]": (1, 5), "p.grid[0, 1]": (None, 10.5)}
    mlpot.save(wrapped(["p.plain", "p[14][0.5]", "p.grid[0]"], bounds=bounds), tmp_path / "model")
    found = mlpot.load(tmp_path / "model", trust_code=True).bounds
    assert {name: np.array(pair).tolist() for name, pair in found.items()} == {
        "p.plain": [0, np.inf],
        "p[14][0.5]": [1, 5],
        "p.grid[0]": [[0, -np.inf], [np.inf, 10.5]],
    }


def test_a_file_has_the_lowest_version_that_can_hold_it(tmp_path):
    plain = mlpot.wrap_pair(morse.pair_energy, 4.0, trainable=["depth"])
    bounded = mlpot.wrap_pair(morse.pair_energy, 4.0, trainable=["depth"], bounds={"depth": (0, 2)})
    potentials = plain, mlpot.wrap(LennardJones(), trainable=["sigma"]), plain + mlpot.Subset(bounded, tags=1)
    assert [version_of(each, tmp_path) for each in potentials] == [1, 1, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["p.plane"]}, r"no p\.plane: there are p\.plain, p\[14\], p\[Si, O\]"),
        ({"trainable": ["p.grid[2]"]}, r"shape \(2, 2\)"),
        ({"trainable": ["p.grid[0"]}, "cannot read the name"),
        ({"trainable": ["p.label"]}, "must be a number"),
        ({"trainable": [("p", 14)]}, "must be text"),
        ({"trainable": ["p.grid", "p.grid[0]"]}, "overlap"),
        ({"trainable": ["q.plain"]}, "no starting value"),
        ({"params": {"p.plane": 1}}, r"no p\.plane"),
        ({"params": {"p.grid[0]": [1, 2, 3]}}, "does not fill"),
        ({"bounds": {"p.tail": (0, 1)}}, "not among `trainable`"),
        ({"bounds": {"p.plain": (2, 0)}}, "no range"),
        ({"bounds": {"p.plain": (0, np.nan)}}, "no range"),
        ({"bounds": {"p.plain": 0}}, r"must be \(lower, upper\)"),
        ({"bounds": [(0, 1)]}, "must be a dictionary"),
    ],
)
def test_bad_names_and_bounds_are_explained(options, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        wrapped(**{"trainable": ["p.plain"]} | options)


class Well:
    def __init__(self, width, shape=None):
        self.inverse, self.shape, self.height = 1 / width, shape, 1.0

    def __call__(self, r):
        return self.height * self.inverse * r


def test_an_object_without_a_name_is_saved_as_it_now_is_and_needs_trust(tmp_path):
    well = Well(4.0, Tail(1.0))
    well.height = 3.0
    mlpot.save(mlpot.wrap_pair(well, 3.0), tmp_path / "model")
    with pytest.raises(mlpot.MLPotError, match="Well, .*Tail.*trust_code"):
        mlpot.load(tmp_path / "model")
    assert evaluate(mlpot.load(tmp_path / "model", trust_code=True), DIMER)["energy"] == pytest.approx(1.5)

    well.shape = CubicSpline([0, 1, 2], [0, 1, 0])
    with pytest.raises(mlpot.MLPotError, match="cannot save the CubicSpline given to shape of Well"):
        mlpot.save(mlpot.wrap_pair(well, 3.0), tmp_path / "model")
    well.shape = [well]
    with pytest.raises(mlpot.MLPotError, match="refers back to itself"):
        mlpot.save(mlpot.wrap_pair(well, 3.0), tmp_path / "model")


def test_a_class_among_the_arguments_of_a_term_without_code_needs_trust(tmp_path):
    code = describe(mlpot.wrap_pair(Well(1.0), 3.0), tmp_path)["terms"][0]["code"]
    description = describe(mlpot.terms.Coulomb(), tmp_path)
    description["terms"][0]["arguments"] = [{"tuple": [{"object": code, "attributes": {}}]}]
    with pytest.raises(mlpot.MLPotError, match="Well.*trust_code"):
        mlpot.core.store.rebuild(description, tmp_path, trust_code=False)


def test_a_method_of_a_class_gets_what_its_constructor_derives():
    potential = mlpot.wrap_pair(Well.__call__, 3.0, params={"width": 4.0, "height": 3.0}, trainable=["width"])
    (energy := potential(mlpot.Batch.from_atoms(DIMER, 3.0)).sum()).backward()
    assert (energy.item(), potential.fitted()["width"].grad.item()) == pytest.approx((1.5, -3 * 2 / 16))
    with pytest.raises(mlpot.MLPotError, match="cannot make a Buckingham.*table"):
        mlpot.wrap_pair(Buckingham.pair_energy, 3.0)


def test_an_inherited_method_must_be_named_as_text():
    with pytest.raises(mlpot.MLPotError, match="several classes"):
        mlpot.wrap(tersoff.Tersoff.energy)
    potential = mlpot.wrap("mlpot.calculators.tersoff:Tersoff.energy")
    expected = tersoff.Tersoff().energy(DIMER.positions, None, False, DIMER.numbers)
    assert evaluate(potential, DIMER)["energy"] == pytest.approx(expected)


def test_a_calculator_is_made_again_only_if_that_gives_the_same_one(tmp_path):
    parameters = {("Si",) * 3: TersoffParameters.from_list(list(tersoff.SILICON.values()))}
    for calculator in (Tersoff(parameters), MorsePotential(r0=2.2)):
        expected = calculator.get_potential_energy(DIMER)
        mlpot.save(mlpot.wrap(calculator), tmp_path / "model")
        loaded = mlpot.load(tmp_path / "model", trust_code=True)
        assert evaluate(loaded, DIMER)["energy"] == pytest.approx(expected)
    with pytest.raises(mlpot.MLPotError, match="wrap its class"):
        mlpot.wrap(Tersoff(parameters, skin=0.0), trainable=["parameters[*].A"])


@pytest.mark.slow
def test_fitted_parts_reach_the_kernels():
    model, atoms = stillinger_weber.StillingerWeber(), silicon_carbide()
    atoms.numbers[:] = 14
    potential = mlpot.wrap_site(model.site_energy, 4.0, trainable=["pairs.sigma", "angle_strength[0, 0, 0]"])
    for tensor in potential.parameters():
        tensor.data *= 1.04
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    calculator.get_forces(atoms)
    model.pairs["sigma"], model.angle_strength = (
        np.full((1, 1), 2.0951 * 1.04),
        np.full((1, 1, 1), 21.84 * 2.1683),
    )
    assert_same(calculator.results, evaluate(mlpot.wrap(model.energy), atoms))
    assert used_kernels(calculator)


HEIGHT, SLOPES = 3.0, {"Si": 0.5}


def slope():
    return SLOPES["Si"]


def ramp(r):
    return HEIGHT + slope() * r


def test_constants_of_the_module_are_parameters_of_a_copy(tmp_path):
    potential = mlpot.wrap_pair(ramp, 3.0, params={"HEIGHT": 5.0}, trainable=["SLOPES"])
    potential.fitted()["SLOPES.Si"].data += 1
    potential(mlpot.Batch.from_atoms(DIMER, 3.0)).sum().backward()
    assert potential.fitted()["SLOPES.Si"].grad == 2 and potential.verifier.opaque_reason is None
    mlpot.save(potential, tmp_path / "model")
    assert evaluate(mlpot.load(tmp_path / "model", trust_code=True), DIMER)["energy"] == 5 + 1.5 * 2
    assert ramp(2.0) == 4 and version_of(mlpot.wrap_pair(ramp, 3.0, params={"HEIGHT": 1}), tmp_path) == 3
    with pytest.raises(mlpot.MLPotError, match="no parameter 'DIMER'.*its module has HEIGHT, SLOPES"):
        mlpot.wrap_pair(ramp, 3.0, params={"DIMER": 1})


def test_a_calculator_reads_its_copy_of_the_modules_table(monkeypatch):
    atoms = Atoms("Cu2", DIMER.positions)
    found = evaluate(mlpot.wrap(emt.EMT(), params={"parameters.Cu[0]": -3.0}), atoms)["energy"]
    assert found != pytest.approx(emt.EMT().get_potential_energy(atoms))
    monkeypatch.setitem(emt.parameters, "Cu", (-3.0, *emt.parameters["Cu"][1:]))
    assert found == pytest.approx(emt.EMT().get_potential_energy(atoms))
