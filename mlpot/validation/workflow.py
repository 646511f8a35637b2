"""`mlpot.validate`. The command takes its help from the docstring, so torch is imported only when it runs."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mlpot.errors import InputError
from mlpot.files import StrPath, require_output, write_atomically
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import checked, python_errors

if TYPE_CHECKING:
    from mlpot.data.sources import Source
    from mlpot.validation.report import Report


@python_errors()
def validate(
    potential: Any,
    structure: "Source",
    *,
    reference: Any = None,
    temperature: float | None = None,
    pressure: float = 0.0,
    phase: Literal["crystal", "liquid", "slab", "molecule"] | None = None,
    steps: int = 5000,
    seed: int = 0,
    output: StrPath | None = None,
    **options: Any,
) -> "Report":
    """Say whether a potential is fit to simulate a structure with, as `mlpot validate` does.

    Args:
        potential: A `Potential`, an ASE calculator, a model's path, or the name of code, as in
            "file.py:name" or "package.module:name": a calculator, a class or function that returns one, or a
            NumPy energy.
        structure: An `Atoms` or a file, of which the last frame counts.
        reference: Another potential, given in any of the same ways, whose properties are set beside these.
            It is called several hundred times, and no check depends on it.
        temperature: Of the MD, in K: the highest that you mean to use. By default a fortieth of the cohesive
            energy, more for a liquid, 500 for a molecule, and 300 for matter that is made of molecules.
        pressure: In GPa, for relaxing and for the MD.
        phase: What the structure is, where it is misjudged.
        steps: Of the hot MD.
        seed: For velocities and for shaking.
        output: The name of two files to write, NAME.html and NAME.json. Earlier ones are kept beside them.
        **options: As for `predict`. Those of a function apply to `potential` alone.

    Returns:
        A report that has `ok`, `failures` and `properties`, and prints as a table.
    """
    from mlpot.simulation.md.start import moving_copy
    from mlpot.validation.dynamics import FEWEST_STEPS
    from mlpot.validation.examination import Examination
    from mlpot.validation.structures import phase_of, require_phase
    from mlpot.validation.subject import Subject

    given: dict[str, Any] = {
        "temperature": temperature,
        "pressure": pressure,
        "phase": phase,
        "steps": steps,
        "seed": seed,
    }
    given = checked(given, validate)
    temperature, pressure = given.get("temperature"), given.get("pressure", 0.0)
    if not (temperature is None or 0 < temperature < math.inf) or not math.isfinite(pressure):
        raise InputError(
            f"--temperature must be above zero, and --pressure finite: not {temperature} and {pressure}"
        )
    steps, seed = given.get("steps", 5000), given.get("seed", 0)
    if steps < FEWEST_STEPS or seed < 0:
        raise InputError(
            f"--steps must be at least {FEWEST_STEPS} and --seed at least 0, not {steps} and {seed}"
        )
    inputs = Inputs(potential, structure, **checked(options, Inputs))
    other = None if reference is None else Inputs(reference, [], trust_code=inputs.trust_code)
    if output is not None:
        require_report_files(output, [*inputs.files(), *(other.files() if other else ())])
    atoms = deque(inputs.frames(), maxlen=1)[0].atoms
    # What no potential could run is not held against this one.
    if moving_copy(atoms).get_number_of_degrees_of_freedom() < 1 or (
        len(atoms) < 2 and phase_of(atoms) == "molecule"
    ):
        raise InputError("nothing in the structure can move: its atoms are fixed, or it is one free atom")
    kind = given.get("phase") or phase_of(atoms)
    require_phase(atoms, kind)
    examination = Examination(atoms, kind, pressure, steps, seed)
    model = Subject(inputs.only_potential(), inputs.compile)
    beside = Subject(other.only_potential(), inputs.compile) if other else None
    report = examination.report(model, beside, temperature)
    if output is not None:
        write_report(report, output)
    return report


def report_files(output: StrPath) -> list[Path]:
    """The page and the JSON."""
    path = Path(output)
    path = path.with_suffix("") if path.suffix.lower() in (".html", ".json") else path
    return [Path(f"{path}{suffix}") for suffix in (".html", ".json")]


def require_report_files(output: StrPath, inputs: Sequence[StrPath]) -> None:
    for path in report_files(output):
        require_output(path, inputs)


def write_report(report: "Report", output: StrPath, figures: Iterable[Any] = ()) -> None:
    from mlpot.validation.page import page_of

    for path, text in zip(report_files(output), (page_of(report, [*figures]), report.to_json()), strict=True):
        write_atomically(path, text.encode(), keep_earlier=True)
