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
from mlpot.func.calls import Call, for_torch_compile, leaves, map_results, outside_transforms
from mlpot.func.comparison import close, gradients_agree
from mlpot.func.untraced import FlatCall
from mlpot.tracer.array import is_inexact
from mlpot.tracer.call import tracing


def from_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function from a NumPy one, with exact derivatives of any order.

    The first call with each set of shapes is compared with real NumPy and finite differences.

    Args:
        function: Takes any arguments, and returns a number or array, or a tuple of them. In place of each
            tensor it gets an array.
    """
    verified: set[tuple[Any, ...]] = set()
    in_graphs: list[BlackBox] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Call(function, args, kwargs)
        try:
            if call.key() not in verified:
                made_up = any(map(is_symbolic, call.tensors))
                if outside_transforms(partial(_verify, call, call.sample(), made_up)):
                    verified.add(call.key())
            return _trace(call, call.tensors, call.dtype)
        except ValuesNeededError:
            return _OneAtATime(call).results(in_graphs)
        except TraceError as error:
            raise TraceError(
                f"cannot trace {call.name}: {error}. mlpot.func.numerical takes any function"
            ) from error

    return for_torch_compile(run, function)


def _trace(call: Call, tensors: Sequence[Tensor], dtype: torch.dtype) -> Any:
    with tracing(call.function, dtype, tensors[0].device) as (tracer, rebind):
        widened = [
            x.to(dtype.to_complex() if x.is_complex() else dtype) if is_inexact(x) else x for x in tensors
        ]
        args, kwargs = call.arguments(tracer.wrap(widened), rebind)
        nothing = sum(x.reshape(-1)[:0].real.sum() for x in widened if is_inexact(x))

        def as_tensor(result: Any) -> Tensor:
            tensor = tracer.tensor(result)
            # Its own memory, and a zero gradient rather than none where a branch gives a constant.
            return tensor + nothing if is_inexact(tensor) else tensor.clone()

        return map_results(as_tensor, rebind(call.function)(*args, **kwargs))


def _joined(results: Any) -> Tensor:
    parts = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves(results)]
    return torch.cat([part.double().flatten() for part in parts])


def _real(call: Call, values: Arrays) -> np.ndarray:
    """All the results of the real function, as one vector."""
    results = leaves(call.run([x.copy() for x in values]))
    return _joined([torch.tensor(array.copy()) for array in results]).numpy()


def _verify(call: Call, sample: list[np.ndarray], made_up: bool) -> bool:
    """Raise if tracing gives other values or gradients than NumPy. False if this sample could not tell."""
    start = [x.astype(np.result_type(x, float)) if x.dtype.kind in "fc" else x for x in sample]
    random = np.random.default_rng(0)
    for _ in range(2):
        try:
            expected = _real(call, start)
        except Exception:
            if made_up:
                return False
            raise
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in start]
        found = _joined(_trace(call, tensors, torch.float64))
        if not close(found.detach().numpy(), expected):
            repeats = close(_real(call, start), expected)
            raise TraceError("traced, it gives another result than in NumPy" if repeats else "it is random")
        finite = np.isfinite(expected)
        if not finite.any():
            return False
        # One random sum of the results stands for all, each weighted so that none is lost among the others.
        sizes = np.abs(expected[finite])
        weights = random.normal(size=len(sizes)) / (sizes + (sizes.mean() or 1))
        variables = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and tensor.numel()]
        if all(_gradient_holds(call, tensors, index, found, finite, weights) for index in variables):
            return not made_up
        # Round inputs often sit on a kink, as of abs or max, where no gradient is the right one.
        start = [
            np.asarray(x + 1e-3 * (np.abs(x).mean() or 1) * random.random(x.shape))
            if x.dtype.kind == "f"
            else x
            for x in start
        ]
    raise TraceError("its gradient disagrees with finite differences")


def _gradient_holds(
    call: Call, tensors: list[Tensor], index: int, found: Tensor, chosen: np.ndarray, weights: np.ndarray
) -> bool:
    """Of the weighted sum of the `chosen` results, by one input. `found` was traced from `tensors`."""
    start, total = [tensor.detach().numpy() for tensor in tensors], found[chosen] @ torch.tensor(weights)
    gradient = torch.zeros_like(tensors[index])
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, tensors[index], retain_graph=True, materialize_grads=True)

    def at(value: np.ndarray) -> np.ndarray:
        return _real(call, [*start[:index], np.asarray(value), *start[index + 1 :]])[chosen] @ weights

    scales = {float(np.abs(start[index]).mean()) or 1.0, 1.0}
    return any(gradients_agree(at, start[index], gradient.numpy()[None], scale) for scale in scales)


class _OneAtATime(FlatCall):
    """For code that reads its values, where they are hidden: under `vmap`, or in a compiled graph."""

    def exact(self, *inputs: Tensor) -> Tensor:
        kinds = {float: torch.float64, int: torch.int64, bool: torch.bool}
        tensors = [x.to(kinds[dtype]) for x, dtype in zip(inputs, self.dtypes, strict=True)]
        return _joined(_trace(self.call, tensors, torch.float64))

    def derivative(self, index: int, size: int) -> BlackBox:
        return _ExactDerivative(self, index, size)


class _ExactDerivative(Derivative):
    parent: "_OneAtATime | _ExactDerivative"

    def exact(self, *inputs: Tensor) -> Tensor:
        jacobian = torch.func.jacrev(self.parent.exact, self.index)(*inputs)
        return jacobian.reshape(*jacobian.shape[: jacobian.ndim - inputs[self.index].ndim], -1)

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return outside_transforms(lambda: self.exact(*map(torch.tensor, inputs)).numpy())

    def derivative(self, index: int, size: int) -> BlackBox:
        return _ExactDerivative(self, index, size)
