"""`mlpot check`"""

import argparse
import inspect
import json
from pathlib import Path
from typing import Any

from mlpot.errors import InputError


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot check",
        description="How a function or model runs, and whether its forces are right. Exits with 1 if not.",
    )
    parser.add_argument("potential", help="file.py:energy, package.module:energy, or a saved model")
    parser.add_argument("structure", help="a small structure, in any format that ASE reads; the last frame")
    parser.add_argument(
        "--kind", choices=["structure", "pair", "site"], help="what the function is of; structure by default"
    )
    parser.add_argument(
        "--cutoff", type=float, metavar="Å", help="for a pair or site function, or a sum over pairs"
    )
    parser.add_argument("--shift", action="store_true", help="shift a pair energy to zero at the cutoff")
    parser.add_argument(
        "--units", nargs=2, type=_value, metavar=("ENERGY", "LENGTH"), help="as in: kcal/mol Angstrom"
    )
    parser.add_argument("--returns", metavar="WHAT", help="energy,forces or energy,gradient")
    parser.add_argument(
        "--param",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a value for an argument",
    )
    parser.add_argument(
        "--bind",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="as in: v=flat_positions",
    )
    parser.add_argument("--no-compile", action="store_true", help="save the time of building the graph")
    parser.add_argument("--trust-code", action="store_true", help="import the Python code that a model names")
    options = parser.parse_args(arguments)

    from mlpot.checking import check
    from mlpot.datasets.structures import read_structure

    atoms = read_structure(options.structure)
    report = check(_potential(options), atoms, compile=not options.no_compile)
    print(report)
    return 0 if report.ok else 1


def _potential(options: argparse.Namespace) -> Any:
    import mlpot

    given = {
        "params": dict(options.param),
        "units": options.units,
        "returns": options.returns,
        "bind": dict(options.bind),
        "cutoff": options.cutoff,
        "shift": options.shift,
    }
    settings = {name: value for name, value in given.items() if value}
    if Path(options.potential).suffix == ".py":
        raise InputError(f"name the function too, as in {options.potential}:energy")
    if ":" not in options.potential or Path(options.potential).is_file():
        if settings or options.kind:
            raise InputError("a saved model holds its own settings, so it takes none of a function's options")
        return mlpot.load(options.potential, trust_code=options.trust_code)
    wrapper: Any = {"pair": mlpot.wrap_pair, "site": mlpot.wrap_site}.get(options.kind, mlpot.wrap)
    for name in settings.keys() - inspect.signature(wrapper).parameters.keys():
        raise InputError(f"--{name} does not apply to --kind {options.kind}")
    return wrapper(options.potential, **settings | {"cutoff": options.cutoff})


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, _value(value)


def _value(text: str) -> Any:
    for parse in (json.loads, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
