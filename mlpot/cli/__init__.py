"""The `mlpot` command. Each subcommand is imported only when it is run, so that `--help` is instant.

It may import `learning`, `validation`, `training`, `adapters`, `simulation`, `serving`, `data`, `wrapping`,
`launchers`, `files` and `errors`.
"""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from mlpot import __version__
from mlpot.errors import MLPotError
from mlpot.simulation.outputs import LeftToAnotherTask

# A shell reports a process that a signal has ended as this plus the signal's number.
SIGNALLED = 128
_COMMANDS = {
    "check": "say how a NumPy function or a model runs, and whether its forces are right",
    "fit": "train a potential on labelled structures",
    "learn": "make a potential from one structure and any calculator",
    "validate": "say whether a potential is fit to simulate with, and give its properties",
    "evaluate": "report a saved model's errors on labelled structures",
    "predict": "label structures with a model's energies, forces and stresses",
    "select": "pick the frames of a trajectory that are most worth labelling",
    "md": "run molecular dynamics",
    "relax": "relax one structure or thousands",
    "export": "write a model as a native library for LAMMPS, and print its input lines",
    "lammps": "write what LAMMPS needs to run a model in its own Python, and print its input lines",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="mlpot", description="Machine-learning interatomic potentials.")
    parser.add_argument("--version", action="version", version=f"mlpot {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, summary in _COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return import_module(f"mlpot.cli.{command}").run(arguments[1:]) or 0
    except LeftToAnotherTask as reason:
        print(f"mlpot {command}: this task has nothing to do: {reason}", file=sys.stderr)
        return 0
    except KeyboardInterrupt:
        print(f"mlpot {command}: interrupted", file=sys.stderr)
        return SIGNALLED + signal.SIGINT
    except (MLPotError, OSError) as error:
        print(f"mlpot {command}: error: {error}", file=sys.stderr)
        return 1
