"""`mlpot evaluate`"""

import argparse
import json
import warnings
from dataclasses import fields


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

    from mlpot import evaluation
    from mlpot.datasets.labelled import Frames, labelled
    from mlpot.datasets.reading import ReadOptions, iterate, source_files
    from mlpot.datasets.survey import Survey
    from mlpot.files import require_output
    from mlpot.placement import placed_copy
    from mlpot.store import load
    from mlpot.uncertainty.suspects import find_suspects, format_suspects

    if options.plot:
        require_output(options.plot, inputs=[options.model, *source_files(options.data)])
    potential = placed_copy(load(options.model, trust_code=options.trust_code), options.device)
    reading = ReadOptions(**{field.name: getattr(options, field.name) for field in fields(ReadOptions)})
    survey = Survey()
    frames = Frames.held(labelled(iterate(options.data, reading, survey), ", ".join(options.data)))
    for message in survey.warnings():
        warnings.warn(message, stacklevel=1)
    comparisons = evaluation.compare(potential, frames)
    overall, groups = evaluation.errors(comparisons), evaluation.errors_by_group(comparisons)
    suspects = find_suspects(comparisons)
    if options.json:
        report = {"units": evaluation.UNITS, "overall": overall, "config_types": groups}
        print(json.dumps(report | {"suspects": [suspect.to_json() for suspect in suspects]}, indent=2))
    else:
        print(evaluation.format_table([*groups.items(), ("overall", overall)]))
        print(f"\n{format_suspects(suspects)}")
    if options.plot:
        evaluation.write_parity_plot(comparisons, options.plot)
