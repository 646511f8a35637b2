"""`mlpot validate`"""

import argparse
from functools import partial

from mlpot.cli.options import add_input_arguments, add_option
from mlpot.simulation.options import with_flags
from mlpot.validation.workflow import report_files, validate


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot validate",
        usage="%(prog)s [options] potential structure",
        description="Say whether a potential is fit to simulate a crystal, a liquid or a molecule with, and "
        "give its properties. It needs no reference data. Exits with 1 if a check fails.",
    )
    add_input_arguments(parser, nargs=1, metavar="structure", help="its last frame")
    add = partial(add_option, parser.add_argument_group("the examination"), validate, validate)
    metavars = {"reference": "NAME", "temperature": "K", "pressure": "GPa", "phase": None, "steps": "N"}
    for name, metavar in (metavars | {"seed": "N", "output": "NAME"}).items():
        add(name, metavar)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    options = vars(parser.parse_args(arguments))

    as_json = options.pop("json")
    report = with_flags(validate)(options.pop("potential"), options.pop("structures"), **options)
    print(report.to_json() if as_json else report)
    if options["output"] and not as_json:
        print("Wrote {} and {}".format(*report_files(options["output"])))
    return 0 if report.ok else 1
