"""What a potential sees of the frames that a workflow is given, and the forms in which they may come."""

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.cli import main

SPRING = """
def energy(atoms):
    return 0.5 * atoms.info{} * ((atoms.positions[0] - atoms.positions[1]) ** 2).sum()
"""


class Spring(mlpot.PairPotential):
    def __init__(self):
        super().__init__(cutoff=4.0)
        self.stiffness = torch.nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    def pair_energy(self, r, numbers_i, numbers_j):
        return 0.5 * self.stiffness * r**2


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dimer(length=2.0, **info):
    return Atoms("Ar2", [[0, 0, 0], [length, 0, 0]], info=info)


def labelled_dimer(length):
    atoms = dimer(length)
    atoms.calc = SinglePointCalculator(atoms, energy=1.5 * length**2)
    return atoms


def test_atoms_keep_a_setting_that_is_named_like_a_result(tmp_path):
    (tmp_path / "spring.py").write_text(SPRING.format('.get("force_constant", 1.0)'))
    atoms = dimer(force_constant=3.0, REF_energy=-1.0, energy_unit="kcal/mol", uncertainty=9.0)
    (found,) = mlpot.predict("spring.py:energy", atoms, output="out.xyz")
    assert found.info == {"force_constant": 3.0}
    for each in (found, *mlpot.read("out.xyz"), mlpot.md("spring.py:energy", atoms, steps=0)):
        assert each.get_potential_energy() == pytest.approx(6.0)


def test_check_gives_a_function_every_key_of_the_file(tmp_path):
    (tmp_path / "spring.py").write_text(SPRING.format('["energy_scale"]'))
    ase.io.write("dimer.xyz", dimer(energy_scale=3.0))
    assert main(["check", "spring.py:energy", "dimer.xyz", "--no-compile"]) == 0


def test_frames_that_were_read_in_bohr_are_converted_once():
    ase.io.write("bohr.xyz", labelled_dimer(2.0).copy(), comment='length_unit=Bohr energy=1 pbc="F F F"')
    for source in ("bohr.xyz", mlpot.read("bohr.xyz")):
        np.testing.assert_allclose(
            mlpot.predict(Spring(), source)[0].get_distance(0, 1), 1.0583544, rtol=1e-6
        )


def test_units_for_files_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="units can have no effect"):
        (found,) = mlpot.predict(Spring(), dimer(), data_units="Hartree,Bohr")
    assert found.get_potential_energy() == pytest.approx(2.0)


def test_least_squares_takes_a_list_of_files(tmp_path):
    for name, length in (("a.xyz", 1.0), ("b.xyz", 2.0)):
        ase.io.write(name, labelled_dimer(length))
    fitted = mlpot.training.least_squares(Spring(), ["a.xyz", tmp_path / "b.xyz"]).potential
    assert fitted.stiffness.item() == pytest.approx(3.0)
