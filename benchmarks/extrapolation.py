"""Whether the extrapolation grade flags the atoms that a model gets wrong, and leaves the others alone.

    python -m benchmarks.extrapolation [--presets tiny fast accurate] [--free-atoms] [--only flags md cost]

Each preset is trained on warm copper-gold crystals with EMT's labels. An atom is wrong if the length of its
force error is over ten times the RMS of that length in the validation frames.
Time the cost with nothing else running.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from ase import Atoms

import mlpot
from benchmarks.emt_frames import alloyed, crystal, far_frames, free_atoms, warm_crystals
from benchmarks.speed import report

GOLDS = 0.0, 0.25, 0.5, 0.75, 1.0
GRADES = 0, 1, 2, 4, 8, 30, np.inf


def judged(model: mlpot.Potential, frames: Sequence[Atoms]) -> np.ndarray:
    """(4, atoms): the grades, then in eV/Å the force errors, the uncertainties and the true forces."""
    return np.hstack(
        [
            [
                found.arrays["extrapolation_grades"],
                np.linalg.norm(found.get_forces() - atoms.get_forces(), axis=1),
                found.arrays["uncertainties"],
                np.linalg.norm(atoms.get_forces(), axis=1),
            ]
            for found, atoms in zip(mlpot.predict(model, frames, compile=False), frames, strict=True)
        ]
    )


def flags(model: mlpot.Potential, sets: dict[str, list[Atoms]]) -> None:
    found = {name: judged(model, frames) for name, frames in sets.items()}
    usual = np.sqrt(np.mean(found["validation"][1] ** 2))
    print(f"  validation error {1000 * usual:.1f} meV/Å; medians of grade, error and uncertainty (eV/Å)")
    print(f"  {'':<16}{'atoms':>7}{'flagged':>9}{'wrong':>7}{'flagged':>9}")
    for name, (grades, errors, uncertainties, _) in found.items():
        wrong = errors > 10 * usual
        caught = f"{np.mean(grades[wrong] > 1):.1%}" if wrong.any() else ""
        print(
            f"  {name:<16}{len(grades):>7}{np.mean(grades > 1):>9.2%}{wrong.sum():>7}{caught:>9}"
            + "".join(f"{np.median(each):>10.3g}" for each in (grades, errors, uncertainties))
        )
    grades, errors, _, forces = np.hstack(list(found.values()))
    for low, high in pairwise(GRADES):
        if (own := (grades > low) & (grades <= high)).any():
            error, force = np.median(errors[own]), np.median(forces[own])
            print(f"  grades {low} to {high}: median error {error:.3g} eV/Å, and force {force:.3g}")


def healthy_run(model: mlpot.Potential, start: Atoms, steps: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mlpot.md(model, start, temperature=900, timestep=5, steps=steps, log_every=1, output=f"{scratch}/md")
        grades = np.genfromtxt(Path(scratch, "md.csv"), delimiter=",", names=True)["extrapolation_grade"]
    print(f"  {len(start)} atoms at 900 K for {steps} steps: largest grade {grades.max():.2f}, ", end="")
    print("; ".join(str(each.message) for each in caught) or "no warning")


def cost(model: mlpot.Potential, atoms: Atoms, rounds: int) -> None:
    plain, asked = (mlpot.MLPotCalculator(model, compile=True) for _ in range(2))

    def seconds(calculator: mlpot.MLPotCalculator) -> float:
        start = time.process_time()
        for step in range(10):
            atoms.positions[0] += 1e-3 * (-1) ** step
            if calculator is asked:
                calculator.own_grades(atoms), calculator.get_property("uncertainties", atoms)
            calculator.get_forces(atoms)
        return (time.process_time() - start) / 10

    seconds(plain), seconds(asked)
    title = f"  {len(atoms)} atoms: with grades and uncertainties / forces alone"
    report(title, lambda: seconds(asked), lambda: seconds(plain), rounds, 1e3, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--presets", nargs="+", default=["tiny", "fast", "accurate"])
    parser.add_argument("--free-atoms", action="store_true", help="train on one-atom frames too")
    parts = ["flags", "md", "cost"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    parser.add_argument("--md-steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    training = [*warm_crystals(25, GOLDS, random), *free_atoms() * options.free_atoms]
    sets = {
        name: list(warm_crystals(runs, GOLDS, random)) for name, runs in (("validation", 5), ("fresh", 15))
    }
    sets |= far_frames(GOLDS, random)
    for preset in options.presets:
        print(preset, flush=True)
        model = mlpot.fit(
            training,
            validation=sets["validation"],
            preset=preset,
            max_steps=options.steps,
            enable_progress_bar=False,
        )
        if "flags" in options.only:
            flags(model, sets)
        if "md" in options.only:
            healthy_run(model, alloyed(crystal(8), 0.5, random), options.md_steps)
        if "cost" in options.only:
            cost(model, alloyed(crystal(8), 0.5, random, 0.08), options.rounds)


if __name__ == "__main__":
    main()
