"""A parser's options, from the parameters and the docstring of the function that the command runs."""

import argparse
import inspect
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from mlpot.launchers import mpi_rank
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import flag, given_to, type_and_choices
from mlpot.simulation.workflows import predict

if TYPE_CHECKING:
    from mlpot.simulation.frame_jobs import FrameJob


def add_option(
    group: Any, function: Callable, owner: Callable, name: str, metavar: Any = None, **changes: Any
) -> None:
    """With its help from the docstring of `function`, and its type and default from `owner`."""
    parameter = inspect.signature(owner).parameters[name]
    kind, choices = type_and_choices(parameter.annotation)
    # There are no docstrings under `python -OO`.
    text = "".join(re.findall(rf"(?m)^( {{4}}{name}: .*(?:\n {{8}}.*)*)", inspect.getdoc(function) or ""))
    text, default = " ".join(text.split()[1:]), changes.setdefault("default", parameter.default)
    if kind in (int, float) and default not in (None, math.inf):
        text += f" {default} by default."
    takes = {
        "type": kind if choices or kind in (int, float) else None,
        "choices": choices,
        "metavar": metavar,
    }
    if kind is bool or changes.get("action") is argparse.BooleanOptionalAction:
        takes = {"action": "store_true"}
    group.add_argument(flag(name), help=text, **takes | changes)


def add_source_arguments(parser: argparse.ArgumentParser, *, committee: bool = False) -> None:
    """The potential as the next positional argument, and how to wrap a function."""
    summary = (
        "a saved model, file.py:energy or package.module:energy" + "; several are a committee" * committee
    )
    parser.add_argument("potential", nargs="+" if committee else 1, help=summary)
    add_option(parser, predict, Inputs, "trust_code")
    add = partial(add_option, group := parser.add_argument_group("wrapping a function"), predict, Inputs)
    add("kind")
    add("cutoff", "Å", type=_cutoff)
    add("shift")
    add_function_arguments(group)


def add_function_arguments(group: Any) -> None:
    add = partial(add_option, group, predict, Inputs)
    add("units", ("ENERGY", "LENGTH"), nargs=2, type=_value)
    add("returns", "WHAT")
    add("param", "NAME=VALUE", type=_assignment, action="append", default=[])
    add("bind", "NAME=SOURCE", type=_assignment, action="append", default=[])


def add_input_arguments(
    parser: argparse.ArgumentParser, *, committee: bool = False, **structures: Any
) -> None:
    """Also how to run the potential, and the structures, whose argument gets the keywords."""
    add_source_arguments(parser, committee=committee)
    every: dict[str, Any] = {"nargs": "+", "help": "files, DeePMD folders or glob patterns; every frame"}
    parser.add_argument("structures", **every | structures)
    add = partial(add_option, parser.add_argument_group("running the potential"), predict, Inputs)
    add("dtype", choices=["float32", "float64"])
    add("device")
    add("compile", action=argparse.BooleanOptionalAction)
    add = partial(add_option, parser.add_argument_group("reading the structures"), predict, Inputs)
    add("data_units", "UNITS")
    add("elements")
    add("format")


def inputs_of(options: argparse.Namespace) -> Inputs:
    return Inputs(**given_to(Inputs, vars(options)))


def print_outcome(job: "FrameJob", summary: str, output: str) -> None:
    if job.store and job.store.taken:
        advice = "; delete it to compute anew" * job.store.path.exists()
        print(f"Took {job.store.taken:,} of the calculator's results from {job.store.path}{advice}")
    if not mpi_rank():
        print(f"{summary}: wrote {output}")


@contextmanager
def printing_log(name: str, prints: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """What the logger of this `name` is told goes to the standard output, if this process `prints`."""
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda _: prints())
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, _value(value)


def _cutoff(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number of Å or auto, not {text!r}") from None


def _value(text: str) -> Any:
    for parse in (json.loads, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
