"""One run, from its first step or its checkpoint to its end."""

import math
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.core.placement import dtype_name
from mlpot.core.potential import Potential
from mlpot.errors import InputError, MLPotError
from mlpot.networks.base import TrainingRange, training_range
from mlpot.simulation.md import ensembles, report
from mlpot.simulation.md.checkpoint import Checkpoint, fingerprint, write_checkpoint
from mlpot.simulation.md.observer import Observer, TooUncertain
from mlpot.simulation.md.records import Mark, Records, RunFiles, checked_mark, write_frames
from mlpot.simulation.md.settings import Settings, continued_settings, new_settings
from mlpot.simulation.md.signals import StopRequest
from mlpot.simulation.md.speed import Stopwatch
from mlpot.simulation.md.start import has_velocities, moving_copy, set_in_motion
from mlpot.simulation.md.surroundings import SurroundingsWatch

_PROGRESS_SECONDS = 0.5
# Between a checkpoint's forces and the restart's. It leaves room for a self-consistent loop's tolerance.
_SAME_FORCES = {"float64": 1e-5, "float32": 2e-3}
_NO_PRESSURE = (
    "the model was trained with no stress labels and at no more than one volume, so its pressure may be "
    "off by many GPa, and this run's density with it"
)


@dataclass(frozen=True)
class Source:
    """A calculator, what a restart knows it by, and what its models were trained on."""

    calculator: Any
    identity: Any
    dtypes: list[str]
    cutoff: float = math.inf  # Å, the largest of any term
    ranges: Sequence[TrainingRange] = ()

    @classmethod
    def of(cls, potentials: Sequence[Potential], calculator: Any, identity: Any) -> "Source":
        terms = [term for potential in potentials for term in potential.terms]
        ranges = [*dict.fromkeys(filter(None, map(training_range, potentials)))]
        cutoff = max(term.cutoff or math.inf for term in terms)
        return cls(calculator, identity, [dtype_name(term.dtype) for term in terms], cutoff, ranges)


