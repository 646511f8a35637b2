"""Time per atom and peak memory against the number of atoms, on one core. Each size gets its own process.

Run it from the top of the repository, as `python -m benchmarks.scaling`, with nothing else running.
"""

import argparse
import multiprocessing
import resource
from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.cases import parser_for_cases, standard_case
from benchmarks.peers import fastest_variant, run_lammps

# Cubic cells along each side. The third from last has about 32,000 atoms, and the last about a million.
REPEATS = {"lennard-jones": (2, 3, 5, 10, 20, 40, 63), "fast": (2, 4, 8, 16, 32, 50)}
LABELS = {"lennard-jones": ("Lennard-Jones double loop", "lj/cut"), "fast": ("fast network", "tersoff")}
# The same at every size, so that each is timed over the same part of its run, with as many list builds.
WARM_UP, STEPS = {"lennard-jones": 60, "fast": 10}, {"lennard-jones": 40, "fast": 10}


def measure(
    name: str, repeat: int, suffix: str, options: argparse.Namespace
) -> tuple[int, float, float, float]:
    """Atoms; µs per atom and step of mlpot and of LAMMPS; peak GB."""
    torch.set_num_threads(1)
    case = standard_case(name, options.potentials.resolve(), options.model)
    atoms = case.served(repeat)
    case.time_steps(atoms, WARM_UP[name])
    rounds = 1 if len(atoms) > 100_000 else 7
    ours = np.median([case.time_steps(atoms, STEPS[name]) for _ in range(rounds)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    steps = max(STEPS[name], 200_000 // len(atoms))
    theirs = (
        run_lammps(options.lammps, replace(case, suffix=suffix), atoms, steps).seconds
        if options.lammps and len(atoms) < 500_000
        else np.nan
    )
    return len(atoms), 1e6 * ours / len(atoms), 1e6 * theirs / len(atoms), peak


def main() -> None:
    parser = parser_for_cases(__doc__)
    parser.add_argument("--plot", default="docs/scaling.png")
    options = parser.parse_args()
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, color in zip(list(REPEATS)[: 1 + bool(options.model)], ("C0", "C1"), strict=False):
        rows, case = [], standard_case(name, options.potentials.resolve())
        suffix = fastest_variant(options.lammps, case, case.atoms(), 100).suffix if options.lammps else ""
        for repeat in REPEATS[name]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append(pool.apply(measure, (name, repeat, suffix, options)))
            print(
                name,
                "{:>9,} atoms: {:.3g} µs per atom, LAMMPS {:.3g}; {:.2f} GB".format(*rows[-1]),
                flush=True,
            )
        print(f"{name}: a million atoms against 32,000, per atom: {rows[-1][1] / rows[-3][1]:.2f}")
        counts, ours, theirs, _ = np.transpose(rows)
        axes.loglog(counts, ours, "o-", color=color, label=f"mlpot, {LABELS[name][0]}")
        axes.loglog(counts, theirs, "s--", color=color, fillstyle="none", label=f"LAMMPS {LABELS[name][1]}")
    axes.set(xlabel="atoms", ylabel="µs per atom and step, one core", ylim=(0.1, 40))
    axes.grid(alpha=0.3)
    axes.legend(ncols=2, fontsize="small")
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
