"""What a wrapped function returns."""

from typing import Any, NamedTuple

import numpy as np

from mlpot.core.units import Units
from mlpot.errors import WrapError

_SIGNS = {"energy": 0.0, "energy,forces": -1.0, "energy,gradient": 1.0}


class Outcome(NamedTuple):
    """The result of one real call, in eV and Å."""

    energies: np.ndarray  # one number, or one for each atom or pair
    gradient: np.ndarray | None = None  # the function's own, by the positions or distances
    stress: np.ndarray | None = None  # (3, 3), an ASE calculator's own


class Returns:
    """The `returns` option."""

    def __init__(self, text: str | None, name: str) -> None:
        self._text = text and str(text).replace(" ", "").lower()
        if self._text is not None and self._text not in _SIGNS:
            raise WrapError(f"returns must be {' or '.join(map(repr, _SIGNS))}, not {text!r}")
        self._name, self.sign = name, _SIGNS[self._text or "energy"]

    def energy(self, result: Any) -> Any:
        """From a real or a traced result."""
        if self.sign and not (isinstance(result, tuple | list) and len(result) >= 2):
            raise WrapError(
                f"{self._name} returns one {type(result).__name__}, but returns={self._text!r} says two"
            )
        if isinstance(result, tuple) and self._text is None:
            raise WrapError(
                f'{self._name} returns a tuple. Say what it holds with returns="energy,forces" or '
                'returns="energy,gradient", or take its first item alone with returns="energy"'
            )
        return result[0] if self._text is not None and isinstance(result, tuple | list) else result

    def outcome(self, result: Any, shape: tuple[int, ...], energy_unit: float, length_unit: float) -> Outcome:
        """From a real result, whose forces must have as many entries as `shape`."""
        energies = self._numbers(self.energy(result), "energy") * energy_unit
        if not self.sign:
            return Outcome(energies)
        own = self._numbers(result[1], "forces")
        if own.shape not in (shape, (np.prod(shape),)):
            raise WrapError(f"{self._name} returns forces of shape {own.shape}, where {shape} was expected")
        return Outcome(energies, own.reshape(shape) * (self.sign * energy_unit / length_unit))

    def of_structure(self, result: Any, positions: np.ndarray, transposed: bool, units: Units) -> Outcome:
        """`outcome`, for a function of these positions, which it may have been given `transposed`."""
        energies, gradient, _ = self.outcome(
            result, positions.T.shape if transposed else positions.shape, *units
        )
        if energies.size != 1 and energies.shape not in ((len(positions),), (len(positions), 1)):
            raise WrapError(
                f"{self._name} must return one energy, or one for each of the {len(positions)} atoms, "
                f"but returned an array of shape {energies.shape}"
            )
        gradient = gradient.T if transposed and gradient is not None else gradient
        return Outcome(energies.reshape(-1 if energies.size > 1 else ()), gradient)

    def _numbers(self, value: Any, meaning: str) -> np.ndarray:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "iuf":
            found = "complex numbers" if array.dtype.kind == "c" else f"a {type(value).__name__}"
            raise WrapError(f"{self._name} must return its {meaning} as real numbers, but returned {found}")
        return array.astype(float)
