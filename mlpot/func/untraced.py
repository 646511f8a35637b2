"""`numerical`: any function, with finite differences for derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mlpot.compiler.values import is_symbolic
from mlpot.errors import InputError
from mlpot.func.black_box import Arrays, BlackBox
from mlpot.func.calls import Call, for_torch_compile, leaves, outside_transforms
from mlpot.func.differences import ROUNDING
from mlpot.tracer.fallbacks import mapped

_SINGLE_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def numerical(function: Callable[..., Any], *, tensors: bool = False) -> Callable[..., Any]:
    """A torch function from any function, with derivatives of any order by finite differences.

    A gradient takes about four calls for each entry of each input that needs one.

    Args:
        function: Takes any arguments, and returns a real number or array, or a tuple of them. In place of
            each tensor it gets a NumPy array, in float64 if the tensor holds floats.
        tensors: Give it detached tensors in place of NumPy arrays.
    """
    in_graphs: list[BlackBox] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        kind = _NumericalOfTensors if tensors else _Numerical
        return kind(Call(function, args, kwargs)).results(in_graphs)

    return for_torch_compile(run, function)


class FlatCall(BlackBox):
    """A call whose results are joined into one vector."""

    def __init__(self, call: Call) -> None:
        if any(tensor.is_complex() for tensor in call.tensors):
            raise InputError("complex arguments are not supported: pass the real and imaginary parts")
        self.call = call
        self.dtypes = [
            float if x.is_floating_point() else bool if x.dtype == torch.bool else int for x in call.tensors
        ]
        self.example: Any = None
        # What each input gave, to compare with when the derivatives are taken, which may be much later.
        self._returned: dict[bytes, np.ndarray] = {}

    def run(self, inputs: Arrays) -> Any:
        return self.call.run([array.astype(dtype) for array, dtype in zip(inputs, self.dtypes, strict=True)])

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        result = self.run(inputs)
        if self.example is None:
            self.example = result
        if any(array.dtype.kind == "c" for array in leaves(result)):
            raise InputError(f"{self.call.name} returns complex numbers: return the real and imaginary parts")
        return np.concatenate([array.ravel() for array in leaves(result)], dtype=float)

    def results(self, in_graphs: list[BlackBox]) -> Any:
        """As tensors, in the form that the function returns. `in_graphs` keeps alive what graphs refer to."""
        if any(map(is_symbolic, self.call.tensors)):
            sample = self.call.sample()
            self.shape = outside_transforms(lambda: self.evaluate(sample)).shape
            in_graphs.append(self)
        flat = self(*self.call.tensors)
        parts = iter(flat.split([array.size for array in leaves(self.example)]))
        kinds = {"b": torch.bool, "i": torch.int64, "u": torch.int64, "f": self.call.dtype}
        return mapped(
            lambda array: next(parts).reshape(array.shape).to(kinds[array.dtype.kind], copy=True),
            self.example,
        )


class _Numerical(FlatCall):
    _rounding: float | None = None

    def noise(self, inputs: Arrays) -> np.ndarray:
        first, values = self._returned.get(_key(inputs)), self.evaluate(inputs)
        if first is not None and not np.allclose(values, first, rtol=1e-6, atol=1e-9, equal_nan=True):
            raise InputError(
                f"{self.call.name} now gives another result for the same input: it is random, or has changed"
            )
        return self._precision(inputs) * np.abs(np.nan_to_num(values))

    def forward(self, inputs: Arrays) -> np.ndarray:
        values = self.evaluate(inputs)
        if not self.shape:
            self._returned[_key(inputs)] = values
        return values

    def steps(self, inputs: Arrays, index: int) -> np.ndarray:
        return super().steps(inputs, index) * (self._precision(inputs) / ROUNDING) ** 0.15

    def _precision(self, inputs: Arrays) -> float:
        if self._rounding is None:
            # Off any round numbers, only a function that works in float32 gives results that fit in it.
            nearby = [
                x * (1 + 1e-7 * np.pi) + 1e-9 if kind is float else x
                for x, kind in zip(inputs, self.dtypes, strict=True)
            ]
            values = np.nan_to_num(self.evaluate(nearby))
            self._rounding = _SINGLE_ROUNDING if (values.astype(np.float32) == values).all() else ROUNDING
        return self._rounding


def _key(inputs: Arrays) -> bytes:
    return b"".join(array.tobytes() for array in inputs)


class _NumericalOfTensors(_Numerical):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._given = [tensor.dtype for tensor in call.tensors]
        self._widened = [torch.float64 if dtype.is_floating_point else dtype for dtype in self._given]

    def run(self, inputs: Arrays) -> Any:
        pairs = zip(inputs, self._widened, strict=True)
        try:
            return self.call.run([torch.tensor(x, dtype=t, device=self.call.device) for x, t in pairs])
        except RuntimeError:
            # A module with float32 weights takes nothing else.
            if self._widened == self._given:
                raise
            self._widened = self._given
            return self.run(inputs)
