"""All that a run has asked for, been told and learned: in memory, and on disk if it has a folder."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.core.potential import Potential
from mlpot.core.store import load, names_only_code_of, serialized
from mlpot.data.options import ReadOptions
from mlpot.data.structures import unlabelled_frames
from mlpot.errors import InputError, MLPotError
from mlpot.files import append_line, remove_leftovers, write_atomically
from mlpot.learning.teacher import Answer
from mlpot.simulation.frame_writer import xyz_bytes
from mlpot.validation.report import Report
from mlpot.validation.subject import Check

_VERSION = 1

Reason = Literal["converged", "labels", "time", "frames", "failures", "waiting"]


@dataclass
class Round:
    """One round of `mlpot.learn`. Errors are force RMSEs in eV/Å, and None where no frame can tell.

    Attributes:
        labels: How many there were by its end.
        new_error: Of the model before it, on its new frames from MD.
        held_out_error: Of the model after it, on all frames that are never trained on.
        incomplete: The conditions that the model before it did not run to their end.
    """

    labels: int
    new_error: float | None = None
    held_out_error: float | None = None
    incomplete: list[str] = field(default_factory=list)


@dataclass
class State:
    """The names are those in state.json."""

    # Hashes of the starts, of the teacher's settings, and of what the student is made from.
    structures: str
    teacher: str | None = None
    model: str | None = None
    seconds: float = 0.0
    # Those of them before a finished run got more time. The stages share what is left of the limit.
    earlier_seconds: float = 0.0
    rounds: list[Round] = field(default_factory=list)
    # The frames with lower numbers that have no answer were left out, for lack of time or of labels.
    wanted_from: int = 0
    # Of the last exploring: what did not run to its end, and over which temperatures and pressures.
    incomplete: list[str] = field(default_factory=list)
    conditions: list[list[float]] = field(default_factory=list)
    # Why the rounds ended, which holds as long as the limits do.
    stopped: Reason | None = None
    limits: list[Any] = field(default_factory=list)
    # Of the student: how many labels it was last given, and which it has ever been trained on.
    trained_on: int = 0
    trained: list[int] = field(default_factory=list)
    is_final: bool = False
    is_validated: bool = False


class Record:
    """A request is on disk before its calls begin, and each answer as it comes.

    Args:
        folder: None, to keep nothing on disk. No other process may be writing to it.
        structures: A hash of the starts.

    Attributes:
        requests: The frames of each round. Their `info["label_id"]` counts through all of them.
        answers: By that number.
    """

    def __init__(self, folder: Path | None, structures: str) -> None:
        self.folder, self.state = folder, State(structures)
        self.requests: list[list[Atoms]] = []
        self.answers: dict[int, Answer] = {}
        if folder is not None and (folder / "state.json").exists():
            self._read(folder)
            self._require_structures(structures)
            for path in list(folder.iterdir()):
                remove_leftovers(path)
        elif folder is not None and any(
            path.is_file() and not path.name.startswith(".") for path in folder.glob("*")
        ):
            raise InputError(f"{folder} has files, but no state.json to go on from. {self._advice('Give')}")

    def _read(self, folder: Path) -> None:
        try:
            stored = json.loads((folder / "state.json").read_bytes())
            if stored.pop("version") > _VERSION:
                raise ValueError("it comes from a newer version of mlpot")
            self.state = State(**stored | {"rounds": [Round(**each) for each in stored["rounds"]]})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read {folder / 'state.json'}: {error}") from error
        while (path := self._path_of_round(len(self.requests))).exists():
            self.requests.append([frame.atoms for frame in unlabelled_frames([path], ReadOptions())])
        if len(self.requests) < len(self.state.rounds):
            raise InputError(f"{path} is missing. {self._advice('Put it back, or give')}")
        frames, labels = self.requested(), folder / "labels.jsonl"
        for number, line in enumerate(labels.read_bytes().splitlines() if labels.exists() else (), 1):
            try:
                entry = json.loads(line)
            except ValueError:
                # A kill or a full disk leaves half a line.
                continue
            try:
                self.answers[entry["label_id"]] = _answer_in(entry, frames[entry["label_id"]])
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(
                    f"{labels}, line {number}, fits no frame of the files round_*.xyz"
                ) from error
        if self.state.rounds and len(self.labelled()) < self.state.rounds[-1].labels:
            raise InputError(f"{labels} has lost labels. {self._advice('Put it back, or give')}")

    def _require_structures(self, structures: str) -> None:
        """Where the teacher has only failed, it or the structures were at fault, and the run begins anew."""
        assert self.folder is not None
        if not self.requests or (self.failures() and not self.with_forces()):
            (self.folder / "labels.jsonl").unlink(missing_ok=True)
            self._path_of_round(0).unlink(missing_ok=True)
            self.requests, self.answers, self.state = [], {}, State(structures)
        if self.state.structures != structures:
            raise InputError(f"the run in {self.folder} began from other structures. {self._advice()}")

    def _advice(self, beginning: str = "Give the same again, or") -> str:
        frames = Path(self.folder or "", "frames.xyz")
        return f"{beginning} another --output" + f", with {frames} as --data if it applies" * frames.exists()

    def require_teacher(self, identity: str) -> None:
        if self.answers and self.state.teacher not in (None, identity):
            raise InputError(
                f"the labels in {self.folder} are from another teacher, or other settings. {self._advice()}"
            )
        self.state.teacher = identity

    def _path_of_round(self, index: int) -> Path:
        assert self.folder is not None
        return self.folder / f"round_{index:03}.xyz"

    def labelled(self, frames: list[Atoms] | None = None) -> list[Atoms]:
        """The answers to these requested frames that are labels; by default to all, in their order."""
        numbers = sorted(self.answers) if frames is None else [atoms.info["label_id"] for atoms in frames]
        return [answer for number in numbers if isinstance(answer := self.answers.get(number), Atoms)]

    def with_forces(self) -> list[Atoms]:
        """The labels that a network can learn from."""
        return [atoms for atoms in self.labelled() if len(atoms) > 1]

    def failures(self) -> list[str]:
        return [
            f"frame {number}: {answer}"
            for number, answer in sorted(self.answers.items())
            if isinstance(answer, str)
        ]

    def requested(self) -> list[Atoms]:
        return [atoms for request in self.requests for atoms in request]

    def unanswered(self) -> list[Atoms]:
        wanted = self.requested()[self.state.wanted_from :]
        return [atoms for atoms in wanted if atoms.info["label_id"] not in self.answers]

    @property
    def calls(self) -> int:
        return len(self.answers)

    def request(self, frames: list[Atoms]) -> None:
        """The `frames` become its own."""
        for number, atoms in enumerate(frames, sum(map(len, self.requests))):
            atoms.info["label_id"] = number
        self.save_state()
        self.write(f"round_{len(self.requests):03}.xyz", frames)
        self.requests.append(frames)

    def keep(self, request: Atoms, answer: Answer) -> None:
        """In place of any earlier answer."""
        entry: dict[str, Any] = {"label_id": int(request.info["label_id"])}
        if isinstance(answer, Atoms):
            # A program may have turned or wrapped the structure.
            entry |= {"positions": answer.positions, "cell": answer.cell.array, "pbc": answer.pbc}
            entry |= {name: answer.calc.results.get(name) for name in ("energy", "forces", "stress")}
        else:
            entry["error"] = answer
        kept = _answer_in(entry, request)
        if self.folder is not None and not _is_same(kept, self.answers.get(entry["label_id"])):
            append_line(
                self.folder / "labels.jsonl", json.dumps(entry, default=lambda x: x.tolist()), sync=True
            )
        self.answers[entry["label_id"]] = kept

    def write(self, name: str, frames: list[Atoms]) -> None:
        if self.folder is not None:
            write_atomically(self.folder / name, b"".join(map(xyz_bytes, frames)))

    def save_state(self) -> None:
        if self.folder is not None:
            text = json.dumps({"version": _VERSION} | asdict(self.state))
            write_atomically(self.folder / "state.json", text.encode())

    def save_student(self, student: Potential) -> None:
        if self.folder is not None:
            path = self.folder / "student.mlpot"
            write_atomically(path, serialized(student, path))

    def student(self, model: str, given: Sequence[Potential], trust_code: bool) -> Potential | None:
        """The last one, if it can be opened and `model` is the hash of what it was made from.

        The code of the `given` potentials runs anyway, so the file may name that.
        """
        state = self.state
        if self.folder is not None and state.trained_on and state.model == model:
            path = self.folder / "student.mlpot"
            with suppress(MLPotError, OSError):
                return load(path, trust_code=trust_code or names_only_code_of(path, given))
        if state.trained_on:
            # What was found of the earlier student says nothing of the next.
            state.conditions, state.limits = [], []
        state.model, state.trained_on, state.trained, state.is_final = model, 0, [], False
        return None

    def report(self) -> Report | None:
        """That of the present student, without its plots."""
        if self.folder is not None and self.state.is_validated and (self.folder / "report.html").exists():
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads((self.folder / "report.json").read_bytes())
                stored["checks"] = [Check(**each) for each in stored["checks"]]
                return Report(
                    **{each.name: stored[each.name] for each in fields(Report) if each.name in stored}
                )
        return None


def _is_same(first: Answer, second: Answer | None) -> bool:
    if not (isinstance(first, Atoms) and isinstance(second, Atoms)):
        return False
    ours, theirs = first.calc.results, second.calc.results
    return first == second and all(np.array_equal(ours.get(name), theirs.get(name)) for name in ours | theirs)


def _answer_in(entry: dict[str, Any], request: Atoms) -> Answer:
    if "error" in entry:
        return entry["error"]
    atoms = request.copy()
    atoms.set_positions(entry["positions"])
    atoms.cell, atoms.pbc = entry["cell"], entry["pbc"]
    labels = {name: np.array(entry[name]) for name in ("forces", "stress") if entry[name] is not None}
    atoms.calc = SinglePointCalculator(atoms, energy=entry["energy"], **labels)
    return atoms
