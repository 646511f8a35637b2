"""The Hessian of 216 silicon atoms, against central differences of the compiled forces.

python -m benchmarks.hessians si.mlpot
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk

import mlpot
from mlpot.calculators.stillinger_weber import StillingerWeber


def by_differences(calculator: mlpot.MLPotCalculator, atoms: Atoms, step: float) -> np.ndarray:
    moved = atoms.copy()
    coordinates, rows = moved.positions.reshape(-1), []
    for index, start in enumerate(atoms.positions.flat):
        coordinates[index] = start - step
        behind = calculator.get_forces(moved)
        coordinates[index] = start + step
        rows.append((behind - calculator.get_forces(moved)).ravel() / (2 * step))
        coordinates[index] = start
    return np.array(rows)


def compare(name: str, potential: mlpot.Potential, atoms: Atoms, rounds: int) -> None:
    calculator, times = mlpot.MLPotCalculator(potential, compile=True), []
    step = 1e-5 if potential.dtype == torch.float64 else 3e-3
    # The first round compiles.
    for _ in range(rounds + 1):
        start = time.perf_counter()
        exact = mlpot.hessian(potential, atoms)
        middle = time.perf_counter()
        numerical = by_differences(calculator, atoms, step)
        times.append([middle - start, time.perf_counter() - middle])
    own, peer = np.array(times[1:]).T
    ratios, difference = peer / own, np.abs(exact - numerical).max() / np.abs(exact).max()
    print(
        f"{name:<28}{1000 * np.median(own):7.1f} ms, {np.median(ratios):5.1f} times faster "
        f"({ratios.min():.1f} to {ratios.max():.1f}); they differ by {difference:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a `fast` network for silicon")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    classical = StillingerWeber()
    potentials = {
        "Stillinger-Weber": mlpot.wrap_site(classical.site_energy, classical.cutoff),
        "fast": mlpot.load(options.model),
    }
    print(f"{torch.get_num_threads()} thread(s)")
    for name, potential in potentials.items():
        for form, noise in (("perfect", 0), ("shaken", 0.08)):
            atoms = bulk("Si", a=5.431, cubic=True).repeat(3)
            atoms.rattle(noise, seed=0)
            compare(f"{name}, {form}", potential, atoms, options.rounds)


if __name__ == "__main__":
    main()
