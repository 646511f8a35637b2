"""Each check by itself, on a potential that has its fault and on one that has not."""

import re

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

import mlpot
from mlpot.calculators import buckingham, lennard_jones
from mlpot.validation import curves, dynamics, statics, symmetries
from mlpot.validation.structures import deformed
from tests.helpers import ARGON, argon_pair
from tests.validation.systems import CUTOFF, Argon, argon, argon_cluster, eager, failures

# Lewis and Catlow's. The hole of O-O opens below 1 Å.
OXIDE = {("Mg", "O"): (1428.5, 0.2945, 0.0), ("O", "O"): (22764.0, 0.149, 27.88)}


def pair(function, cutoff=CUTOFF):
    return mlpot.wrap_pair(function, cutoff, shift=True)


def dimer_failures(potential, atoms=None):
    with np.errstate(all="ignore"):
        return failures(curves.check_dimers(eager(potential), atoms or argon()))


def rattled():
    atoms = bulk("Ar", a=5.26, cubic=True)
    atoms.rattle(0.05)
    return atoms


def test_buckinghams_hole_is_found_behind_its_barrier():
    (finding,) = dimer_failures(pair(buckingham.pair_energy))
    r = np.linspace(0.5, 2, 1501)
    top = r[np.argmax(10549 * np.exp(-r / 0.273) - 63.67 / r**6)]
    assert "Ar-Ar has a hole" in finding
    assert float(re.search(r"at ([\d.]+) Å", finding)[1]) == pytest.approx(top, abs=0.06)


def test_an_oxides_hole_is_put_down_to_its_pair():
    potential = pair(buckingham.Buckingham(OXIDE).pair_energy)
    (finding,) = dimer_failures(potential, bulk("MgO", "rocksalt", a=4.2))
    assert finding.startswith("O-O has a hole")


def test_a_hole_with_no_wall_is_called_a_hole():
    (finding,) = dimer_failures(pair(lambda r: -60 / r**6))
    assert "has a hole" in finding and "no wall" in finding


def test_a_soft_core_is_no_wall():
    (finding,) = dimer_failures(pair(lambda r: 0.3 * np.exp(-(r**2))))
    assert "has no wall" in finding


@pytest.mark.parametrize("cutoff", [6.0, 8.5])
def test_a_jump_is_measured(cutoff):
    (finding,) = dimer_failures(argon_pair(cutoff))
    size, place = map(float, re.search(r"jumps by (\S+) meV at (\S+) Å", finding).groups())
    sixth = (ARGON["sigma"] / cutoff) ** 6
    assert (size, place) == pytest.approx((4000 * ARGON["epsilon"] * sixth * (1 - sixth), cutoff), rel=0.01)


def test_nan_counts_only_where_an_atom_can_get():
    def undefined_between(low, high):
        return pair(lambda r: lennard_jones.pair_energy(r, **ARGON) + 0 * np.sqrt((r - low) * (r - high)))

    (finding,) = dimer_failures(undefined_between(4.35, 4.55))
    assert "NaN" in finding and "4.40 Å" in finding
    (finding,) = dimer_failures(undefined_between(0.0, 3.2))
    assert "NaN" in finding
    assert not dimer_failures(undefined_between(0.0, 1.5))


def test_a_calculator_that_fails_for_stretched_dimers_is_spared_them():
    refused = []

    def is_stretched(atoms):
        if len(atoms) == 2 and atoms.get_distance(0, 1) > 6:
            refused.append(atoms)
            return True

    subject = eager(mlpot.wrap(Argon(is_stretched)))
    (check,) = curves.check_dimers(subject, argon_cluster())
    assert check.status == "passed" and "6.00 Å" in subject.notes[0] and len(refused) < 20


@pytest.mark.parametrize(("place", "is_fault"), [(CUTOFF, True), (5.0, False)])
def test_a_calculator_may_change_its_state_but_not_jump_at_its_cutoff(place, is_fault):
    class Stepped(Argon):
        def calculate(self, atoms=None, properties=None, system_changes=()):
            super().calculate(atoms, properties, system_changes)
            step = 0.002 * (len(atoms) == 2 and atoms.get_distance(0, 1) < place)
            self.results["energy"] = self.results["free_energy"] = self.results["energy"] - step

    subject = eager(mlpot.wrap(Stepped()))
    found = failures(curves.check_dimers(subject, argon_cluster()))
    assert bool(found) == is_fault and f"at {place:.2f} Å" in (found or subject.notes)[0]


