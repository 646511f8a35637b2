"""What the calculator gives on request: the Hessian, each atom's stress, charges and the dipole."""

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.lj import LennardJones
from ase.vibrations import Vibrations, VibrationsData

import mlpot
from mlpot import MLPotCalculator
from mlpot.calculators.stillinger_weber import StillingerWeber
from mlpot.terms import Coulomb, Dispersion
from tests.helpers import (
    ARGON,
    Gaussians,
    argon_pair,
    message_passing,
    morse_pair,
    needs,
    network,
    silicon_carbide,
)
from tests.hessians.helpers import assert_close, by_differences, chain, small_carbide

pytestmark = pytest.mark.slow

IONS = {"Si": 0.7, "C": -0.7}


def with_calculator(atoms, potential):
    atoms.calc = MLPotCalculator(potential, compile=False)
    return atoms


def test_frequencies_match_ases_vibrations(tmp_path):
    atoms = with_calculator(small_carbide(), network().double() + morse_pair())
    vibrations = Vibrations(atoms, name=str(tmp_path / "vib"), delta=1e-4)
    vibrations.run()
    found = VibrationsData.from_2d(atoms, atoms.calc.get_hessian(atoms)).get_frequencies()
    expected = vibrations.get_frequencies()
    moving = np.abs(expected) > 5
    assert moving.sum() == 9
    np.testing.assert_allclose(found[moving], expected[moving], rtol=1e-5)


@needs("phonopy")
def test_force_constants_match_phonopys_own():
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms

    cell, calculator = small_carbide(), MLPotCalculator(network().double(), compile=False)
    unit = PhonopyAtoms(list(cell.symbols), cell=cell.cell[:], positions=cell.positions)
    phonons = Phonopy(unit, np.diag([1, 2, 1]), primitive_matrix=np.eye(3))

    def to_ase(each):
        return Atoms(each.symbols, each.positions, cell=each.cell, pbc=True)

    phonons.generate_displacements(1e-4, is_plusminus=True)
    phonons.forces = [calculator.get_forces(to_ase(each)) for each in phonons.supercells_with_displacements]
    phonons.produce_force_constants(calculate_full_force_constants=True)
    assert_close(calculator.get_force_constants(to_ase(phonons.supercell)), phonons.force_constants, 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: Coulomb(IONS, accuracy=1e-10), marks=needs("torchpme")),
        pytest.param(
            lambda: Coulomb("learned", elements=IONS, accuracy=1e-10).double(), marks=needs("torchpme")
        ),
        pytest.param(lambda: Dispersion("PBE"), marks=needs("dftd3")),
        lambda: mlpot.Subset(network().double(), [3, 0, 1]),
    ],
    ids=["coulomb", "learned charges", "dispersion", "subset"],
)
@pytest.mark.parametrize("periodic", [False, True])
def test_hessians_of_the_other_terms(make, periodic):
    potential, atoms = make(), small_carbide()
    atoms.pbc = periodic
    # Learned charges start at zero.
    for parameter in potential.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert_close(mlpot.hessian(potential, atoms), by_differences(potential, atoms, 1e-4), 1e-3)


def test_a_committees_hessian_is_its_mean_and_is_not_kept(tmp_path):
    members = [morse_pair(), morse_pair(params={"depth": 2.0})]
    atoms = with_calculator(small_carbide(), members)
    assert_close(atoms.calc.get_hessian(atoms), by_differences(members, atoms))
    assert "hessian" not in atoms.calc.results
    ase.io.write(tmp_path / "a.xyz", atoms)


def test_atom_stresses_match_ases_lennard_jones():
    atoms = bulk("Ar", cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.2, seed=0)
    expected = LennardJones(**ARGON, rc=8.5).get_stresses(atoms)
    np.testing.assert_allclose(with_calculator(atoms, argon_pair()).get_stresses(), expected, atol=1e-14)
    # A subset has no list of pairs to split, and takes the other route.
    everything = mlpot.Subset(argon_pair(), range(len(atoms)))
    np.testing.assert_allclose(with_calculator(atoms, everything).get_stresses(), expected, atol=1e-14)
    atoms.positions[0] += 0.1
    assert np.abs(atoms.get_stresses() - expected).max() > 1e-6


@pytest.mark.parametrize(
    "make",
    [
        lambda: network().double() + morse_pair(),
        lambda: message_passing().double(),
        lambda: mlpot.wrap_site(lambda vectors: np.sum(vectors**2) ** 0.5, 3.0),
        pytest.param(lambda: Gaussians(4.0).double() + Coulomb(IONS), marks=needs("torchpme")),
    ],
    ids=["local", "message passing", "site", "coulomb"],
)
def test_atom_stresses_add_up_to_the_stress(make):
    atoms = with_calculator(silicon_carbide(), make())
    stresses = atoms.get_stresses()
    assert stresses.shape == (8, 6) and stresses.std(0).min() > 1e-6
    np.testing.assert_allclose(stresses.sum(0), atoms.get_stress(), atol=1e-10)


def test_charges_and_the_dipole():
    atoms = Atoms("NaCl", [[1, 0, 0], [1, 0, 2.5]])
    with_calculator(atoms, morse_pair() + Coulomb({"Na": 0.8, "Cl": -0.8}))
    assert atoms.get_charges().tolist() == [0.8, -0.8]
    assert atoms.get_dipole_moment().tolist() == [0, 0, -2]
    atoms.positions[1, 2] = 5
    assert atoms.get_dipole_moment().tolist() == [0, 0, -4]


def test_what_is_missing_is_explained():
    for atoms, potential, name, message in [
        (molecule("H2O"), morse_pair(), "stresses", "cell with a volume"),
        (small_carbide(), mlpot.wrap(chain), "stresses", "no stress"),
        (small_carbide(), mlpot.wrap(lambda positions, cell: np.sum(cell**2)), "stresses", "whole structure"),
        (molecule("H2O"), morse_pair(), "dipole", "Coulomb"),
    ]:
        with pytest.raises(PropertyNotImplementedError, match=message):
            MLPotCalculator(potential, compile=False).get_property(name, atoms)


def silicon_site(vectors, number, neighbor_numbers):
    return SILICON.site_energy(vectors, number, neighbor_numbers)


SILICON = StillingerWeber()


@needs("phonopy")
def test_the_silicon_example_finds_stillinger_webers_properties(tmp_path, capsys):
    from examples import silicon_properties

    mlpot.save(mlpot.wrap_site(silicon_site, SILICON.cutoff), model := tmp_path / "si.mlpot")
    silicon_properties.main(
        [str(model), "--trust-code", "--steps", "500", "--plot", str(tmp_path / "si.png")]
    )
    lines = [line.split(": ") for line in capsys.readouterr().out.splitlines()[:-1]]
    found = {name: float(value.split()[0]) for name, value in lines}
    assert found["lattice constant"] == pytest.approx(5.431, abs=1e-3)
    assert [found[name] for name in ("C11", "C12", "C44")] == pytest.approx([151.4, 76.4, 56.4], abs=0.15)
    assert found["optical phonon"] == pytest.approx(17.83, abs=0.05)
    assert found["diffusion in the liquid"] > 0.1 and found["neighbors in the liquid"] > 5
    assert (tmp_path / "si.png").stat().st_size > 10_000
