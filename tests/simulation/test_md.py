"""`mlpot md`: its physics, its limits and its refusals."""

import re

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.lj import LennardJones
from ase.constraints import ExternalForce, FixAtoms, FixBondLengths, FixCartesian, FixScaled
from ase.md.verlet import VelocityVerlet

import mlpot
from mlpot.calculators.lennard_jones import pair_energy
from tests.simulation.md_helpers import argon, error_line, frames, log, md, on

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.filterwarnings("ignore:.*does not vanish")]


def reference():
    return LennardJones(epsilon=0.0104, sigma=3.4, rc=8.0)


def tetrahedron():
    return Atoms("Ar4", 1.35 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]))


def test_nve_keeps_the_files_velocities_and_follows_ase():
    atoms = argon()
    atoms.set_momenta(np.random.default_rng(0).normal(0.1, 0.4, (32, 3)))
    atoms.calc = reference()
    ase.io.write("moving.traj", atoms)
    assert md("--ensemble nve --steps 20 --timestep 5 --trajectory-every 20", on("moving.traj")) == 0
    VelocityVerlet(atoms, 5 * units.fs).run(20)
    last, row = frames()[-1], log()[-1]
    np.testing.assert_allclose(last.positions, atoms.positions, atol=1e-10)
    np.testing.assert_allclose(last.get_forces(), atoms.get_forces(), atol=1e-10)
    pressure = -atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
    assert (row["step"], row["time_fs"], last.info["step"]) == (20, 100, 20)
    assert row["total_energy_eV"] == pytest.approx(atoms.get_total_energy(), abs=1e-9)
    assert row["temperature_K"] == pytest.approx(atoms.get_temperature())
    assert row["pressure_GPa"] == pytest.approx(pressure)
    # Solid argon's.
    assert row["density_g_per_cm3"] == pytest.approx(1.813, abs=1e-3)


def test_nve_conserves_energy_to_second_order(capsys):
    ase.io.write("cluster.xyz", tetrahedron())
    errors = []
    for timestep in (10, 5):
        options = f"--ensemble nve --temperature 20 --timestep {timestep} --steps {4000 // timestep}"
        assert md(f"{options} --overwrite --log-every 1", on("cluster.xyz")) == 0
        errors.append(np.ptp(log()["total_energy_eV"]))
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)
    assert errors[1] < 1e-3 * np.ptp(log()["potential_energy_eV"])
    # Four atoms that neither drift nor spin have six ways to move.
    assert log()["kinetic_energy_eV"][0] == pytest.approx(3 * units.kB * 20)
    last = frames()[-1]
    assert abs(last.get_momenta().sum(axis=0)).max() + abs(last.get_angular_momentum()).max() < 1e-10
    assert "ns/day" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("thermostat", "freedom"), [("langevin", 12), ("bussi", 6)])
def test_a_thermostat_gives_each_vibration_its_share(thermostat, freedom):
    ase.io.write("cluster.xyz", tetrahedron())
    options = f"--thermostat {thermostat} --temperature 1 --timestep 20 --thermostat-time 200 --steps 8000"
    assert md(f"{options} --trajectory-every 8000", on("cluster.xyz")) == 0
    rows, thermal = log()[20:], units.kB / 2
    # So cold that it is harmonic, with six bonds at the bottom of their wells and six vibrations.
    bottom = -6 * 0.0104 * (1 + 4 * ((3.4 / 8) ** 12 - (3.4 / 8) ** 6))
    assert (rows["potential_energy_eV"].mean() - bottom) / thermal == pytest.approx(6, rel=0.1)
    assert rows["kinetic_energy_eV"].mean() / thermal == pytest.approx(freedom, rel=0.1)
    assert rows["temperature_K"].mean() == pytest.approx(1, rel=0.1)
    if thermostat == "bussi":
        assert np.ptp(rows["conserved_energy_eV"]) < 0.05 * np.ptp(rows["total_energy_eV"])


# The tolerances are four standard errors. Counting their drift would make four atoms 33% too hot.
@pytest.mark.slow
@pytest.mark.parametrize(("repeat", "tolerance"), [(1, 0.16), (2, 0.06)])
def test_npt_reaches_its_pressure_and_temperature(repeat, tolerance):
    ase.io.write("argon.xyz", atoms := argon(repeat))
    options = "--pressure 0.5 --temperature 60 --timestep 10 --thermostat-time 80 --steps 2000"
    assert md(f"{options} --log-every 2 --trajectory-every 1000") == 0
    rows, last = log()[250:], frames()[-1]
    assert rows["pressure_GPa"].mean() == pytest.approx(0.5, rel=0.03)
    assert rows["kinetic_energy_eV"].mean() == pytest.approx(
        1.5 * (len(atoms) - 1) * units.kB * 60, rel=tolerance
    )
    assert rows["volume_A3"].mean() < 0.95 * atoms.get_volume()
    enthalpy = rows["total_energy_eV"] + 0.5 * units.GPa * rows["volume_A3"]
    assert np.ptp(rows["conserved_energy_eV"]) < 0.05 * np.ptp(enthalpy)
    last.calc = reference()
    pressure = -last.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
    assert rows["pressure_GPa"][-1] == pytest.approx(pressure)
    np.testing.assert_allclose(last.cell, np.eye(3) * last.cell[0, 0], atol=1e-12)


