"""`mlpot predict`"""

import argparse

from mlpot.cli.options import add_input_arguments, inputs_of, print_outcome
from mlpot.errors import InputError


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot predict",
        description="Label every frame with a potential's energy, forces and stress, in place of old labels. "
        "Exits with 1 if a frame fails.",
    )
    add_input_arguments(parser)
    parser.add_argument(
        "--output", default="predicted.xyz", metavar="FILE", help=".xyz or .traj; predicted.xyz by default"
    )
    options = parser.parse_args(arguments)

    from mlpot.simulation.frame_jobs import Labelling

    job = Labelling(inputs_of(options), options.output)
    job.run()
    count = job.counts["labelled"]
    print_outcome(job, f"Labelled {count:,} frame{'s' * (count > 1)}", options.output)
    if job.problem():
        again = ". The same command tries those alone again" * bool(job.store and job.store.path.exists())
        raise InputError(f"{job.problem().rstrip('.')}. The output has each cause as predict_error{again}")
