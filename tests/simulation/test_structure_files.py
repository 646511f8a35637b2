"""Structure files that ASE alone would misread without a word."""

import ase.io
import numpy as np
import pytest
from ase.build import molecule

import mlpot
from mlpot.cli import main
from mlpot.data.structures import read_structure
from tests.data import program_outputs as out
from tests.helpers import ROOT, silicon_carbide

pytestmark = pytest.mark.slow

MORSE = [f"{ROOT}/calculators/morse.py:smooth_pair_energy", "--kind=pair", "--cutoff=5", "--no-compile"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled(*arguments):
    assert main(["predict", MORSE[0], *arguments, *MORSE[1:]]) == 0
    return ase.io.read("predicted.xyz")


def test_a_lammps_data_file_needs_masses_or_elements(capsys):
    atoms = silicon_carbide()
    ase.io.write("bare.data", atoms, "lammps-data", specorder=["Si", "C"])
    ase.io.write("masses.data", atoms, "lammps-data", masses=True)
    for arguments in (["bare.data", "--elements=Si,C"], ["masses.data"]):
        assert list(labelled(*arguments).symbols) == list(atoms.symbols)
    assert main(["predict", MORSE[0], "bare.data", *MORSE[1:]]) == 1
    assert "no elements are named" in capsys.readouterr().err


def test_velocities_are_kept_only_in_metal_units(tmp_path, capsys):
    atoms = silicon_carbide()
    atoms.set_velocities(np.full((8, 3), 0.01))
    ase.io.write("a.data", atoms, "lammps-data", masses=True, velocities=True)
    assert np.linalg.norm(labelled("a.data").get_velocities()) == pytest.approx(0.01 * 24**0.5, rel=1e-4)
    body = (tmp_path / "a.data").read_text().partition("\n")[2]
    (tmp_path / "a.data").write_text(f"LAMMPS data file via write_data, timestep = 0, units = real\n{body}")
    assert not labelled("a.data").get_momenta().any()
    assert "velocities are ignored" in capsys.readouterr().err


def test_a_pdbs_placeholder_is_no_cell():
    atoms = molecule("H2O", cell=np.eye(3), pbc=True)
    ase.io.write("water.pdb", atoms)
    assert not labelled("water.pdb").pbc.any()


def test_a_partly_occupied_site_is_refused(tmp_path):
    ase.io.write("a.cif", silicon_carbide())
    head, _, tail = (tmp_path / "a.cif").read_text().rpartition("1.0000")
    (tmp_path / "b.cif").write_text(f"{head}0.5{tail}")
    assert len(labelled("a.cif")) == 8
    with pytest.raises(mlpot.MLPotError, match="b.cif.*partly occupied"):
        mlpot.read("b.cif")


@pytest.mark.parametrize(
    ("command", "source", "output", "message"),
    [
        ("relax", "run1.traj", "rows.db", "would be lost"),
        ("relax", "run1.traj", "out.data", "lammps-data"),
        ("md", "run*.traj", "run1.traj", "also an input"),
    ],
)
def test_outputs_that_would_lose_or_mislead_are_refused(command, source, output, message, capsys):
    for name in ("run1.traj", "rows.db"):
        ase.io.write(name, silicon_carbide())
    assert main([command, MORSE[0], source, *MORSE[1:], "--output", output]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("mass", "charge"), [("mass", "charge"), ("Mass", "Charge"), ("masses", "q")])
def test_columns_of_masses_and_charges_are_used(tmp_path, mass, charge):
    columns = f"species:S:1:pos:R:3:{mass}:R:1:{charge}:R:1"
    (tmp_path / "d2.xyz").write_text(f"2\nProperties={columns}\nH 0 0 0 2.014 0.5\nH 2 0 0 3.016 -0.5\n")
    assert main(["md", MORSE[0], "d2.xyz", *MORSE[1:], "--ensemble=nve", "--steps=1"]) == 0
    for atoms in (ase.io.read("md.last.traj"), labelled("d2.xyz"), read_structure("d2.xyz")):
        assert atoms.get_masses().tolist() == [2.014, 3.016]
        assert atoms.get_initial_charges().tolist() == [0.5, -0.5]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (out.cp2k_start() + out.cp2k_step(1, -1.5) + out.CP2K_END, 1),
        (out.ml_ab((1, -1.5)), 1),
        ((out.GAUSSIAN_START + out.gaussian_step(1, -1.5, change=0.5) + out.GAUSSIAN_END) * 2, 2),
        (out.OUTCAR_START + out.outcar_step(2, 0, ml="ML") + out.outcar_step(1, -1.5) + out.OUTCAR_END, 1),
    ],
    ids=["cp2k", "ml_ab", "gaussian", "outcar"],
)
def test_the_outputs_of_programs_serve_as_structures(tmp_path, text, count):
    (tmp_path / "run").write_text(text)
    np.testing.assert_allclose(labelled("run").positions, out.positions(1), atol=1e-6)
    assert len(ase.io.read("predicted.xyz", ":")) == count


def test_the_fixed_atoms_of_a_programs_output_stay_fixed(tmp_path):
    step = out.qe_step(2, -1.5).replace("\n C ", " 0 0 0\n C ")
    (tmp_path / "run").write_text(out.QE_START + step + out.QE_END)
    assert [each.index.tolist() for each in labelled("run").constraints] == [[0]]


def test_elements_that_are_not_used_give_a_warning(capsys):
    ase.io.write("a.xyz", silicon_carbide())
    labelled("a.xyz", "--elements=O,H")
    assert "elements option has no effect on a.xyz" in capsys.readouterr().err
