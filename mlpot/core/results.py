"""What evaluating a potential gives."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(slots=True, eq=False)
class Results(Generic[Array]):
    """Of one term or of a sum, in float64. It unpacks into its first three fields, and adds with `+`."""

    energies: Array  # (atoms,) eV
    forces: Array  # (atoms, 3) eV/Å
    # (structures, 6) eV: stress times volume, in ASE's sign and order. NaN where it was not found.
    strain_gradients: Array
    uncertainties: np.ndarray | None = field(default=None, kw_only=True)  # (atoms,) eV/Å
    grades: np.ndarray | None = field(default=None, kw_only=True)  # (atoms,) of extrapolation

    def __iter__(self) -> Iterator[Array]:
        return iter((self.energies, self.forces, self.strain_gradients))

    def __add__(self, other: "Results[Array]") -> "Results[Array]":
        return Results(
            self.energies + other.energies,
            self.forces + other.forces,
            self.strain_gradients + other.strain_gradients,
            uncertainties=other.uncertainties if self.uncertainties is None else self.uncertainties,
            grades=other.grades if self.grades is None else self.grades,
        )

    def map(self, function: Callable[[Array], Any]) -> "Results[Any]":
        """With `function` applied to the energies, the forces and the strain gradients."""
        return Results(*map(function, self), uncertainties=self.uncertainties, grades=self.grades)

    def without_stress(self) -> "Results[Array]":
        return replace(self, strain_gradients=self.strain_gradients * np.nan)

    @property
    def energy(self) -> float:
        """In eV, of all the atoms."""
        return self.energies.sum().item()

    @property
    def is_finite(self) -> bool:
        """Of the energies and forces."""
        return math.isfinite((self.energies.sum() + self.forces.sum()).item())

    def stress(self, volume: float) -> Array | None:
        """(6,) eV/Å³, of one structure with this volume in Å³."""
        strain_gradient = self.strain_gradients[0]
        return strain_gradient / volume if volume and math.isfinite(sum(strain_gradient.tolist())) else None


def add_up(terms: Iterable[Results[Array]]) -> Results[Array]:
    return reduce(add, terms)


def concatenated(parts: Iterable[Results[Tensor]]) -> Results[Tensor]:
    """Of several batches, as of the one that joins them."""
    return Results(*map(torch.cat, zip(*parts, strict=True)))
