"""`mlpot.md`, `relax`, `predict` and `select`.

The commands take their help from these docstrings, so each function imports what needs torch when it runs.
"""

import math
import signal
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ase import Atoms

from mlpot.files import StrPath
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.md.settings import Settings
from mlpot.simulation.options import checked, given_to, python_errors
from mlpot.simulation.outputs import IncompleteError

if TYPE_CHECKING:
    from mlpot.core.store import Model
    from mlpot.data.sources import Source

Observer: TypeAlias = Callable[[Atoms], Any] | tuple[Callable[[Atoms], Any], int]


def _pass_on(number: signal.Signals | None, frames: list[Atoms]) -> None:
    """Now that the files are in order, let a signal do what it would have done."""
    if number is not None:
        signal.raise_signal(number)
        raise IncompleteError(f"stopped by {number.name}", frames)


@python_errors()
def predict(
    potential: "Model", frames: "Source", *, output: StrPath | None = None, **options: Any
) -> list[Atoms]:
    """Label frames with a potential's energy, forces and stress, as `mlpot predict` does.

    Args:
        potential: A `Potential`, a model's path, an ASE calculator, or a NumPy energy of a whole structure.
            Code may be given by its name, as in "file.py:energy".
        frames: An `Atoms` or any iterable of them; or files, DeePMD folders or glob patterns. The
            potential sees no old results: neither labels such as `info["REF_energy"]`, nor any other number
            in a file that is named like one.
        output: An .xyz or .traj file to write them to as well. A different earlier one is kept as a backup.
        **options: The following, which `md`, `relax` and `select` take too.

    Keyword Args:
        trust_code: Import the Python code that a model names.
        dtype: Of the arithmetic: float32 or float64. By default the potential's own.
        device: cpu or cuda. By default where the potential is, and cpu for a file.
        compile: At once, or never. By default, as soon as it pays.
        kind: What a function is of: a structure, which is the default, a pair or a site.
        cutoff: In Å, for a pair or site function, or a sum over pairs or sites. "auto" finds that of a sum.
        shift: Shift a pair energy to zero at the cutoff.
        units: Of a function's energy and length, such as kcal/mol and Angstrom.
        returns: What a function returns beside its energy: energy,forces or energy,gradient.
        param: Values for a function's arguments, by name.
        bind: What a function's arguments are given, by name, such as flat_positions for v.
        data_units: Where a file needs them, as in Hartree,Bohr.
        elements: For a file with type numbers, in their order, such as O,H.
        format: Of a file, where it is not recognized.

    Returns:
        A list, even for one `Atoms`, of copies whose old labels are replaced. With a calibrated model each
        has `arrays["uncertainties"]` in eV/Å, and the largest of them as `info["uncertainty"]`, and
        likewise `arrays["extrapolation_grades"]` and `info["extrapolation_grade"]`.

    Raises:
        MLPotError: If a frame fails, once all have been tried. If others did not, its `frames` has all of
            them, the failed ones with no labels and with the cause as `info["predict_error"]`.
    """
    from mlpot.simulation.frame_jobs import Labelling

    job = Labelling(Inputs(potential, frames, **checked(options, Inputs)), output)
    found: list[Atoms] = []
    job.run(found.append)
    if job.counts["failed"]:
        raise IncompleteError(job.problem(), found)
    return found


@python_errors()
def relax(
    potential: "Model",
    frames: "Source",
    *,
    fmax: float = 0.01,
    steps: int = 1000,
    cell: bool = False,
    pressure: float | None = None,
    plain_bfgs: bool = False,
    output: StrPath | None = None,
    **options: Any,
) -> list[Atoms]:
    """Relax every frame within its constraints, with batched force calls, as `mlpot relax` does.

    Args:
        potential: As for `predict`.
        frames: As for `predict`.
        fmax: Stop below this force, in eV/Å.
        steps: At most, for each frame.
        cell: Also relax the cell, where it is periodic.
        pressure: Relax the cell under this pressure, in GPa.
        plain_bfgs: Take ASE's steps for molecules too: about 3 times as many.
        output: An .xyz or .traj file to write them to as well, or for one frame any format that ASE writes.
        **options: As for `predict`.

    Returns:
        A list, even for one `Atoms`, of labelled copies. Their `info` has `relax_status`, `relax_steps` and
        `relax_max_force`. A status of "unconverged" also gives a warning.

    Raises:
        MLPotError: If a frame fails, once all have been tried. If others did not, its `frames` has all of
            them, the failed ones as they were given and with the cause as `info["relax_error"]`.
    """
    from mlpot.simulation.frame_jobs import Relaxing
    from mlpot.simulation.relaxation import Goal

    goal = {"fmax": fmax, "steps": steps, "cell": cell, "pressure": pressure, "plain_bfgs": plain_bfgs}
    inputs = Inputs(potential, frames, **checked(options, Inputs, Goal))
    job = Relaxing(inputs, output, Goal(**checked(goal, Goal)))
    found: list[Atoms] = []
    job.run(found.append)
    _pass_on(job.signal, found)
    if job.counts["failed"]:
        raise IncompleteError(job.problem(), found)
    if job.counts["unconverged"]:
        warnings.warn(job.problem().replace("--steps", "steps"), stacklevel=3)
    return found


