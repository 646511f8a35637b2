"""The rounds of labelling, training and exploring, within a budget of labels and of time."""

import logging
import math
import time
import warnings
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from ase import Atoms
from tqdm import tqdm

from mlpot.data.options import ReadOptions
from mlpot.errors import InputError
from mlpot.learning.by_hand import found_labels
from mlpot.learning.exploring import STARTS_PER_ROUND, Explorer, conditions_of
from mlpot.learning.progress import line_of, write_plot
from mlpot.learning.record import Reason, Record, Round
from mlpot.learning.seeds import Start, evenly_mixed, first_structures
from mlpot.learning.settings import Settings
from mlpot.learning.student import Student, held_out
from mlpot.learning.teacher import Teacher
from mlpot.uncertainty.evaluation import Errors

_logger = logging.getLogger("mlpot.learning")

# Of the labels, at most: the first structures, or those beside the user's data or model; and those held out.
_SEED_SHARE, _SEED_SHARE_BESIDE, _HELD_OUT_SHARE = 0.35, 0.2, 0.12
# So many rounds of exploring share the other labels, with at least and at most so many each.
_ROUNDS, _FEWEST, _MOST = 6, 8, 80
# Of the time: labelling the first structures; each round's exploring and its training; and the last training.
_SEEDING, _EXPLORING, _TRAINING, _FINAL = 0.25, 0.035, 0.035, 0.35
# Validating takes this share, but no more seconds than these.
_VALIDATING, _VALIDATING_SECONDS = 0.2, 90.0
# Steps of each run, in the first round and from the fourth on.
_SHORTEST_RUN, _LONGEST_RUN = 1500, 6000
# If so many calls fail before one succeeds, the teacher is at fault.
_FAILURES_AT_FIRST = 4
# The labels that a model needs however short the time is, and that an error needs to show convergence.
_ENOUGH = 4


def _force_rmse(errors: Errors | None) -> float | None:
    return None if errors is None else errors["forces_rmse"]


