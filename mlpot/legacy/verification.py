"""Comparing a traced function with the same function as real NumPy runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.errors import WrapError
from mlpot.legacy.user_function import UserFunction

# A hard cutoff or a kink may lie within one step of a sample, but hardly within all of them.
_STEPS = (1e-4, 1e-5, 1e-6)
_ROUNDING = 100 * np.finfo(float).eps


def real_values(
    function: UserFunction, first: np.ndarray, arguments: Mapping[str, Any], shape: tuple[int, ...]
) -> np.ndarray:
    """The function's result in real NumPy, which must have `shape`."""
    result = function.run(first, arguments)
    values = np.asarray(None if isinstance(result, tuple | dict) else result)
    if values.dtype.kind not in "iuf" or (values.shape != shape and (shape or values.size != 1)):
        found = (
            f"an array of shape {values.shape} and type {values.dtype}"
            if values.ndim
            else f"a {type(result).__name__}"
        )
        wanted = (
            "one real energy for each distance in the array it is given"
            if shape
            else "the energy as one real number"
        )
        raise WrapError(f"{function.name} must return {wanted}, but returned {found}")
    return values.astype(float).reshape(shape)


def verify(
    function: UserFunction,
    first: np.ndarray,
    arguments: Mapping[str, Any],
    differentiable: Sequence[str],
    shape: tuple[int, ...],
    traced: Sequence[str] = (),
) -> None:
    """Raise unless tracing gives NumPy's values, and the slopes of its finite differences.

    Args:
        function: What to check.
        first: Its first argument.
        arguments: All the others.
        differentiable: Which of those need gradients, as the first does.
        shape: Of the result. Its entries are checked one by one, except those that are not finite.
        traced: Which arguments will be tensors in use, though they need no gradient.
    """
    expected = real_values(function, first, arguments, shape)
    finite = np.isfinite(expected)
    if not finite.any():
        raise WrapError(f"{function.name} returns NaN or infinity in plain NumPy")
    if not close(real_values(function, first, arguments, shape), expected, 1e-12):
        raise WrapError(
            f"{function.name} gives different results for the same input, so it is random or keeps state"
        )

    start = [first, *(np.asarray(arguments[name], float) for name in differentiable)]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [torch.tensor(value, requires_grad=True) for value in start]
        tensors = dict(zip(differentiable, leaves[1:], strict=True)) | {
            name: torch.tensor(arguments[name]) for name in traced
        }
        found = function.trace(leaves[0], {**arguments, **tensors})
        if found.numel() != expected.size or not close(found.detach().numpy().reshape(shape), expected, 1e-9):
            raise WrapError(
                f"cannot wrap {function.name}: traced, it gives another energy than in plain NumPy"
            )
        gradients = _gradients(found.flatten(), leaves, np.flatnonzero(finite))

    random = np.random.default_rng(0)
    for position, name in enumerate(["its first argument", *differentiable]):
        direction = random.choice([-1.0, 1.0], start[position].shape) * random.uniform(
            0.5, 1, start[position].shape
        )
        if position > 0:
            direction = direction * (np.abs(start[position]).mean() or 1.0)
        terms = (gradients[position] * direction).reshape(finite.sum(), -1)
        agreed = np.zeros(finite.sum(), bool)
        for step in _STEPS:
            sides = []
            for sign in (1, -1):
                moved = list(start)
                moved[position] = start[position] + sign * step * direction
                changed = {name: value[()] for name, value in zip(differentiable, moved[1:], strict=True)}
                sides.append(real_values(function, moved[0], {**arguments, **changed}, shape)[finite])
            allowed = (
                1e-5 * np.linalg.norm(terms, axis=1) + 1e-7 + _ROUNDING * np.abs(expected[finite]) / step
            )
            with np.errstate(invalid="ignore"):
                agreed |= np.abs((sides[0] - sides[1]) / (2 * step) - terms.sum(1)) <= allowed
            if agreed.all():
                break
        else:
            raise WrapError(
                f"cannot wrap {function.name}: its gradient by {name} disagrees with finite differences"
            )


def close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return np.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _gradients(values: Tensor, leaves: list[Tensor], entries: np.ndarray) -> list[np.ndarray]:
    """For each leaf, the gradient of each of these entries, as (entries, *leaf.shape)."""
    if not values.requires_grad:
        return [np.zeros((len(entries), *leaf.shape)) for leaf in leaves]
    rows = [
        torch.autograd.grad(values[k], leaves, retain_graph=True, materialize_grads=True) for k in entries
    ]
    return [torch.stack(column).detach().numpy() for column in zip(*rows, strict=True)]