def test_a_slab_changes_only_the_axes_named():
    slab = argon()
    slab.center(vacuum=8, axis=2)
    slab.pbc = True, True, False
    ase.io.write("slab.xyz", slab)
    assert md("--pressure 0.2 --barostat ab --steps 50 --timestep 10 --temperature 20", on("slab.xyz")) == 0
    ratios = frames("md.last.traj")[-1].cell.lengths() / slab.cell.lengths()
    assert (ratios[:2] < 0.999).all() and ratios[2] == pytest.approx(1, abs=1e-12)


def test_atoms_in_a_trap_have_all_their_degrees_of_freedom(tmp_path, capsys):
    (tmp_path / "trap.py").write_text("def energy(positions):\n    return (positions**2).sum()\n")
    ase.io.write("atom.xyz", Atoms("H"))
    assert md("--thermostat bussi --steps 2 --temperature 50", ["trap.py:energy", "atom.xyz"]) == 0
    assert "3 degrees of freedom, steps 0 to 2 of 0.5 fs" in capsys.readouterr().out
    assert frames()[0].get_kinetic_energy() == pytest.approx(1.5 * units.kB * 50)
    assert md("--pressure 1 --overwrite", ["trap.py:energy", "argon.xyz"]) == 1
    assert "NPT needs the stress" in error_line(capsys)


@pytest.mark.parametrize("options", ["--ensemble nve", "--thermostat langevin", "--thermostat bussi"])
def test_fixed_atoms_stay_and_are_not_counted(options):
    atoms = argon()
    atoms.set_constraint([FixAtoms(range(16)), FixCartesian(range(16, 20), (False, False, True))])
    atoms.info["REF_energy"] = -1.0
    ase.io.write("held.xyz", atoms)
    assert md(f"{options} --temperature 40 --timestep 10 --steps 100 --output md.xyz", on("held.xyz")) == 0
    last, rows = frames("md.xyz")[-1], log()
    moved = abs(last.positions - atoms.positions) > 1e-7
    assert not moved[:16].any() and not moved[16:20, 2].any() and moved.sum() == 44
    np.testing.assert_allclose(rows["kinetic_energy_eV"], 22 * units.kB * rows["temperature_K"])
    assert rows["temperature_K"][0] == pytest.approx(40) and last.get_number_of_degrees_of_freedom() == 44
    assert last.get_forces(apply_constraint=False)[:16].all() and "REF_energy" not in last.info


def test_rigid_bonds_keep_their_lengths_and_give_no_pressure():
    atoms = argon()
    atoms.set_constraint(FixBondLengths([(0, 1), (2, 3)]))
    ase.io.write("bonded.traj", atoms)
    assert md("--ensemble nve --temperature 40 --timestep 10 --steps 100", on("bonded.traj")) == 0
    assert frames()[-1].get_distance(0, 1) == pytest.approx(atoms.get_distance(0, 1), abs=1e-9)
    assert log()["kinetic_energy_eV"][0] == pytest.approx(91 / 2 * units.kB * 40)
    assert "pressure_GPa" not in log().dtype.names


def test_the_seed_decides_the_run(capsys):
    ends = []
    for seed in (1, 1, 2):
        assert md(f"--seed {seed} --steps 10 --overwrite") == 0
        ends.append(frames("md.last.traj")[-1].positions)
    assert np.array_equal(ends[0], ends[1]) and abs(ends[0] - ends[2]).max() > 1e-3
    assert md("--ensemble nve --temperature 7 --steps 0 --output kept", on("md.last.traj")) == 0
    assert "--temperature needs --new-velocities" in capsys.readouterr().err
    assert (
        md("--ensemble nve --temperature 7 --steps 0 --output new --new-velocities", on("md.last.traj")) == 0
    )
    assert log("kept.csv")["temperature_K"] > 100 and log("new.csv")["temperature_K"] == pytest.approx(7)


def test_nan_stops_the_run_and_keeps_the_good_steps(tmp_path, capsys):
    source = "import numpy as np\ndef energy(positions):\n    return 1e-9 * np.sqrt(1 - positions[0, 0])\n"
    (tmp_path / "edge.py").write_text(source)
    ase.io.write("atom.xyz", Atoms("Ar", velocities=[[0.03 / units.fs, 0, 0]]))
    assert (
        md("--ensemble nve --max-temperature inf --trajectory-every 10", ["edge.py:energy", "atom.xyz"]) == 1
    )
    assert re.search(
        "stopped at step 34: .*NaN.*md.last.traj has the good steps 14 to 33", error_line(capsys)
    )
    assert [frame.info["step"] for frame in frames()] == [0, 10, 20, 30] == log()["step"].tolist()
    kept = [frame.positions[0, 0] for frame in frames("md.last.traj")]
    np.testing.assert_allclose(kept, 0.03 * np.arange(14, 34), atol=1e-6)


