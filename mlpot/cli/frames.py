"""The options by which `relax` and `predict` are given structures. Adding them imports nothing heavy."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from mlpot.cli.potentials import potential_files
from mlpot.errors import InputError
from mlpot.files import require_output

if TYPE_CHECKING:
    from mlpot.simulation.label_store import LabelStore
    from mlpot.simulation.unlabelled import Frame

_ATOMS_HELD = 20_000


def add_frame_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("structures", nargs="+", help="files, DeePMD folders or glob patterns; every frame")
    group = parser.add_argument_group("reading the structures")
    group.add_argument("--data-units", metavar="UNITS", help="where a file needs them, as in Hartree,Bohr")
    group.add_argument("--elements", help="for a file with type numbers, in their order, such as O,H")
    group.add_argument("--format", help="where it is not recognized")


def frames_from(options: argparse.Namespace) -> Iterator["Frame"]:
    from mlpot.data.options import ReadOptions
    from mlpot.simulation.unlabelled import read_unlabelled

    reading = ReadOptions(units=options.data_units, elements=options.elements, format=options.format)
    try:
        yield from read_unlabelled(options.structures, reading)
    except InputError as error:
        # --units is a wrapped function's.
        raise InputError(
            str(error).replace("the units option", "--data-units").replace('units="', '"')
        ) from error


def counted_frames(options: argparse.Namespace) -> tuple[int, Iterable["Frame"]]:
    """Reads to the end first, so that a file that is cut off wastes no work. A large one is read again."""
    held, count, atoms = [], 0, 0
    for frame in frames_from(options):
        count, atoms = count + 1, atoms + len(frame.atoms)
        if atoms <= _ATOMS_HELD:
            held.append(frame)
    return count, held if len(held) == count else frames_from(options)


def require_frame_output(options: argparse.Namespace) -> None:
    from mlpot.data.sources import source_files

    require_output(options.output, inputs=[*potential_files(options), *source_files(options.structures)])


def print_label_store(store: "LabelStore") -> None:
    if store.taken:
        advice = "; delete it to compute anew" * store.path.exists()
        print(f"Took {store.taken:,} of the calculator's results from {store.path}{advice}")
