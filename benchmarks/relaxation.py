"""`mlpot relax` on 200 molecules, against ASE's BFGS on one after another with one shared calculator.

python benchmarks/relaxation.py MODEL MOLECULES

Both sides load the model, read the file and write the results, in one process that has torch imported and the
kernels cached. They take turns, on one thread. With the `accurate` network, one round takes minutes.
"""

import argparse
import contextlib
import gc
import io
import tempfile
import time
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from ase.optimize import BFGS

from mlpot import MLPotCalculator
from mlpot.cli import main as run_command
from mlpot.core.local import is_local

FMAX = 0.01


def one_at_a_time(model: str, source: Path, output: Path) -> None:
    calculator, frames = MLPotCalculator(model, trust_code=True), ase.io.read(source, ":")
    for atoms in frames:
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(fmax=FMAX, steps=1000)
        atoms.calc = SinglePointCalculator(atoms, energy=atoms.get_potential_energy())
    ase.io.write(output, frames)


def together(model: str, source: Path, output: Path, *options: str) -> None:
    arguments = [model, str(source), "--output", str(output), "--fmax", str(FMAX), "--trust-code"]
    with contextlib.redirect_stdout(io.StringIO()):
        run_command(["relax", *arguments, *options])


def compare_minima(theirs: Path, ours: Path) -> None:
    pairs = list(zip(ase.io.read(theirs, ":"), ase.io.read(ours, ":"), strict=True))
    above = np.array([b.get_potential_energy() - a.get_potential_energy() for a, b in pairs])
    shapes = [abs(a.get_all_distances() - b.get_all_distances()).max() for a, b in pairs]
    steps = np.mean([atoms.info["relax_steps"] for _, atoms in pairs])
    converged = sum(atoms.info["relax_status"] == "converged" for _, atoms in pairs)
    print(
        f"  {converged} of {len(pairs)} converge, in {steps:.0f} steps on average. "
        f"{(abs(above) < 1e-3).sum()} end within 1 meV of ASE's, {(above <= -1e-3).sum()} lower and "
        f"{(above >= 1e-3).sum()} higher. "
        f"{sum(shape < 0.1 for shape in shapes)} have every distance within 0.1 Å of ASE's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Batched relaxation against one molecule at a time.")
    parser.add_argument("model")
    parser.add_argument("molecules", help="a file that ASE reads; evenly spread frames of it are used")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; compilers are not counted"
    )
    parser.add_argument("--plain-bfgs", action="store_true", help="also time ASE's very steps, batched")
    options = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter

    frames = ase.io.read(options.molecules, ":")
    chosen = [frames[index] for index in np.linspace(0, len(frames) - 1, options.count).astype(int)]
    molecules = [ase.Atoms(atoms.numbers, atoms.positions) for atoms in chosen]
    variants = {"mlpot relax": [], "mlpot relax --plain-bfgs": ["--plain-bfgs"]}
    variants = variants if options.plain_bfgs else dict(list(variants.items())[:1])
    with tempfile.TemporaryDirectory() as folder:
        source, *outputs = (Path(folder, f"{index}.xyz") for index in range(len(variants) + 2))
        ase.io.write(source, molecules)
        # Pays for imports, and fills the cache of kernels for both sides.
        calculator = MLPotCalculator(options.model, trust_code=True)
        calculator.get_forces(molecules[0])
        if all(map(is_local, calculator.evaluator.members[0].terms)):
            together(options.model, source, outputs[0], "--compile")
        runs = [partial(one_at_a_time, options.model, source, outputs[0])] + [
            partial(together, options.model, source, output, *extra)
            for output, extra in zip(outputs[1:], variants.values(), strict=True)
        ]
        seconds = np.zeros((options.rounds, len(runs)))
        for index in np.ndindex(seconds.shape):
            # With torch imported, a full collection takes 0.2 s, and would fall on whichever side is next.
            gc.collect()
            start = clock()
            runs[index[1]]()
            seconds[index] = clock() - start
        print(f"One at a time: {np.median(seconds[:, 0]):.2f} s")
        for column, name in enumerate(variants, 1):
            ratios = seconds[:, 0] / seconds[:, column]
            print(
                f"{name}: {np.median(seconds[:, column]):.2f} s, {np.median(ratios):.1f} times as fast "
                f"({ratios.min():.1f} to {ratios.max():.1f})"
            )
            compare_minima(outputs[0], outputs[column])


if __name__ == "__main__":
    main()