def test_too_long_a_step_is_caught_as_it_runs_away(capsys):
    assert md("--ensemble nve --timestep 90 --log-every 1") == 1
    step = int(re.search(r"stopped at step (\d+): the temperature ran away", error_line(capsys))[1])
    assert log()["step"][-1] == step - 1 == frames("md.last.traj")[-1].info["step"]
    assert log()["temperature_K"].max() < 5500


def test_a_committee_stops_where_it_disagrees_and_goes_on_under_a_higher_limit(capsys):
    for name, epsilon in (("a.mlpot", 0.0094), ("b.mlpot", 0.0114)):
        mlpot.save(mlpot.wrap_pair(pair_energy, 8.0, params={"epsilon": epsilon, "sigma": 3.4}), name)
    committee = ["a.mlpot", "b.mlpot", "argon.xyz", "--trust-code", "--no-compile"]
    options = "--ensemble nve --temperature 60 --timestep 10 --steps 20 --log-every 1 --output md.xyz"
    assert md(f"{options} --max-uncertainty 0.005", committee) == 1
    step = int(re.search(r"step (\d+): the force on atom \d+ \(Ar\) is uncertain", error_line(capsys))[1])
    (uncertain,) = frames("md.uncertain.xyz")
    assert log()["step"][-1] == frames("md.last.xyz")[-1].info["step"] == step - 1 > 2
    assert log()["uncertainty_eV_per_A"].max() < 0.005 < uncertain.arrays["uncertainties"].max()
    # The mean of the two is the usual argon.
    np.testing.assert_allclose(uncertain.get_forces(), reference().get_forces(uncertain), atol=1e-12)
    assert md("--restart --max-uncertainty inf --output md.xyz", committee) == 0
    assert log()["step"].tolist() == list(range(21))
    assert log()["uncertainty_eV_per_A"][step] == pytest.approx(uncertain.info["uncertainty"])


def constrained(constraint, cell=None):
    atoms = argon()
    atoms.set_cell(atoms.cell if cell is None else cell, scale_atoms=True)
    atoms.set_constraint(constraint)
    return atoms


@pytest.mark.parametrize(
    ("structure", "options", "message"),
    [
        (argon, "--timestep 0", "--timestep must be above zero"),
        (argon, "--temperature nan", "--temperature must be a finite number"),
        (argon, "--temperature 0 --thermostat bussi", "--temperature must be above zero"),
        (argon, "--final-temperature 50 --ensemble nve", "--final-temperature does not apply"),
        (argon, "--final-temperature -1", "--final-temperature must not be negative"),
        (argon, "--final-temperature inf", "--final-temperature must be a finite number"),
        (argon, "--final-temperature 0 --pressure 1", "--final-temperature must be above zero"),
        (argon, "--final-temperature 50 --steps 0", "needs --steps or --ramp-steps above zero"),
        (argon, "--final-temperature 50 --ramp-steps 0", "--ramp-steps must be above zero"),
        (argon, "--ramp-steps 10", "--ramp-steps needs a --final-temperature"),
        (argon, "--thermostat-time 0.1", "is in fs"),
        (argon, "--ensemble nvt --pressure 1", "--pressure does not apply to --ensemble nvt"),
        (argon, "--max-uncertainty 0.1", "needs an uncertainty"),
        (argon, "--max-grade 5", "needs an extrapolation grade"),
        (argon, "--save-uncertain", "--save-uncertain needs an extrapolation grade"),
        (argon, "--save-uncertain nan", "--save-uncertain must be above zero"),
        (argon, "--uncertain-every 5", "--uncertain-every needs --save-uncertain"),
        (argon, "--max-grade 0", "--max-grade must be above zero"),
        (argon, "--max-temperature 100", "at step 0"),
        (argon, "--output start.traj --overwrite", "also an input"),
        (argon, "--output md.dcd", "use .traj, .xyz"),
        (tetrahedron, "--pressure 1", "periodic"),
        (lambda: Atoms("Ar"), "--ensemble nve", "no degree of freedom"),
        (lambda: Atoms("Ar2", [[0, 0, 0], [0, 0, 4]], masses=[1, 0]), "", "need a mass"),
        (lambda: constrained(FixAtoms(range(32))), "", "no degree of freedom"),
        (lambda: constrained(FixAtoms([0])), "--pressure 1", "cannot honour the structure's FixAtoms"),
        (lambda: constrained(ExternalForce(0, 1, 0.1)), "", "ExternalForce"),
        (lambda: constrained(FixScaled([0], (1, 0, 0)), [11, 11, 11, 90, 90, 70]), "", "oblique"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(tmp_path, capsys, structure, options, message):
    ase.io.write("start.traj", structure())
    assert md(options, on("start.traj")) == 1
    assert message in error_line(capsys) and not list(tmp_path.glob("md.*"))
