"""`mlpot relax`"""

import argparse
import sys
from functools import partial

from mlpot.cli import SIGNALLED
from mlpot.cli.options import add_input_arguments, add_option, inputs_of, print_outcome
from mlpot.simulation.options import given_to
from mlpot.simulation.workflows import relax

_STATUSES = ("converged", "unconverged", "failed", "interrupted")


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot relax",
        description="Relax every frame, with batched force calls. Exits with 1 unless all converge.",
    )
    add_input_arguments(parser)
    formats = ".xyz or .traj, or for one structure any format that ASE writes; relaxed.xyz by default"
    parser.add_argument("--output", default="relaxed.xyz", metavar="FILE", help=formats)
    add = partial(add_option, parser, relax, relax)
    add("fmax", "eV/Å")
    add("steps")
    add("cell")
    add("pressure", "GPa")
    add("plain_bfgs")
    options = parser.parse_args(arguments)

    from mlpot.simulation.frame_jobs import Relaxing
    from mlpot.simulation.relaxation import Goal

    job = Relaxing(inputs_of(options), options.output, Goal(**given_to(Goal, vars(options))))
    job.run()
    summary = ", ".join(f"{job.counts[status]:,} {status}" for status in _STATUSES if job.counts[status])
    print_outcome(job, summary, options.output)
    if job.problem():
        print(f"mlpot relax: error: {job.problem()}", file=sys.stderr)
    return SIGNALLED + job.signal if job.signal else int(bool(job.problem()))
