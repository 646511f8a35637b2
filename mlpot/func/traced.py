"""`from_numpy`: NumPy code with exact derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic
from mlpot.errors import TraceError, ValuesNeededError
from mlpot.func.black_box import Arrays, BlackBox, Derivative
from mlpot.func.calls import Call, as_arrays, for_torch_compile, leaves, outside_transforms, own_copy
from mlpot.func.comparison import close, slopes_agree
from mlpot.func.untraced import FlatCall
from mlpot.tracer.array import TracedArray, is_inexact
from mlpot.tracer.call import tracing
from mlpot.tracer.fallbacks import mapped


def from_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function from a NumPy one, with exact derivatives of any order.

    The first call with each set of shapes is compared with real NumPy and finite differences.

    Args:
        function: Takes any arguments, and returns a number or array, or a tuple of them. In place of each
            tensor it gets an array.
    """
    name = getattr(function, "__name__", "the function")
    verified: set[tuple[Any, ...]] = set()
    in_graphs: list[BlackBox] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        try:
            if call.key() not in verified:
                made_up = any(map(is_symbolic, call.tensors))
                if outside_transforms(partial(_verify, function, call, call.sample(), made_up)):
                    verified.add(call.key())
            return _trace(function, call, call.tensors, call.dtype)
        except ValuesNeededError:
            return _OneAtATime(function, call).results(call, in_graphs)
        except TraceError as error:
            raise TraceError(
                f"cannot trace {name}: {error}. mlpot.func.numerical takes any function"
            ) from error

    return for_torch_compile(run, function)


def _trace(function: Callable[..., Any], call: Call, tensors: Sequence[Tensor], dtype: torch.dtype) -> Any:
    with tracing(function, dtype, tensors[0].device) as (tracer, rebind):
        widened = [
            x.to(dtype.to_complex() if x.is_complex() else dtype) if is_inexact(x) else x for x in tensors
        ]
        args, kwargs = call.arguments(tracer.wrap(widened), lambda value: rebind(_concrete(value)))

        nothing = sum(x.reshape(-1)[:0].real.sum() for x in widened if is_inexact(x))

        def gather(result: Any) -> Any:
            if isinstance(result, dict):
                return {key: gather(item) for key, item in result.items()}
            arrays = isinstance(result, list) and any(
                isinstance(item, TracedArray | np.ndarray) and item.ndim for item in result
            )
            if isinstance(result, tuple) or arrays:
                return (list if arrays else tuple)(map(gather, result))
            tensor = tracer.tensor(float(result) if type(result) is int else result)
            # Its own memory, and a zero gradient rather than none where a branch gives a constant.
            return tensor + nothing if is_inexact(tensor) else tensor.clone()

        return gather(rebind(function)(*args, **kwargs))


def _concrete(value: Any) -> Any:
    """`torch.compile` turns a Python number that has varied into a symbol."""
    return (
        int(value)
        if isinstance(value, torch.SymInt)
        else float(value)
        if isinstance(value, torch.SymFloat)
        else value
    )


def _joined(results: Any) -> Tensor:
    parts = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves(results)]
    return torch.cat([part.double().flatten() for part in parts])


def _verify(function: Callable[..., Any], call: Call, sample: list[np.ndarray], made_up: bool) -> bool:
    """Raise if tracing gives other values or slopes than NumPy. False if this sample could not tell."""
    start = [x.astype(np.result_type(x, float)) if x.dtype.kind in "fc" else x for x in sample]

    def real(values: Sequence[np.ndarray]) -> np.ndarray:
        args, kwargs = call.arguments([x.copy() for x in values], lambda value: own_copy(_concrete(value)))
        with np.errstate(all="ignore"):
            results = as_arrays(function(*args, **kwargs), getattr(function, "__name__", "the function"))
        return _joined(mapped(lambda array: torch.tensor(array.copy()), results)).numpy()

    random = np.random.default_rng(0)
    for _ in range(2):
        try:
            expected = real(start)
        except Exception:
            if made_up:
                return False
            raise
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in start]
        found = _joined(_trace(function, call, tensors, torch.float64))
        if not close(found.detach().numpy(), expected):
            repeats = close(real(start), expected)
            raise TraceError("traced, it gives another result than in NumPy" if repeats else "it is random")
        finite = np.isfinite(expected)
        if not finite.any():
            return False
        # One random sum of the results stands for all, each weighted so that none is lost among the others.
        sizes = np.abs(expected[finite])
        weights = random.normal(size=len(sizes)) / (sizes + (sizes.mean() or 1))
        total = partial(_weighted, real, finite, weights)
        if _slopes_hold(total, start, found[finite] @ torch.tensor(weights), tensors):
            return not made_up
        # Round inputs often sit on a kink, as of abs or max, where no slope is the right one.
        start = [
            np.asarray(x + 1e-3 * (np.abs(x).mean() or 1) * random.random(x.shape))
            if x.dtype.kind == "f"
            else x
            for x in start
        ]
    raise TraceError("its gradient disagrees with finite differences")


def _weighted(real: Callable[[Any], np.ndarray], chosen: np.ndarray, weights: np.ndarray, inputs: Any) -> Any:
    return real(inputs)[chosen] @ weights


def _slopes_hold(
    real: Callable[[Any], Any], start: list[np.ndarray], total: Tensor, tensors: list[Tensor]
) -> bool:
    variables = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and tensor.numel()]
    for index in variables:
        gradient = np.zeros(start[index].shape)
        if total.requires_grad:
            gradient = torch.autograd.grad(total, tensors[index], retain_graph=True, materialize_grads=True)[
                0
            ].numpy()
        scale = float(np.abs(start[index]).mean()) or 1.0

        def at(value: np.ndarray, index: int = index) -> np.ndarray:
            return np.asarray(real([*start[:index], np.asarray(value), *start[index + 1 :]]))

        if not any(slopes_agree(at, start[index], gradient[None], size) for size in {scale, 1.0}):
            return False
    return True


class _OneAtATime(FlatCall):
    """For code that reads its values, where they are hidden: under `vmap`, or in a compiled graph."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        super().__init__(function, call)
        self._call = call

    def exact(self, *inputs: Tensor) -> Tensor:
        kinds = {float: torch.float64, int: torch.int64, bool: torch.bool}
        tensors = [x.to(kinds[dtype]) for x, dtype in zip(inputs, self.dtypes, strict=True)]
        return _joined(_trace(self.function, self._call, tensors, torch.float64))

    def derivative(self, index: int, size: int) -> BlackBox:
        return _ExactDerivative(self, index, size)


class _ExactDerivative(Derivative):
    parent: "_OneAtATime | _ExactDerivative"

    def exact(self, *inputs: Tensor) -> Tensor:
        slopes = torch.func.jacrev(self.parent.exact, self.index)(*inputs)
        return slopes.reshape(*slopes.shape[: slopes.ndim - inputs[self.index].ndim], -1)

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return outside_transforms(lambda: self.exact(*map(torch.tensor, inputs)).numpy())

    def derivative(self, index: int, size: int) -> BlackBox:
        return _ExactDerivative(self, index, size)
