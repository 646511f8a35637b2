"""One run, from its first step or its checkpoint to its end."""

import math
import os
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.core.placement import dtype_name
from mlpot.errors import InputError, MLPotError
from mlpot.files import StrPath, write_atomically
from mlpot.networks.base import training_range
from mlpot.serving.batching import as_error
from mlpot.signals import StopRequest
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.md import ensembles, report
from mlpot.simulation.md.checkpoint import Checkpoint, fingerprint, stored_run, write_checkpoint
from mlpot.simulation.md.monitor import Monitor, TooUncertain
from mlpot.simulation.md.records import Mark, Records, RunFiles, checked_mark, write_frames
from mlpot.simulation.md.settings import Settings, continued_settings, new_settings
from mlpot.simulation.md.speed import Stopwatch
from mlpot.simulation.md.start import has_velocities, moving_copy, set_in_motion
from mlpot.simulation.md.surroundings import SurroundingsWatch
from mlpot.simulation.md.uncertain import UncertainFrames
from mlpot.simulation.outputs import IncompleteError

_Observers = Sequence[tuple[Callable[[Atoms], Any], int]]

_PROGRESS_SECONDS = 0.5
# Between a checkpoint's forces and the restart's. It leaves room for a self-consistent loop's tolerance.
_SAME_FORCES = {"float64": 1e-5, "float32": 2e-3}
_NO_PRESSURE = (
    "the model was trained with no stress labels and at no more than one volume, so its pressure may be "
    "off by many GPa, and this run's density with it"
)


@contextmanager
def prepared_run(
    inputs: Inputs,
    given: dict[str, Any],
    output: StrPath | None,
    restart: bool,
    overwrite: bool,
    began: float | None = None,
) -> Iterator["Run"]:
    """A run that has the files at `output` to itself. The arguments are as for `Run` and `mlpot.md`."""
    if restart and (overwrite or output is None):
        raise InputError("--restart needs an --output, and excludes --overwrite")
    files = None if output is None else RunFiles(os.fspath(output))
    with files.claimed(inputs.files(), (inputs, given)) if files else nullcontext():
        checkpoint = stored_run(files, restart=restart, overwrite=overwrite) if files else None
        yield Run(inputs, given, files, checkpoint, began)


