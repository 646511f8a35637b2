"""Each calculator is fitted back from wrong parameters to its own labels, and saved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.morse import MorsePotential
from ase.calculators.singlepoint import SinglePointCalculator
from ase.calculators.tersoff import Tersoff as AseTersoff
from ase.calculators.tersoff import TersoffParameters
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.calculators import bonded, buckingham, eam, lennard_jones, morse, spce, stillinger_weber, tersoff
from mlpot.training import least_squares
from tests.calculators.shelf_cases import REFERENCES
from tests.helpers import ROOT, assert_same, evaluate, numerical_gradient

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*(on a bound|do not determine|not converged|finite differences)"),
]


class Case(NamedTuple):
    wrapped: Callable[..., mlpot.Potential]  # takes `params` and `trainable`
    published: dict[str, Any]
    energy: Callable[[Atoms], float]  # in eV, with the published values and without mlpot
    atoms: Atoms


def shaken(atoms):
    for seed, stretch in enumerate([0.96, 1.0, 1.05]):
        frame = atoms.copy()
        frame.positions, frame.cell = stretch * atoms.positions, stretch * atoms.cell
        frame.rattle(0.12, seed=seed)
        yield frame


def labelled(atoms, energy):
    def at(positions):
        moved = atoms.copy()
        moved.positions = positions
        return energy(moved)

    forces = -numerical_gradient(at, atoms.positions, 1e-5)
    atoms.calc = SinglePointCalculator(atoms, energy=energy(atoms), forces=forces)
    return atoms


def pair_case(function, published, atoms):
    def energy(atoms):
        return function(neighbor_list("d", atoms, 5.0), **published).sum() / 2

    return Case(partial(mlpot.wrap_pair, function, 5.0), published, energy, atoms)


def total(model):
    return lambda atoms: model.energy(atoms.positions, atoms.cell.array, atoms.pbc, atoms.numbers)


def silica():
    table = {("Si", "O"): (18003.7572, 0.205205, 133.5381), ("O", "O"): (1388.773, 0.362319, 175.0)}

    def energy(atoms):
        i, j, r = neighbor_list("ijd", atoms, 4.0)
        return buckingham.Buckingham(table).pair_energy(r, atoms.numbers[i], atoms.numbers[j]).sum() / 2

    def wrapped(params, trainable):
        function = buckingham.Buckingham.pair_energy
        return mlpot.wrap_pair(function, 4.0, params={"table": table} | params, trainable=["table"])

    published = {f"table[{a}, {b}][{k}]": x for (a, b), row in table.items() for k, x in enumerate(row)}
    return Case(wrapped, published, energy, bulk("SiO2", "fluorite", a=4.3))


def silicon(module, kind, names, whole=False):
    model = kind()
    wrapped = partial(mlpot.wrap, model.energy) if whole else partial(mlpot.wrap_site, model.site_energy, 4.0)
    values = module.SILICON | {"angle_strength[0, 0, 0]": 21.0 * 2.1683, "ideal_cosine[0, 0, 0]": -1 / 3}
    published = {name: values[name.rpartition(".")[2]] for name in names.split("; ")}
    return Case(wrapped, published, total(kind()), bulk("Si", a=5.43).repeat((2, 1, 1)))


def tables():
    model = eam.EAM(REFERENCES / "made_up.eam.fs")
    published = {
        "embedding.values[0, 8]": -1.22132,
        "density.values[0, 0, 8:10]": np.array([1.43935e-01, 9.33212e-02]),
        "pair_times_distance.values[0, 0, 8]": model.pair_times_distance.values[0, 0, 8],
    }
    wrapped = partial(mlpot.wrap_site, model.site_energy, model.cutoff)
    return Case(wrapped, published, total(model), bulk("Ni", cubic=True))


def water():
    atoms = molecule("H2O", cell=[5.2, 5.4, 5.6], pbc=True)
    atoms += Atoms("OHH", atoms.positions[:, [2, 0, 1]] + [2.4, 1.7, 1.2])
    published = {"epsilon": 78.19743111 * units.kB, "sigma": 3.16555789, "charge": 0.4238}
    return Case(partial(mlpot.wrap, spce.SPCE(4.0).energy), published, total(spce.SPCE(4.0)), atoms)


def peroxide(from_class):
    topology = bonded.Topology(
        [bonded.Atom(-0.4, 3.0, 0.2)] * 2 + [bonded.Atom(0.4, 1.0, 0.02)] * 2,
        [
            bonded.Bond((0, 1), 300.0, 1.47),
            bonded.Bond((0, 2), 553.0, 0.96),
            bonded.Bond((1, 3), 553.0, 0.96),
        ],
        [bonded.Angle((2, 0, 1), 55.0, 100.0), bonded.Angle((0, 1, 3), 55.0, 100.0)],
        [bonded.Torsion((2, 0, 1, 3), 1.5, 2, 0.0)],
    )
    model, options = bonded.BondedForceField(topology), {"units": ("kcal/mol", "Angstrom")}

    def wrapped(params, trainable):
        if not from_class:
            return mlpot.wrap(model.energy, params=params, trainable=trainable, **options)
        params = {"topology": topology} | params
        return mlpot.wrap(bonded.BondedForceField.energy, params=params, trainable=trainable, **options)

    published = {"bond_stiffness": np.array([300.0, 553, 553]), "rest_lengths[0]": 1.47, "amplitudes": 1.5}
    if from_class:
        published = {"topology.bonds[0].length": 1.47, "topology.angles[1].angle": 100.0}
        published |= {"topology.torsions[0].amplitude": 1.5, "topology.atoms[2].charge": 0.4}
    return Case(
        wrapped, published, lambda x: model.energy(x.positions) * units.kcal / units.mol, molecule("H2O2")
    )


def of_ase(make, published, atoms):
    return Case(partial(mlpot.wrap, make()), published, lambda x: make().get_potential_energy(x), atoms)


def ase_silicon():
    row = TersoffParameters.from_list(list(tersoff.SILICON.values()))
    published = {f"parameters[Si, Si, Si].{name}": getattr(row, name) for name in ("A", "B", "lambda1")}
    trimer = Atoms("Si3", [[0, 0, 0], [2.3, 0, 0], [-0.6, 2.2, 0]], cell=[9, 9, 9])
    return of_ase(lambda: AseTersoff({("Si",) * 3: replace(row)}), published, trimer)


ARGON, COPPER = {"epsilon": 0.0104, "sigma": 3.4}, {"depth": 0.3429, "stiffness": 1.3588, "distance": 2.866}
WEBER = "pairs.A; pairs.B; pairs.sigma; pairs.gamma; angle_strength[0, 0, 0]; ideal_cosine[0, 0, 0]"
BOND_ORDER = "pairs.A; pairs.B; pairs.lambda1; pairs.lambda2; pairs.beta; triplets.d"
CASES = {
    "lennard_jones": lambda: pair_case(lennard_jones.pair_energy, ARGON, bulk("Ar", cubic=True)),
    "morse": lambda: pair_case(morse.pair_energy, COPPER, bulk("Cu", cubic=True)),
    "buckingham": silica,
    "stillinger_weber": partial(silicon, stillinger_weber, stillinger_weber.StillingerWeber, WEBER),
    "stillinger_weber, whole": partial(
        silicon, stillinger_weber, stillinger_weber.StillingerWeber, "pairs.a; pairs.epsilon", whole=True
    ),
    "tersoff": partial(silicon, tersoff, tersoff.Tersoff, BOND_ORDER),
    "eam": tables,
    "spce": water,
    "bonded": partial(peroxide, from_class=False),
    "bonded, from its topology": partial(peroxide, from_class=True),
    "ASE's LennardJones": lambda: of_ase(partial(LennardJones, **ARGON, rc=5.0), ARGON, bulk("Ar")),
    "ASE's MorsePotential": lambda: of_ase(
        partial(MorsePotential, epsilon=0.34, r0=2.6, rcut1=1.3, rcut2=1.7),
        {"epsilon": 0.34, "r0": 2.6, "rho0": 6.0},
        bulk("Cu"),
    ),
    "ASE's EMT": lambda: of_ase(EMT, {"parameters.Cu[0]": -3.51, "parameters.Cu[2]": 2.476}, bulk("Cu")),
    "ASE's Tersoff": ase_silicon,
}


def test_every_module_with_an_energy_has_a_case():
    files = (ROOT / "mlpot/calculators").glob("*.py")
    modules = {file.stem for file in files if "energy(" in file.read_text()} - {"site_potential"}
    assert len(modules) >= 8 and modules <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_published_parameters_are_found_again_and_saved(name, tmp_path):
    case = CASES[name]()
    frames = [labelled(atoms, case.energy) for atoms in shaken(case.atoms)]
    start = {key: x * (0.97, 1.02)[k % 2] for k, (key, x) in enumerate(case.published.items())}
    wrong = case.wrapped(params=start, trainable=list(start))
    assert evaluate(wrong, frames[0])["energy"] != pytest.approx(frames[0].get_potential_energy(), rel=1e-4)

    fit = least_squares(wrong, frames)
    assert list(fit.params) == list(case.published)
    for key, value in case.published.items():
        np.testing.assert_allclose(fit.params[key], value, rtol=1e-5, err_msg=key)

    mlpot.save(fit.potential, tmp_path / "first")
    mlpot.save(mlpot.load(tmp_path / "first", trust_code=True), tmp_path / "second")
    found = evaluate(mlpot.load(tmp_path / "second", trust_code=True), frames[1])
    assert_same(found, evaluate(fit.potential, frames[1]), 1e-12)
    assert_same(found, frames[1].calc.results, 1e-6, ["energy", "forces"])
