"""`mlpot select`"""

import argparse
import re
from pathlib import Path

from mlpot.cli.options import add_input_arguments, add_option, inputs_of
from mlpot.simulation.workflows import select


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot select",
        description="Pick the frames most worth labelling: uncertain ones, unlike each other, best first.",
    )
    add_input_arguments(parser, committee=True)
    parser.add_argument("--output", default="selected.xyz", help=".xyz or .traj; selected.xyz by default")
    add_option(parser, select, select, "count")
    add_option(parser, select, select, "max_uncertainty", "eV/Å")
    options = parser.parse_args(arguments)
    # Of two lists in a row, argparse leaves the second one word.
    while not _is_like_a_potential(options.potential[-1], options.potential[0]):
        options.structures.insert(0, options.potential.pop())

    from mlpot.serving.metrics import printable
    from mlpot.simulation.frame_jobs import selecting

    inputs = inputs_of(options)
    with selecting(inputs, options.output, options.count, options.max_uncertainty) as (picks, total):
        print(f"{'meV/Å':>10}{'atom':>7}  frame")
        for atoms, place in picks:
            uncertainties = atoms.arrays["uncertainties"]
            print(f"{1000 * uncertainties.max():>10.1f}{uncertainties.argmax():>7}  {printable(place)}")
    print(f"Wrote {len(picks):,} of {total:,} frames to {options.output}")


def _is_like_a_potential(word: str, first: str) -> bool:
    is_function = re.search(r":[\w.]+$", word) and not Path(word).exists()
    is_model = Path(word).suffix.lower() in (".mlpot", Path(first).suffix.lower()) and not Path(word).is_dir()
    return word == first or is_model or bool(is_function)
