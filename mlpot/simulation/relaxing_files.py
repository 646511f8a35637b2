"""Relaxing a stream of frames into a file that has every one of them, in order, however the run ends."""

import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tqdm import tqdm

from mlpot.compiler.policy import CompileMode
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.serving.batching import BatchPredictor, in_groups
from mlpot.simulation.frame_writer import holds_labels, require_format_for, writing_frames
from mlpot.simulation.label_store import LabelStore
from mlpot.simulation.relaxation import ATOMS_IN_LOCKSTEP, Goal, Relaxation, relax_together
from mlpot.simulation.unlabelled import Frame

_STATUSES = ("converged", "unconverged", "failed", "interrupted")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Outcome:
    """How many frames ended in each way, and the first that did."""

    def __init__(self, store: LabelStore) -> None:
        self.store = store
        self.counts: Counter[str] = Counter()
        self.signal = 0  # the one that stopped the run
        self._first: dict[str, str] = {}

    def add(self, relaxation: Relaxation, place: str) -> None:
        self.counts[relaxation.status] += 1
        if relaxation.status not in self._first:
            left = f"a force of {relaxation.largest_force:.3g} eV/Å is left; allow more --steps"
            self._first[relaxation.status] = f"{place}: {relaxation.error or left}"

    def summary(self) -> str:
        return ", ".join(f"{self.counts[status]:,} {status}" for status in _STATUSES if self.counts[status])

    def problem(self) -> str:
        """One line, or none if all converged."""
        total = self.counts.total()
        parts = [
            self._first[status]
            if total == 1
            else f"{self.counts[status]:,} of {total:,} {verb}, first {self._first[status]}"
            for status, verb in (("failed", "failed"), ("unconverged", "did not converge"))
            if self.counts[status]
        ]
        if self.counts["interrupted"]:
            parts.append("stopped early: relax the output to go on from there")
        return ". Also, ".join(parts)


def relax_to_file(
    frames: Iterable[Frame],
    count: int,
    potential: Potential,
    goal: Goal,
    path: str,
    compile: CompileMode = "auto",
) -> Outcome:
    """After Ctrl-C or SIGTERM, the frames that remain are written as they are. If all fail, it raises.

    An ASE calculator's results are kept until all frames have converged, and a later run retraces its steps
    from them.
    """
    if not holds_labels(path):
        if count > 1:
            raise InputError(f"cannot write {count:,} structures to {path}: use .xyz or .traj")
        frames = list(frames)
        require_format_for(path, frames[0].atoms)
    outcome, stop = Outcome(LabelStore(f"{path}.steps")), _Stop()
    predictor = BatchPredictor(
        potential, compile, wants_stress=goal.pressure is not None, keeping=outcome.store.keeping
    )
    # One after another, a calculator can also start each step from its last solution.
    most_atoms = 1 if predictor.is_slow else ATOMS_IN_LOCKSTEP
    bar = tqdm(total=count, unit="frame", disable=None, leave=False, miniters=0)
    with stop.listening(), bar, writing_frames(path) as write:
        for group in in_groups(frames, most_atoms, lambda frame: len(frame.atoms)):
            relaxations = [Relaxation(frame.atoms, goal) for frame in group]
            after_step = partial(_show, bar, outcome.counts.total() + len(group))
            stop.attempt(partial(relax_together, relaxations, predictor, after_step))
            for relaxation, frame in zip(relaxations, group, strict=True):
                write(relaxation.finish())
                outcome.add(relaxation, frame.place)
        if outcome.counts["failed"] == outcome.counts.total():
            raise InputError(outcome.problem())
    outcome.signal = stop.signal if outcome.counts["interrupted"] else 0
    if predictor.is_slow and not outcome.problem():
        outcome.store.path.unlink(missing_ok=True)
    return outcome


def _show(bar: tqdm, begun: int, moving: Sequence[Relaxation]) -> None:
    if not bar.disable:
        largest = max((each.largest_force for each in moving), default=0)
        bar.set_postfix_str(f"largest force {largest:.3g} eV/Å", refresh=False)
        bar.update(begun - len(moving) - bar.n)


class _Stop:
    """A signal cuts the work short at once, since one force call may take minutes, but never the writing."""

    def __init__(self) -> None:
        self.signal, self._working = 0, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Python lets only the main thread have handlers.
        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        self.signal = number
        if self._working:
            self._working = False
            raise KeyboardInterrupt

    def attempt(self, work: Callable[[], None]) -> None:
        with suppress(KeyboardInterrupt):
            try:
                self._working = True
                if not self.signal:
                    work()
            finally:
                self._working = False
