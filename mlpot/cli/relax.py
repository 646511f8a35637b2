"""`mlpot relax`"""

import argparse
import math
import sys

from mlpot.cli.frames import add_frame_arguments, counted_frames, print_label_store, require_frame_output
from mlpot.cli.potentials import add_potential_arguments, potential_from
from mlpot.errors import InputError
from mlpot.simulation.outputs import claimed_by_first_rank, require_no_code


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot relax",
        description="Relax every frame, with batched force calls. Exits with 1 unless all converge.",
    )
    add_potential_arguments(parser)
    add_frame_arguments(parser)
    parser.add_argument(
        "--output",
        default="relaxed.xyz",
        metavar="FILE",
        help=".xyz or .traj, or for one structure any format that ASE writes; relaxed.xyz by default",
    )
    parser.add_argument(
        "--fmax", type=float, default=0.01, metavar="eV/Å", help="stop below this force; 0.01 by default"
    )
    parser.add_argument("--steps", type=int, default=1000, help="at most, for each frame; 1000 by default")
    parser.add_argument("--cell", action="store_true", help="also relax the cell, where it is periodic")
    parser.add_argument("--pressure", type=float, metavar="GPa", help="relax the cell under this pressure")
    parser.add_argument(
        "--plain-bfgs", action="store_true", help="take ASE's steps for molecules too: about 3 times as many"
    )
    options = parser.parse_args(arguments)
    if not 0 < options.fmax < math.inf or options.steps < 0 or not math.isfinite(options.pressure or 0):
        raise InputError("--fmax must be positive, --steps zero or more, and --pressure a finite number")

    require_frame_output(options)
    from ase.units import GPa

    from mlpot.simulation.relaxation import Goal
    from mlpot.simulation.relaxing_files import relax_to_file

    moves_cell = options.cell or options.pressure is not None
    pressure = (options.pressure or 0) * GPa if moves_cell else None
    goal = Goal(options.fmax, options.steps, pressure, guesses_hessian=not options.plain_bfgs)
    potential = potential_from(options)
    require_no_code(options.output)
    with claimed_by_first_rank(options.output, options) as path:
        count, frames = counted_frames(options)
        outcome = relax_to_file(frames, count, potential, goal, path, options.compile)
        print_label_store(outcome.store)
        print(f"{outcome.summary()}: wrote {options.output}")
    if outcome.problem():
        print(f"mlpot relax: error: {outcome.problem()}", file=sys.stderr)
    # A shell reports a process that a signal has ended as 128 plus its number.
    return 128 + outcome.signal if outcome.signal else int(bool(outcome.problem()))
