"""Copper-gold frames with EMT's labels: warm crystals to train on, and frames far from those."""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc100, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron, Octahedron
from ase.md.langevin import Langevin

_COPPER, _GOLD = 3.61, 4.08  # Å, the lattice constants


def labelled(atoms: Atoms) -> Atoms:
    frame = atoms.copy()
    frame.calc = EMT()
    energy, forces = frame.get_potential_energy(), frame.get_forces()
    frame.calc = SinglePointCalculator(frame, energy=energy, forces=forces)
    return frame


def alloyed(copper: Atoms, gold: float, random: np.random.Generator, shake: float = 0.0) -> Atoms:
    """With that share of gold, the size of Vegard's law, and displacements of `shake` Å."""
    atoms = scaled(copper, 1 + gold * (_GOLD / _COPPER - 1))
    atoms.numbers[random.permutation(len(atoms))[: round(gold * len(atoms))]] = 79
    atoms.positions += random.normal(0, shake, atoms.positions.shape)
    return atoms


def scaled(atoms: Atoms, factor: float) -> Atoms:
    return Atoms(atoms.numbers, factor * atoms.positions, cell=factor * atoms.cell.array, pbc=atoms.pbc)


def crystal(repeats: int = 2) -> Atoms:
    return bulk("Cu", a=_COPPER, cubic=True).repeat(repeats)


def warm_crystals(runs: int, golds: Sequence[float], random: np.random.Generator) -> Iterator[Atoms]:
    """Six frames from each run of MD, at 300 to 900 K and within 2% of the lattice constant."""
    for run in range(runs):
        atoms = scaled(alloyed(crystal(), golds[run % len(golds)], random), random.uniform(0.98, 1.02))
        atoms.calc, kelvins = EMT(), random.uniform(300, 900)
        # Half of the kinetic energy goes into the bonds.
        spreads = np.sqrt(2 * units.kB * kelvins * atoms.get_masses())
        atoms.set_momenta(spreads[:, None] * random.normal(size=(len(atoms), 3)))
        dynamics = Langevin(
            atoms, 8 * units.fs, temperature_K=kelvins, friction=0.05, fixcm=False, rng=random
        )
        for _ in range(6):
            dynamics.run(10)
            yield labelled(atoms)


def free_atoms() -> list[Atoms]:
    return [labelled(Atoms(symbol)) for symbol in ("Cu", "Au")]


def far_frames(golds: Sequence[float], random: np.random.Generator) -> dict[str, list[Atoms]]:
    """By their kind, for each share of gold."""
    grid = bulk("Cu", "sc", a=1.0).repeat(3)
    shapes = {
        "gas": [(scaled(grid, spacing), (spacing - 2.2) / 4) for spacing in (3.6, 4.2, 5.0)],
        "slabs": [(cut("Cu", (3, 3, 6), _COPPER, 8.0, periodic=True), 0.08) for cut in (fcc100, fcc111)],
        "clusters": [
            (shape, 0.08)
            for shape in (
                Icosahedron("Cu", 2, _COPPER),
                Icosahedron("Cu", 3, _COPPER),
                Octahedron("Cu", 5, 1),
            )
        ],
        "30% less volume": [(scaled(crystal(), 0.7 ** (1 / 3)), 0.06)],
        "30% shorter": [(scaled(crystal(), 0.7), 0.04)],
    }
    return {
        kind: [labelled(alloyed(shape, gold, random, shake)) for shape, shake in each for gold in golds]
        for kind, each in shapes.items()
    }
