import os
import signal

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.units import GPa
from scipy.optimize import minimize_scalar

import mlpot
from mlpot.calculators import lennard_jones
from mlpot.cli import main
from mlpot.serving.batching import BatchPredictor
from mlpot.serving.evaluator import Evaluator
from mlpot.simulation import frame_jobs, relaxation
from mlpot.simulation.bfgs import InverseBFGS
from mlpot.simulation.model_hessian import model_hessian
from tests.helpers import ARGON, ETHANOL_TEST, ROOT, evaluate, network, numerical_gradient

pytestmark = pytest.mark.slow

LENNARD_JONES = f"{ROOT}/calculators/lennard_jones.py:pair_energy"
CUTOFF = 7.0
AS_PAIR = ["--kind", "pair", "--cutoff", str(CUTOFF), "--shift", "--compile"]
AS_PAIR += [word for name, value in ARGON.items() for word in ("--param", f"{name}={value}")]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def relax(frames, *options, source="start.xyz", output="relaxed.xyz"):
    ase.io.write(source, frames)
    status = main(["relax", LENNARD_JONES, source, *AS_PAIR, "--output", output, *options])
    return status, ase.io.read(output, ":") if os.path.exists(output) else None


def argon_calculator():
    potential = mlpot.wrap_pair(lennard_jones.pair_energy, CUTOFF, params=ARGON, shift=True)
    return mlpot.MLPotCalculator(potential, compile=True)


def cluster(seed, size=13):
    atoms = Atoms(["Ar"] * size, Icosahedron("Ar", 2, latticeconstant=5.3).positions[:size])
    atoms.rattle(0.1, seed=seed)
    atoms.info["name"] = f"cluster {seed}"
    return atoms


def statuses(frames):
    return [atoms.info["relax_status"] for atoms in frames]


@pytest.mark.parametrize("kind", ["cluster", "cell"])
def test_the_optimizer_takes_ases_steps(kind):
    def target():
        atoms = bulk("Cu", cubic=True) if kind == "cell" else Atoms("Cu4", np.eye(4, 3) * 2.3)
        atoms.rattle(0.05, seed=1)
        atoms.calc = EMT()
        return FrechetCellFilter(atoms) if kind == "cell" else atoms

    ours, theirs = target(), target()
    optimizer, reference, negative = InverseBFGS(ours), BFGS(theirs, logfile=None), False
    for _ in range(12):
        optimizer.step(ours.get_forces(), ours.get_potential_energy())
        reference.step()
        negative |= np.linalg.eigvalsh(reference.H)[0] < 0
        np.testing.assert_allclose(ours.get_positions(), theirs.get_positions(), atol=1e-7)
    assert negative == (kind == "cluster")


def test_the_guess_is_the_hessian_of_its_springs():
    atoms = molecule("H2O")
    lengths, angle = atoms.get_distances(0, [1, 2]), atoms.get_angle(1, 0, 2)
    strength = np.exp(1 - (lengths[0] / (0.66 + 0.31)) ** 2)

    def energy(positions):
        moved = Atoms("OH2", positions)
        bonds = 35 * strength * ((moved.get_distances(0, [1, 2]) - lengths) ** 2).sum()
        bend = 4 * strength**2 * np.radians(moved.get_angle(1, 0, 2) - angle) ** 2
        return (bonds + bend + 1.5 * ((positions - atoms.positions) ** 2).sum()) / 2

    direction = np.random.default_rng(0).normal(size=(3, 3))
    expected = numerical_gradient(energy, atoms.positions + 1e-5 * direction) / 1e-5
    np.testing.assert_allclose(model_hessian(atoms) @ direction.ravel(), expected.ravel(), atol=5e-3)
    assert np.linalg.eigvalsh(model_hessian(molecule("CO2")))[0] > 1
    assert model_hessian(cluster(0)) is None and model_hessian(Icosahedron("Cu", 2)) is None


def test_the_guess_keeps_a_conjugated_molecule_flat_and_lets_it_turn():
    atoms = molecule("butadiene")
    springs = model_hessian(atoms) - 1.5 * np.eye(3 * len(atoms))
    # Bonds and angles alone would leave every motion out of the plane free.
    assert (np.linalg.eigvalsh(springs) < 1e-9).sum() == 6
    for axis in np.eye(3):
        np.testing.assert_allclose(springs @ np.cross(axis, atoms.positions).ravel(), 0, atol=1e-9)


