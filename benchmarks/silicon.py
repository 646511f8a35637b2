"""Silicon end to end: train with the defaults, then measure test errors, energy drift and compiled speed.

python benchmarks/silicon.py FOLDER_WITH_MLEARN_FILES [--model si.mlpot]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

from mlpot import MLPotCalculator


def hot_silicon(repeat: int, calculator: MLPotCalculator) -> VelocityVerlet:
    atoms: Atoms = bulk("Si", cubic=True).repeat(repeat)
    momenta = np.random.default_rng(0).normal(size=(len(atoms), 3))
    atoms.set_momenta(momenta - momenta.mean(axis=0))
    atoms.set_momenta(atoms.get_momenta() * np.sqrt(1200 / atoms.get_temperature()))
    atoms.calc = calculator
    return VelocityVerlet(atoms, 1 * units.fs)


def report_drift(model: Path) -> None:
    calculator = MLPotCalculator(model, compile=True)
    dynamics = hot_silicon(3, calculator)
    start = time.perf_counter()
    dynamics.atoms.get_forces()
    print(f"First compiled call: {time.perf_counter() - start:.0f} s")
    energies = 1000 * np.array([dynamics.atoms.get_total_energy() for _ in dynamics.irun(2000)]) / 216
    print(
        f"216 atoms, 2,000 steps from 1,200 K: total energy ends {energies[-1] - energies[0]:+.3f} and "
        f"strays at most {abs(energies - energies[0]).max():.3f} meV/atom, "
        f"with {sum(runner.compilations for runner in calculator.evaluator.runners)} compilation"
    )


def report_speed(model: Path, threads: int, rounds: int = 9, steps: int = 100) -> None:
    torch.set_num_threads(threads)
    runs = [hot_silicon(4, MLPotCalculator(model, compile=mode)) for mode in (False, True)]
    costs = np.zeros((rounds + 1, 2))
    # The two take turns, so that a noisy spell hits both. The first round only warms up.
    for index in np.ndindex(costs.shape):
        start = time.perf_counter()
        runs[index[1]].run(steps)
        costs[index] = 1e6 * (time.perf_counter() - start) / steps / 512
    eager, compiled = costs[1:].T
    ratios = eager / compiled
    print(
        f"512 atoms, {threads} thread(s), MD steps: compiled is {np.median(ratios):.2f} times as fast as "
        f"eager ({ratios.min():.2f} to {ratios.max():.2f}); {np.median(compiled):.1f} against "
        f"{np.median(eager):.1f} µs per atom"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Accuracy, energy conservation and speed on silicon.")
    parser.add_argument("folder", type=Path, help="holds Si_train.xyz and Si_test.xyz of the mlearn set")
    parser.add_argument("--model", type=Path, help="measure this model instead of training one")
    options = parser.parse_args()
    command, model = [sys.executable, "-m", "mlpot"], options.model or Path("output/si.mlpot")
    if options.model is None:
        arguments = ["--data.train", options.folder / "Si_train.xyz", "--trainer.max_time", "00:00:05:00"]
        subprocess.run([*command, "fit", *arguments, "--output", model], check=True)
    subprocess.run([*command, "evaluate", model, options.folder / "Si_test.xyz"], check=True)
    report_drift(model)
    for threads in sorted({1, torch.get_num_threads()}, reverse=True):
        report_speed(model, threads)


if __name__ == "__main__":
    main()
