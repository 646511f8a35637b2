"""`mlpot md`"""

import argparse
import signal
import sys
import time
from collections import deque
from dataclasses import fields

from mlpot.cli.frames import frames_from
from mlpot.cli.potentials import (
    add_potential_arguments,
    calculator_from,
    potential_files,
    potential_identity,
    potentials_from,
)
from mlpot.simulation.md.settings import BAROSTATS, DEFAULT_MAX_UNCERTAINTY, ENSEMBLES, THERMOSTATS, Settings

# A shell reports a process that a signal has ended as this plus the signal's number.
_SIGNALLED = 128


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        stopped_by = _simulate(options)
    except KeyboardInterrupt:
        print("mlpot md: interrupted; --restart goes on from the last checkpoint", file=sys.stderr)
        stopped_by = signal.SIGINT
    return _SIGNALLED + stopped_by if stopped_by else 0


def _simulate(options: argparse.Namespace) -> signal.Signals | None:
    began = time.monotonic()
    from mlpot.data.sources import source_files
    from mlpot.simulation.md.checkpoint import stored_run
    from mlpot.simulation.md.records import RunFiles

    typed = {field.name: getattr(options, field.name) for field in fields(Settings)}
    files = RunFiles(options.output)
    with files.claimed([*potential_files(options), *source_files(options.structures)], options):
        checkpoint = stored_run(files, restart=options.restart, overwrite=options.overwrite)
        from mlpot.simulation.md.run import Run, Source

        structure = deque(frames_from(options), maxlen=1)[0].atoms
        potentials = potentials_from(options)
        source = Source.of(potentials, calculator_from(options, potentials), potential_identity(options))
        given = {name: value for name, value in typed.items() if value is not None}
        return Run(source, structure, given, files, checkpoint, began).finish()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlpot md",
        usage="%(prog)s [options] potential [potential ...] structure",
        description="Molecular dynamics on ASE's integrators. Exits with 1 if the run goes wrong, and with "
        "130 or 143 if Ctrl-C or SIGTERM stops it.",
    )
    add_potential_arguments(parser, committee=True)
    parser.add_argument(
        "structures", nargs=1, metavar="structure", help="its last frame, with velocities and constraints"
    )

    add = parser.add_argument_group("the run").add_argument
    add("--ensemble", choices=ENSEMBLES, type=str.lower, help="nvt by default, or npt if --pressure is given")
    add("--steps", type=int, metavar="N", help=f"in all, from the start; {Settings.steps} by default")
    add("--timestep", type=float, metavar="fs", help="1 by default, or 0.5 where there is hydrogen")
    add(
        "--temperature",
        type=float,
        metavar="K",
        help=f"of the thermostat and of new velocities; {Settings.temperature:g} by default",
    )
    add("--new-velocities", action="store_true", default=None, help="draw them even if the file has some")
    add("--seed", type=int, metavar="N", help=f"for velocities and noise; {Settings.seed} by default")
    add("--thermostat", choices=THERMOSTATS, help="for nvt; langevin by default. npt has Nosé-Hoover chains")
    add("--thermostat-time", type=float, metavar="fs", help=f"{Settings.thermostat_time:g} by default")
    add("--pressure", type=float, metavar="GPa", help="one atmosphere by default; 1 bar is 0.0001 GPa")
    add(
        "--barostat",
        choices=BAROSTATS,
        metavar="WHAT",
        help="isotropic, the default, keeps the cell's shape; full frees it; or the axes to move, such as ab",
    )
    add("--barostat-time", type=float, metavar="fs", help=f"{Settings.barostat_time:g} by default")

    add = parser.add_argument_group("when to give up; inf for never").add_argument
    add("--max-temperature", type=float, metavar="K", help="by default ten times the start's, 5000 at least")
    add(
        "--max-uncertainty",
        type=float,
        metavar="eV/Å",
        help=f"of any one force, where the potential has one; {DEFAULT_MAX_UNCERTAINTY:g} by default",
    )

    group = parser.add_argument_group("output")
    add = group.add_argument
    add(
        "--output",
        default="md.traj",
        metavar="FILE",
        help="the trajectory, .traj or .xyz; the other files take its name. md.traj by default",
    )
    add("--trajectory-every", type=int, metavar="STEPS", help=f"{Settings.trajectory_every} by default")
    add("--log-every", type=int, metavar="STEPS", help=f"{Settings.log_every} by default")
    add("--checkpoint-seconds", type=float, metavar="s", help=f"{Settings.checkpoint_seconds:g} by default")
    add = group.add_mutually_exclusive_group().add_argument
    add("--restart", action="store_true", help="continue the run at --output, or begin it if there is none")
    add("--overwrite", action="store_true", help="replace the run at --output")

    add = parser.add_argument_group("reading the structure").add_argument
    add("--data-units", metavar="UNITS", help="where a file needs them, as in Hartree,Bohr")
    add("--elements", help="for a file with type numbers, in their order, such as O,H")
    add("--format", help="where it is not recognized")
    return parser
