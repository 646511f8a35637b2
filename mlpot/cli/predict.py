"""`mlpot predict`"""

import argparse

from mlpot.cli.frames import add_frame_arguments, frames_from, require_frame_output
from mlpot.cli.potentials import add_potential_arguments, potential_from
from mlpot.errors import InputError, MLPotError

_ATOMS_AT_ONCE = 4000


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot predict",
        description="Label every frame with a potential's energy, forces and stress, in place of old labels.",
    )
    add_potential_arguments(parser)
    add_frame_arguments(parser)
    parser.add_argument(
        "--output", default="predicted.xyz", metavar="FILE", help=".xyz or .traj; predicted.xyz by default"
    )
    options = parser.parse_args(arguments)

    from tqdm import tqdm

    from mlpot.simulation.batching import BatchPredictor, in_groups, labelled
    from mlpot.simulation.frame_writer import holds_labels, writing_frames

    if not holds_labels(options.output):
        raise InputError(f"cannot write labels to {options.output}: use .xyz or .traj")
    require_frame_output(options)
    predictor = BatchPredictor(
        potential_from(options), options.compile, wants_stress=True, wants_uncertainties=True
    )
    count = 0
    with tqdm(unit="frame", disable=None, leave=False) as bar, writing_frames(options.output) as write:
        for group in in_groups(frames_from(options), _ATOMS_AT_ONCE, lambda frame: len(frame.atoms)):
            for frame, found in zip(group, predictor([frame.atoms for frame in group]), strict=True):
                if isinstance(found, MLPotError):
                    raise InputError(f"{frame.place}: {found}")
                if found.uncertainties is not None:
                    frame.atoms.info["uncertainty"] = found.uncertainties.max()
                    if not options.output.lower().endswith(".traj"):
                        frame.atoms.arrays["uncertainties"] = found.uncertainties
                write(labelled(frame.atoms, found))
            count += len(group)
            bar.update(len(group))
    print(f"Labelled {count:,} frame{'s' * (count > 1)}: wrote {options.output}")
