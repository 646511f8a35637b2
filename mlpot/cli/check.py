"""`mlpot check`"""

import argparse

from mlpot.cli.options import add_source_arguments, inputs_of


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot check",
        description="How a function or model runs, and whether its forces are right. Exits with 1 if not.",
    )
    add_source_arguments(parser)
    parser.add_argument("structure", help="a structure, in any format that ASE reads; the last frame")
    parser.add_argument("--no-compile", action="store_true", help="save the time of compiling")
    options = parser.parse_args(arguments)

    from mlpot.data.structures import read_structure
    from mlpot.serving.checking import check

    atoms = read_structure(options.structure)
    report = check(inputs_of(options).only_potential(), atoms, compile=not options.no_compile)
    print(report)
    return 0 if report.ok else 1
