"""`mlpot select`"""

import argparse
import math
import re
import warnings
from itertools import islice
from pathlib import Path

from mlpot.cli.frames import add_frame_arguments, frames_from, require_frame_output
from mlpot.cli.potentials import add_potential_arguments, calculator_from
from mlpot.errors import InputError


def run(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    # Of two lists in a row, argparse leaves the second one word.
    while not _is_like_a_potential(options.potential[-1], options.potential[0]):
        options.structures.insert(0, options.potential.pop())
    if options.count < 1:
        raise InputError(f"--count must be at least 1, not {options.count}")
    if not options.max_uncertainty > 0:
        raise InputError(f"--max-uncertainty must be above zero, not {options.max_uncertainty}")

    from mlpot.evaluation import printable
    from mlpot.simulation.frame_writer import holds_labels, writing_frames
    from mlpot.uncertainty.selection import in_order_of_worth, score_frames

    if not holds_labels(options.output):
        raise InputError(f"cannot write several frames to {options.output}: use .xyz or .traj")
    require_frame_output(options)
    calculator = calculator_from(options)
    if "uncertainties" not in calculator.implemented_properties:
        raise InputError(calculator._why_missing("uncertainties"))
    scores = score_frames(calculator, frames_from(options))
    picked = list(islice(in_order_of_worth(scores, options.max_uncertainty), options.count))
    if not picked:
        least = scores.uncertainties.min()
        raise InputError(f"every frame is above --max-uncertainty: the least uncertain has {least:.3g} eV/Å")
    if len(picked) < options.count:
        warnings.warn(f"only {len(picked)} distinct frames could be picked", stacklevel=1)

    # Read again, since a trajectory need not fit in memory.
    wanted = set(picked)
    frames = {
        k: frame for k, frame in enumerate(islice(frames_from(options), max(picked) + 1)) if k in wanted
    }
    if len(frames) < len(picked):
        raise InputError("the structures changed while they were being read")
    print(f"{'meV/Å':>10}{'atom':>7}  frame")
    with writing_frames(options.output) as write:
        for atoms, place in map(frames.__getitem__, picked):
            uncertainties = calculator.get_property("uncertainties", atoms)
            file, _, number = place.rpartition(", frame ")
            atoms.info |= {
                "source_file": file,
                "source_frame": int(number),
                "uncertainty": uncertainties.max(),
            }
            if not options.output.lower().endswith(".traj"):
                atoms.arrays["uncertainties"] = uncertainties
            write(atoms)
            print(f"{1000 * uncertainties.max():>10.1f}{uncertainties.argmax():>7}  {printable(place)}")
    print(f"Wrote {len(picked):,} of {len(scores.uncertainties):,} frames to {options.output}")


def _is_like_a_potential(word: str, first: str) -> bool:
    is_function = re.search(r":[\w.]+$", word) and not Path(word).exists()
    is_model = _suffix(word) in (".mlpot", _suffix(first)) and not Path(word).is_dir()
    return word == first or is_model or bool(is_function)


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlpot select",
        description="Pick the frames most worth labelling: uncertain ones, unlike each other, best first.",
    )
    add_potential_arguments(parser, committee=True)
    add_frame_arguments(parser)
    parser.add_argument("--count", type=int, default=20, help="how many frames; 20 by default")
    parser.add_argument("--output", default="selected.xyz", help=".xyz or .traj; selected.xyz by default")
    parser.add_argument(
        "--max-uncertainty",
        type=float,
        default=math.inf,
        metavar="eV/Å",
        help="pass over frames above this, such as those of a run that blew up",
    )
    return parser
