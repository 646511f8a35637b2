"""The optimizer's averages, laid out so that a step takes few operations and allocates next to nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM, SECOND_MOMENTUM = 0.95, 0.99
# A matrix's axes are found anew at each of the first steps, and then this rarely.
_EARLY_STEPS, _STEPS_PER_ROTATION, _STEPS_PER_COVARIANCE = 10, 40, 2
# Variances below this share of a matrix's mean are taken for that much. Without it, directions that the data
# hardly constrain would get steps as large as any, and fill with noise.
_DAMPING = 1e-3
_RULES = ("matrix", "plain", "together")

Group = dict[str, Any]
State = dict[str, Any]


def finds_axes(steps: int) -> bool:
    """Whether that step, counted from 1, finds eigenvectors. On a GPU, torch then waits for the device."""
    return steps <= _EARLY_STEPS or steps % _STEPS_PER_ROTATION == 0


class Moments:
    """For the optimizer's groups of one dtype, end to end, so that elementwise work is done once for all.

    Each group's state becomes views of these buffers, and keeps the values that it had.

    Args:
        groups: The optimizer's.
        states: One for each group.
        from_start: Whether the penalty measures the weights from where they start.

    Attributes:
        values: (numbers,) the gradient after `gather`, and the direction of the step after `precondition`.
    """

    def __init__(self, groups: Sequence[Group], states: Sequence[State], from_start: bool) -> None:
        ordered = sorted(zip(groups, states, strict=True), key=lambda pair: _RULES.index(pair[0]["rule"]))
        self._groups = [group for group, _ in ordered]
        self._parameters = [parameter for group in self._groups for parameter in group["params"]]
        counts = [sum(parameter.numel() for parameter in group["params"]) for group in self._groups]
        buffers = self._parameters[0].new_zeros((5, sum(counts)))
        self.values, self._mean, self._square, weights, start = (row.clone() for row in buffers)
        self._parts = _views(self.values, self._parameters)
        sizes = [size for group in self._groups for size in group["sizes"]]
        self._scaled = [(part, size) for part, size in zip(self._parts, sizes, strict=True) if size != 1]

        self._stacks: list[_Stack] = []
        self._formulas: list[tuple[Tensor, State]] = []
        self._matrices = [p for group in self._groups if group["rule"] == "matrix" for p in group["params"]]
        columns = (flat.split(counts) for flat in (self.values, self._mean, self._square, start))
        for (group, state), *parts in zip(ordered, *columns, strict=True):
            shape = (-1, *group["params"][0].shape[-2:]) if group["rule"] == "matrix" else (-1,)
            values, mean, square, origin = (part.view(shape) for part in parts)
            if group["rule"] == "together":
                square = values.new_zeros((len(values), len(values)))
                self._formulas.append((values, state))
            adopt(state, mean=mean, square=square)
            if group["rule"] == "matrix":
                self._stacks.append(_Stack(values, state))
                if from_start:
                    torch.cat([parameter.flatten() for parameter in group["params"]], out=origin.view(-1))
                    adopt(state, start=origin)

        penalized = sum(matrix.numel() for matrix in self._matrices)
        self._penalized, self._weights = self.values[:penalized], weights[:penalized]
        self._start = start[:penalized] if from_start else None
        self._weight_parts = _views(self._weights, self._matrices)
        elementwise = sum(counts) - sum(len(values) for values, _ in self._formulas)
        self._adam = [flat[:elementwise] for flat in (self.values, self._mean, self._square)]

    def gather(self) -> None:
        """Copy the parameters' gradients, each in units of that parameter's size."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        torch._foreach_copy_(self._parts, gradients)
        for part, size in self._scaled:
            part.mul_(size)

    def penalize(self, strength: float, loss: Tensor) -> None:
        """Add the gradient of `strength * loss` times the squares of the matrices, at a fixed `loss`."""
        if self._matrices:
            torch._foreach_copy_(self._weight_parts, self._matrices)
            if self._start is not None:
                self._weights.sub_(self._start)
            self._penalized.addcmul_(self._weights, loss, value=2 * strength)

    def precondition(self, steps: int) -> None:
        """Take the gradient into the averages, at a step counted from 1."""
        for stack in self._stacks:
            stack.to_axes(steps)
        values, mean, square = self._adam
        self._mean.lerp_(self.values, 1 - MOMENTUM)
        square.lerp_(values.mul_(values), 1 - SECOND_MOMENTUM)
        values.copy_(square)
        for stack in self._stacks:
            stack.damp()
        torch.div(mean, values.sqrt_().add_(1e-12), out=values)
        for stack in self._stacks:
            stack.from_axes()
        for gradient, state in self._formulas:
            covariance = state["square"].lerp_(torch.outer(gradient, gradient), 1 - SECOND_MOMENTUM)
            variances, axes = torch.linalg.eigh(covariance)
            spreads = (variances.abs() + 1e-12 * variances[-1]).sqrt() + 1e-12
            torch.mv(axes, state["mean"] @ axes / spreads, out=gradient)

    def move(self, steps: int, share: Tensor) -> None:
        """Take that `share` of a step at each group's learning rate."""
        correction = (1 - SECOND_MOMENTUM**steps) ** 0.5 / (1 - MOMENTUM**steps)
        rates = [-correction * group["lr"] * size for group in self._groups for size in group["sizes"]]
        shares = [share.to(self.values.dtype)] * len(rates)
        torch._foreach_addcmul_(self._parameters, self._parts, shares, rates)


