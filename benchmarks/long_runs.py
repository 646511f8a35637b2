"""Two checks that are too large for the tests: 100,000 atoms in float32, and 100,000 steps of MD.

python benchmarks/long_runs.py output/si.mlpot

It exits with an error if either fails. Memory is read from /proc, so it needs Linux.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import mlpot

# eV per atom: about the all-electron energy of silicon.
LARGE_OFFSET = -7870.0


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def many_atoms(model: str) -> bool:
    """A large float32 crystal against the float64 cell that it repeats."""
    potential = mlpot.load(model)
    potential.offsets += LARGE_OFFSET
    small = bulk("Si", cubic=True)
    small.rattle(0.1, seed=0)
    large = small.repeat((500, 5, 5))
    small.calc = mlpot.MLPotCalculator(potential, dtype="float64", compile=False)
    large.calc = mlpot.MLPotCalculator(potential, dtype="float32", compile=True)
    energy = abs(large.get_potential_energy() / len(large) - small.get_potential_energy() / len(small))
    forces = abs(large.get_forces().reshape(-1, len(small), 3) - small.get_forces()).max()
    print(
        f"{len(large):,} atoms in float32, total {large.get_potential_energy():.3e} eV, against float64: "
        f"{energy:.1e} eV/atom and {forces:.1e} eV/Å; peak memory "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    )
    # Offsets in float32 would be off by about 2e-4 eV/atom, and positions by 1e-4 Å.
    return energy < 1e-5 and forces < 1e-4


def many_steps(model: str) -> bool:
    """A hot network plus a wrapped term, in a cell that breathes so that neighbor counts keep changing."""
    morse = mlpot.wrap_pair("mlpot.calculators.morse:smooth_pair_energy", 5.0, params={"depth": 0.01})
    calculator = mlpot.MLPotCalculator(mlpot.load(model) + morse, compile=True)
    atoms = bulk("Si", cubic=True).repeat((2, 2, 1))
    spread = np.sqrt(atoms.get_masses() * units.kB * 3000)
    atoms.set_momenta(spread[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    atoms.calc, cell = calculator, atoms.cell.array.copy()
    dynamics = VelocityVerlet(atoms, 1 * units.fs)
    memory = []
    for block in range(1000):
        atoms.set_cell(cell * (1 + 0.02 * np.sin(block / 8)), scale_atoms=True)
        dynamics.run(100)
        memory.append(resident_megabytes())
    compilations = [runner.compilations for runner in calculator.evaluator.runners]
    widths = calculator.evaluator.runners[0].local.kernels.by_count
    growth = memory[-1] - memory[50]
    print(
        f"{dynamics.nsteps:,} steps with {min(widths)} to {max(widths)} neighbors: compilations per "
        f"term {compilations}; memory changed by {growth:+.1f} MB after step 5,000"
    )
    # A count that equals one of the network's own sizes, such as 16, takes a kernel of its own.
    return compilations[0] <= 3 and compilations[1] == 1 and len(widths) > 3 and growth < 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="100,000 steps, and 100,000 atoms.")
    parser.add_argument("model", help="the silicon model of benchmarks/silicon.py")
    path = parser.parse_args().model
    if not all([many_steps(path), many_atoms(path)]):
        raise SystemExit("a check failed")
