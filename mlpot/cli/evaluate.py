"""`mlpot evaluate`"""

import argparse
import json


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot evaluate", description="MAE and RMSE of a model, overall and per config_type."
    )
    parser.add_argument("model", help="a file written by `mlpot fit` or mlpot.save")
    parser.add_argument("data", help="labelled structures as extended XYZ, in eV and Å")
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
    options = parser.parse_args(arguments)

    from mlpot import evaluation
    from mlpot.datasets.extxyz import read
    from mlpot.datasets.samples import Frames
    from mlpot.files import require_output
    from mlpot.placement import placed_copy
    from mlpot.store import load

    if options.plot:
        require_output(options.plot, inputs=[options.model, options.data])
    potential = placed_copy(load(options.model, trust_code=options.trust_code), options.device)
    atoms = read(
        options.data,
        energy_key=options.energy_key,
        forces_key=options.forces_key,
        stress_key=options.stress_key,
    )
    comparisons = evaluation.compare(potential, Frames.numbered(atoms, options.data))
    overall, groups = evaluation.errors(comparisons), evaluation.errors_by_group(comparisons)
    if options.json:
        print(json.dumps({"units": evaluation.UNITS, "overall": overall, "config_types": groups}, indent=2))
    else:
        print(evaluation.format_table([*groups.items(), ("overall", overall)]))
    if options.plot:
        evaluation.write_parity_plot(comparisons, options.plot)
