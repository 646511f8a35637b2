"""One whole run with a real student, judged against its teacher."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.md.langevin import Langevin

import mlpot
from mlpot.learning import exploring, loop, student
from mlpot.learning.exploring import Condition, Explorer, Run, conditions_of
from mlpot.learning.seeds import Start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def copper():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(student, "_STEPS", 500)
        patch.setattr(student, "_FINAL_STEPS", 2500)
        patch.setattr(loop, "_ROUNDS", 2)
        patch.setattr(loop, "_SHORTEST_RUN", 600)
        return mlpot.learn(EMT, bulk("Cu", cubic=True), temperature=(300, 1700), max_labels=80)


def teachers_md(temperature):
    atoms = bulk("Cu", a=3.7, cubic=True).repeat(2)
    atoms.calc, random = EMT(), np.random.default_rng(7)
    dynamics = Langevin(atoms, 5 * units.fs, temperature_K=temperature, friction=0.1, rng=random, fixcm=False)
    for _ in range(4):
        dynamics.run(40)
        yield atoms.copy(), atoms.get_potential_energy(), atoms.get_forces()


@pytest.mark.parametrize("temperature", [500, 1700])
def test_it_predicts_the_teachers_own_md(copper, temperature):
    frames, energies, forces = zip(*teachers_md(temperature), strict=True)
    found = mlpot.predict(copper.potential, frames, compile=False)
    assert np.std(np.array([atoms.get_forces() for atoms in found]) - forces) < 0.015
    assert [atoms.get_potential_energy() for atoms in found] == pytest.approx(energies, abs=32 * 0.003)


def test_its_report_passes_and_has_the_teachers_properties(copper):
    assert copper.report.verdict == "All checks passed"
    crystal, atom = bulk("Cu", a=3.59), Atoms("Cu")
    cohesive = EMT().get_potential_energy(atom) - EMT().get_potential_energy(crystal)
    constants = mlpot.elastic_constants(mlpot.wrap(EMT()), crystal, compile=False) / units.GPa
    found = copper.report.properties
    assert found["cohesive_energy"] == pytest.approx(cohesive, rel=0.01)
    assert [found[name] for name in ("c11", "c12", "c44")] == pytest.approx(
        constants[[0, 0, 3], [0, 1, 3]], rel=0.1
    )


def test_a_melt_with_voids_finds_no_hole(copper):
    # Hotter and thinner than it was asked for. Without a film among its labels, this collapses within 10 ps.
    frames, melt = [], bulk("Cu", a=4.2, cubic=True).repeat(3)
    settings = {"temperature": 2100, "timestep": 4, "steps": 3000, "seed": 0}
    mlpot.md(copper.potential, melt, observers=(frames.append, 500), **settings)
    errors = [frame.get_forces() - EMT().get_forces(frame.copy()) for frame in frames[1:]]
    assert np.std(errors) < 0.04 and np.abs(errors).max() < 0.5


@pytest.mark.parametrize(("temperatures", "gap"), [([300], 0), ([2200], 6)])
def test_only_a_melt_is_overheated_as_a_film(copper, temperatures, gap):
    explorer = Explorer(copper.potential, 0, np.random.default_rng(0))
    _, hottest, overheated = conditions_of(Start(bulk("Cu", cubic=True)), temperatures, [0], 0)[:3]
    list(explorer.explore([hottest, overheated], 1500, np.inf))
    before, after = (run.frames[-1].cell.lengths() for run in explorer.runs)
    assert after - before == pytest.approx([0, 0, gap], abs=1e-6)


def test_the_far_frames_that_it_learned_from_do_not_blind_its_grade(copper):
    gas = bulk("Cu", a=5.5, cubic=True).repeat(2)
    usual, far = mlpot.predict(copper.potential, [next(teachers_md(500))[0], gas], compile=False)
    assert usual.info["extrapolation_grade"] < 1 and far.info["extrapolation_grade"] > 2


def test_a_run_that_leaves_what_it_knows_stops_and_gives_that_frame(copper):
    cell, explorer = bulk("Cu", cubic=True).repeat(2), Explorer(copper.potential, 0, np.random.default_rng(0))
    runs = {"usual": {"temperature": 600}, "torn": {"temperature": 1500, "pressure": -25.0}}
    list(explorer.explore([Condition(name, cell, runs[name], 1.0) for name in runs], 600, np.inf))
    assert explorer.incomplete == ["torn"]
    torn = next(atoms for atoms in explorer.picked(3) if atoms.info["config_type"] == "torn")
    assert torn.cell.volume > 1.3 * cell.cell.volume and torn.calc is None


@pytest.mark.parametrize(("seconds_per_step", "expected"), [(1e-3, 1500), (1e-2, 600)])
def test_a_pause_for_new_kernels_does_not_cut_a_quick_run_short(monkeypatch, seconds_per_step, expected):
    steps = np.arange(0, 6000, 20)
    clock = iter(seconds_per_step * steps + 10 * (steps > 100))
    monkeypatch.setattr(exploring, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    must_end = exploring._time_limit(end=2.0, share=2.0, every=20)
    assert next(step for step in steps if must_end()) == expected


def test_even_three_held_out_frames_span_the_runs(copper):
    explorer, cell = Explorer(copper.potential, 0, np.random.default_rng(0)), bulk("Cu")
    for condition in conditions_of(Start(cell), [300, 900], [0, 20], 0):
        explorer.runs.append(Run(condition, [cell.copy() for _ in range(5)], []))
    kinds = [atoms.info["config_type"] for atoms in explorer.held_out(3)]
    assert kinds[0] == "1035 K" and len(set(kinds)) == 3 and any("GPa" in kind for kind in kinds)


def test_an_uncertainty_from_a_few_shaken_frames_stops_no_run(copper):
    alarmed = copy.deepcopy(copper.potential)
    calibration = alarmed.terms[-1].calibration()
    alarmed.terms[-1].set_calibration(calibration._replace(scales=1e4 * calibration.scales))
    condition = Condition("300 K", bulk("Cu", cubic=True).repeat(2), {"temperature": 300}, 1.0)
    for is_trusted, incomplete in [(True, ["300 K"]), (False, [])]:
        explorer = Explorer(alarmed, 0, np.random.default_rng(0), is_trusted)
        list(explorer.explore([condition], 100, np.inf))
        assert explorer.incomplete == incomplete


def test_the_shaken_frames_with_the_strongest_forces_are_not_held_out(copper):
    shaken = [atoms for atoms in copper.frames if atoms.info["config_type"] == "shaken"]
    held = [abs(atoms.get_forces()).max() for atoms in student.held_out(shaken)]
    assert len(held) > 1 and max(held) < np.quantile([abs(a.get_forces()).max() for a in shaken], 0.75)


def test_conditions_span_the_temperatures_and_pressures():
    typical = [
        each.settings for each in conditions_of(Start(bulk("Cu")), [300, 900], [0, 10], 0) if each.is_typical
    ]
    assert sorted({round(each["pressure"]) for each in typical}) == [0, 5, 10]
    assert sorted({round(each["temperature"]) for each in typical}) == [300, 500, 700, 1035]
    slab = fcc111("Cu", (2, 2, 3), vacuum=8)
    slab.set_constraint(FixAtoms(range(4)))
    assert not any("pressure" in each.settings for each in conditions_of(Start(slab), [300], [0], 0))