def test_a_guess_that_misleads_is_dropped_for_ases_steps():
    ours, theirs = (Atoms("Cu3", [[0, 0, 0], [2.4, 0, 0], [1, 2.1, 0]], calculator=EMT()) for _ in range(2))
    optimizer, reference = InverseBFGS(ours, 500 * np.eye(9)), BFGS(theirs, logfile=None)
    optimizer.step(ours.get_forces(), ours.get_potential_energy())
    for _ in range(4):
        optimizer.step(ours.get_forces(), ours.get_potential_energy())
        reference.step()
        np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-9)


def test_molecules_reach_ases_minima_in_fewer_steps_and_calls(ethanol_model, monkeypatch):
    mlpot.save(ethanol_model, "model.mlpot")
    starts = ase.io.read(ETHANOL_TEST, ":30:5")
    ase.io.write("start.xyz", starts)
    calls, calculate = [], Evaluator.__call__
    monkeypatch.setattr(Evaluator, "__call__", lambda *args: calls.append(0) or calculate(*args))
    assert main(["relax", "model.mlpot", "start.xyz", "--compile", "--fmax", "0.003"]) == 0
    relaxed = ase.io.read("relaxed.xyz", ":")
    steps = [atoms.info["relax_steps"] for atoms in relaxed]
    assert len(calls) == max(steps) + 1

    calculator, their_steps = mlpot.MLPotCalculator(ethanol_model, compile=True), 0
    for start, found in zip(starts, relaxed, strict=True):
        start.calc = calculator
        optimizer = BFGS(start, logfile=None)
        assert optimizer.run(fmax=0.003, steps=500)
        their_steps += optimizer.nsteps
        assert found.get_potential_energy() == pytest.approx(start.get_potential_energy(), abs=2e-4)
        # From the ridge between two mirror images, either is right.
        distances = [np.sort(atoms.get_all_distances(), axis=None) for atoms in (found, start)]
        np.testing.assert_allclose(*distances, atol=0.02)
        np.testing.assert_allclose(found.get_forces(), calculator.get_forces(found), atol=1e-4)
        assert found.info["config_type"] == start.info["config_type"]
    assert sum(steps) < their_steps / 2


def test_many_groups_keep_their_order_info_and_ases_minima(monkeypatch, capsys):
    monkeypatch.setattr(frame_jobs, "_ATOMS_AT_ONCE", 30)
    monkeypatch.setattr(frame_jobs, "_ATOMS_HELD", 20)
    crystal = bulk("Ar", a=5.3, cubic=True)
    crystal.rattle(0.1)
    starts = [cluster(0), cluster(1, 4), crystal, Atoms("Ar"), cluster(2, 7), cluster(3), cluster(4, 2)]
    status, relaxed = relax(starts, "--fmax", "1e-4")
    assert status == 0 and capsys.readouterr().out == "7 converged: wrote relaxed.xyz\n"
    calculator = argon_calculator()
    for start, found in zip(ase.io.read("start.xyz", ":"), relaxed, strict=True):
        start.calc = calculator
        optimizer = BFGS(start, logfile=None)
        optimizer.run(fmax=1e-4)
        np.testing.assert_allclose(found.positions, start.positions, atol=1e-4)
        assert found.get_potential_energy() == pytest.approx(start.get_potential_energy(), abs=1e-8)
        assert found.info["relax_steps"] == optimizer.nsteps and found.info["relax_max_force"] < 1e-4
        assert found.info.get("name") == start.info.get("name")
    assert not any(name.startswith("partial") for name in os.listdir())


