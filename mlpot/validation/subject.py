"""A potential under examination, and what has been found of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from ase import Atoms

from mlpot.compiler.policy import CompileMode
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.errors import InputError, MLPotError
from mlpot.serving.batching import BatchPredictor, Found
from mlpot.serving.calculator import MLPotCalculator
from mlpot.simulation.relaxation import Goal, Relaxation, relax_together
from mlpot.validation.structures import first_of_each_element, fragment

# In Å, for a potential that does not tell its cutoff.
_USUAL_RANGE = 12.5
# In all frames of a scan. Fewer take less time eagerly than recording a kernel for each count of neighbors.
_ATOMS_TO_SCAN_EAGERLY = 8000
# After so many in a row, a calculator is spared the rest of a scan. A loop that fails is the dearest call.
_FAILURES = 8


def is_nan(error: Exception | str) -> bool:
    """Whether the potential gave no number, which is a fault, and has not refused a structure."""
    return "NaN" in str(error)


class Check(NamedTuple):
    name: str
    status: Literal["passed", "failed", "skipped"]
    finding: str
    remedy: str = ""  # for a failure: the data or the change that would mend it

    @classmethod
    def of_nan(cls, name: str, error: Exception | str) -> "Check":
        remedy = "guard the code's roots, logarithms and divisions, also where an atom has no neighbors"
        return cls(name, "failed", str(error), remedy)

    def __str__(self) -> str:
        return f"{self.name}: {self.finding}" + f". To mend it, {self.remedy}" * bool(self.remedy)


class Curve(NamedTuple):
    plot: str  # which one it belongs in
    label: str
    x: np.ndarray  # (points,)
    y: np.ndarray  # (points,) or (points, lines)


@dataclass
class Subject:
    """An ASE calculator in it is taken at its word, with one call for a structure.

    Attributes:
        properties: Numbers by name.
        notes: What could not be found, and why.
        ticks: Of the phonons' path, where along it each named point is.
        has_stress: Whether it gives one for the structure, once `try_on` has been called.
        takes_small_cells: Whether a crystal's energy per atom is the same in any cell, as far as is known.
    """

    potential: Potential
    compile: CompileMode = "auto"
    properties: dict[str, float] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ticks: list[tuple[float, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.predict = BatchPredictor(self.potential, self.compile, wants_stress=True)
        self.has_stress, self.takes_small_cells = self.potential.has_stress, True
        self._free_atoms: dict[int, float] = {}

    @cached_property
    def calculator(self) -> MLPotCalculator:
        """For all of its MD, which then shares kernels."""
        return MLPotCalculator(self.potential, compile=self.compile)

    @cached_property
    def _predict_eagerly(self) -> BatchPredictor:
        return BatchPredictor(self.potential, False)

    @property
    def range(self) -> float:
        """In Å, beyond which two atoms hardly interact."""
        return max(term.cutoff or _USUAL_RANGE for term in self.potential.terms)

    def try_on(self, atoms: Atoms) -> None:
        """Raises if it cannot take them. Wrapped code shows whether it has a stress only in a call."""
        self.has_stress &= self.results([atoms])[0].stress(atoms.cell.volume) is not None

    def scan(self, frames: Sequence[Atoms]) -> list[Found]:
        """Of frames that are unlike each other, and are each needed once. They may lack the stress."""
        if not self.predict.is_slow:
            is_few = sum(map(len, frames)) <= _ATOMS_TO_SCAN_EAGERLY
            return (self._predict_eagerly if is_few else self.predict)(frames)
        calls: list[Found] = []
        last_sound = len(frames)
        for index, frame in enumerate(frames):
            calls += self._predict_eagerly([frame]) if index <= last_sound + _FAILURES else calls[-1:]
            last_sound = last_sound if isinstance(calls[-1], MLPotError) else index
        return calls

    def results(self, frames: Sequence[Atoms]) -> list[Results[np.ndarray]]:
        """Raises if any frame fails."""
        results = []
        for found in self.predict(frames):
            if isinstance(found, MLPotError):
                raise found
            results.append(found)
        return results

    def energies(self, frames: Sequence[Atoms]) -> np.ndarray:
        """(frames,) eV, and NaN where one fails."""
        return np.array([np.nan if isinstance(x, MLPotError) else x.energy for x in self.scan(frames)])

    def relaxed(
        self, frames: Sequence[Atoms], fmax: float, pressure: float | None = None, steps: int = 400
    ) -> list[Atoms]:
        """Labelled copies, whose cells move if there is a `pressure` in GPa. Raises if any fails."""
        goal = Goal(fmax, steps, False, False, pressure)
        relaxations = [Relaxation(atoms, goal) for atoms in frames]
        relax_together(relaxations, self.predict, lambda moving: None)
        for each in (each for each in relaxations if each.error):
            raise InputError(each.error)
        return [each.finish() for each in relaxations]

    def energy_apart(self, atoms: Atoms) -> float:
        """In eV, of all the `atoms`, each by itself."""
        for index in first_of_each_element(atoms):
            if (number := atoms.numbers[index]) not in self._free_atoms:
                (found,) = self.scan([fragment(atoms, (index,), 0, self.range)])
                if isinstance(found, MLPotError):
                    raise InputError(f"for a free {atoms.symbols[index]} atom, {found}")
                self._free_atoms[number] = found.energy
        return sum(self._free_atoms[number] for number in atoms.numbers)