class Run:
    """Making one checks all that can be checked, and writes nothing.

    Args:
        given: The settings that the user has typed.
        checkpoint: To go on from; or None, to replace any earlier run.
        began: When the start-up did, by `time.monotonic()`, if that was earlier.
    """

    def __init__(
        self,
        source: Source,
        structure: Atoms,
        given: dict[str, Any],
        files: RunFiles,
        checkpoint: Checkpoint | None,
        began: float | None = None,
    ) -> None:
        self._stopwatch = Stopwatch(source.calculator, began)
        self._source, self._files, self._is_new = source, files, checkpoint is None
        self.atoms = atoms = moving_copy(structure)
        self._saved = None if checkpoint is None else checkpoint.step
        self._fingerprint = fingerprint(structure)
        if checkpoint is None:
            self.settings: Settings = new_settings(given, atoms.get_masses().min())
            keeps_velocities = has_velocities(structure) and not self.settings.new_velocities
            if keeps_velocities and self.settings.ensemble == "nve" and "temperature" in given:
                message = "the file's velocities are kept, so --temperature needs --new-velocities to matter"
                warnings.warn(message, stacklevel=2)
        else:
            self._require_same_inputs(checkpoint)
            self.settings = continued_settings(checkpoint.settings, given)
        # With the structure in the seed, a run from another's last frame does not repeat its noise.
        self._random = np.random.default_rng([self.settings.seed, int(self._fingerprint, 16)])
        atoms.calc = source.calculator
        self._stopwatch.lap(0)
        atoms.get_forces()
        self._stopwatch.lap(0)
        if self.settings.ensemble == "npt":
            ensembles.require_barostat(atoms, self.settings)
        set_in_motion(atoms, self.settings, self._random)
        self._integrator = ensembles.integrator_for(atoms, self.settings, self._random)
        self._observer = Observer(self._integrator, self.settings)
        self._stopwatch.lap(0)
        self._watch = SurroundingsWatch(atoms, source.cutoff, source.ranges, self.settings.ensemble == "npt")
        self._stopwatch.lap(0)
        self.step, self._marks = 0, {"log": Mark(), "trajectory": Mark()}
        if checkpoint is not None:
            self._resume(checkpoint)
        try:
            self._observer.check(self.step)
        except MLPotError as error:
            raise InputError(f"at step {self.step}, before any new one: {error}") from error
        self._stopwatch.lap(0)
        lacks_pressure = not all(known.fixes_pressure for known in source.ranges)
        self._doubts = [_NO_PRESSURE] * (self.settings.ensemble == "npt" and lacks_pressure)

    def _require_same_inputs(self, checkpoint: Checkpoint) -> None:
        differences = {
            "another model, function or wrapping option": checkpoint.potential != self._source.identity,
            f"--dtype {'+'.join(sorted(set(checkpoint.dtypes)))}": checkpoint.dtypes != self._source.dtypes,
            "another structure": checkpoint.structure != self._fingerprint,
            f"a {checkpoint.trajectory_suffix} trajectory": (
                checkpoint.trajectory_suffix != self._files.trajectory.suffix
            ),
        }
        for difference in (name for name, differs in differences.items() if differs):
            raise InputError(
                f"the run in {self._files.restart} began with {difference}. Give the same again, or start a "
                "new run from its last frame with another --output."
            )

    def _resume(self, checkpoint: Checkpoint) -> None:
        if self.settings.steps < checkpoint.step:
            raise InputError(
                f"--steps counts from the start, and the run is at step {checkpoint.step} already"
            )
        ensembles.restore(self._integrator, checkpoint.state)
        self._random.bit_generator.state = checkpoint.random
        tolerance = max(_SAME_FORCES[dtype] for dtype in checkpoint.dtypes)
        energy, forces = self._results()
        force_change, energy_change = abs(forces - checkpoint.forces).max(), abs(energy - checkpoint.energy)
        if force_change > tolerance * (0.1 + abs(forces).max()) or energy_change > tolerance * len(forces):
            raise InputError(
                f"the potential has changed since {self._files.restart} was written: its energy there by "
                f"{energy_change:.3g} eV, and its forces by up to {force_change:.3g} eV/Å"
            )
        self.step, self._watch.found = checkpoint.step, dict(checkpoint.departures)
        self._marks = {
            name: checked_mark(getattr(self._files, name), checkpoint.marks[name]) for name in self._marks
        }

    def _results(self) -> tuple[float, np.ndarray]:
        calculator = self._source.calculator
        return calculator.get_property("energy", self.atoms), calculator.get_forces(self.atoms)

    def _save(self, marks: dict[str, Mark]) -> None:
        energy, forces = self._results()
        checkpoint = Checkpoint(
            step=self.step,
            settings=self.settings,
            potential=self._source.identity,
            dtypes=self._source.dtypes,
            structure=self._fingerprint,
            trajectory_suffix=self._files.trajectory.suffix,
            marks=marks,
            random=dict(self._random.bit_generator.state),
            state=ensembles.state_of(self._integrator),
            energy=energy,
            forces=forces,
            departures=self._watch.found,
        )
        write_checkpoint(self._files.restart, checkpoint)
        self._saved = self.step

    def finish(self) -> signal.Signals | None:
        """Step to the end and report. Gives the signal that cut it short, if one did. Raises on a failure."""
        files, first = self._files, self.step
        print(report.heading(self.atoms, self.settings, first), flush=True)
        for doubt in self._doubts:
            warnings.warn(doubt, stacklevel=2)
        try:
            with StopRequest() as stop:
                error = self._record(stop)
                frames = self._observer.recent_frames() if error else [self._observer.frame(self.step)]
                write_frames(files.last, frames)
                if isinstance(error, TooUncertain):
                    write_frames(files.uncertain, [self._observer.frame(self.step + 1)], keep_earlier=True)
                log = report.read_log(files.log)
                report.write_plot(log, self.settings, len(self.atoms), files.plot)
        except OSError as failure:
            if self._saved is None:
                raise
            raise MLPotError(f"{failure}. --restart goes on from step {self._saved:,}") from failure
        doubts = [f"Warning: {doubt}" for doubt in (*self._doubts, *self._watch.found.values())]
        # Ctrl-C also reaches a compiler or a wrapped program, whose failure is then no news.
        is_stopped = stop.signal and self.step < self.settings.steps
        if (is_stopped or error) and doubts:
            print("\n".join(doubts), flush=True)
        if stop.signal and is_stopped:
            cause = "Ctrl-C" if stop.signal == signal.SIGINT else stop.signal.name
            print(f"Stopped by {cause} at step {self.step}. Add --restart to continue.", file=sys.stderr)
            return stop.signal
        if error:
            raise MLPotError(self._failure(error, frames[0].info["step"])) from error
        print(f"Made {self.step - first:,} steps" if self.step > first else "No steps were left")
        for line in (*report.summary(log, self.settings, len(self.atoms)), *doubts):
            print(line)
        print(f"Wrote {files.trajectory}, {files.last}, {files.log}, {files.plot} and {files.restart}")
        if self.step > first:
            print(self._stopwatch.line(self.settings.timestep))
        return None

    def _record(self, stop: StopRequest) -> Exception | None:
        files, columns = self._files, list(self._observer.row(self.step))
        # Before any other file is touched, so that a kill at any later moment leaves a run to continue.
        self._save(self._marks)
        for path in (files.plot, files.last, files.uncertain) if self._is_new else ():
            path.unlink(missing_ok=True)
        with (
            closing(Records(files, self._marks, columns)) as records,
            closing(report.Progress(self.step, self.settings)) as progress,
            # A run that blows up is told by its checks, with the cause.
            np.errstate(over="ignore", invalid="ignore", divide="ignore"),
        ):
            return self._advance(records, progress, stop)

    def _advance(self, records: Records, progress: report.Progress, stop: StopRequest) -> Exception | None:
        """Gives what went wrong in the step after `self.step`, if anything did."""
        settings, observer = self.settings, self._observer
        next_checkpoint, next_progress = time.monotonic() + settings.checkpoint_seconds, 0.0
        self._watch.look(self.step, time.monotonic(), thoroughly=True)
        now = self._stopwatch.lap(0)
        while True:
            is_last = self.step == settings.steps or stop.signal is not None
            if is_last or now >= next_checkpoint:
                self._save(records.marks())
                next_checkpoint = time.monotonic() + settings.checkpoint_seconds
            if self.step % settings.log_every == 0:
                records.add_row(observer.row(self.step).values())
            if self.step % settings.trajectory_every == 0:
                records.add_frame(observer.frame(self.step))
            if is_last or now >= next_progress:
                records.flush()
                progress.show(self.step, observer.temperature)
                next_progress = now + _PROGRESS_SECONDS
            if is_last:
                return None
            try:
                self._integrator.step()
                observer.check(self.step + 1)
            except Exception as error:
                # The user's code may raise anything, and so may ASE's on a structure that has blown up.
                return error
            self.step += 1
            now = self._stopwatch.lap(1)
            self._watch.look(self.step, now, thoroughly=self.step == settings.steps)

    def _failure(self, error: Exception, first_kept: int) -> str:
        cause = str(error) if isinstance(error, MLPotError) else f"{type(error).__name__}: {error}"
        if not isinstance(error, TooUncertain) and (runaway := self._observer.runaway_cell()):
            cause = f"{runaway}. Then: {cause}"
        kept = f"{self._files.last} has the good steps {first_kept} to {self.step}"
        if isinstance(error, TooUncertain):
            kept += f", and {self._files.uncertain} this one"
        return f"stopped at step {self.step + 1}: {' '.join(cause.split()).rstrip('.')}. {kept}"
