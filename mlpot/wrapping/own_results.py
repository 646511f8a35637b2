"""A wrapped ASE calculator taken at its word, for labelling and relaxing with one call a structure."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from ase.stress import full_3x3_to_voigt_6_stress
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.verifier import Engine
from mlpot.errors import InputError
from mlpot.wrapping.results import Outcome
from mlpot.wrapping.structure import WrappedStructure

# From a structure, and whether its stress is wanted.
Calculate = Callable[[Structure, bool], Outcome]


def calculator_of(term: Potential) -> tuple[Calculate, dict[str, Any]] | None:
    """If the term is an ASE calculator that has forces: one call of it, and its settings as JSON."""
    if (
        not isinstance(term, WrappedStructure)
        or not term.function.calculator
        or not term.verifier.has_own_forces
    ):
        return None
    settings, code = term.function.calculator.settings(term.params), term.function.reference
    return partial(_calculate, term), settings | {"code": code and [code.name, code.file]}


def working_apart(term: Potential, name: str) -> AbstractContextManager[None]:
    """Meanwhile, any files of a term that is a calculator go into a subfolder of this `name`."""
    if isinstance(term, WrappedStructure) and term.function.calculator:
        return term.function.calculator.working_apart(term.params, name)
    return nullcontext()


def _calculate(term: WrappedStructure, structure: Structure, with_stress: bool) -> Outcome:
    atoms = structure.to_atoms()
    outcome = term.function.run(term.params | {"atoms": atoms, "with_stress": with_stress})
    if np.shape(outcome.gradient) != structure.positions.shape:
        raise InputError(f"{term.name} gives forces of shape {np.shape(outcome.gradient)}")
    if not all(part is None or np.isfinite(part).all() for part in outcome):
        raise InputError(f"{term.name} gives a NaN or infinite energy, force or stress")
    return outcome


class OwnResults(Potential):
    """Stands in for `term`, on one structure at a time. Nothing is verified, since that takes more calls."""

    has_atom_energies, reads_details, why_eager = False, True, "it is an ASE calculator"

    def __init__(self, term: Potential, calculate: Calculate) -> None:
        super().__init__()
        self.has_stress, self.name = term.has_stress, term.name
        # A function, so that copies of this term share what `calculate` remembers.
        self._calculate = lambda *arguments: calculate(*arguments)

    def _differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        (structure,) = batch.structures
        has_stress = self.has_stress and bool(structure.pbc.any() and structure.volume)
        total, gradient, stress = self._calculate(structure, batch.wants_stress and has_stress)
        assert gradient is not None
        energies = np.zeros(len(structure.numbers))
        energies[0] = total.sum()
        strain = np.full(6, np.nan) if stress is None else full_3x3_to_voigt_6_stress(stress)
        parts = energies, -gradient, strain[None] * structure.volume
        return Results(*map(batch.positions.new_tensor, parts))
