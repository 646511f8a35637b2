"""`mlpot select`"""

import argparse
import math
import re
from functools import partial
from pathlib import Path

from mlpot.cli.frames import add_frame_arguments, frames_from, require_frame_output
from mlpot.cli.potentials import add_potential_arguments, calculator_from
from mlpot.errors import InputError
from mlpot.simulation.outputs import claimed


def run(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    # Of two lists in a row, argparse leaves the second one word.
    while not _is_like_a_potential(options.potential[-1], options.potential[0]):
        options.structures.insert(0, options.potential.pop())
    if options.count < 1:
        raise InputError(f"--count must be at least 1, not {options.count}")
    if not options.max_uncertainty > 0:
        raise InputError(f"--max-uncertainty must be above zero, not {options.max_uncertainty}")

    require_frame_output(options)
    with claimed(options.output, options):
        from mlpot.serving.metrics import printable
        from mlpot.simulation.frame_writer import holds_labels, with_uncertainties, writing_frames
        from mlpot.uncertainty.selection import select_frames

        if not holds_labels(options.output):
            raise InputError(f"cannot write several frames to {options.output}: use .xyz or .traj")
        read = partial(frames_from, options)
        picks, total = select_frames(calculator_from(options), read, options.count, options.max_uncertainty)
        # Before the writing, so that a full disk does not lose the choice.
        print(f"{'meV/Å':>10}{'atom':>7}  frame")
        for _, place, uncertainties in picks:
            print(f"{1000 * uncertainties.max():>10.1f}{uncertainties.argmax():>7}  {printable(place)}")
        with writing_frames(options.output) as write:
            for atoms, _, uncertainties in picks:
                write(with_uncertainties(atoms, uncertainties, options.output))
    print(f"Wrote {len(picks):,} of {total:,} frames to {options.output}")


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
