"""Make a small model-labelled set: ethanol among 6 to 12 waters, at times with a chloride ion.

A label is the sum of ethanol's GFN2-xTB energy in vacuum, from the data folder, the force field, and the
energy of dipoles that the solvent's charges induce on ethanol's atoms.
"""

import argparse
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from force_field import COULOMB, SOLUTE, between_molecules, solvent
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import mlpot

DATA = Path(__file__).resolve().parents[2] / "data"
# In ASE's order: two carbons, the oxygen, its hydrogen, and the other five.
ETHANOL_CHARGES = [-0.18, 0.145, -0.683, 0.418, *[0.06] * 5]
POLARIZABILITIES = {1: 0.5, 6: 1.33, 8: 0.84}  # Å³


def polarization(positions, numbers, charges):
    """Of point dipoles on the solute that also polarize each other, with Thole's exponential damping."""
    count = len(ETHANOL_CHARGES)
    own, alphas = positions[:count], np.array([POLARIZABILITIES[number] for number in numbers[:count]])
    away = own[:, None] - positions[count:]
    field = np.sum(charges[count:, None] * away / np.sum(away**2, axis=2, keepdims=True) ** 1.5, axis=1)
    vectors = own[:, None] - own
    r = np.sqrt(np.sum(vectors**2, axis=2) + np.eye(count))
    u = 0.39 * r**3 / np.sqrt(np.outer(alphas, alphas))
    diagonal = (1 - np.exp(-u)) / r**3 * (1 - np.eye(count)) + np.diag(1 / alphas)
    dyads = np.einsum("ij,ija,ijb->iajb", 3 * (1 - (1 + u) * np.exp(-u)) / r**5, vectors, vectors)
    coupling = np.einsum("ij,ab->iajb", diagonal, np.eye(3)) - dyads
    dipoles = np.linalg.solve(coupling.reshape(3 * count, 3 * count), field.ravel())
    return -COULOMB / 2 * np.sum(dipoles * field.ravel())


def solvated(ethanol: Atoms, random: np.random.Generator) -> Atoms:
    """Molecules are dropped at random beside the solute, wherever they fit."""
    atoms = Atoms(ethanol.numbers, ethanol.positions, charges=ETHANOL_CHARGES, tags=[SOLUTE] * len(ethanol))
    water = molecule("H2O", charges=[-0.834, 0.417, 0.417])
    ions = [Atoms("Cl", charges=[-1.0])] * (random.random() < 0.3)
    for tag, shape in enumerate(ions + [water] * random.choice([6, 9, 12]), start=SOLUTE + 1):
        new = shape.copy()
        new.set_tags(tag)
        while True:
            center = ethanol.positions[random.integers(len(ethanol))] + random.uniform(-3.5, 3.5, 3)
            turned = Rotation.from_quat(random.normal(size=4)).apply(shape.positions)
            new.positions = center + turned + random.normal(0, 0.02, turned.shape)
            sizes = [
                np.select([each.numbers == 1, each.numbers == 8], [0.7, 1.35], 1.7) for each in (new, atoms)
            ]
            if (cdist(new.positions, atoms.positions) > np.add.outer(*sizes).clip(1.8)).all():
                break
        atoms += new
    return atoms


def main(folder: Path, counts: dict[str, int]) -> None:
    model = mlpot.wrap(between_molecules) + solvent() + mlpot.wrap(polarization)
    calculator, random = mlpot.MLPotCalculator(model, compile=False), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in counts.items():
        vacuum, frames = mlpot.read(DATA / f"ethanol_{name}.xyz"), []
        for index in np.linspace(0, len(vacuum) - 1, count).astype(int):
            atoms = solvated(vacuum[index], random)
            energy = calculator.get_potential_energy(atoms) + vacuum[index].get_potential_energy()
            forces = calculator.get_forces(atoms)
            forces[: len(vacuum[index])] += vacuum[index].get_forces()
            atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
            frames.append(atoms)
        ase.io.write(folder / f"solvated_{name}.xyz", frames)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("output"))
    parser.add_argument("--train", type=int, default=400, help="frames")
    parser.add_argument("--test", type=int, default=60, help="frames")
    options = parser.parse_args()
    main(options.folder, {"train": options.train, "test": options.test})
