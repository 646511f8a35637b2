"""Ways to trace a library function by running the real one, so that every option keeps its meaning."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import has_values, values_of
from mlpot.errors import TraceError
from mlpot.tracer.array import TracedArray, common, holds_traced, is_inexact, traced_in
from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import Context, current_line
from mlpot.tracer.source_lines import describe_line

_LARGEST_LINEAR_INPUT = 5000


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`change` applied to all that is in nested lists, tuples, sets and dictionaries."""
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(change, item) for item in value)
    if type(value) in (list, tuple, set):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def _read(array: TracedArray) -> Any:
    array.tracer.before_reading(array)
    return values_of(array.tensor)[()]


def real(value: Any) -> Any:
    """With the values in place of each traced array."""
    return mapped(lambda item: _read(item) if isinstance(item, TracedArray) else item, value)


def rearrange(
    tracer: Context, function: Any, data: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For a function that only moves the entries of the arguments at `data`: move their indices instead."""
    pool: list[Any] = [np.zeros(1, bool)]

    def numbered(value: Any) -> np.ndarray:
        array, start = TracedArray(tracer, tracer.contents(value)), sum(map(len, pool))
        pool.append(array.reshape(-1))
        return np.arange(start, start + int(array.size)).reshape([int(size) for size in array.shape])

    def run(power: int) -> tuple[Any, Any]:
        given = [
            mapped(lambda numbers: numbers**power, shadows[k]) if k in data else real(argument)
            for k, argument in enumerate(args)
        ]
        return function(*given, **real(kwargs)), given[data[0]]

    shadows = {k: mapped(numbered, argument) for k, argument in enumerate(args) if k in data}
    (moved, first), (squares, _) = run(1), run(2)
    base, entries = args[data[0]], tracer.call(np.concatenate, (pool,), {})

    def gather(numbers: Any, squared: Any) -> Any:
        if not np.array_equal(np.square(numbers), squared):
            raise TraceError(f"this form of {function.__name__} does more than move entries")
        if isinstance(base, TracedArray) and np.may_share_memory(numbers, first):
            places = tracer.tensor(np.asarray(numbers, int))[None]
            return base.view_through(lambda tensor: tensor.flatten()[places - 1][0])
        return entries[np.asarray(numbers, int) if np.ndim(numbers) else int(numbers)]

    if isinstance(moved, list | tuple):
        return type(moved)(map(gather, moved, squares))
    return gather(moved, squares)


def apply_linear(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a function that is linear in its one traced argument: find its matrix, column by column."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    name, *others = (name for name, value in bound.arguments.items() if holds_traced(value))
    tensor = tracer.tensor(bound.arguments[name])
    shape, size = [int(length) for length in tensor.shape], int(tensor.numel())
    if others or size > _LARGEST_LINEAR_INPUT:
        raise TraceError(f"{function.__name__} is supported for one small traced argument only")

    def image(vector: np.ndarray) -> Any:
        bound.arguments[name] = vector.reshape(shape).copy()
        return function(*bound.args, **bound.kwargs)

    matrix = np.stack([image(np.eye(1, size, k)) for k in range(size)], axis=-1)
    sample = np.random.default_rng(0).normal(size=size)
    expected = image(sample)
    if not np.allclose(matrix @ sample, expected, rtol=1e-10, atol=1e-10 * np.abs(matrix).max()):
        raise TraceError(f"this form of {function.__name__} is not linear")
    result = torch.matmul(*common(tracer.tensor(matrix), tensor.flatten()))
    return tracer.wrap(result.unbind() if isinstance(expected, tuple | list) else result)


class _WithoutGradient(torch.autograd.Function):
    """Real numbers that depend on `inputs` in an unknown way. They may steer the code, but not its result."""

    generate_vmap_rule = True

    @staticmethod
    def forward(reason: str, values: Tensor, *inputs: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.reason, ctx.count, ctx.values = inputs[0], len(inputs), inputs[1].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if not has_values(gradient) or values_of(gradient).any():
            raise TraceError(ctx.reason)
        return (None,) * ctx.count

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return torch.full_like(ctx.values, torch.nan)


def without_gradient(tracer: Context, name: str, result: Any, inputs: Any) -> Any:
    """The result of real code that was given the values of `inputs`. Integers and flags are whole."""
    reason = f"{name} has no known derivative"
    line = describe_line(current_line())
    tensors = [array.tensor for array in traced_in(inputs) if is_inexact(array.tensor)]

    def guard(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic | int | float | complex | str):
            raise TraceError(reason)
        kind = np.asarray(value).dtype.kind
        if kind in "fc" and tensors:
            return tracer.wrap(_WithoutGradient.apply(reason + line, tracer.tensor(value), *tensors))
        if kind in "US":
            tracer.wrote_text = True
        # Lists of indices are all that an array of objects may hold.
        if kind == "O" and any(
            np.asarray(item).dtype.kind not in "biu" and np.size(item) for item in np.ravel(value)
        ):
            raise TraceError(reason)
        return as_constant(value) if isinstance(value, np.ndarray) else value

    return mapped(guard, result)


def call_on_values(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the real function. That is enough wherever its results serve as indices or conditions."""
    name = getattr(function, "__name__", type(function).__name__)
    given = mapped(lambda value: np.array(value) if type(value) is Constant else value, real((args, kwargs)))
    before = mapped(lambda value: value.tobytes() if isinstance(value, np.ndarray) else None, given)
    result = function(*given[0], **given[1])
    if before != mapped(lambda value: value.tobytes() if isinstance(value, np.ndarray) else None, given):
        raise TraceError(f"{name} writes to its arguments, and mlpot cannot follow it")
    return without_gradient(tracer, name, result, (args, list(kwargs.values())))
