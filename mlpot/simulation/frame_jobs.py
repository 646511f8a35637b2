"""Labelling, relaxing and selecting from a stream of frames, which need not fit in memory."""

import os
import signal
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from ase import Atoms
from tqdm import tqdm

from mlpot.data.structures import Frame
from mlpot.errors import InputError, MLPotError
from mlpot.files import StrPath, require_no_code, require_output
from mlpot.serving.batching import BatchPredictor, in_groups, labelled
from mlpot.signals import StopRequest
from mlpot.simulation.frame_writer import holds_labels, require_format_for, writing_frames
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.label_store import LabelStore
from mlpot.simulation.outputs import claimed, claimed_by_first_rank
from mlpot.simulation.relaxation import Goal, Relaxation, relax_together
from mlpot.uncertainty.selection import select_frames

# The optimizers of so many take 200 MB at most.
_ATOMS_AT_ONCE = 4000
# A file with more is read a second time.
_ATOMS_HELD = 20_000
_FRAMES_TO_NAME = 10

# A frame as it ended, its status, and what to say of it if that is not the best one.
Ending = tuple[Atoms, str, str]


class FrameJob(ABC):
    """Gives every frame, in order and however it has ended, to a file or a function or both.

    Attributes:
        counts: Of the frames that have ended in each status.
        store: Keeps an ASE calculator's results beside the output, until a run has had no problem.
    """

    _store_suffix: str

    def __init__(self, inputs: Inputs, output: StrPath | None, **wants: bool) -> None:
        self._inputs, self._output, self._wants = inputs, None if output is None else os.fspath(output), wants
        self.counts: Counter[str] = Counter()
        self.store: LabelStore | None = None
        self._first: defaultdict[str, list[str]] = defaultdict(list)

    @abstractmethod
    def problem(self) -> str:
        """One line, or none if all went well."""

    @abstractmethod
    def _frames(self) -> tuple[int | None, Iterable[Frame]]:
        """With their count, if that is known. Raises if the output's format cannot hold them."""

    @abstractmethod
    def _work(self, group: list[Atoms], predictor: BatchPredictor, bar: tqdm) -> Iterable[Ending]: ...

    def run(self, receive: Callable[[Atoms], None] = lambda atoms: None) -> None:
        """Raises if all frames fail."""
        output = self._output
        if output is not None:
            require_output(output, self._inputs.files())
        potential = self._inputs.only_potential()
        require_no_code(output)
        with nullcontext() if output is None else claimed_by_first_rank(output, self._inputs) as path:
            count, frames = self._frames()
            self.store = store = LabelStore(path + self._store_suffix) if path else None
            keeping = store.keeping if store else None
            predictor = BatchPredictor(potential, self._inputs.compile, keeping=keeping, **self._wants)
            # One after another, a calculator can also start each step from its last solution.
            most_atoms = 1 if predictor.is_slow else _ATOMS_AT_ONCE
            bar = tqdm(total=count, unit="frame", disable=None, leave=False, miniters=0)
            with self._listening(), bar, writing_frames(path) as write:
                for group in in_groups(frames, most_atoms, lambda frame: len(frame.atoms)):
                    endings = self._work([frame.atoms for frame in group], predictor, bar)
                    for frame, (atoms, status, note) in zip(group, endings, strict=True):
                        write(atoms)
                        receive(atoms)
                        self.counts[status] += 1
                        self._first[status] += [f"{frame.place}: {note}"] * (
                            self.counts[status] <= _FRAMES_TO_NAME
                        )
                if self.counts["failed"] == self.counts.total():
                    raise InputError(self.problem())
            # Kept any longer, it could outlive a change that it cannot see, as to a file of weights.
            if store and predictor.is_slow and not self.problem():
                store.path.unlink(missing_ok=True)

    def _listening(self) -> Any:
        return nullcontext()


