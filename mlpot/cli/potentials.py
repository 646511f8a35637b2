"""The options by which a command is given a potential. Adding them to a parser does not import torch."""

import argparse
import hashlib
import inspect
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlpot.errors import InputError

if TYPE_CHECKING:
    from mlpot.core.potential import Potential
    from mlpot.serving.calculator import MLPotCalculator


def add_potential_arguments(parser: argparse.ArgumentParser, *, committee: bool = False) -> None:
    """The potential as the next positional argument, how to wrap a function, and how to run either."""
    add_source_arguments(parser, committee=committee)
    group = parser.add_argument_group("running the potential")
    group.add_argument(
        "--dtype", choices=["float32", "float64"], help="of the arithmetic; by default the potential's own"
    )
    group.add_argument("--device", help="cpu, the default, or cuda")
    group.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="at once, or never; by default, as soon as it pays",
    )


def add_source_arguments(parser: argparse.ArgumentParser, *, committee: bool = False) -> None:
    """`add_potential_arguments` without --dtype, --device and --compile."""
    summary = "a saved model, file.py:energy or package.module:energy"
    parser.add_argument(
        "potential",
        nargs="+" if committee else 1,
        help=f"{summary}; several are a committee" if committee else summary,
    )
    parser.add_argument("--trust-code", action="store_true", help="import the Python code that a model names")
    group = parser.add_argument_group("wrapping a function")
    group.add_argument(
        "--kind", choices=["structure", "pair", "site"], help="what the function is of; structure by default"
    )
    group.add_argument(
        "--cutoff", type=float, metavar="Å", help="for a pair or site function, or a sum over pairs"
    )
    group.add_argument("--shift", action="store_true", help="shift a pair energy to zero at the cutoff")
    group.add_argument(
        "--units", nargs=2, type=_value, metavar=("ENERGY", "LENGTH"), help="as in: kcal/mol Angstrom"
    )
    group.add_argument("--returns", metavar="WHAT", help="energy,forces or energy,gradient")
    group.add_argument(
        "--param",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a value for an argument",
    )
    group.add_argument(
        "--bind",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="as in: v=flat_positions",
    )


def potential_from(options: argparse.Namespace) -> "Potential":
    """The one potential of a command that takes no committee, in the dtype and on the device asked for."""
    (potential,) = potentials_from(options)
    return potential


def potentials_from(options: argparse.Namespace) -> list["Potential"]:
    """Every member of a committee, in the dtype and on the device asked for."""
    from mlpot.core.placement import placed_copy

    potentials = [_potential(name, options) for name in options.potential]
    device, dtype = getattr(options, "device", None), getattr(options, "dtype", None)
    return [placed_copy(member, device, dtype) for member in potentials] if device or dtype else potentials


def calculator_from(
    options: argparse.Namespace, potentials: list["Potential"] | None = None
) -> "MLPotCalculator":
    """Pass `potentials` if `potentials_from` has been called already."""
    from mlpot.serving.calculator import MLPotCalculator

    members = potentials or potentials_from(options)
    served: Any = members[0] if len(members) == 1 else members
    return MLPotCalculator(served, compile=options.compile)


def potential_files(options: argparse.Namespace) -> list[str]:
    """The models, Python files and parameters' files named, which no output may replace."""
    named = [value for _, value in options.param if isinstance(value, str) and os.path.isfile(value)]
    return [name if is_model(name) else name.rpartition(":")[0] for name in options.potential] + named


def potential_identity(options: argparse.Namespace) -> list[str]:
    """The same for the same models, or functions and settings, wherever their files are."""
    settings = json.dumps([options.kind or "structure", _wrapping_settings(options)], sort_keys=True)
    return [
        hashlib.sha256(Path(name).read_bytes()).hexdigest()
        if is_model(name)
        else f"{name.rpartition(':')[2]} {settings}"
        for name in options.potential
    ]


def is_model(name: str) -> bool:
    return ":" not in name or Path(name).is_file()


def _wrapping_settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        "params": dict(options.param),
        "units": options.units,
        "returns": options.returns,
        "bind": dict(options.bind),
        "cutoff": options.cutoff,
        "shift": options.shift,
    }
    return {setting: value for setting, value in given.items() if value}


def _potential(name: str, options: argparse.Namespace) -> "Potential":
    import mlpot

    settings = _wrapping_settings(options)
    if Path(name).suffix == ".py":
        raise InputError(f"name the function too, as in {name}:energy")
    if is_model(name):
        if settings or options.kind:
            raise InputError("a saved model holds its own settings, so it takes none of a function's options")
        return mlpot.load(name, trust_code=options.trust_code)
    wrapper: Any = {"pair": mlpot.wrap_pair, "site": mlpot.wrap_site}.get(options.kind, mlpot.wrap)
    for setting in settings.keys() - inspect.signature(wrapper).parameters.keys():
        raise InputError(f"--{setting} does not apply to --kind {options.kind}")
    return wrapper(name, **settings | {"cutoff": options.cutoff})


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
