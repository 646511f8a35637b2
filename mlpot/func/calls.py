"""A call with any arguments and results, as one from a list of tensors to a list of arrays."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import first_sample, is_symbolic
from mlpot.errors import InputError
from mlpot.tracer.fallbacks import mapped

_Result = TypeVar("_Result")

# The attribute in which each of this package's wrappers keeps the user's function.
SOURCE = "_mlpot_source"


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


class Call:
    """A function and the arguments of one call, with the tensors taken out."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "the function")
        self.tensors: list[Tensor] = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self._template = mapped(lambda x: _SLOT if isinstance(x, Tensor) else _own_copy(x), (args, kwargs))
        if not self.tensors:
            raise InputError("at least one argument must be a tensor")
        inexact = [x.dtype.to_real() for x in self.tensors if x.is_floating_point() or x.is_complex()]
        self.dtype = reduce(torch.promote_types, inexact) if inexact else torch.float64
        self.device = self.tensors[0].device

    def arguments(self, values: Sequence[Any], change: Callable[[Any], Any]) -> tuple[Any, Any]:
        """With `values` in the tensors' places, and `change` applied to all else."""
        remaining = iter(values)
        return mapped(lambda leaf: next(remaining) if leaf is _SLOT else change(leaf), self._template)

    def run(self, values: Sequence[Any]) -> Any:
        """The real function's results as arrays, with `values` in the tensors' places."""
        args, kwargs = self.arguments(values, _own_copy)
        with np.errstate(all="ignore"):
            return map_results(self._as_array, self.function(*args, **kwargs))

    def _as_array(self, result: Any) -> np.ndarray:
        array = result.numpy(force=True) if isinstance(result, Tensor) else np.asarray(result)
        if array.dtype.kind not in "biufc":
            raise InputError(f"{self.name} must return numbers or arrays, not a {type(result).__name__}")
        return array

    def key(self) -> tuple[Any, ...]:
        """The same for calls that are likely to take the same path."""
        plain = [leaf for leaf in leaves(self._template) if isinstance(leaf, bool | int | str)]
        return *plain, *((tuple(map(int, x.shape)), x.dtype) for x in self.tensors)

    def sample(self) -> list[np.ndarray]:
        """The tensors' values; the first row's under `vmap`, and made-up ones while a graph is recorded."""
        random = np.random.default_rng(0)

        def made_up(tensor: Tensor) -> np.ndarray:
            values = random.uniform(0.25, 0.75, [int(size) for size in tensor.shape])
            return np.asarray(values).astype(str(tensor.dtype).removeprefix("torch."))

        return [made_up(x) if is_symbolic(x) else first_sample(x) for x in self.tensors]


_SLOT = object()


def _own_copy(value: Any) -> Any:
    # `torch.compile` turns a Python number that has varied into a symbol.
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def map_results(change: Callable[[Any], Any], result: Any) -> Any:
    """`change` applied to an array, or to each in a tuple, list or dictionary. A list of numbers is one."""
    if isinstance(result, dict):
        return {key: map_results(change, item) for key, item in result.items()}
    if isinstance(result, tuple):
        return tuple(map_results(change, item) for item in result)
    if isinstance(result, list) and any(getattr(item, "ndim", 0) for item in result):
        return [map_results(change, item) for item in result]
    # A Python integer is what `return 0` gives on one branch of a real function.
    return change(float(result) if type(result) is int else result)


def outside_transforms(work: Callable[[], _Result]) -> _Result:
    """Torch keeps `vmap`, `grad` and tracing modes for each thread, so a new one has none of them."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def for_torch_compile(run: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, in a form that `torch.compile` records the tensor operations of without reading its code."""
    recorded = torch.compiler.allow_in_graph(lambda args, kwargs: run(*args, **kwargs))
    skipped = torch.compiler.disable(run)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _fits_in_a_graph([args, list(kwargs.values())]):
            return recorded(args, kwargs)
        return skipped(*args, **kwargs)

    wrapper.__name__ = wrapper.__qualname__ = getattr(function, "__name__", type(function).__name__)
    wrapper.__doc__ = function.__doc__
    vars(wrapper)[SOURCE] = function
    return wrapper


def _fits_in_a_graph(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_fits_in_a_graph(item) for item in value])  # noqa: C419
    return value is None or isinstance(value, (Tensor, int, float, str))
