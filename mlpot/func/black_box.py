"""A function that torch cannot look into, as one that it can differentiate any number of times."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic, saved_primals
from mlpot.errors import InputError
from mlpot.func.differences import ROUNDING, Line, at_own_scale, refined

Arrays = Sequence[np.ndarray]


class BlackBox:
    """Maps float64 arrays to one float64 array. Subclasses give `evaluate`, and may know better derivatives.

    Attributes:
        shape: Of the result. It is needed only while a graph is recorded.
        rowwise: Whether the first input is a vector of which each entry affects only its own row.
    """

    shape: tuple[int, ...] = ()
    rowwise = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Apply.apply(self, *(tensor.double() for tensor in inputs))

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> np.ndarray:
        """`evaluate`, for a result that is handed out and not just one of a difference."""
        return self.evaluate(inputs)

    def noise(self, inputs: Arrays) -> np.ndarray:
        """The absolute error of each entry of the result."""
        return ROUNDING * np.abs(self.evaluate(inputs))

    def steps(self, inputs: Arrays, index: int) -> np.ndarray:
        """The first step to try for each column of `jacobian`."""
        return 7e-4 * np.maximum(np.abs(inputs[index]).ravel(), 1)

    def columns(self, size: int, index: int) -> int:
        return 1 if self.rowwise and index == 0 else size

    def line(self, inputs: Arrays, index: int, column: int) -> Line:
        def along(distance: float) -> np.ndarray:
            moved = inputs[index].copy()
            moved.reshape(-1)[slice(None) if self.rowwise and index == 0 else column] += distance
            try:
                return self.evaluate([*inputs[:index], moved, *inputs[index + 1 :]])
            except (ValueError, ArithmeticError):
                # The step has left the function's domain.
                return np.full_like(self.evaluate(inputs), np.nan)

        return along

    def jacobian(self, inputs: Arrays, index: int) -> np.ndarray:
        """(*shape, columns): the derivatives by each entry of one input."""
        noise, steps = self.noise(inputs), self.steps(inputs, index)
        jacobian = np.zeros((*noise.shape, self.columns(inputs[index].size, index)))
        for column in range(jacobian.shape[-1]):
            along, size = self.line(inputs, index, column), abs(inputs[index].flat[column])
            jacobian[..., column] = refined(along, steps[column], noise)
            if 0 < size < 10 * steps[column]:
                jacobian[..., column] = at_own_scale(along, 7e-4 * size, jacobian[..., column])
        return jacobian

    def derivative(self, index: int, size: int) -> "BlackBox":
        """`jacobian` as a black box in its turn. `size` is that of the input."""
        return Derivative(self, index, size)


class Derivative(BlackBox):
    def __init__(self, parent: BlackBox, index: int, size: int) -> None:
        self.parent, self.index, self.rowwise = parent, index, parent.rowwise
        self.shape = (*parent.shape, parent.columns(size, index))

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return self.parent.jacobian(inputs, self.index)

    def noise(self, inputs: Arrays) -> np.ndarray:
        return self.parent.noise(inputs)[..., None] / self.steps(inputs, self.index)[: self.shape[-1]]

    def steps(self, inputs: Arrays, index: int) -> np.ndarray:
        return self.parent.steps(inputs, index)


# A graph can hold a number but not an object. Those in a graph are kept alive by their first ancestor.
_IN_GRAPHS: "WeakValueDictionary[int, BlackBox]" = WeakValueDictionary()


def _run(box: BlackBox, inputs: Sequence[Tensor]) -> Tensor:
    values = box.forward([tensor.numpy(force=True).copy() for tensor in inputs])
    return inputs[0].new_tensor(np.array(values, order="C"))


@torch.library.custom_op("mlpot::black_box", mutates_args=())
def _run_in_graph(key: int, shape: Sequence[int], inputs: Sequence[Tensor]) -> Tensor:
    result = _run(_IN_GRAPHS[key], inputs)
    if list(result.shape) != list(shape):
        raise InputError("the shape of the result depends on the values, which a compiled graph cannot allow")
    return result


@_run_in_graph.register_fake
def _(key: int, shape: Sequence[int], inputs: Sequence[Tensor]) -> Tensor:
    return inputs[0].new_empty(shape)


def _register(box: BlackBox) -> int:
    ancestor = box
    while isinstance(ancestor, Derivative):
        ancestor = ancestor.parent
    vars(ancestor).setdefault("_in_graphs", []).append(box)
    _IN_GRAPHS[id(box)] = box
    return id(box)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(box: BlackBox, *inputs: Tensor) -> Tensor:
        if any(map(is_symbolic, inputs)):
            return _run_in_graph(_register(box), box.shape, inputs)
        return _run(box, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.box = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, tensor in enumerate(ctx.saved_tensors):
            if cotangent is not None and ctx.needs_input_grad[index + 1]:
                jacobian, weights = _jacobian(ctx.box, ctx.saved_tensors, index), cotangent[..., None]
                # A result that is NaN and is not used must not spoil the others.
                terms = weights * torch.where((weights == 0) & jacobian.isnan(), 0, jacobian)
                if ctx.box.rowwise and index == 0:
                    gradients[1] = terms.sum(list(range(1, terms.ndim)))
                else:
                    gradients[index + 1] = terms[None].sum(list(range(terms.ndim))).reshape(tensor.shape)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        parts = []
        with saved_primals(ctx) as inputs:
            for index, tangent in enumerate(tangents):
                if tangent is not None:
                    jacobian = _jacobian(ctx.box, inputs, index)
                    rows = ctx.box.rowwise and index == 0
                    parts.append((jacobian * tangent.reshape(-1, *[1] * (jacobian.ndim - 1) * rows)).sum(-1))
            return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], box: BlackBox, *inputs: Tensor) -> tuple[Tensor, int]:
        samples = (
            [x if axis is None else x.select(axis, k) for x, axis in zip(inputs, axes[1:], strict=True)]
            for k in range(info.batch_size)
        )
        return torch.stack([_Apply.apply(box, *sample) for sample in samples]), 0


def _jacobian(box: BlackBox, inputs: Sequence[Tensor], index: int) -> Tensor:
    return _Apply.apply(box.derivative(index, int(inputs[index].numel())), *inputs)
