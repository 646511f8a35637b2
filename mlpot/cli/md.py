"""`mlpot md`"""

import argparse
import signal
import sys
import time
from functools import partial

from mlpot.cli import SIGNALLED
from mlpot.cli.options import add_input_arguments, add_option, inputs_of
from mlpot.simulation.md.settings import DEFAULT_SAVED_GRADE, Settings
from mlpot.simulation.options import given_to
from mlpot.simulation.workflows import md

# Each setting with the word that stands for its value.
_GROUPS: dict[str, dict[str, str | None]] = {
    "the run": {"ensemble": None, "steps": "N", "timestep": "fs", "new_velocities": None, "seed": "N"},
    "temperature": {
        "temperature": "K",
        "final_temperature": "K",
        "ramp_steps": "N",
        "thermostat": None,
        "thermostat_time": "fs",
    },
    "pressure": {"pressure": "GPa", "barostat": "WHAT", "barostat_time": "fs"},
    "when to give up; inf for never": {
        "max_temperature": "K",
        "max_uncertainty": "eV/Å",
        "max_grade": "GRADE",
    },
    "frames to label": {"save_uncertain": "GRADE", "uncertain_every": "STEPS"},
    "output": {"trajectory_every": "STEPS", "log_every": "STEPS", "checkpoint_seconds": "s"},
}
_CHANGES = {"save_uncertain": {"type": float, "nargs": "?", "const": DEFAULT_SAVED_GRADE}}


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mlpot md",
        usage="%(prog)s [options] potential [potential ...] structure",
        description="Molecular dynamics. Exits with 1 if the run goes wrong, and with 130 or 143 if Ctrl-C "
        "or SIGTERM stops it.",
    )
    start = "its last frame, with velocities and constraints"
    add_input_arguments(parser, committee=True, nargs=1, metavar="structure", help=start)
    for title, metavars in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, metavar in metavars.items():
            # With no default, since a restart must tell what has been typed.
            add_option(group, md, Settings, name, metavar, default=None, **_CHANGES.get(name, {}))
    files = "the trajectory, .traj or .xyz; the other files take its name. md.traj by default"
    group.add_argument("--output", default="md.traj", metavar="FILE", help=files)
    add = partial(add_option, group.add_mutually_exclusive_group(), md, md)
    add("restart")
    add("overwrite")
    try:
        stopped_by = _simulate(parser.parse_args(arguments))
    except KeyboardInterrupt:
        print("mlpot md: interrupted; --restart goes on from the last checkpoint", file=sys.stderr)
        stopped_by = signal.SIGINT
    return SIGNALLED + stopped_by if stopped_by else 0


def _simulate(options: argparse.Namespace) -> signal.Signals | None:
    began = time.monotonic()
    from mlpot.simulation.md import report
    from mlpot.simulation.md.run import prepared_run

    given, mode = given_to(Settings, vars(options)), (options.restart, options.overwrite)
    with prepared_run(inputs_of(options), given, options.output, *mode, began) as run:
        first, files, lines = run.step, run.files, []
        assert files is not None
        print(report.heading(run.atoms, run.settings, first), flush=True)
        try:
            run.finish(logs_progress=True)
            if not run.signal:
                lines = [f"Made {run.step - first:,} steps" if run.step > first else "No steps were left"]
                lines += report.summary(run.log, run.settings, len(run.atoms))
        finally:
            for line in (*lines, *(f"Warning: {doubt}" for doubt in run.doubts())):
                print(line, flush=True)
    if run.signal:
        cause = "Ctrl-C" if run.signal == signal.SIGINT else run.signal.name
        print(f"Stopped by {cause} at step {run.step}. Add --restart to continue.", file=sys.stderr)
        return run.signal
    print(f"Wrote {files.trajectory}, {files.last}, {files.log}, {files.plot} and {files.restart}")
    if run.settings.save_uncertain is not None:
        none = f"No frame with a grade above {run.settings.save_uncertain:g} was saved"
        print(f"The frames to label are in {files.uncertain}" if files.uncertain.exists() else none)
    if run.step > first:
        print(run.stopwatch.line(run.settings.timestep))
    return None
