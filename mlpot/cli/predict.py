"""`mlpot predict`"""

import argparse
import signal
import sys

from mlpot.cli.frames import add_frame_arguments, frames_from, print_label_store, require_frame_output
from mlpot.cli.potentials import add_potential_arguments, potential_from
from mlpot.errors import InputError
from mlpot.simulation.outputs import claimed_by_first_rank


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot predict",
        description="Label every frame with a potential's energy, forces and stress, in place of old labels. "
        "Exits with 1 if a frame fails.",
    )
    add_potential_arguments(parser)
    add_frame_arguments(parser)
    parser.add_argument(
        "--output", default="predicted.xyz", metavar="FILE", help=".xyz or .traj; predicted.xyz by default"
    )
    options = parser.parse_args(arguments)

    require_frame_output(options)
    try:
        from mlpot.simulation.labelling import label_to_file

        potential = potential_from(options)
        with claimed_by_first_rank(options.output, options) as path:
            done = label_to_file(frames_from(options), potential, path, options.compile)
            print_label_store(done.store)
            print(f"Labelled {done.labelled:,} frame{'s' * (done.labelled > 1)}: wrote {options.output}")
    except KeyboardInterrupt:
        print("mlpot predict: interrupted", file=sys.stderr)
        # A shell reports a process that a signal has ended as 128 plus its number.
        return 128 + signal.SIGINT
    if done.failed:
        again = ". The same command tries those alone again" * done.store.path.exists()
        raise InputError(f"{done.problem().rstrip('.')}. The output has each cause as predict_error{again}")
    return 0
