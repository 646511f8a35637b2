"""A `fast` network for silicon: in LAMMPS on one rank and on two, and in ASE, taking turns.

Run it from the top of the repository, as `python -m benchmarks.lammps_speed`, with nothing else running.
At the default 32,768 atoms, LAMMPS asks for 120 GB of address space: see docs/lammps.md.
"""

import argparse
import io
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import standard_case
from benchmarks.peers import run_lammps
from mlpot import cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a `fast` network for silicon, as silicon.py writes")
    parser.add_argument("lammps", type=Path, help="a conda environment of LAMMPS, for this version of Python")
    parser.add_argument("--repeat", type=int, default=4, help="of 512 atoms, along each axis")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=25, help="timed in each run")
    options = parser.parse_args()
    torch.set_num_threads(1)

    case = standard_case("fast", Path(), options.model)
    with tempfile.TemporaryDirectory() as name, redirect_stdout(io.StringIO()) as lines:
        if cli.main(["lammps", str(options.model), "--elements", "Si", "--output", f"{name}/si.pkl"]):
            sys.exit(1)
        case.lammps = lines.getvalue()
        packages = [str(Path.cwd()), *(entry for entry in sys.path if entry.endswith("site-packages"))]
        lammps = partial(run_lammps, str(options.lammps / "bin/lmp"), python_path=":".join(packages))
        # Warmed up in a small cell, so that the counts of neighbors have spread.
        small = case.warmed(4)
        atoms = small.repeat(options.repeat)
        atoms.calc = small.calc
        case.time_steps(atoms, 3)
        rows, error = [], 0.0
        for _ in range(options.rounds):
            runs = [lammps(case, atoms, options.steps, ranks=ranks) for ranks in (1, 2)]
            error = max(error, *(np.abs(run.forces - atoms.get_forces()).max() for run in runs))
            rows.append([case.time_steps(atoms, options.steps), *(run.seconds for run in runs)])

    ase, one, two = times = np.transpose(rows)
    print(f"Forces differ from the calculator's by {error:.1e} eV/Å")
    print(
        "µs per atom and step, in ASE and on one and two ranks:",
        *np.median(1e6 * times / len(atoms), 1).round(2),
    )
    for label, ratios in (
        ("One rank's time over ASE's", one / ase),
        ("Two ranks' speed over one's", one / two),
    ):
        print(f"{label}: {np.median(ratios):.3g} ({ratios.min():.3g} to {ratios.max():.3g})")


if __name__ == "__main__":
    main()
