"""Whether models that never saw a free atom stay liquids in 50 ps of NPT at one atmosphere.

python -m benchmarks.liquids DATA_FOLDER [--seconds 60] [--seeds 3] [--preset fast]

Each seed trains a model of its own on an mlearn set, and draws its own velocities.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from ase.units import kg

import mlpot

# The lattice constant in Å, the cells along an edge, and the temperatures in K.
CASES = {"Si": (5.47, 3, (2500, 3000)), "Cu": (3.62, 4, (2000,))}
TIMESTEP, STEPS, STEPS_PER_FRAME = 2.0, 25_000, 250
BOND = 3.2  # Å


def liquid(model: mlpot.Potential, start: Atoms, temperature: float, seed: int) -> str:
    frames: list[Atoms] = []
    settings = {
        "ensemble": "npt",
        "timestep": TIMESTEP,
        "steps": STEPS,
        "temperature": temperature,
        "seed": seed,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            mlpot.md(model, start, observers=[(frames.append, STEPS_PER_FRAME)], **settings)
        except mlpot.MLPotError as error:
            return f"FAILED: {error}"
    late = frames[len(frames) // 2 :]
    densities = [atoms.get_masses().sum() / atoms.get_volume() * 1e27 / kg for atoms in late]
    bonds = [np.bincount(neighbor_list("i", atoms, BOND), minlength=len(atoms)) for atoms in late[::5]]
    moves = (late[-1].get_scaled_positions(False) - late[0].get_scaled_positions(False)) @ late[-1].cell
    return (
        f"{np.mean(densities):.2f} ± {np.std(densities):.2f} g/cm³ in the second half; "
        f"{np.mean(bonds):.1f} neighbors within {BOND} Å, at least {np.min(bonds)}; "
        f"atoms moved {np.sqrt(3 * moves.var(0).mean()):.0f} Å; "
        f"largest grade {max(atoms.arrays['extrapolation_grades'].max() for atoms in frames):.1f}"
        + "".join(f"\n    warning: {each.message}" for each in caught)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="of each training")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--only", nargs="+", choices=CASES)
    options = parser.parse_args()
    for element in options.only or CASES:
        constant, cells, temperatures = CASES[element]
        start = bulk(element, a=constant, cubic=True).repeat(cells)
        for seed in range(options.seeds):
            frames = options.data / f"mlearn/{element}_train.xyz"
            model = mlpot.fit(
                frames, max_time=options.seconds, preset=options.preset, seed=seed, enable_progress_bar=False
            )
            for temperature in temperatures:
                print(
                    f"{element}, seed {seed}, {temperature} K: {liquid(model, start, temperature, seed)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
