"""Wrap each function in a file, build it, and compare it with itself.

Each file has `ENERGIES`, a dictionary of functions of (atoms, 3) positions.
"""

import argparse
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
from ase import Atoms

import mlpot
from mlpot.core.references import find_code

SIZES_AND_SEEDS = ((8, 0), (8, 1), (8, 2), (5, 3), (13, 4))


def cluster(count: int, seed: int) -> Atoms:
    """A shaken cubic cluster with a spacing of 1.2 Å."""
    side = math.ceil(count ** (1 / 3) - 1e-9)
    grid = np.array(list(np.ndindex(side, side, side)))[:count]
    return Atoms(f"H{count}", 1.2 * grid + np.random.default_rng(seed).normal(0, 0.08, (count, 3)))


def force_error(function: Callable, positions: np.ndarray, forces: np.ndarray) -> float:
    """Against central differences, relative to the largest force, at the best of four steps.

    The smallest is for a sample that lies close to a kink, such as the knot of a table.
    """
    errors = []
    for step in (1e-4, 1e-5, 1e-6, 1e-8):
        moves = step * np.eye(positions.size).reshape(-1, *positions.shape)
        slopes = np.array([function(positions + move) - function(positions - move) for move in moves])
        errors.append(np.abs(forces.ravel() + slopes.ravel() / (2 * step)))
    return np.min(errors, axis=0).max() / max(np.abs(forces).max(), 1e-2)


def examine(function: Callable, compile: bool) -> tuple[str, str]:
    """The route, or "refused" or "WRONG", and the reason."""
    try:
        potential = mlpot.wrap(function)
        report = mlpot.check(potential, cluster(8, 0), compile=compile)
        for count, seed in SIZES_AND_SEEDS:
            atoms = cluster(count, seed)
            # The graph of eight atoms is in Inductor's cache by now. Other sizes would each need their own.
            atoms.calc = mlpot.MLPotCalculator(potential, compile=compile and count == 8 and seed == 1)
            energy, expected = atoms.get_potential_energy(), function(atoms.get_positions())
            error = force_error(function, atoms.get_positions(), atoms.get_forces())
            if not (math.isclose(energy, expected, rel_tol=1e-10, abs_tol=1e-13) and error < 1e-5):
                return "WRONG", f"{count} atoms: energy {energy} for {expected}, forces off by {error:.1e}"
    except mlpot.MLPotError as error:
        return "refused", str(error)
    return report.route if report.ok else "WRONG", report.reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--no-compile", action="store_true", help="try the routes from eager down")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for file in options.files:
        counts: Counter[str] = Counter()
        for name, function in find_code(f"{file}:ENERGIES")[0].items():
            start = time.perf_counter()
            route, reason = examine(function, not options.no_compile)
            counts[route] += 1
            shown = "" if route == "compiled" or "not asked" in reason else reason
            print(f"{name:<44}{route:<19}{time.perf_counter() - start:5.0f} s  {shown}", flush=True)
        print(f"{file}: {dict(counts)}\n")


if __name__ == "__main__":
    main()