def test_emts_aluminium_may_pull_at_its_cutoff():
    (check,) = curves.check_dimers(eager(mlpot.wrap(EMT())), Atoms("Al2", [[0, 0, 0], [0, 0, 2.5]]))
    assert check.status == "passed"


def test_a_late_pull_and_a_barrier():
    def with_step(r):
        return lennard_jones.pair_energy(r, 1.0, 2.2) - 2 / (1 + np.exp((r - 4.6) / 0.1))

    def with_bump(r):
        return lennard_jones.pair_energy(r, 1.0, 2.2) + 1.5 * np.exp(-((r - 4.5) ** 2))

    assert "far beyond its bond" in dimer_failures(pair(with_step))[0]
    assert "has a barrier" in dimer_failures(pair(with_bump))[0]


@pytest.mark.parametrize(("depth", "is_fault"), [(15, False), (60, True)])
def test_a_dip_in_the_wall_counts_only_if_an_atom_could_stay_in_it(depth, is_fault):
    def dented(r):
        # The wall is 36 eV high at 1.2 Å.
        return 2000 * np.exp(-r / 0.3) - np.exp(-((r - 3) ** 2)) - depth * np.exp(-(((r - 1.2) / 0.08) ** 2))

    assert bool(dimer_failures(pair(dented))) == is_fault


def test_the_volume_curve_finds_a_collapse_and_a_structure_that_is_not_bound():
    def collapsing(r):
        return lennard_jones.pair_energy(r, **ARGON) - 5 * np.exp(-((r / 2.2) ** 4))

    for function, cause in [(collapsing, "the energy falls"), (lambda r: np.exp(-r), "not bound")]:
        assert cause in " ".join(failures(curves.check_volume_curve(eager(pair(function)), argon())))


def test_a_pressure_may_hold_a_crystal_above_its_free_atoms():
    subject, squeezed = eager(argon_pair(shift=True)), deformed(argon(), 0.82)
    assert failures(curves.check_volume_curve(subject, squeezed))
    assert not failures(curves.check_volume_curve(subject, squeezed, is_compressed=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda atoms: deformed(atoms, 1.15), "volume changes by +52%"),
        (lambda atoms: deformed(atoms, np.diag([1.2, 1 / 1.2, 1])), "shears"),
        (lambda atoms: deformed(atoms, 0.5), "collapse"),
    ],
)
def test_a_relaxation_that_ruins_a_crystal(change, cause):
    (finding,) = failures(statics.check_relaxation(rattled(), change(rattled()), "crystal"))
    assert cause in finding


def test_a_relaxation_that_breaks_a_bond():
    broken = molecule("H2O")
    broken.set_distance(0, 2, 1.6, fix=0)
    (finding,) = failures(statics.check_relaxation(molecule("H2O"), broken, "molecule"))
    assert "0 (O) and 2 (H) breaks" in finding


def test_a_field_breaks_the_symmetries():
    def in_a_field(positions):
        return lennard_jones.cluster_energy(positions, **ARGON) + 0.01 * positions[:, 2].sum()

    found = failures(symmetries.check_symmetries(eager(mlpot.wrap(in_a_field)), argon_cluster()))
    assert [each.partition(":")[0] for each in found] == ["translation", "rotation"]


@pytest.mark.parametrize(
    ("options", "names"), [({}, []), ({"force_factor": 1.1}, ["forces"]), ({"stress_factor": -1}, ["stress"])]
)
def test_a_calculators_own_derivatives_are_checked(options, names):
    atoms = rattled()
    atoms.rattle(0.1, seed=3)
    found = failures(symmetries.check_derivatives(eager(mlpot.wrap(Argon(**options))), atoms))
    assert [each.split()[2] for each in found] == names


def test_a_jump_spoils_the_conserved_energy():
    atoms = bulk("Ar", a=5.26, cubic=True).repeat(2)
    atoms.set_momenta(np.random.default_rng(0).normal(0, 0.5, (len(atoms), 3)))
    for shift, status in [(True, "passed"), (False, "failed")]:
        (check,) = dynamics.check_conservation(eager(argon_pair(5.3, shift=shift)), atoms, 150)
        assert check.status == status


def test_a_cluster_that_evaporates():
    subject = eager(argon_pair(shift=True))
    trial = dynamics.hot_run(subject.calculator, argon_cluster(), 500, temperature=2000, seed=0)
    (finding,) = failures(dynamics.check_hot_run(subject, trial, 2000))
    assert "evaporating" in finding
