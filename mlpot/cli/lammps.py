"""`mlpot lammps`"""

import argparse
from pathlib import Path

from mlpot.cli.options import add_source_arguments, inputs_of
from mlpot.files import require_no_code, require_output
from mlpot.simulation.inputs import is_model
from mlpot.simulation.outputs import claimed


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot lammps",
        description="Write the pickle that `pair_style mliap unified` loads, and print LAMMPS's input lines.",
    )
    add_source_arguments(parser)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="a LAMMPS data file, from which to take each type's element"
    )
    parser.add_argument(
        "--elements",
        nargs="+",
        metavar="SYMBOL",
        help="the element of each LAMMPS atom type, in order; by default those of --data, or the model's",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the pickle; by default NAME.lammps.pkl in this folder"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], help="of the arithmetic; by default the potential's own"
    )
    options = parser.parse_args(arguments)

    (name,), inputs = options.potential, inputs_of(options)
    is_function = not is_model(name)
    stem = _function_stem(name) if is_function else Path(name).stem
    output = options.output or Path(f"{stem}.lammps.pkl")
    model = output.with_name(f"{output.name}.mlpot") if is_function else Path(name)
    for path in (output, model) if is_function else (output,):
        require_output(path, [*inputs.files(), *filter(None, [options.data])])
    with claimed(output, options):
        from mlpot.adapters.lammps.export import export

        potential = inputs.only_potential()
        require_no_code(output)
        lines = export(
            potential,
            output,
            model,
            named=" ".join(options.elements or ()).replace(",", " ").split(),
            data=options.data,
            saves_model=is_function,
            trust_code=is_function or options.trust_code,
            dtype=options.dtype,
        )
    print("\n".join(lines))


def _function_stem(name: str) -> str:
    """With its file's name, since many files call their function `energy`."""
    source, _, function = name.rpartition(":")
    return f"{Path(source).name.removesuffix('.py')}.{function}"
