"""`mlpot.learn`. The command takes its help from the docstring, so torch is imported only when it runs."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlpot.errors import InputError, MLPotError, require_known_options
from mlpot.files import StrPath, files_named_in, require_no_code, require_output, write_atomically
from mlpot.learning.settings import Settings
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import checked, given_to, python_errors
from mlpot.simulation.outputs import IncompleteError, claimed
from mlpot.validation.workflow import validate, write_report

if TYPE_CHECKING:
    from ase import Atoms

    from mlpot.core.potential import Potential
    from mlpot.core.store import Model
    from mlpot.data.sources import Source
    from mlpot.learning.result import Learned
    from mlpot.learning.seeds import Start
    from mlpot.validation.report import Report

# Those of `Inputs` that are for the teacher or the structures. `cutoff` is the network's.
INPUT_OPTIONS = ("trust_code", "units", "returns", "param", "bind", "data_units", "elements", "format")
# The hot MD's steps in the validation, and how many a second allows where time is short.
_STEPS, _FEWEST_STEPS, _STEPS_PER_SECOND = 5000, 1000, 100


@python_errors()
def learn(
    teacher: Any,
    structures: "Source",
    *,
    temperature: float | Sequence[float] = 300.0,
    pressure: float | Sequence[float] = 0.0,
    max_labels: int = 400,
    max_time: float | str | timedelta | None = None,
    output: StrPath | None = None,
    data: "Source | None" = None,
    start_from: "Model | None" = None,
    terms: Any = (),
    executor: Executor | Any = None,
    **options: Any,
) -> "Learned":
    """Make a potential from a structure and any calculator by active learning, as `mlpot learn` does.

    Args:
        teacher: An ASE calculator, a `Potential`, a model's path, or the name of code, as in "file.py:name"
            or "package.module:name": a calculator, a class or function that returns one, or a NumPy energy.
            With none, the frames to label are written, and the same command goes on once their outputs are
            there.
        structures: An `Atoms` or several, or files: crystals, liquids, slabs or molecules to start from.
        temperature: In K: one, or the ends of a range. 300 by default.
        pressure: In GPa, likewise. 0 by default.
        max_labels: Calls of the teacher, at most, failed ones included.
        max_time: In seconds or as DD:HH:MM:SS, for all of it. Earlier runs with the same output count.
        output: A file to save the model to. The labels, the plot and the report go into a folder beside it,
            NAME.learning, from which the same command continues. Without it nothing is written.
        data: Labelled frames that you have already, from the same teacher.
        start_from: A model to fine-tune.
        terms: A baseline to which the network adds, or a list of them, each given as a teacher is.
        executor: A `concurrent.futures` executor to label with, a Dask client, or the address or file of a
            Dask scheduler. By default, local processes.
        **options: The following; `units`, `returns`, `param` and `bind` for a teacher that is a function; and
            `trust_code`, `elements` and the structures' `format`. `mlpot.predict` describes those.

    Keyword Args:
        tolerance: Stop once new labels are predicted with this force RMSE, in eV/Å.
        phase: What the structures are, where they are misjudged, as a molecule is in a tight box.
        preset: The network: fast by default, and accurate for molecules.
        cutoff: The network's, in Å. By default it is chosen from the first labels.
        selection: Label uncertain frames that are unlike each other, or random ones for comparison.
        seed: For the structures, the runs and the first weights.
        workers: Local processes that label at once.
        skip_missing: With no teacher, go on without the frames that have no output.
        data_units: Of the data and of outputs that are made by hand, such as Hartree,Bohr, where the files do
            not state them. The structures are in Å.

    Returns:
        The `potential`, the labelled `frames`, the `report` of its validation, and why it `stopped`.

    Raises:
        IncompleteError: If it fails once labels have been paid for. It has those `frames`.
    """
    began = time.monotonic()
    keywords = learn.__annotations__.keys() - {"options", "return"}
    require_known_options(options, [*INPUT_OPTIONS, *Settings.__annotations__, *keywords])
    budget = {
        "temperature": temperature,
        "pressure": pressure,
        "max_labels": max_labels,
        "max_time": max_time,
    }
    settings = Settings(**checked(given_to(Settings, options | budget), Settings))
    reading = checked({name: options[name] for name in INPUT_OPTIONS if name in options}, Inputs)
    units = reading.pop("data_units", None)
    inputs = Inputs([] if teacher is None else [teacher], structures, **reading)
    _require_agreement(teacher, output, executor, settings)

    from mlpot.core.store import serialized
    from mlpot.data.conversion import given_units
    from mlpot.data.options import ReadOptions
    from mlpot.learning.loop import Loop
    from mlpot.learning.progress import figure_of
    from mlpot.learning.record import Record
    from mlpot.learning.result import Learned
    from mlpot.learning.student import Student, first_training, given_frames
    from mlpot.learning.teacher import Teacher
    from mlpot.learning.workers import opened_executors

    given_units(outputs := ReadOptions(units=units, elements=inputs.elements))
    starts = _starts(inputs, settings)
    known, data_files = given_frames(data, replace(inputs, structures=[], data_units=units))
    first = first_training(starts, settings, terms, start_from, inputs.trust_code)
    _require_baselines(first["terms"], starts)
    given = [*first["terms"], *([] if start_from is None else [first["start_from"]])]
    with ExitStack() as stack:
        folder, model = None, ""
        if output is not None:
            folder = _folder_of(output, [*inputs.files(), *data_files, *files_named_in([start_from, terms])])
            stack.enter_context(claimed(output, (inputs, settings), folder.name))
            network = repr([first["preset"], first["cutoff"]]).encode()
            # This also refuses, before any label, a baseline that cannot be saved.
            model = _digest(known, network, *(serialized(each, output) for each in given))
        record = Record(folder, _digest([start.given for start in starts]))
        labeller = None
        if teacher is not None:
            labeller = Teacher(inputs, stack.enter_context(opened_executors(executor, settings.workers)))
            record.require_teacher(labeller.identity)
        student = Student(record.student(model, given, inputs.trust_code), first, known, settings.seed)
        loop, report = Loop(starts, settings, record, student, began), None
        try:
            reason = loop.run(labeller, outputs, known, start_from is not None)
            if reason != "waiting":
                assert student.potential is not None
                if output is not None:
                    write_atomically(output, serialized(student.potential, output), keep_earlier=True)
                if (report := record.report()) is None:
                    report = _validated(student.potential, starts[0].given, settings, loop.seconds_left)
                    if folder is not None:
                        write_report(report, folder / "report", [figure_of(record.state.rounds)])
                    record.state.is_validated = True
                    loop.save()
        except Exception as error:
            if not record.with_forces():
                raise
            kept = f"kept in {folder}, to go on from" if folder else "this error's `frames`"
            cause = error if isinstance(error, MLPotError) else f"{type(error).__name__}: {error}"
            raise IncompleteError(f"{cause}\nThe labels so far are {kept}.", record.labelled()) from error
        found = record.state.rounds, record.failures(), record.unanswered(), folder, loop.advice
        return Learned(student.potential, record.labelled(), report, reason, loop.errors(), *found)


def _require_agreement(teacher: Any, output: StrPath | None, executor: Any, settings: Settings) -> None:
    if teacher is None and output is None:
        raise InputError("with no teacher there must be an --output, beside which the frames to label go")
    if teacher is None and (executor is not None or settings.workers > 1):
        raise InputError("--executor and --workers need a --teacher to call")
    if teacher is not None and settings.skip_missing:
        raise InputError("--skip-missing is for labels that are made by hand, with no --teacher")
    if executor is not None and settings.workers > 1:
        raise InputError("--workers is for local processes, and an --executor has its own")


def _starts(inputs: Inputs, settings: Settings) -> list["Start"]:
    from mlpot.learning.seeds import starts_in

    frames = list(inputs.frames())
    for atoms, _ in frames:
        # A frame of an earlier run would hand these down to all that is made from it.
        for key in ("held_out", "label_id"):
            atoms.info.pop(key, None)
    return starts_in(frames, settings.phase)


def _require_baselines(terms: Sequence["Potential"], starts: Sequence["Start"]) -> None:
    """Now, and not once labels have been paid for."""
    from mlpot.serving.batching import BatchPredictor

    for term in terms:
        for found in BatchPredictor(term, compile=False)([start.given for start in starts]):
            if isinstance(found, MLPotError):
                raise InputError(f"{term.name}, of the --terms, fails on the structures: {found}") from found


def _folder_of(output: StrPath, inputs: Sequence[StrPath]) -> Path:
    """Raises if a run would write over one of the `inputs`."""
    require_no_code(output)
    require_output(output, inputs)
    folder = Path(output).with_name(f"{Path(output).name.removesuffix('.mlpot')}.learning")
    for path in (path for path in inputs if Path(path).resolve().parent == folder.resolve()):
        raise InputError(
            f"{path} is in the folder that this run writes to: copy it, or give another --output"
        )
    return folder


def _digest(frames: Sequence["Atoms"], *more: bytes) -> str:
    digest = hashlib.sha256(b"".join(more))
    for atoms in frames:
        results = getattr(atoms.calc, "results", {})
        for array in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc):
            digest.update(array.tobytes())
        digest.update(repr(results.get("energy")).encode())
    return digest.hexdigest()


def _validated(potential: "Potential", atoms: "Atoms", settings: Settings, seconds: float) -> "Report":
    steps = int(max(_FEWEST_STEPS, min(_STEPS, _STEPS_PER_SECOND * seconds)))
    hottest: dict[str, Any] = {"temperature": max(settings.temperature), "pressure": max(settings.pressure)}
    return validate(potential, atoms, phase=settings.phase, steps=steps, seed=settings.seed, **hottest)
