"""`mlpot.wrap`"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from mlpot.errors import WrapError
from mlpot.wrapping.ase_calculators import is_calculator
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.lifting import WrappedPairSum
from mlpot.wrapping.parameters import Bounds
from mlpot.wrapping.ranged import WrappedWithinRange
from mlpot.wrapping.structure import WrappedStructure


def wrap(
    function: Callable[..., Any] | str | Any,
    *,
    cutoff: float | Literal["auto"] | None = None,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
    bounds: Bounds | None = None,
    shift: bool = False,
    units: Sequence[str | float] = ("eV", "Angstrom"),
    returns: str | None = None,
    bind: Mapping[str, str] | None = None,
) -> WrappedFunction:
    """A potential from the energy of a whole structure: NumPy code, any other callable, or an ASE calculator.

    Derivatives are exact where the code can be traced. Otherwise they are its own forces, checked, or
    finite differences. `mlpot.check` tells which.

    Args:
        function: `function(positions, ...)` gives the energy, or each atom's. Arguments with the usual
            names for the cell or box, pbc, numbers, symbols, charges, masses or a whole `Atoms` are
            filled too. Without the cell or a cutoff it has no stress. Or "file.py:name".
        cutoff: In Å, or "auto" to find it, for a sum over pairs or over atoms with their neighbors,
            however it is written. It then runs over a neighbor list in O(N), with the structure's own cell
            and all its images. Neighbors at this distance or beyond are left out. A calculator needs none.
        params: Values for its other arguments, for attributes of a method's object, or for the
            constructor of a calculator's or a method's class.
        trainable: The parameters that training may change, or parts of them such as "table[Si, O].depth".
            Their values are in the result's `params`.
        bounds: `(lower, upper)` by the same names: numbers, arrays, or None for no bound.
        shift: With a cutoff, subtract the energy there from each pair, so that the energy is continuous.
        units: Its unit of energy and of length, as in ("kcal/mol", "Angstrom") or ("Hartree", "Bohr").
        returns: "energy,forces" or "energy,gradient" where it returns such a pair. "energy" takes the
            first item of any tuple.
        bind: What to fill arguments with where their names do not tell, as in {"v": "flat_positions"}.
    """
    settings: dict[str, Any] = {"params": params, "trainable": trainable, "units": units, "returns": returns}
    settings["bounds"] = bounds
    if isinstance(cutoff, str) or (cutoff is not None and is_calculator(function)):
        if shift:
            raise WrapError(
                "shift=True is for a function that is a sum over pairs, with a number as its cutoff"
            )
        return WrappedWithinRange(function, cutoff=cutoff, bind=dict(bind or {}), **settings)
    if cutoff is not None:
        return WrappedPairSum(function, cutoff=cutoff, shift=shift, bind=dict(bind or {}), **settings)
    if shift:
        raise WrapError("shift=True needs a cutoff")
    return WrappedStructure(function, bind=dict(bind or {}), **settings)
