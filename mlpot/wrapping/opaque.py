"""Wrapped code that cannot be traced, as a black box with its own forces or numerical ones."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlpot.func.black_box import Arrays, BlackBox
from mlpot.func.comparison import random_direction
from mlpot.func.differences import noise_and_step, quick_derivatives
from mlpot.wrapping.results import Outcome

Run = Callable[[Mapping[str, np.ndarray]], Outcome]


@dataclass
class Precision:
    """Of one function, measured when its differences are first needed."""

    noise: float = 0.0  # eV
    step: float = 0.0  # Å
    seconds: float = 0.0  # for one call


class _OpaqueCode(BlackBox):
    """Its inputs are the geometry, then the trainable parameters."""

    _geometry: tuple[str, ...]

    def __init__(self, run: Run, parameters: Sequence[str]) -> None:
        self._run, self._names = run, (*self._geometry, *parameters)
        self._last: tuple[list[bytes], Outcome] | None = None
        # That of the point itself, which comes before those of the differences around it.
        self.first: tuple[list[bytes], Outcome] | None = None

    def outcome(self, inputs: Arrays) -> Outcome:
        """Remembered, so that the energy and the function's own forces take one call."""
        key = [array.tobytes() for array in inputs]
        for known in (self.first, self._last):
            if known is not None and known[0] == key:
                return known[1]
        self._last = key, self._run(dict(zip(self._names, inputs, strict=True)))
        self.first = self.first or self._last
        return self._last[1]

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return self.outcome(inputs).energies

    def steps(self, inputs: Arrays, index: int) -> np.ndarray:
        values = np.abs(inputs[index]).ravel()
        scale = 1.0 if index < len(self._geometry) else np.where(values > 0, values, 1.0)
        return np.full(len(values), 7e-4) * scale


class OpaquePairs(_OpaqueCode):
    """From distances to each pair's energy."""

    rowwise = True
    _geometry = ("distances",)

    def jacobian(self, inputs: Arrays, index: int) -> np.ndarray:
        own = self.outcome(inputs).gradient if index == 0 else None
        return super().jacobian(inputs, index) if own is None else own[:, None]


class OpaqueSite(_OpaqueCode):
    """From the vectors to an atom's neighbors to its energy."""

    _geometry = ("vectors",)


class OpaqueStructure(_OpaqueCode):
    """To the total energy, from positions and a (3, 3) deformation that acts on them and on the cell.

    Deforming both keeps the step small for atoms far outside the cell, and gives the stress.
    """

    _geometry = ("positions", "deformation")

    def __init__(
        self,
        run: Run,
        parameters: Sequence[str],
        volume: float,
        precision: Precision,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(run, parameters)
        self._volume, self._precision, self._warn = volume, precision, warn

    def noise(self, inputs: Arrays) -> np.ndarray:
        return super().noise(inputs) + self._precision.noise

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return self.outcome(inputs).energies.sum()

    def jacobian(self, inputs: Arrays, index: int) -> np.ndarray:
        if index > 1:
            return super().jacobian(inputs, index)
        outcome, deformation = self.outcome(inputs), inputs[1]
        if index == 0 and outcome.gradient is not None:
            return (outcome.gradient @ deformation.T).ravel()
        if index == 1 and outcome.stress is not None:
            volume = self._volume * abs(np.linalg.det(deformation))
            return (np.linalg.inv(deformation).T @ outcome.stress * volume).ravel()
        if self._precision.noise == 0:
            self._measure(inputs)
        lines = [self.line(inputs, index, column) for column in range(inputs[index].size)]
        if index == 0:
            seconds = 2 * len(lines) * self._precision.seconds
            self._warn(
                f"gets its forces from finite differences: {2 * len(lines):,} calls, "
                f"or about {seconds:.2g} s, for each structure of this size. mlpot.check says why"
            )
        # A strain moves neighbors a few Å apart by that many times as much.
        step = self._precision.step / (3 if index else 1)
        return quick_derivatives(lines, float(outcome.energies.sum()), step, float(self.noise(inputs)))

    def _measure(self, inputs: Arrays) -> None:
        direction = random_direction(inputs[0].shape)
        direction /= np.linalg.norm(direction)

        def along(distance: float) -> np.ndarray:
            start = time.perf_counter()
            energy = self.evaluate([inputs[0] + distance * direction, *inputs[1:]])
            self._precision.seconds = time.perf_counter() - start
            return energy

        self._precision.noise, self._precision.step = noise_and_step(along)
