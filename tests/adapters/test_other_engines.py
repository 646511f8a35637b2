"""The examples for OpenMM and i-PI, run against the real programs."""

import runpy
import sys

import ase.io
import numpy as np
import pytest

import mlpot
from tests.helpers import ROOT, evaluate, message_passing, silicon_carbide

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlpot.save(message_passing().double(), "model.mlpot")


def start(periodic):
    """In a cell that neither engine takes as it is: turned, skewed and left-handed."""
    atoms = silicon_carbide()
    atoms.cell = [[0, 1, 0], [1, 1, 0], [0, 0, 1]] @ atoms.cell.array
    atoms.rotate(40, (1, 2, 3), rotate_cell=True)
    if not periodic:
        atoms.pbc, atoms.cell = False, None
    ase.io.write("start.traj", atoms)
    return atoms


def run_example(name, monkeypatch, *options):
    monkeypatch.setattr(sys, "argv", [name, "model.mlpot", "start.traj", *options])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("periodic", [False, True], ids=["molecule", "crystal"])
def test_openmm_has_the_calculators_energies_and_forces(periodic, monkeypatch):
    pytest.importorskip("openmmml", reason="needs openmm and openmmml")
    atoms, potential = start(periodic), message_passing().double()
    run_example("run_openmm.py", monkeypatch, "--steps", "10", "--interval", "5")
    frames = ase.io.read("output/openmm.traj", ":")
    assert len(frames) == 3 and abs(frames[2].positions - frames[0].positions).max() > 0.01
    assert frames[0].get_potential_energy() == pytest.approx(evaluate(potential, atoms)["energy"], abs=1e-8)
    for frame in frames:
        expected = evaluate(potential, frame)
        assert frame.get_potential_energy() == pytest.approx(expected["energy"], abs=1e-8)
        np.testing.assert_allclose(frame.get_forces(), expected["forces"], atol=1e-9)
        assert abs(expected["forces"]).max() > 0.01


@pytest.mark.parametrize("periodic", [False, True], ids=["molecule", "crystal"])
def test_ipi_has_the_calculators_energies_forces_and_virial(periodic, monkeypatch):
    pytest.importorskip("ipi", reason="needs i-PI")
    atoms, potential = start(periodic), message_passing().double()
    run_example("run_ipi.py", monkeypatch, "--steps", "10", "--interval", "5", "--beads", "2")
    table = np.loadtxt("output/ipi/ipi.out")
    assert table[:, 0].tolist() == [0, 5, 10]
    results = []
    for bead in (0, 1):
        frames = ase.io.read(f"output/ipi/ipi.positions_{bead}.extxyz", ":")
        forces = ase.io.read(f"output/ipi/ipi.forces_{bead}.extxyz", ":")
        assert abs(frames[2].positions - frames[0].positions).max() > 0.01
        for frame, found in zip(frames, forces, strict=True):
            frame.pbc = periodic
            results.append(evaluate(potential, frame))
            np.testing.assert_allclose(found.get_forces(), results[-1]["forces"], atol=1e-6)
    # i-PI prints the mean over the beads, to nine digits.
    energies = np.reshape([each["energy"] for each in results], (2, 3)).mean(axis=0)
    np.testing.assert_allclose(table[:, 2], energies, atol=1e-4, rtol=0)
    assert table[0, 2] == pytest.approx(evaluate(potential, atoms)["energy"], abs=1e-4)
    stresses = np.reshape([each["stress"] * periodic for each in results], (2, 3, 6)).mean(axis=0)
    np.testing.assert_allclose(table[:, 5:], -stresses[:, [0, 1, 2, 5, 4, 3]], rtol=1e-5, atol=1e-8)