class _Stack:
    """Matrices of one shape. Their `values`, (matrices, rows, columns), are rotated in place."""

    def __init__(self, values: Tensor, state: State) -> None:
        count, rows, columns = values.shape
        left, right = (
            torch.eye(size, dtype=values.dtype, device=values.device).repeat(count, 1, 1)
            for size in (rows, columns)
        )
        adopt(state, rows=torch.zeros_like(left), columns=torch.zeros_like(right), left=left, right=right)
        self._state, self._values, self._left, self._right = state, values, left, right
        # Making a view takes as long as a small product.
        self._values_t, self._left_t, self._right_t = values.mT, left.mT, right.mT
        self._half, self._sums = torch.empty_like(values), values.new_empty((count, 1, 1))
        self._damping = _DAMPING / (rows * columns)

    def to_axes(self, steps: int) -> None:
        state, values = self._state, self._values
        if steps <= _EARLY_STEPS or steps % _STEPS_PER_COVARIANCE == 0:
            state["rows"].baddbmm_(values, self._values_t, beta=SECOND_MOMENTUM, alpha=1 - SECOND_MOMENTUM)
            state["columns"].baddbmm_(self._values_t, values, beta=SECOND_MOMENTUM, alpha=1 - SECOND_MOMENTUM)
        if finds_axes(steps):
            left, right = _axes(state["rows"]), _axes(state["columns"])
            # Adam's averages are carried over, taking the entries along the old axes as independent.
            from_left, from_right = left.mT @ self._left, self._right_t @ right
            state["mean"].copy_(from_left @ state["mean"] @ from_right)
            state["square"].copy_(from_left.square() @ state["square"] @ from_right.square())
            self._left.copy_(left)
            self._right.copy_(right)
        torch.bmm(torch.bmm(self._left_t, values, out=self._half), self._right, out=values)

    def damp(self) -> None:
        """While the values are variances."""
        self._values.add_(torch.sum(self._values, (1, 2), True, out=self._sums), alpha=self._damping)

    def from_axes(self) -> None:
        torch.bmm(torch.bmm(self._left, self._values, out=self._half), self._right_t, out=self._values)


def adopt(state: State, **tensors: Tensor) -> None:
    """Put `tensors` into `state`, with the values that a checkpoint has left there, if any."""
    for name, tensor in tensors.items():
        if name in state:
            tensor.copy_(torch.as_tensor(state[name], dtype=tensor.dtype))
        state[name] = tensor


def _views(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters]) if parameters else ()
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def _axes(covariances: Tensor) -> Tensor:
    scaled = covariances / (covariances.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30)
    scaled.diagonal(dim1=1, dim2=2).add_(1e-7)
    try:
        return torch.linalg.eigh(scaled)[1]
    except torch.linalg.LinAlgError:
        # In float32 the iteration now and then fails on many equal eigenvalues.
        return torch.linalg.svd(scaled.double())[0].to(scaled.dtype)
