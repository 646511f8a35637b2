"""20 ps of liquid water at 300 K: does it hold together, and where is the first O-O peak?

python benchmarks/water_md.py MODEL DATA_FOLDER
"""

import sys

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.neighborlist import neighbor_list

import mlpot

STEP, STEPS, STEPS_PER_FRAME, FRAMES_TO_SETTLE = 0.5 * units.fs, 40_000, 100, 40
RADII, SMOOTHING = np.arange(2.3, 3.3, 0.002), 0.04  # Å


def first_peak(frames: list[Atoms]) -> float:
    """Of the oxygens' radial distribution, smoothed by Gaussians, in Å."""
    distances = np.concatenate([neighbor_list("d", atoms[atoms.numbers == 8], 3.6) for atoms in frames])
    density = [np.exp(-(((distances - radius) / SMOOTHING) ** 2) / 2).sum() / radius**2 for radius in RADII]
    return RADII[np.argmax(density)]


def bond_lengths(atoms: Atoms, oxygens: np.ndarray) -> np.ndarray:
    """From each hydrogen to the oxygen that is given for it."""
    distances = atoms.get_all_distances(mic=True)[atoms.numbers == 1][:, atoms.numbers == 8]
    return distances[np.arange(len(distances)), oxygens]


def main(model: str, folder: str) -> None:
    data = mlpot.read(folder)
    atoms, random = data[-1].copy(), np.random.default_rng(0)
    oxygens = atoms.get_all_distances(mic=True)[atoms.numbers == 1][:, atoms.numbers == 8].argmin(1)
    atoms.set_momenta(
        np.sqrt(300 * units.kB * atoms.get_masses())[:, None] * random.normal(size=(len(atoms), 3))
    )
    atoms.calc = mlpot.MLPotCalculator(model)
    dynamics = Langevin(atoms, STEP, temperature_K=300, friction=0.002 / units.fs, fixcm=False, rng=random)
    frames = []
    for _ in range(STEPS // STEPS_PER_FRAME):
        dynamics.run(STEPS_PER_FRAME)
        frames.append(atoms.copy())
    frames = frames[FRAMES_TO_SETTLE:]
    bonds = np.array([bond_lengths(frame, oxygens) for frame in frames[::4]])
    print(
        f"water, 20 ps: {np.mean([frame.get_temperature() for frame in frames]):.0f} K, O-H bonds from "
        f"{bonds.min():.2f} to {bonds.max():.2f} Å, first O-O peak at {first_peak(frames):.3f} Å against the "
        f"data's {first_peak(data):.3f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
