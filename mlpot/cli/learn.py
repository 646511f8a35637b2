"""`mlpot learn`"""

import argparse
from functools import partial

from mlpot.cli.options import add_function_arguments, add_option, printing_log
from mlpot.learning.settings import Settings
from mlpot.learning.workflow import learn
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import with_flags
from mlpot.simulation.workflows import predict


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot learn",
        usage="%(prog)s [options] structures [structures ...]",
        description="Make a potential from a structure and any calculator, and validate it. After a kill, "
        "the same command continues. Exits with 1 if the model fails a check.",
    )
    parser.add_argument(
        "structures", nargs="+", help="files with the crystals, liquids or molecules to start from"
    )
    add = partial(add_option, parser, learn)
    add(learn, "teacher", "NAME", default=None)
    add(Settings, "temperature", "K", type=float, nargs="+")
    add(Settings, "pressure", "GPa", type=float, nargs="+")
    add(Settings, "phase")
    output = "the model; all else goes into NAME.learning. model.mlpot by default"
    parser.add_argument("--output", default="model.mlpot", metavar="FILE", help=output)
    add = partial(add_option, parser.add_argument_group("when to stop"), learn, Settings)
    add("max_labels", "N")
    add("max_time", "TIME")
    add("tolerance", "eV/Å")
    add = partial(add_option, parser.add_argument_group("the model"), learn)
    add(learn, "data", "FILE", nargs="+", action="extend")
    add(learn, "start_from", "MODEL")
    add(learn, "terms", "NAME", nargs="+", action="extend", default=[])
    for name, metavar in {"preset": None, "cutoff": "Å", "selection": None, "seed": "N"}.items():
        add(Settings, name, metavar)
    group = parser.add_argument_group("labelling")
    add_option(group, learn, Settings, "workers", "N")
    add_option(group, learn, learn, "executor", "SCHEDULER")
    add_option(group, learn, Settings, "skip_missing")
    add_option(parser, predict, Inputs, "trust_code")
    add_function_arguments(parser.add_argument_group("a teacher that is a function"))
    group = parser.add_argument_group("reading files")
    add_option(group, learn, Inputs, "data_units", "UNITS")
    for name in ("elements", "format"):
        add_option(group, predict, Inputs, name)
    options = vars(parser.parse_args(arguments))

    with printing_log("mlpot.learning"):
        result = with_flags(learn)(options.pop("teacher"), options.pop("structures"), **options)
    print(result.summary())
    if result.report is None:
        return 0
    print(f"Wrote {options['output']}. {result.folder} has report.html, progress.png and frames.xyz")
    return 0 if result.report.ok else 1