@pytest.mark.parametrize("pressure", [0, 1.5])
@pytest.mark.parametrize("largest_for_bfgs", [300, 0], ids=["BFGS", "L-BFGS"])
def test_a_cell_reaches_the_lowest_enthalpy(pressure, largest_for_bfgs, monkeypatch):
    monkeypatch.setattr(relaxation, "_LARGEST_FOR_BFGS", largest_for_bfgs)
    calculator = argon_calculator()

    def enthalpy(constant):
        atoms = bulk("Ar", a=constant)
        return calculator.get_potential_energy(atoms) + pressure * GPa * atoms.get_volume()

    expected = minimize_scalar(enthalpy, bounds=(4.5, 5.5), options={"xatol": 1e-7}).x
    start = bulk("Ar", a=expected + 0.01)
    start.set_cell(start.cell @ [[1.005, 0.005, 0], [0, 1, 0], [0, 0, 0.995]])
    options = ["--pressure", str(pressure)] if pressure else ["--cell"]
    status, (found,) = relax([start], "--fmax", "1e-6", *options)
    assert status == 0
    np.testing.assert_allclose(found.cell.cellpar(), [expected / 2**0.5] * 3 + [60] * 3, atol=1e-4)
    np.testing.assert_allclose(found.get_stress() / GPa, [-pressure] * 3 + [0] * 3, atol=1e-4)


def test_only_the_periodic_directions_of_a_cell_relax(capsys):
    slab = fcc111("Ar", (1, 1, 3), a=5.5, vacuum=6)
    slab.info = {}
    slab.rotate(35, (1, 2, 0), rotate_cell=True)
    boxed = cluster(0, 4)
    boxed.center(vacuum=5)
    status, (found, found_boxed) = relax([slab, boxed], "--cell", "--fmax", "1e-5")
    assert status == 0 and found.cell.lengths()[0] < slab.cell.lengths()[0] - 0.05
    np.testing.assert_allclose(found.cell[2], slab.cell[2], atol=1e-7)
    np.testing.assert_allclose(found.cell[:2] @ found.get_stress(voigt=False), 0, atol=1e-6)
    np.testing.assert_array_equal(found_boxed.cell, boxed.cell)
    assert relax([slab], "--pressure", "1")[0] == 1
    assert "periodic in all three directions" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["xyz", "traj", "db"])
def test_constraints_are_obeyed_and_kept(suffix):
    starts = [cluster(0, 5), cluster(1, 5), cluster(2, 5)]
    starts[0].set_constraint(FixAtoms([0, 2]))
    starts[2].set_constraint(FixCartesian([1, 2, 3], [True, False, True]))
    status, relaxed = relax(starts, "--fmax", "1e-4", source=f"start.{suffix}")
    assert status == 0
    for start, found, fixed in zip(starts, relaxed, (6, 0, 6), strict=True):
        still = abs(found.positions - start.positions) < 1e-8
        assert still.sum() == fixed
        np.testing.assert_array_equal(found.get_forces() == 0, still)
    whole = mlpot.read("relaxed.xyz")[0]
    np.testing.assert_allclose(whole.get_forces(), argon_calculator().get_forces(whole), atol=1e-12)
    assert abs(whole.get_forces()[0]).max() > 1e-3


def test_a_bond_constraint_needs_a_traj_file(capsys):
    start = cluster(0, 4)
    start.set_constraint(FixBondLengths([(0, 1)]))
    status, (found,) = relax([start], "--fmax", "1e-4", source="start.traj", output="relaxed.traj")
    assert status == 0 and isinstance(found.constraints[0], FixBondLengths)
    assert found.get_distance(0, 1) == pytest.approx(start.get_distance(0, 1), abs=1e-8)
    assert found.info["name"] == "cluster 0" and capsys.readouterr().err == ""
    relax([start], source="start.traj")
    assert "no place for FixBondLengths" in capsys.readouterr().err


