"""`mlpot export`"""

import argparse
from functools import partial

from mlpot.adapters.kim.workflow import export
from mlpot.cli.options import add_option, add_source_arguments
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import given_to
from mlpot.simulation.workflows import predict


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot export",
        description="Write an OpenKIM portable model for `pair_style kim`, and print LAMMPS's input lines.",
    )
    add_source_arguments(parser)
    add = partial(add_option, parser, export, export)
    add("output", "FOLDER", required=True, default=None)
    add("elements", "SYMBOL", nargs="+")
    add("data", "FILE")
    add("kim_prefix", "PREFIX")
    add("max_neighbors", "N")
    add("instructions")
    add("overwrite")
    add_option(parser, predict, Inputs, "dtype", choices=["float32", "float64"])
    options = vars(parser.parse_args(arguments))
    # These are of atom types, and not of a file of structures as in other commands.
    elements = " ".join(options.pop("elements") or ())

    from mlpot.adapters.kim.exporting import write_model

    inputs = Inputs(**given_to(Inputs, options))
    print("\n".join(write_model(inputs, elements=elements, **given_to(write_model, options))))
