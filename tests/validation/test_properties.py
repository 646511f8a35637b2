"""Each number against a formula, a published value, or another program."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.phonons import Phonons

import mlpot
from mlpot.calculators.stillinger_weber import StillingerWeber
from mlpot.calculators.tersoff import Tersoff
from mlpot.errors import InputError
from mlpot.validation import dynamics, statics
from tests.helpers import ARGON, argon_pair
from tests.validation.systems import argon_cluster, eager

EPSILON, BOND = ARGON["epsilon"], 2 ** (1 / 6) * ARGON["sigma"]
# Of a Lennard-Jones bond at rest, in eV/Å².
SPRING = 72 * EPSILON / BOND**2


def measured(potential, atoms, *measures):
    subject = eager(potential)
    for measure in measures:
        measure(subject, atoms.copy())
    return subject.properties


def terahertz(stiffness, mass):
    return np.sqrt(stiffness / mass) * units.s / (2 * np.pi * 1e12)


def test_a_crystal_of_nearest_neighbor_springs():
    edge = 2**0.5 * BOND
    crystal = bulk("Ar", a=edge, cubic=True)
    found = measured(
        argon_pair(4.6),
        crystal,
        statics.lattice,
        statics.cohesion,
        statics.elasticity,
        statics.surfaces,
        lambda subject, atoms: statics.phonons(subject, atoms, crystal),
    )
    c44, per_area = SPRING / edge / units.GPa, EPSILON / edge**2 * units.m**2 / units.J
    expected = {
        "volume_per_atom": edge**3 / 4,
        "lattice_a": edge,
        "cohesive_energy": 6 * EPSILON,
        "c11": 2 * c44,
        "c12": c44,
        "c44": c44,
        "bulk_modulus": 4 / 3 * c44,
        "shear_modulus": (4 / 5 + 5 / 7) / 2 * c44,
        # From the bonds that a cut breaks.
        "surface_energy_111": 2 * 3**0.5 * per_area,
        "surface_energy_100": 4 * per_area,
        "surface_energy_110": 3 * 2**0.5 * per_area,
        "lowest_phonon": 0,
        "highest_phonon": terahertz(8 * SPRING, crystal.get_masses()[0]),
    }
    assert found == pytest.approx(expected, rel=4e-3, abs=1e-6)


def test_a_vacancy_costs_its_bonds_and_the_work_against_a_pressure():
    crystal = bulk("Ar", a=2**0.5 * BOND, cubic=True)
    found = measured(argon_pair(4.6), crystal, lambda *given: statics.vacancies(*given, pressure=0.1))
    expected = 6 * EPSILON + 0.1 * units.GPa * crystal.cell.volume / 4
    assert found["vacancy_energy"] == pytest.approx(expected, rel=0.03)


def test_stillinger_webers_silicon():
    model = StillingerWeber()
    potential, crystal = mlpot.wrap_site(model.site_energy, model.cutoff), bulk("Si", a=5.431, cubic=True)
    found = measured(potential, crystal, statics.cohesion, statics.elasticity, statics.vacancies)
    # The published values. That of the vacancy is for its neighbors drawn inward.
    expected = {"cohesive_energy": 2 * 2.1683, "c11": 151.4, "c12": 76.4, "c44": 56.4, "vacancy_energy": 2.82}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_tersoffs_silicon_needs_its_atoms_relaxed_under_shear():
    model = Tersoff()
    potential, crystal = mlpot.wrap_site(model.site_energy, model.cutoff), bulk("Si", a=5.4312, cubic=True)
    found = measured(potential, crystal, statics.cohesion, statics.elasticity)
    # The published values for the set of 1988, whose c44 is far higher if the atoms follow the strain.
    expected = {"cohesive_energy": 4.63, "c11": 121.7, "c12": 85.8, "c44": 10.3}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_a_hexagonal_crystal_against_exact_second_derivatives():
    potential = argon_pair(shift=True)
    (crystal,) = eager(potential).relaxed([bulk("Ar", "hcp", a=3.73, c=6.09)], 1e-5, 0.0)
    found = measured(potential, crystal, statics.elasticity, statics.surfaces)
    exact = mlpot.elastic_constants(potential, crystal, compile=False) / units.GPa
    expected = {f"c{i}{j}": exact[int(i) - 1, int(j) - 1] for i, j in ("11", "12", "13", "33", "44", "66")}
    assert {name: x for name, x in found.items() if name[0] == "c"} == pytest.approx(expected, rel=0.01)
    # The basal plane is the close-packed one.
    assert found["surface_energy_001"] < min(found["surface_energy_100"], found["surface_energy_110"])


def test_phonons_against_ases(tmp_path):
    crystal = bulk("Cu", a=3.59)
    found = measured(mlpot.wrap(EMT()), crystal, lambda *given: statics.phonons(*given, crystal))
    phonons = Phonons(
        crystal, EMT(), supercell=(4, 4, 4), name=tmp_path / "phonon", use_mean_minimum_images=True
    )
    phonons.run()
    phonons.read()
    highest = phonons.band_structure(np.array([[0.5, 0, 0.5], [0.5, 0.5, 0.5]]), verbose=False).max()
    assert found["highest_phonon"] == pytest.approx(highest / (1e12 * units._hplanck * units.J), rel=0.01)


def test_an_unstable_crystal_is_noted():
    subject, crystal = eager(argon_pair(shift=True)), bulk("Ar", "sc", a=3.63)
    statics.elasticity(subject, crystal)
    statics.phonons(subject, crystal, crystal)
    assert "bulk_modulus" not in subject.properties and subject.properties["lowest_phonon"] < 0
    assert "shear" in subject.notes[0] and "imaginary" in subject.notes[1]


@pytest.mark.parametrize(("count", "stiffnesses"), [(2, [2]), (4, [1, 1, 2, 2, 2, 4])])
def test_vibrations_of_a_dimer_and_a_tetrahedron(count, stiffnesses):
    atoms = argon_cluster()[:count]
    found = measured(argon_pair(), atoms, statics.vibrations)
    wavenumbers = terahertz(SPRING * np.array(stiffnesses), atoms.get_masses()[0]) / 0.0299792458
    expected = wavenumbers[0], wavenumbers[-1], wavenumbers.sum() * units.invcm / 2
    assert list(found.values()) == pytest.approx(expected, rel=1e-3)


def wandering(steps, interval=100.0, swing=0.0):
    """An ideal gas of 200 Ar and 100 Kr that drifts, with these (atoms,) Å of random walk in each frame."""
    random = np.random.default_rng(0)
    paths = random.random((300, 3)) * 20 + np.cumsum(
        random.normal(size=(101, 300, 3)) * np.c_[steps] + 0.2, 0
    )
    frames = [Atoms("Ar200Kr100", each, cell=[20] * 3, pbc=True) for each in paths]
    for index, frame in enumerate(frames):
        frame.set_cell(frame.cell * (1 + swing * (-1) ** index), scale_atoms=True)
        frame.info["time_fs"] = index * interval
    return frames


def test_an_ideal_gas_on_a_random_walk():
    subject = eager(argon_pair())
    dynamics.measure(subject, wandering(np.repeat([0.6, 0.3], [200, 100]), swing=0.01), "liquid")
    # D = s² / 2t, and 1 Å²/fs is 0.1 cm²/s.
    expected = {"diffusion_Ar": 0.36 / 2000, "diffusion_Kr": 0.09 / 2000, "diffusion": 0.27 / 2000}
    assert {name: subject.properties[name] for name in expected} == pytest.approx(expected, rel=0.12)
    grams = (200 * 39.948 + 100 * 83.798) / 6.02214e23
    assert subject.properties["density"] == pytest.approx(grams / 8000e-24, rel=1e-3)
    (rdf,) = (curve for curve in subject.curves if curve.plot == "rdf")
    assert rdf.y[rdf.x > 3].mean() == pytest.approx(1, abs=0.02)


def test_a_solid_has_no_diffusion_and_a_fixed_cell_no_density():
    crystal, frames = bulk("Ar", a=5.26, cubic=True).repeat(2), []
    for index in range(101):
        frames.append(crystal.copy())
        frames[-1].rattle(0.05, seed=index)
        frames[-1].info["time_fs"] = 100.0 * index
    dynamics.measure(subject := eager(argon_pair()), frames, "crystal")
    assert subject.properties == pytest.approx({"rdf_peak": 5.26 / 2**0.5, "diffusion": 0}, rel=0.003)
    assert not subject.notes


def test_a_short_run_is_not_measured():
    with pytest.raises(InputError, match="too short"):
        dynamics.measure(eager(argon_pair()), wandering(np.ones(300), interval=4.0), "liquid")