@python_errors()
def select(
    potential: "Model | Sequence[Model]",
    frames: "Source",
    count: int = 20,
    *,
    max_uncertainty: float = math.inf,
    output: StrPath | None = None,
    **options: Any,
) -> list[Atoms]:
    """Pick the frames most worth labelling, as `mlpot select` does: uncertain ones, unlike each other.

    Args:
        potential: A calibrated model, or a list of several potentials as a committee.
        frames: As for `predict`. Files are read twice, and need not fit in memory.
        count: How many frames, at most.
        max_uncertainty: Pass over frames above this, in eV/Å, such as those of a run that blew up.
        output: An .xyz or .traj file to write them to as well.
        **options: As for `predict`.

    Returns:
        A list of unlabelled copies, best first, with uncertainties as `predict` gives them. Their `info` has
        `source_frame`, the index among `frames` or in the `source_file`. A warning names each frame that the
        potential cannot take, and one says if fewer than `count` are distinct.
    """
    from mlpot.simulation.frame_jobs import selecting

    inputs = Inputs(potential, frames, **checked(options, Inputs))
    limits = checked({"count": count, "max_uncertainty": max_uncertainty}, selecting)
    with selecting(inputs, output, **limits) as (picks, _):
        return [pick.atoms for pick in picks]


@python_errors()
def md(
    potential: "Model | Sequence[Model]",
    atoms: "Source",
    *,
    observers: Observer | Iterable[Observer] = (),
    output: StrPath | None = None,
    restart: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Atoms:
    """Run molecular dynamics, as `mlpot md` does.

    Args:
        potential: As for `predict`. A list of several is a committee, whose mean forces are used.
        atoms: The start, with its momenta and constraints. Of a file or a list, the last frame.
        observers: Functions to call at every step from 0 on, or pairs `(function, interval)` for every so
            many steps. Each gets its own copy of the frame, like the one that is returned, and may end the
            run there by returning True.
        output: The trajectory, .traj or .xyz. The log, plot, last frame and restart file take its name.
            Without it nothing is written.
        restart: Continue the run at the output, from the same start, or begin it if there is none.
        overwrite: Replace the run at the output.
        **options: Those of `predict`, and the following. At a restart, what is left out stays as it was.

    Keyword Args:
        ensemble: nve, nvt or npt. By default nvt, or npt if a pressure is given.
        steps: In all, from the start; 10000 by default.
        timestep: In fs; 1 by default, or 0.5 where there is hydrogen.
        temperature: In K, of the thermostat and of new velocities; 300 by default.
        final_temperature: In K. The thermostat's target goes linearly from the temperature at step 0 to this.
        ramp_steps: The step at which it gets there, and from which it holds. By default the last step that
            the run is first given, so more steps at a restart hold the final temperature.
        new_velocities: Draw them even if the structure has some.
        seed: For velocities and noise; 0 by default.
        thermostat: For nvt: langevin, the default, or bussi. npt has Nosé-Hoover chains.
        thermostat_time: In fs; 100 by default.
        pressure: In GPa, of which 1 bar is 0.0001; one atmosphere by default.
        barostat: isotropic, the default, keeps the cell's shape; full frees it; or the axes to move, as ab.
        barostat_time: In fs; 1000 by default.
        max_temperature: Give up above it, in K. By default ten times the start's or the highest target,
            and 5000 at least.
        max_uncertainty: Give up above it, in eV/Å, if the potential has one for each force; 5 by default.
        max_grade: Give up when an atom's extrapolation grade is above it. By default above 30, or when most
            atoms are above 8.
        save_uncertain: Add frames with an extrapolation grade above this to the output's uncertain file, as
            in md.uncertain.traj, without labels. True, or the flag alone, means a grade of 2.
        uncertain_every: Steps of which only the worst is saved as uncertain; 100 by default.
        trajectory_every: Steps between frames; 100 by default.
        log_every: Steps between the log's rows; 10 by default.
        checkpoint_seconds: Between restart files; 30 by default.

    Returns:
        The last frame, from which another run can go on. It has its momenta, energy, forces and any stress,
        uncertainties and extrapolation grades, and `step` and `time_fs` in its `info`.

    Raises:
        MLPotError: If a step goes wrong. Its `frames` then has the last good steps.
    """
    from mlpot.simulation.md.run import prepared_run

    options = checked(options, Inputs, Settings)
    inputs, given = Inputs(potential, atoms, **given_to(Inputs, options)), given_to(Settings, options)
    with prepared_run(inputs, given, output, restart, overwrite) as run:
        run.finish(observers)
    _pass_on(run.signal, run.monitor.recent_frames())
    return run.monitor.snapshot(run.step)
