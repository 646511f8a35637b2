import os

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Bohr

import mlpot
from mlpot.cli import main
from mlpot.serving import batching
from mlpot.serving.batching import BatchPredictor
from mlpot.training import StructureDataModule
from mlpot.uncertainty import calibrate
from tests.helpers import (
    ETHANOL_TEST,
    Gaussians,
    assert_same,
    evaluate,
    message_passing,
    morse_pair,
    network,
    shared,
    silicon_carbide,
)

# Made-up potentials give numbers that look like other units.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*If so, (give|add)")]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlpot.save(network().double(), "model.mlpot")


def mixed_frames():
    """Molecules, one of them far away and one in a box, crystals, a slab and a lone atom."""
    frames = [silicon_carbide(seed=seed)[: 8 - seed] for seed in range(7)]
    for index in (0, 2, 3, 5):
        frames[index].pbc = False
        frames[index].cell = frames[index].cell * (index == 5)
    frames[2].positions += 1e4
    frames[4].pbc = True, True, False
    return [*frames, Atoms("Si")]


class Centered(Gaussians):
    """It declares a cutoff, and yet depends on the whole structure."""

    def forward(self, batch):
        energies = super().forward(batch)
        return energies * batch.sum_per_structure(energies)[batch.structure_index]


POTENTIALS = {
    "fast": lambda: network().double(),
    "message passing": lambda: message_passing().double(),
    "sum": lambda: network().double() + morse_pair(),
    "own model": lambda: Centered(4.0).double(),
    "kernel": morse_pair,
}


@pytest.mark.parametrize("name", POTENTIALS)
def test_a_batch_gives_each_frame_what_it_gets_alone(name, monkeypatch):
    monkeypatch.setattr(batching, "_ATOMS_PER_TORCH_CALL", 20)
    potential, frames = POTENTIALS[name](), mixed_frames()
    predictions = BatchPredictor(potential, compile=name == "kernel", wants_stress=True)(frames)
    for atoms, found in zip(frames, predictions, strict=True):
        names = ("energy", "forces", "stress") if atoms.pbc.any() else ("energy", "forces")
        results = batching.labelled(atoms.copy(), found).calc.results
        assert_same(results, evaluate(potential, atoms), 1e-8, names)
        assert ("stress" in results) == atoms.pbc.any()


def test_a_stray_atom_costs_the_other_molecules_no_digits():
    frames = [mixed_frames()[0], Atoms("Si2", [[0, 0, 0], [1e9, 0, 0]]), mixed_frames()[3]]
    found = BatchPredictor(network().double(), compile=False)(frames)[2]
    results = {"energy": found.energy, "forces": found.forces}
    assert_same(results, evaluate(network().double(), frames[2]), 1e-11, ("energy", "forces"))


@pytest.mark.parametrize("output", ["out.xyz", "out.xyz.gz", "out.traj"])
def test_predictions_are_read_back_with_every_digit(output, capsys):
    frames = [atoms for atoms in mixed_frames() if atoms.positions.max() < 100]
    ase.io.write("in.traj", frames)
    assert main(["predict", "model.mlpot", "in.traj", "--output", output, "--no-compile"]) == 0
    assert capsys.readouterr().out == f"Labelled 7 frames: wrote {output}\n"
    expected = [evaluate(network().double(), atoms) for atoms in frames]
    for read in (mlpot.read(output), ase.io.read(output, ":")):
        for atoms, found, results in zip(frames, read, expected, strict=True):
            np.testing.assert_array_equal(found.positions, atoms.positions)
            np.testing.assert_array_equal(found.cell, atoms.cell)
            assert (found.pbc == atoms.pbc).all() and ("stress" in found.calc.results) == atoms.pbc.any()
            assert_same(
                found.calc.results, results, 1e-11, ("energy", "forces", "stress")[: 2 + atoms.pbc.any()]
            )


def test_a_calibrated_model_also_gives_its_uncertainties():
    data = StructureDataModule(mlpot.read(ETHANOL_TEST))
    potential = calibrate(morse_pair() + network((1, 6, 8)).double(), data)
    mlpot.save(potential, "trained.mlpot")
    frames = ase.io.read(ETHANOL_TEST, "::18")
    for atoms, periodic in zip(frames, ([0, 0, 0], [1, 1, 1], [0, 0, 0], [1, 1, 1], [1, 1, 1]), strict=True):
        atoms.cell, atoms.pbc = [7, 7, 7], periodic
    ase.io.write("in.xyz", frames)
    assert main(["predict", "trained.mlpot", "in.xyz", "--trust-code", "--no-compile"]) == 0
    calculator = mlpot.MLPotCalculator(potential, compile=False)
    for found in ase.io.read("predicted.xyz", ":"):
        expected = calculator.get_property("uncertainties", found)
        np.testing.assert_allclose(found.arrays["uncertainties"], expected, rtol=1e-5)
        assert found.info["uncertainty"] == found.arrays["uncertainties"].max() > 0
        grades = calculator.get_property("extrapolation_grades", found)
        np.testing.assert_allclose(found.arrays["extrapolation_grades"], grades, rtol=1e-5)
        assert found.info["extrapolation_grade"] == found.arrays["extrapolation_grades"].max() > 0