class Loop:
    """With no `teacher`, labels come from the user's files.

    Attributes:
        advice: If it is waiting for those, what is wrong with the ones that are there.
    """

    def __init__(
        self, starts: Sequence[Start], settings: Settings, record: Record, student: Student, began: float
    ) -> None:
        self._starts, self._settings, self._record, self._student = starts, settings, record, student
        self._state, self._began = record.state, began - record.state.seconds
        self._conditions = [settings.temperature, settings.pressure]
        self._seconds_per_round = self._seconds_per_call = 0.0
        self.advice: list[str] = []

    @property
    def seconds_left(self) -> float:
        return self._settings.max_time - (time.monotonic() - self._began)

    @property
    def _budget(self) -> float:
        """In seconds."""
        return max(0.0, self._settings.max_time - self._state.earlier_seconds)

    @property
    def _seconds_for_training(self) -> float:
        return self.seconds_left - min(_VALIDATING * self._budget, _VALIDATING_SECONDS)

    @property
    def _seconds_for_rounds(self) -> float:
        limit = self._budget
        return math.inf if limit == math.inf else self._seconds_for_training - _FINAL * limit

    def run(
        self, teacher: Teacher | None, reading: ReadOptions, known: Sequence[Atoms], has_model: bool
    ) -> Reason:
        """`reading` is for the user's outputs, and `known` are the user's own labelled frames."""
        record, settings, state = self._record, self._settings, self._state
        if not record.requests:
            record.request(self._seeds(known, has_model))
        was_finished = state.stopped is not None
        self._take_limits()
        with tqdm(
            total=settings.max_labels, initial=record.calls, unit="label", disable=None, leave=False
        ) as self._bar:
            reason = state.stopped or self._rounds(teacher, reading)
            if reason == "waiting":
                return reason
            # A teacher that has broken down may be mended, and then the same command goes on.
            state.stopped = None if reason == "failures" else reason
            self.save()
            # A spent budget must not put a model that has had a second in the place of a good one.
            least = _FINAL * settings.max_time if was_finished and not state.trained_on else 0.0
            self._train(max(self._seconds_for_training, least), is_final=True)
        return reason

    def errors(self) -> Errors | None:
        """Of the student, on the frames that it has never been trained on."""
        held, trained = held_out(self._record.labelled()), set(self._state.trained)
        return self._student.errors([atoms for atoms in held if atoms.info["label_id"] not in trained])

    def _seeds(self, known: Sequence[Atoms], has_model: bool) -> list[Atoms]:
        count = math.ceil(
            (_SEED_SHARE_BESIDE if known or has_model else _SEED_SHARE) * self._settings.max_labels
        )
        # The data may be an earlier run's, whose first structures must not be made and paid for again.
        random = np.random.default_rng([self._settings.seed, 0, len(known)])
        small = [atoms for atoms in known if len(atoms) <= 2]
        return [
            atoms
            for atoms in first_structures(self._starts, max(count, _FEWEST), random)
            if not any(
                np.array_equal(atoms.numbers, other.numbers) and np.allclose(atoms.positions, other.positions)
                for other in small
            )
        ]

    def _take_limits(self) -> None:
        """With other limits, a finished run decides anew, and labels what it had to leave out."""
        settings, state = self._settings, self._state
        seconds = None if settings.max_time == math.inf else settings.max_time
        limits = [*self._conditions, settings.max_labels, seconds, settings.tolerance]
        if limits != state.limits:
            state.is_validated &= state.limits[:2] == self._conditions
            state.wanted_from = 0 if state.stopped in ("labels", "time") else state.wanted_from
            if state.stopped and state.limits and (state.limits[3] or math.inf) < settings.max_time:
                state.earlier_seconds = state.seconds
            state.limits, state.stopped = limits, None

    def _rounds(self, teacher: Teacher | None, reading: ReadOptions) -> Reason:
        record = self._record
        while True:
            calls = record.calls
            if teacher is not None:
                self._label(teacher)
            elif not self._labelled_by_hand(reading):
                return "waiting"
            self._judge_new_labels()
            if record.calls - calls >= _FAILURES_AT_FIRST and not record.labelled(record.requests[-1]):
                return "labels" if record.calls >= self._settings.max_labels else "failures"
            if reason := self._reason_to_stop():
                return reason
            began = time.monotonic()
            self._train(_TRAINING * self._budget, is_final=False)
            seconds, exploring = _EXPLORING * self._budget, time.monotonic()
            while not (frames := self._explore(seconds)):
                if time.monotonic() - exploring < seconds:
                    return "frames"
                # Building kernels may have taken all of its share.
                seconds, exploring = min(2 * seconds, self._seconds_for_rounds), time.monotonic()
                if seconds <= 0:
                    return "time"
            record.request(frames)
            self._seconds_per_round = time.monotonic() - began

    def save(self) -> None:
        self._state.seconds = time.monotonic() - self._began
        self._record.save_state()

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, len(self._record.requests)])

    def _rounds_left(self) -> int:
        """With the one that is beginning."""
        labels = self._settings.max_labels - self._record.calls
        planned = min(_ROUNDS + 1 - len(self._state.rounds), labels // _FEWEST)
        affordable = self._seconds_for_rounds / max(self._seconds_per_round, 1e-3)
        return int(max(1, min(max(planned, math.ceil(labels / _MOST)), affordable)))

    def _label(self, teacher: Teacher) -> None:
        record, limit = self._record, self._budget
        seconds = max(self._seconds_for_rounds / self._rounds_left(), _EXPLORING * limit)
        seconds = min(seconds if self._state.rounds else _SEEDING * limit, self._seconds_for_training)
        end = (last := time.monotonic()) + seconds
        # Not the first to fail: in parallel, a call that fails at once overtakes many that will succeed.
        first = [atoms.info["label_id"] for atoms in record.requests[0] if len(atoms) > 1][
            :_FAILURES_AT_FIRST
        ]
        self._bar.set_description("labelling")
        while frames := record.unanswered()[: max(0, self._settings.max_labels - record.calls)]:
            lacking = max(0, _ENOUGH - len(record.with_forces()))
            if not lacking and time.monotonic() > end:
                break
            calls = record.calls
            with closing(teacher.answers(frames, end - time.monotonic(), lacking)) as answers:
                for request, answer in answers:
                    record.keep(request, answer)
                    self.save()
                    self._bar.update()
                    self._seconds_per_call = max(self._seconds_per_call, time.monotonic() - last)
                    last = time.monotonic()
                    if set(first) <= record.answers.keys() and not record.with_forces():
                        raise self._teacher_error()
            if record.calls == calls:
                break
        if not record.with_forces():
            raise self._teacher_error()

    def _teacher_error(self) -> InputError:
        failures = self._record.failures()
        return InputError(f"the teacher has failed in its first {len(failures)} calls, as for {failures[0]}")

    def _labelled_by_hand(self, reading: ReadOptions) -> bool:
        record, state = self._record, self._state
        assert record.folder is not None
        (folder := record.folder / "labelled").mkdir(exist_ok=True)
        current = record.requests[-1] if len(state.rounds) < len(record.requests) else []
        # Until a round is trained on, its outputs may be replaced, or read in other units.
        settled = {atoms.info["label_id"] for atoms in record.labelled()}
        settled -= {atoms.info["label_id"] for atoms in current}
        wanted = [atoms for atoms in record.requested() if atoms.info["label_id"] not in settled]
        others = [atoms for atoms in record.requested() if atoms.info["label_id"] in settled]
        found = found_labels(folder, wanted, others, reading)
        for request, answer in found.labels:
            record.keep(request, answer)
        # Not a round of which nothing is back yet, as when the command is repeated too soon.
        skips = self._settings.skip_missing and record.with_forces() and record.labelled(record.requests[-1])
        if (missing := record.unanswered()) and not skips:
            self.advice = found.advice
            self.save()
            record.write("to_label.xyz", missing)
            return False
        # Only now, since a few dimers tell nothing of the units.
        if found.doubts:
            raise InputError(
                "\n".join([*found.doubts, "To go on, name the units with --data-units, even if eV."])
            )
        for request in missing:
            record.keep(request, "no output was given")
        (record.folder / "to_label.xyz").unlink(missing_ok=True)
        for line in found.advice:
            warnings.warn(line, stacklevel=1)
        return True

    def _judge_new_labels(self) -> None:
        """Before they are trained on."""
        record, state = self._record, self._state
        if len(state.rounds) < len(record.requests):
            new = [a for a in record.labelled(record.requests[-1]) if a.info["config_type"] != "relaxed"]
            errors = self._student.errors(new) if state.rounds else None
            state.rounds.append(Round(0, _force_rmse(errors), None, state.incomplete))
        state.rounds[-1].labels, state.wanted_from = len(record.labelled()), len(record.requested())
        record.write("frames.xyz", record.labelled())
        self.save()

    def _reason_to_stop(self) -> Reason | None:
        state, last = self._state, self._state.rounds[-1]
        # Short runs prove little, and every start must have had its turn.
        needed = max(2, len(self._starts) / STARTS_PER_ROUND)
        has_explored = len(state.rounds) > needed and state.conditions == self._conditions
        is_accurate = last.new_error is not None and last.new_error <= self._settings.tolerance
        if (
            has_explored
            and is_accurate
            and not last.incomplete
            and last.labels - state.rounds[-2].labels >= _ENOUGH
        ):
            return "converged"
        if self._record.calls >= self._settings.max_labels:
            return "labels"
        return (
            "time"
            if self._seconds_for_rounds <= self._seconds_per_round / 2 + self._seconds_per_call
            else None
        )

    def _train(self, seconds: float, *, is_final: bool) -> None:
        record, state = self._record, self._state
        labelled = record.labelled()
        if state.trained_on == len(labelled) and state.is_final >= is_final:
            return
        self._bar.set_description("last training" if is_final else "training")
        self._student.train(labelled, seconds, is_final=is_final)
        assert self._student.potential is not None
        held = {atoms.info["label_id"] for atoms in held_out(labelled)}
        state.trained = sorted({*state.trained, *({atoms.info["label_id"] for atoms in labelled} - held)})
        # First, so that after a kill nothing stale is claimed for the new student.
        state.is_final = state.is_validated = False
        self.save()
        record.save_student(self._student.potential)
        state.rounds[-1].held_out_error = _force_rmse(self.errors())
        state.trained_on, state.is_final = len(labelled), is_final
        self.save()
        if record.folder is not None:
            write_plot(state.rounds, record.folder / "progress.png")
        with tqdm.external_write_mode():
            _logger.info(line_of(len(state.rounds) - 1, state.rounds[-1], state.seconds))

    def _explore(self, seconds: float) -> list[Atoms]:
        settings, turn = self._settings, len(self._state.rounds) - 1
        count = math.ceil((settings.max_labels - self._record.calls) / self._rounds_left())
        assert self._student.potential is not None
        has_md = any(atoms.info.get("held_out") for atoms in self._record.labelled())
        explorer = Explorer(self._student.potential, turn, self._random(), trusts_uncertainty=has_md)
        starts = explorer.starts_among(self._starts)
        conditions = [
            each
            for start in starts
            for each in conditions_of(
                start, settings.temperature, settings.pressure, turn, self._student.potential.has_stress
            )
        ]
        steps = min(_SHORTEST_RUN * (turn + 1), _LONGEST_RUN)
        for name in explorer.explore(conditions, steps, seconds):
            self._bar.set_description(f"exploring, {name}")
        self._state.incomplete, self._state.conditions = explorer.incomplete, self._conditions
        frames = explorer.held_out(math.ceil(_HELD_OUT_SHARE * count))
        if turn % 2:
            frames += [atoms for start in starts for atoms in explorer.relaxed(start)][: count // 4]
        picks = explorer.picked(count - len(frames), at_random=settings.selection == "random")
        # If time runs out, it is the last that go unlabelled.
        return evenly_mixed([picks, frames])
