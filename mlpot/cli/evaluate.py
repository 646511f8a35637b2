"""`mlpot evaluate`"""

import argparse

import mlpot
from mlpot.files import require_output
from mlpot.simulation.outputs import claimed


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot evaluate",
        description="MAE and RMSE of a model, overall and per config_type, and labels that look wrong.",
    )
    parser.add_argument("model", help="a file written by `mlpot fit` or mlpot.save")
    parser.add_argument("data", nargs="+", help="labelled structures: files, DeePMD folders or glob patterns")
    parser.add_argument("--json", action="store_true", help="print JSON, in eV and Å, in place of the table")
    parser.add_argument("--plot", metavar="FILE", help="write a parity plot: .png, .pdf or .svg")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the Python code that the model names"
    )
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    for label in ("energy", "forces", "stress"):
        parser.add_argument(
            f"--{label}-key", f"--{label}_key", metavar="KEY", help=f"the name of the {label} in the data"
        )
    parser.add_argument(
        "--units", "--data-units", help="of the data's energy and length, such as kcal/mol or Hartree,Bohr"
    )
    parser.add_argument("--stress-unit", "--stress_unit", metavar="UNIT", help="such as GPa")
    parser.add_argument("--elements", help="for a file with type numbers, in their order, such as O,H")
    parser.add_argument("--format", help="of the data, where it is not recognized")
    options = parser.parse_args(arguments)

    if not options.plot:
        return _evaluate(options)
    from mlpot.data.sources import source_files

    require_output(options.plot, inputs=[options.model, *source_files(options.data)])
    with claimed(options.plot, options):
        _evaluate(options)


def _evaluate(options: argparse.Namespace) -> None:
    keywords = dict(vars(options))
    print(mlpot.evaluate(keywords.pop("model"), keywords.pop("data"), **keywords))
