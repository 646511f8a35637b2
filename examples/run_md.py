"""Constant-energy MD with a saved model, and a plot of how well the energy is kept.

python examples/run_md.py output/ethanol.mlpot data/ethanol_test.xyz --trust-code
"""

import argparse
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure

from mlpot import MLPotCalculator, MLPotError


def main() -> None:
    parser = argparse.ArgumentParser(description="Constant-energy MD with a saved model.")
    parser.add_argument("model")
    parser.add_argument("structure", help="any file that ASE reads; its first frame is used")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--timestep", type=float, default=0.5, help="fs")
    parser.add_argument("--temperature", type=float, default=400.0, help="K, of the first velocities")
    parser.add_argument("--plot", type=Path, default=Path("output/md.png"))
    parser.add_argument(
        "--trust-code", action="store_true", help="import the NumPy code that the model names"
    )
    options = parser.parse_args()

    atoms = ase.io.read(options.structure, 0)
    atoms.calc = MLPotCalculator(options.model, trust_code=options.trust_code)
    spread = np.sqrt(atoms.get_masses() * units.kB * options.temperature)
    atoms.set_momenta(spread[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3)))

    dynamics = VelocityVerlet(atoms, options.timestep * units.fs)
    start = time.perf_counter()
    history = [
        (atoms.get_potential_energy(), atoms.get_kinetic_energy()) for _ in dynamics.irun(options.steps)
    ]
    potential, kinetic = 1000 * (np.array(history) - history[0]).T / len(atoms)
    total = potential + kinetic
    print(f"{options.steps} steps in {time.perf_counter() - start:.0f} s")
    print(f"The total energy stayed within {np.abs(total).max():.2f} meV/atom of its start")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    times = options.timestep * np.arange(len(total))
    for values, label, width in (
        (potential, "potential", 0.6),
        (kinetic, "kinetic", 0.6),
        (total, "total", 2),
    ):
        axes.plot(times, values, label=label, linewidth=width)
    axes.set(xlabel="time (fs)", ylabel="change in energy (meV/atom)")
    figure.legend(ncols=3, loc="outside upper center")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=150)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    try:
        main()
    except (MLPotError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