def test_no_old_label_survives_and_all_else_does():
    atoms = silicon_carbide()
    old = {
        "REF_energy": 1.0,
        "dft_energy": np.nan,
        "energy_method": "pbe",
        "dft_virial": np.ones(9),
        "uncertainty": 0.1,
        "extrapolation_grade": 2.0,
    }
    kept = {"config_type": "bulk", "energy_weight": 2.0, "force_field": "none", "charge": 0}
    atoms.info = old | kept | {"energy_unit": "kcal/mol", "stress_unit": "GPa"}
    atoms.arrays |= {"force": np.ones((8, 3)), "REF_forces": np.ones((8, 3)), "site": np.arange(8)}
    atoms.calc = SinglePointCalculator(atoms, free_energy=3.0, energies=np.ones(8), dipole=np.ones(3))
    ase.io.write("in.xyz", atoms)
    assert main(["predict", "model.mlpot", "in.xyz", "--no-compile"]) == 0
    found = ase.io.read("predicted.xyz")
    assert found.info == kept and set(found.arrays) == {"numbers", "positions", "site"}
    assert set(found.calc.results) == {"energy", "free_energy", "forces", "stress"}
    (labelled,) = mlpot.read("predicted.xyz")
    assert_same(labelled.calc.results, evaluate(network().double(), labelled), 1e-11)


def test_awkward_info_stays_text_and_breaks_nothing():
    atoms = Atoms("SiC", [[0, 0, 0], [1.8, 0, 0]])
    texts = ["two\nlines", 'say "energy=5"', "C/C=C\\C", "ends with \\", "", "Å", "_JSON {", "a'b"]
    atoms.info = {f"note {index}": text for index, text in enumerate(texts)} | {"nested": {"a": [1, "x y"]}}
    ase.io.write("in.traj", [atoms, atoms])
    assert main(["predict", "model.mlpot", "in.traj", "--no-compile"]) == 0
    for read in (mlpot.read("predicted.xyz"), ase.io.read("predicted.xyz", ":")):
        assert [frame.info for frame in read] == [atoms.info] * 2


def test_lengths_are_converted_and_several_files_named(tmp_path, capsys):
    lines = ["begin", "atom 0 0 0 Si 0 0 1 1 1", "atom 3.5 0 0 C 0 0 1 1 1", "energy -5", "end"]
    (tmp_path / "input.data").write_text("\n".join(lines))
    (tmp_path / "nm.xyz").write_text("2\nlength_unit=nm\nSi 0 0 0\nC 0.18 0 0\n")
    assert main(["predict", "model.mlpot", "input.data"]) == 1
    assert "--data-units" in capsys.readouterr().err
    arguments = ["input.data", "nm.xyz", "--data-units", "Hartree,Bohr", "--no-compile"]
    assert main(["predict", "model.mlpot", *arguments]) == 0
    frames = mlpot.read("predicted.xyz")
    np.testing.assert_allclose([atoms.get_distance(0, 1) for atoms in frames], [3.5 * Bohr, 1.8])
    assert [atoms.info["source_file"] for atoms in frames] == ["input.data", "nm.xyz"]


def test_an_opaque_calculator_labels_as_it_does_itself():
    mlpot.save(mlpot.wrap(EMT), "emt.mlpot")
    frames = [bulk("Cu", cubic=True), bulk("Al", a=4.2)]
    frames[0].rattle(0.1)
    ase.io.write("in.traj", frames)
    assert main(["predict", "emt.mlpot", "in.traj", "--trust-code"]) == 0
    for atoms, found in zip(frames, mlpot.read("predicted.xyz"), strict=True):
        atoms.calc = EMT()
        atoms.get_stress()
        assert_same(found.calc.results, atoms.calc.results)


def test_a_bad_frame_is_named_and_marked_and_the_others_are_labelled(capsys):
    ase.io.write("in.xyz", [silicon_carbide(), bulk("Ge"), silicon_carbide(seed=1)])
    assert main(["predict", "model.mlpot", "in.xyz", "--no-compile"]) == 1
    assert "1 of 3 frames failed: in.xyz, frame 1: atom 0 is Ge" in capsys.readouterr().err
    first, bad, last = ase.io.read("predicted.xyz", ":")
    assert bad.calc is None and "atom 0 is Ge" in bad.info["predict_error"]
    for atoms in (first, last):
        assert_same(atoms.calc.results, evaluate(network().double(), atoms), 1e-11)
    assert main(["predict", "model.mlpot", "in.xyz", "--output", "out.cif"]) == 1
    assert sorted(os.listdir()) == ["in.xyz", "model.mlpot", "predicted.xyz"]
    # The output is fit to be evaluated, and to be labelled again.
    assert [atoms.calc is None or not atoms.calc.results for atoms in mlpot.read("predicted.xyz")] == [
        0,
        1,
        0,
    ]
    mlpot.save(morse_pair(), "pair.mlpot")
    again = ["pair.mlpot", "predicted.xyz", "--output", "again.xyz", "--trust-code", "--no-compile"]
    assert main(["predict", *again]) == 0
    assert "predict_error" not in ase.io.read("again.xyz", 1).info


def test_real_files_of_every_dialect_are_labelled():
    folder = shared("data/dialects")
    mlpot.save(morse_pair(), "pair.mlpot")
    paths = [
        path for path in sorted(folder.iterdir()) if path.is_file() and path.suffix not in (".md", ".json")
    ]
    paths += [folder / "deepmd_npy_cp2k", folder / "deepmd_raw_h2o", folder / "vasp_h2o_md/OUTCAR"]
    calculator = mlpot.MLPotCalculator(morse_pair(), compile=True)
    options = ["--trust-code", "--compile", "--data-units", "eV,Angstrom", "--elements", "H,C,N,O,Si,S"]
    for path in paths:
        assert main(["predict", "pair.mlpot", str(path), *options]) == 0, path
        for read in (mlpot.read("predicted.xyz"), ase.io.read("predicted.xyz", ":")):
            assert read[-1].get_potential_energy() == pytest.approx(calculator.get_potential_energy(read[-1]))
