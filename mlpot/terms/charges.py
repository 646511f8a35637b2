"""The charges that a user gives: by element, on the atoms, or as a structure's total."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure, numbers_of
from mlpot.errors import InputError

_TOTAL_KEYS = ("charge", "total_charge")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def charges_by_number(charges: Mapping[Any, float]) -> dict[int, float]:
    for element, charge in charges.items():
        if not is_number(charge):
            raise InputError(f"the charge of {element} must be a number of e, not {charge!r}")
    table = dict(zip(numbers_of(charges), map(float, charges.values()), strict=True))
    if not table or len(table) < len(charges):
        raise InputError(f"charges must name each element once, and at least one, not {list(charges)}")
    return table


def initial_charges(structure: Structure) -> np.ndarray:
    """(atoms,) e."""
    if structure.charges is None:
        raise InputError(
            "Coulomb reads the atoms' initial charges, and this structure has none. Call "
            "atoms.set_initial_charges, give the file an initial_charges column, or give Coulomb charges by "
            "element"
        )
    if structure.charges.ndim != 1 or not np.isfinite(structure.charges).all():
        raise InputError("the initial charges must be one finite number for each atom")
    return structure.charges


def total_charge(structure: Structure) -> float:
    """In e: what `info` says, or else the sum of the initial charges, or else zero."""
    stated = {key: value for key, value in structure.info.items() if str(key).lower() in _TOTAL_KEYS}
    totals = set()
    for key, value in stated.items():
        number = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not is_number(number):
            raise InputError(f"info[{key!r}] must be the total charge in e, not {value!r}")
        totals.add(float(number))
    if len(totals) > 1:
        raise InputError(f"the structure has two total charges: {stated}")
    if totals and not structure.is_part:
        return totals.pop()
    if any(totals) and structure.charges is None:
        raise InputError(
            f"the whole structure has {stated}, which does not say how much of that is on these atoms: "
            "give the atoms initial charges"
        )
    return 0.0 if structure.charges is None else float(initial_charges(structure).sum())