class Run:
    """Making one checks all that can be checked, and writes nothing.

    Args:
        given: The settings that the user has chosen.
        files: None, to write none.
        checkpoint: To go on from; or None, to replace any earlier run.
        began: When the start-up did, by `time.monotonic()`, if that was earlier.

    Attributes:
        signal: The one that has cut it short.
        log: The columns of its file, once it has finished.
    """

    def __init__(
        self,
        inputs: Inputs,
        given: dict[str, Any],
        files: RunFiles | None,
        checkpoint: Checkpoint | None = None,
        began: float | None = None,
    ) -> None:
        structure = deque(inputs.frames(), maxlen=1)[0].atoms
        self._calculator = calculator = inputs.calculator()
        terms = [term for member in calculator.evaluator.members for term in member.terms]
        ranges = [*dict.fromkeys(filter(None, map(training_range, calculator.evaluator.members)))]
        self._identity, self._dtypes = inputs.identity(), [dtype_name(term.dtype) for term in terms]
        self.stopwatch = Stopwatch(calculator.evaluator, began)
        self.files, self._is_new = files, checkpoint is None
        self.signal: signal.Signals | None = None
        self.log: report.Log = {}
        self.atoms = atoms = moving_copy(structure)
        self._saved = None if checkpoint is None else checkpoint.step
        self._fingerprint = fingerprint(structure)
        if files is None or checkpoint is None:
            self.settings: Settings = new_settings(given, atoms.get_masses().min())
            keeps_velocities = has_velocities(structure) and not self.settings.new_velocities
            if keeps_velocities and self.settings.ensemble == "nve" and "temperature" in given:
                message = "the start's velocities are kept, so --temperature needs --new-velocities to matter"
                warnings.warn(message, stacklevel=2)
        else:
            self._require_same_inputs(checkpoint, files)
            self.settings = continued_settings(checkpoint.settings, given)
        if self.settings.save_uncertain is not None and files is None:
            raise InputError("--save-uncertain needs an --output to write the frames beside")
        # With the structure in the seed, a run from another's last frame does not repeat its noise.
        self._random = np.random.default_rng([self.settings.seed, int(self._fingerprint, 16)])
        atoms.calc = calculator
        self.stopwatch.lap(0)
        atoms.get_forces()
        self.stopwatch.lap(0)
        if self.settings.ensemble == "npt":
            ensembles.require_barostat(atoms, self.settings)
        set_in_motion(atoms, self.settings, self._random)
        self._integrator = ensembles.integrator_for(atoms, self.settings, self._random)
        self.monitor = Monitor(self._integrator, self.settings)
        self.stopwatch.lap(0)
        cutoff = max(term.cutoff or math.inf for term in terms)
        self._watch = SurroundingsWatch(atoms, cutoff, ranges, self.settings.ensemble == "npt")
        self.stopwatch.lap(0)
        self.step, self._marks = 0, {"log": Mark(), "trajectory": Mark()}
        self._uncertain: UncertainFrames | None = None
        self._begins_saving = False
        if (limit := self.settings.save_uncertain) is not None:
            self._uncertain = UncertainFrames(self.monitor, limit, self.settings.uncertain_every)
            self._marks["uncertain"] = Mark()
        if files is not None and checkpoint is not None:
            self._resume(checkpoint, files)
        try:
            self.monitor.check(self.step)
        except MLPotError as error:
            raise InputError(f"at step {self.step}, before any new one: {error}") from error
        self.stopwatch.lap(0)
        lacks_pressure = not all(known.fixes_pressure for known in ranges)
        self._doubts = [_NO_PRESSURE] * (self.settings.ensemble == "npt" and lacks_pressure)

    def _require_same_inputs(self, checkpoint: Checkpoint, files: RunFiles) -> None:
        # A potential in memory has no identity, and is known by its forces alone.
        identities = checkpoint.potential, self._identity
        differences = {
            "another model, function or wrapping option": all(identities) and identities[0] != identities[1],
            f"--dtype {'+'.join(sorted(set(checkpoint.dtypes)))}": checkpoint.dtypes != self._dtypes,
            "another structure": checkpoint.structure != self._fingerprint,
            f"a {checkpoint.trajectory_suffix} trajectory": checkpoint.trajectory_suffix
            != files.trajectory.suffix,
        }
        for difference in (name for name, differs in differences.items() if differs):
            raise InputError(
                f"the run in {files.restart} began with {difference}. Give the same again, or start a "
                "new run from its last frame with another --output."
            )

    def _resume(self, checkpoint: Checkpoint, files: RunFiles) -> None:
        if self.settings.steps < checkpoint.step:
            raise InputError(
                f"--steps counts from the start, and the run is at step {checkpoint.step} already"
            )
        if self.settings.final_temperature is not None:
            ensembles.set_target(self._integrator, self.settings.target_temperature(checkpoint.step))
        ensembles.restore(self._integrator, checkpoint.state)
        self._random.bit_generator.state = checkpoint.random
        tolerance = max(_SAME_FORCES[dtype] for dtype in checkpoint.dtypes)
        energy, forces = self._results()
        force_change, energy_change = abs(forces - checkpoint.forces).max(), abs(energy - checkpoint.energy)
        if force_change > tolerance * (0.1 + abs(forces).max()) or energy_change > tolerance * len(forces):
            raise InputError(
                f"the potential has changed since {files.restart} was written: its energy there by "
                f"{energy_change:.3g} eV, and its forces by up to {force_change:.3g} eV/Å"
            )
        self.step, self._watch.found = checkpoint.step, dict(checkpoint.departures)
        marks = self._marks | checkpoint.marks
        self._marks = {name: checked_mark(getattr(files, name), marks[name]) for name in self._marks}
        if self._uncertain:
            self._uncertain.restore(checkpoint.state)
            self._begins_saving = "uncertain" not in checkpoint.marks

    def _results(self) -> tuple[float, np.ndarray]:
        return self._calculator.get_property("energy", self.atoms), self._calculator.get_forces(self.atoms)

    def _save(self, files: RunFiles, marks: dict[str, Mark]) -> None:
        energy, forces = self._results()
        checkpoint = Checkpoint(
            step=self.step,
            settings=self.settings,
            potential=self._identity,
            dtypes=self._dtypes,
            structure=self._fingerprint,
            trajectory_suffix=files.trajectory.suffix,
            marks=marks,
            random=dict(self._random.bit_generator.state),
            state=ensembles.state_of(self._integrator) | (self._uncertain.state() if self._uncertain else {}),
            energy=energy,
            forces=forces,
            departures=self._watch.found,
        )
        write_checkpoint(files.restart, checkpoint)
        self._saved = self.step

    @property
    def departures(self) -> dict[str, str]:
        """How it has left its "start" and its "training data", if it has."""
        return self._watch.found

    def doubts(self) -> list[str]:
        """The warnings about its physics, also those from before a restart."""
        return [*self._doubts, *self._watch.found.values()]

    def finish(self, observers: Any = (), *, logs_progress: bool = False) -> None:
        """Step until the end, a signal, or one of the `observers` of `mlpot.md`. Raises on a failure."""
        files, attached = self.files, _with_intervals(observers)
        for doubt in self._doubts:
            warnings.warn(doubt, stacklevel=2)
        try:
            with StopRequest() as stop:
                with (
                    closing(self._opened(files)) if files else nullcontext() as records,
                    closing(report.Progress(self.step, self.settings, logs_progress)) as progress,
                    # A run that blows up is told by its checks, with the cause.
                    np.errstate(over="ignore", invalid="ignore", divide="ignore"),
                ):
                    error = self._advance(records, progress, stop, attached)
                    if records and self._uncertain:
                        if isinstance(error, TooUncertain):
                            self._uncertain.hold(self.step + 1)
                        # Past the last mark, so that a restart takes this frame back and ends its stretch.
                        records.add_uncertain(self._uncertain.release())
                frames = self.monitor.recent_frames() if error else [self.monitor.frame(self.step)]
                if files:
                    write_frames(files.last, frames)
                    if isinstance(error, TooUncertain) and not self._uncertain:
                        write_frames(files.uncertain, [self.monitor.frame(self.step + 1)], keep_earlier=True)
                    self.log = report.read_log(files.log)
                    report.write_plot(self.log, self.settings, len(self.atoms), files.plot)
        except OSError as failure:
            if self._saved is None:
                raise
            raise MLPotError(f"{failure}. --restart goes on from step {self._saved:,}") from failure
        self.signal = stop.signal if self.step < self.settings.steps else None
        # Ctrl-C also reaches a compiler or a wrapped program, whose failure is then no news.
        if error and not self.signal:
            raise IncompleteError(self._failure(error, frames[0].info["step"]), frames) from error

    def _opened(self, files: RunFiles) -> Records:
        columns = list(self.monitor.row(self.step))
        if self._begins_saving and files.uncertain.exists():
            # The frame at which the run gave up earlier, which no mark covers, becomes a backup.
            write_atomically(files.uncertain, b"", keep_earlier=True)
        # Before any other file is touched, so that a kill at any later moment leaves a run to continue.
        self._save(files, self._marks)
        for path in (files.plot, files.last, files.uncertain) if self._is_new else ():
            path.unlink(missing_ok=True)
        return Records(files, self._marks, columns)

    def _advance(
        self, records: Records | None, progress: report.Progress, stop: StopRequest, observers: _Observers
    ) -> Exception | None:
        """Gives what went wrong in the step after `self.step`, if anything did."""
        settings, monitor, ramp_steps = self.settings, self.monitor, self.settings.ramp_steps or 0
        next_checkpoint, next_progress = time.monotonic() + settings.checkpoint_seconds, 0.0
        self._watch.look(self.step, time.monotonic(), monitor.grades, thoroughly=True)
        now = self.stopwatch.lap(0)
        while True:
            is_last = self.step == settings.steps or stop.signal is not None
            for observer, interval in observers:
                if self.step % interval == 0:
                    # Not any true value, since a function that writes may return a count.
                    answer = observer(monitor.snapshot(self.step))
                    is_last |= answer is True or answer is np.True_
            if records:
                if is_last or now >= next_checkpoint:
                    self._save(records.files, records.marks())
                    next_checkpoint = time.monotonic() + settings.checkpoint_seconds
                if self.step % settings.log_every == 0:
                    records.add_row(monitor.row(self.step))
                if self.step % settings.trajectory_every == 0:
                    records.add_frame(monitor.frame(self.step))
                if self._uncertain:
                    records.add_uncertain(self._uncertain.look(self.step))
            if is_last or now >= next_progress:
                if records:
                    records.flush()
                progress.show(self.step, monitor.temperature)
                next_progress = now + _PROGRESS_SECONDS
            if is_last:
                return None
            if self.step < ramp_steps:
                ensembles.set_target(self._integrator, settings.target_temperature(self.step + 1))
            try:
                self._integrator.step()
                monitor.check(self.step + 1)
            except Exception as error:
                # The user's code may raise anything, and so may ASE's on a structure that has blown up.
                return error
            self.step += 1
            now = self.stopwatch.lap(1)
            self._watch.look(self.step, now, monitor.grades, thoroughly=self.step == settings.steps)

    def _failure(self, error: Exception, first_kept: int) -> str:
        cause = str(as_error(error))
        if not isinstance(error, TooUncertain) and (runaway := self.monitor.runaway_cell()):
            cause = f"{runaway}. Then: {cause}"
        message = f"stopped at step {self.step + 1}: {cause.rstrip('.')}"
        if self.files:
            message += f". {self.files.last} has the good steps {first_kept} to {self.step}"
            message += f", and {self.files.uncertain} this one" * isinstance(error, TooUncertain)
        return message


def _with_intervals(observers: Any) -> _Observers:
    """From one observer or several."""
    entries = [observers] if callable(observers) else list(observers or ())
    if len(entries) == 2 and isinstance(entries[1], int | np.integer):
        entries = [entries]
    pairs: list[Any] = [each if isinstance(each, tuple | list) else (each, 1) for each in entries]
    for pair in pairs:
        if not (
            len(pair) == 2 and callable(pair[0]) and isinstance(pair[1], int | np.integer) and pair[1] > 0
        ):
            raise InputError(
                f"an observer is a function, or one with a count of steps above zero, not {pair}"
            )
    return pairs