class Labelling(FrameJob):
    """A frame that fails has the cause as `predict_error`, and no labels."""

    _store_suffix = ".labels"

    def __init__(self, inputs: Inputs, output: StrPath | None) -> None:
        super().__init__(inputs, output, wants_stress=True, wants_uncertainties=True)

    def problem(self) -> str:
        failed, total = self.counts["failed"], self.counts.total()
        # Where all fail, they mostly do for one reason.
        named = self._first["failed"][: 1 if failed == total else None]
        if not failed or total == 1:
            return "".join(named)
        first = ", first" if len(named) < failed else ":"
        return f"{failed:,} of {total:,} frames failed{first} {'; '.join(named)}"

    def _frames(self) -> tuple[None, Iterable[Frame]]:
        if self._output and not holds_labels(self._output):
            raise InputError(f"cannot write labels to {self._output}: use .xyz or .traj")
        return None, self._inputs.frames()

    def _work(self, group: list[Atoms], predictor: BatchPredictor, bar: tqdm) -> Iterator[Ending]:
        for atoms, found in zip(group, predictor(group), strict=True):
            bar.update()
            if isinstance(found, MLPotError):
                atoms.info["predict_error"] = str(found)
                yield atoms, "failed", str(found)
            else:
                yield labelled(atoms, found), "labelled", ""


class Relaxing(FrameJob):
    """After Ctrl-C or SIGTERM, the frames that remain are given as they are."""

    _store_suffix = ".steps"

    def __init__(self, inputs: Inputs, output: StrPath | None, goal: Goal) -> None:
        super().__init__(inputs, output, wants_stress=goal.moves_cell)
        self._goal, self._stop = goal, StopRequest()

    @property
    def signal(self) -> signal.Signals | None:
        """The one that cut it short."""
        return self._stop.signal if self.counts["interrupted"] else None

    def problem(self) -> str:
        total = self.counts.total()
        parts = [
            f"{self.counts[status]:,} of {total:,} {verb}, first " * (total > 1) + self._first[status][0]
            for status, verb in (("failed", "failed"), ("unconverged", "did not converge"))
            if self.counts[status]
        ]
        if self.counts["interrupted"]:
            parts.append("stopped early: relax the output to go on from there")
        return ". Also, ".join(parts)

    def _frames(self) -> tuple[int, Iterable[Frame]]:
        """Reads to the end first, so that a file that is cut off wastes no work."""
        held, count, atoms = [], 0, 0
        for frame in self._inputs.frames():
            count, atoms = count + 1, atoms + len(frame.atoms)
            if atoms <= _ATOMS_HELD:
                held.append(frame)
        if self._output and not holds_labels(self._output):
            if count > 1:
                raise InputError(f"cannot write {count:,} structures to {self._output}: use .xyz or .traj")
            require_format_for(self._output, frame.atoms)
        return count, held if len(held) == count else self._inputs.frames()

    def _listening(self) -> StopRequest:
        return self._stop

    def _work(self, group: list[Atoms], predictor: BatchPredictor, bar: tqdm) -> Iterator[Ending]:
        relaxations = [Relaxation(atoms, self._goal) for atoms in group]
        after_step = partial(_show, bar, self.counts.total() + len(group))
        # One force call may take minutes, so a signal does not wait for it.
        self._stop.attempt(partial(relax_together, relaxations, predictor, after_step))
        for each in relaxations:
            left = f"a force of {each.largest_force:.3g} eV/Å is left; allow more --steps"
            yield each.finish(), each.status, each.error or left


def _show(bar: tqdm, begun: int, moving: Sequence[Relaxation]) -> None:
    if not bar.disable:
        largest = max((each.largest_force for each in moving), default=0)
        bar.set_postfix_str(f"largest force {largest:.3g} eV/Å", refresh=False)
        bar.update(begun - len(moving) - bar.n)


@contextmanager
def selecting(
    inputs: Inputs, output: StrPath | None, count: int, max_uncertainty: float
) -> Iterator[tuple[list[Frame], int]]:
    """Gives what `select_frames` does, and writes it only afterwards, so that a full disk loses no choice."""
    if count < 1:
        raise InputError(f"--count must be at least 1, not {count}")
    if not max_uncertainty > 0:
        raise InputError(f"--max-uncertainty must be above zero, not {max_uncertainty}")
    if output is not None:
        require_output(output, inputs.files())
        if not holds_labels(output):
            raise InputError(f"cannot write several frames to {output}: use .xyz or .traj")
    with nullcontext() if output is None else claimed(output, (inputs, count, max_uncertainty)):
        picks, total = select_frames(inputs.calculator(), inputs.frames, count, max_uncertainty)
        yield picks, total
        with writing_frames(output) as write:
            for pick in picks:
                write(pick.atoms)
