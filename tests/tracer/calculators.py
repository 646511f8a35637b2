"""The calculators of ASE and matscipy, with made-up parameters, and a small structure for each."""

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators import eam, emt, ff, harmonic, lj, mixing, morse, tersoff, tip3p, tip4p
from ase.utils import ff as terms
from scipy.interpolate import InterpolatedUnivariateSpline as Spline

REACH = 4.0


def skewed(symbols, length):
    """Two atoms in a cell so small that each meets its own images."""
    atoms = bulk("Si", "diamond", a=length) if "Si" in symbols else bulk("Cu", a=length) * (2, 1, 1)
    atoms.symbols = symbols
    atoms.set_cell(atoms.cell @ (np.eye(3) + np.random.default_rng(0).normal(0, 0.02, (3, 3))), True)
    atoms.rattle(0.05)
    return atoms


def water(count=3):
    angle = np.radians(tip3p.angleHOH)
    one = tip3p.rOH * np.array([[0, 0, 0], [1, 0, 0], [np.cos(angle), np.sin(angle), 0]])
    places = [[0, 0, 0], [2.9, 0.3, 0.4], [0.5, 0.2, 3.6]][:count]
    atoms = Atoms("OH2" * count, np.concatenate([one + place for place in places]), cell=[9] * 3, pbc=True)
    atoms.rattle(0.02)
    return atoms


def _tables():
    """For two elements: embedding energies, densities, and pair energies."""
    r, density = np.linspace(0.5, REACH, 30), np.linspace(0, 12, 30)
    fade = (1 - r / REACH) ** 3
    return (
        [Spline(density, -scale * np.sqrt(density + 0.1)) for scale in (1.0, 1.3)],
        [Spline(r, scale * fade) for scale in (4.0, 5.0)],
        [[Spline(r, (20 + 3 * (a + b)) * fade**2) for b in range(2)] for a in range(2)],
    )


def ase_eam():
    tables = dict(zip(("embedded_energy", "electron_density", "phi"), map(np.array, _tables()), strict=True))
    slope = np.vectorize(lambda spline: spline.derivative(), otypes=[object])
    slopes = {f"d_{name}": slope(table) for name, table in tables.items()}
    return eam.EAM(elements=["Cu", "Ni"], cutoff=REACH, form="alloy", **tables, **slopes)


def ase_tersoff():
    row = [3.0, 1.0, 1.3258, 4.8381, 2.0417, 0.0, 22.956, 0.33675, 1.3258, 95.373, 2.5, 0.3, 3.2394, 3264.7]
    return tersoff.Tersoff({("Si",) * 3: tersoff.TersoffParameters.from_list(row)})


def force_field():
    return ff.ForceField(
        morses=[terms.Morse(0, 1, 3.0, 2.0, 1.4)],
        bonds=[terms.Bond(0, 2, 30.0, 1.0), terms.Bond(1, 3, 30.0, 1.0)],
        angles=[terms.Angle(2, 0, 1, 4.0, 1.7), terms.Angle(0, 1, 3, 4.0, 1.7, cos=True)],
        dihedrals=[terms.Dihedral(2, 0, 1, 3, 0.3, 1.0, 2)],
        vdws=[terms.VdW(2, 3, 0.01, 2.0)],
        coulombs=[terms.Coulomb(2, 3, chargeij=0.1)],
    )


def peroxide():
    atoms = molecule("H2O2", vacuum=4.0)
    atoms.rattle(0.05)
    return atoms


def harmonic_field():
    matrix = np.random.default_rng(0).normal(size=(12, 12))
    return harmonic.HarmonicCalculator(
        harmonic.HarmonicForceField(molecule("H2O2", vacuum=4.0), matrix @ matrix.T)
    )


def matscipy_eam():
    from matscipy.calculators.eam import EAM

    embedding, densities, pairs = _tables()
    return EAM(atomic_numbers=[29, 28], F=embedding, f=densities, rep=pairs, cutoff=REACH)


def matscipy_pairs():
    from matscipy.calculators.pair_potential import LennardJonesQuadratic, PairPotential

    pairs = (28, 28), (28, 29), (29, 29)
    return PairPotential({pair: LennardJonesQuadratic(0.1, sum(pair) / 25, REACH) for pair in pairs})


def matscipy_manybody():
    from matscipy.calculators.manybody import Manybody
    from matscipy.calculators.manybody.explicit_forms import TersoffBrenner, tersoff_brenner

    return Manybody(**TersoffBrenner(tersoff_brenner.Erhart_PRB_71_035211_SiC))


def matscipy_polydisperse():
    from matscipy.calculators.polydisperse import InversePowerLawPotential, Polydisperse

    return Polydisperse(InversePowerLawPotential(1.0, 1.4, 0.1, 3, 2.0, 2.6))


def matscipy_ewald():
    from matscipy.calculators.ewald import Ewald

    calculator = Ewald()
    calculator.set(
        accuracy=1e-4, cutoff=REACH, verbose=False, kspace={"alpha": 0.8, "nbk_c": [3, 3, 3], "cutoff": 4.4}
    )
    return calculator


def with_array(atoms, name, values):
    atoms.set_array(name, np.array(values))
    return atoms


def alloy():
    return skewed("CuNi", 3.6)


def salt():
    return with_array(
        Atoms("NaCl", [[0, 0, 0], [2, 1.9, 2.2]], cell=[4.3, 4.2, 4.1], pbc=True), "charge", [1.0, -1]
    )


# By name: what makes the calculator, and what makes its structure.
OF_ASE = {
    "LennardJones": (lambda: lj.LennardJones(sigma=2.3, rc=REACH), alloy),
    "smooth LennardJones": (lambda: lj.LennardJones(sigma=2.3, rc=REACH, smooth=True), alloy),
    "MorsePotential": (lambda: morse.MorsePotential(r0=2.5, rcut1=1.2, rcut2=1.6), alloy),
    "EMT": (emt.EMT, alloy),
    "EAM": (ase_eam, alloy),
    "Tersoff": (ase_tersoff, lambda: skewed("Si2", 5.43)),
    "TIP3P": (lambda: tip3p.TIP3P(rc=4.2), water),
    "TIP4P": (lambda: tip4p.TIP4P(rc=4.2), water),
    "ForceField": (force_field, peroxide),
    "SpringCalculator": (lambda: harmonic.SpringCalculator(alloy().positions + 0.1, 2.0), alloy),
    "HarmonicCalculator": (harmonic_field, peroxide),
    "SumCalculator": (lambda: mixing.SumCalculator([emt.EMT(), lj.LennardJones(sigma=2.0)]), alloy),
    "MixedCalculator": (lambda: mixing.MixedCalculator(emt.EMT(), morse.MorsePotential(), 0.3, 0.7), alloy),
}
OF_MATSCIPY = {
    "matscipy's EAM": (matscipy_eam, alloy),
    "PairPotential": (matscipy_pairs, alloy),
    "Manybody": (matscipy_manybody, lambda: skewed("SiC", 4.4)),
    "Polydisperse": (matscipy_polydisperse, lambda: with_array(alloy(), "size", [2.1, 2.5])),
    "Ewald": (matscipy_ewald, salt),
}
