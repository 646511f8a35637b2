import copy

import pytest

from mlpot.learning import loop, workflow
from mlpot.learning.loop import Loop
from mlpot.learning.seeds import named
from mlpot.learning.student import Student, held_out
from mlpot.validation.report import Report
from mlpot.validation.subject import Check
from tests.helpers import network


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log(tmp_path_factory):
    """For a teacher's calls, outside the working folder."""
    return str(tmp_path_factory.mktemp("teacher") / "calls")


@pytest.fixture
def trainings(monkeypatch):
    """Stands in for training, exploring, validating and plotting. It has the labels of each training."""
    found = []

    def train(student, labelled, seconds, *, is_final):
        held = {atoms.info["label_id"] for atoms in held_out(labelled)}
        found.append({atoms.info["label_id"] for atoms in labelled} - held)
        student.potential = network((29, 79))
        student.potential.offsets += len(found)
        for term in student._first["terms"]:
            student.potential = copy.deepcopy(term) + student.potential

    def explore(self, seconds):
        self._state.incomplete, self._state.conditions = [], self._conditions
        start, random = self._starts[0], self._random()
        count = min(6, self._settings.max_labels - self._record.calls)
        frames = [named(start.shake(start.cell, 0.5, random), "300 K at 1 GPa") for _ in range(count)]
        frames[0].info["held_out"] = True
        return frames

    def validate(potential, atoms, temperature, **_):
        checks, properties = [Check("symmetries", "passed", "fine")], {"c11": float(len(found))}
        return Report("AuCu3", "crystal", temperature, 0.0, checks, properties, {}, notes=[])

    monkeypatch.setattr(Student, "train", train)
    monkeypatch.setattr(Loop, "_explore", explore)
    monkeypatch.setattr(workflow, "validate", validate)
    monkeypatch.setattr(loop, "write_plot", lambda *_: None)
    monkeypatch.setattr("mlpot.validation.page.page_of", lambda report, *_: repr(report))
    return found