def test_bad_frames_are_marked_and_the_others_kept(capsys):
    starts = [cluster(0, 2), cluster(1, 3), cluster(2, 3), cluster(3), cluster(4, 2)]
    starts[1].positions[2] = starts[1].positions[0]
    starts[2].positions[0, 0] = np.nan
    for atoms in starts:
        atoms.info |= {"REF_energy": 1.0, "relax_error": "an old one"}
        atoms.arrays["REF_forces"] = np.ones((len(atoms), 3))
    status, relaxed = relax(starts, "--fmax", "1e-5", "--steps", "12")
    assert status == 1 and statuses(relaxed) == ["converged", "failed", "failed", "unconverged", "converged"]
    printed = capsys.readouterr()
    assert printed.out == "2 converged, 1 unconverged, 2 failed: wrote relaxed.xyz\n"
    (line,) = printed.err.splitlines()
    assert "start.xyz, frame 1: atoms 0 and 2 are at the same point" in line and "frame 3" in line
    assert "NaN" in relaxed[2].info["relax_error"] and "relax_error" not in relaxed[0].info
    assert [atoms.calc is None for atoms in relaxed] == [False, True, True, False, False]
    assert relaxed[3].info["relax_steps"] == 12
    assert not any("REF" in key for atoms in relaxed for key in (*atoms.info, *atoms.arrays))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_keeps_what_is_done_and_the_output_goes_on(number, monkeypatch):
    starts = [cluster(0, 2), cluster(1), cluster(2)]
    calls, predict, handler = [], BatchPredictor.__call__, signal.getsignal(number)

    def interrupted(self, frames):
        calls.append(frames)
        if len(calls) == 15:
            signal.raise_signal(number)
        return predict(self, frames)

    monkeypatch.setattr(frame_jobs, "_ATOMS_AT_ONCE", 20)
    monkeypatch.setattr(BatchPredictor, "__call__", interrupted)
    status, kept = relax(starts, "--fmax", "1e-5")
    assert status == 128 + number and statuses(kept) == ["converged", "interrupted", "interrupted"]
    assert signal.getsignal(number) is handler and len(calls) == 15
    np.testing.assert_allclose(kept[1].get_forces(), argon_calculator().get_forces(kept[1]), atol=1e-12)
    assert kept[1].info["relax_steps"] == 13 and kept[2].calc is None

    arguments = ["relaxed.xyz", *AS_PAIR, "--fmax", "1e-5", "--output", "again.xyz"]
    assert main(["relax", LENNARD_JONES, *arguments]) == 0
    assert ase.io.read("again.xyz", 0).info["relax_steps"] == 0


def test_a_sum_with_a_whole_structure_function(tmp_path):
    (tmp_path / "trap.py").write_text("def energy(positions):\n    return 20 * (positions**2).sum()\n")
    potential = mlpot.wrap("trap.py:energy") + network().double()
    mlpot.save(potential, "sum.mlpot")
    ase.io.write("start.xyz", [Atoms("SiC", [[-x, 0, 0], [0.6, 0, 0]]) for x in (0.5, 0.7)])
    assert main(["relax", "sum.mlpot", "start.xyz", "--trust-code", "--no-compile"]) == 0
    for found in ase.io.read("relaxed.xyz", ":"):
        expected = evaluate(potential, found)
        assert found.get_potential_energy() == pytest.approx(expected["energy"], abs=1e-9)
        assert abs(expected["forces"]).max() < 0.01


def test_one_structure_goes_from_and_to_any_format():
    start = bulk("Ar", a=5.3, cubic=True)
    start.rattle(0.1)
    start.set_constraint(FixAtoms([0]))
    status, (found,) = relax([start], "--fmax", "1e-5", source="POSCAR", output="CONTCAR")
    assert status == 0 and found.constraints[0].index.tolist() == [0]
    np.testing.assert_allclose(found.positions[0], start.positions[0], atol=1e-12)
    np.testing.assert_allclose(found.get_distances(0, [1, 2, 3], mic=True), 5.3 / 2**0.5, atol=1e-3)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (1, ["--output", "start.xyz"], "also an input"),
        (2, ["--output", "out.cif"], "cannot write 2 structures"),
        (1, ["--output", "out.unheard"], "cannot write out.unheard"),
        (1, ["--output", "POSCAR"], "cannot write POSCAR"),
        (1, ["--fmax", "0"], "--fmax must be positive"),
        (1, ["--pressure", "nan"], "finite"),
    ],
)
def test_bad_options_are_refused_before_any_work(count, options, message, capsys):
    assert relax([cluster(0)] * count, *options) == (1, None)
    assert message in capsys.readouterr().err and os.listdir() == ["start.xyz"]


def test_a_cell_needs_a_potential_with_stress(tmp_path, capsys):
    (tmp_path / "trap.py").write_text("def energy(positions):\n    return (positions**2).sum()\n")
    ase.io.write("start.xyz", bulk("Ar", cubic=True))
    assert main(["relax", "trap.py:energy", "start.xyz", "--cell"]) == 1
    assert "needs a potential that has stress" in capsys.readouterr().err
    assert not os.path.exists("relaxed.xyz")
