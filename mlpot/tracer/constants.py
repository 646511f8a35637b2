"""Arrays that do not depend on the traced inputs, until a traced value is written into one.

They are real NumPy arrays, so they can steer Python code and go to any library, and still compile.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from mlpot.compiler.values import has_values, values_of
from mlpot.errors import TraceError
from mlpot.tracer.array import TracedArray, all_of, holds_traced, require_no_twin, traced_in
from mlpot.tracer.context import Context


class Constant(np.ndarray):
    """A real array whose memory belongs to the traced call."""

    # All that share its memory, by id, once there is more than one.
    aliases: "WeakValueDictionary[int, Constant] | None" = None
    twins: tuple[Any, ...] = ()  # as for a `TracedArray`

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, Constant) and self.base is not None and _owner(self) is _owner(parent):
            self.join(parent)

    def join(self, other: "Constant") -> None:
        if other.aliases is None:
            other.aliases = WeakValueDictionary({id(other): other})
        self.aliases = other.aliases
        self.aliases[id(self)] = self

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A subclass would otherwise get mutable 0-d arrays where NumPy gives numbers.
        if return_scalar:
            return array[()]
        return array if isinstance(array, Constant) else array.view(Constant)

    def __getitem__(self, key: Any) -> Any:
        if not holds_traced(key) or self.dtype.kind not in "biufc":
            return super().__getitem__(key)
        return _Indexed(next(traced_in(key)).tracer, self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        value = value if self.dtype == object else Context.array_inside(value)
        traced = next(traced_in((key, value)), None)
        if traced is None or self.dtype.kind not in "biufc":
            return super().__setitem__(key, value)
        if self.dtype.kind in "biu" and not holds_traced(key) and has_values(traced.tensor):
            return super().__setitem__(key, values_of(traced.tracer.tensor(value)))
        traced.tracer.attempt(writable, self, traced.tracer)[key] = value

    def fill(self, value: Any) -> None:
        self[...] = value

    def dot(self, other: Any, out: Any = None) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return self @ other
        return np.dot(self, as_operand(other), **({} if out is None else {"out": out}))


class _Indexed(TracedArray):
    """A `Constant` under a traced index. It is promoted only by a write, as in `grid[a][b] += w`."""

    is_plain = False

    def __init__(self, tracer: Context, constant: Constant) -> None:
        super().__init__(tracer, tracer.tensor(constant))
        self._constant = constant

    @property
    def tensor(self) -> Tensor:
        return self._constant.tensor if isinstance(self._constant, TracedArray) else super().tensor

    def assign(self, values: Tensor) -> None:
        writable(self._constant, self.tracer).assign(values)


def as_operand(value: Any) -> Any:
    """A list of traced numbers as one array, which NumPy would otherwise try to read."""
    if isinstance(value, list | tuple) and (first := next(traced_in(value), None)) is not None:
        return TracedArray(first.tracer, first.tracer.tensor(value))
    return value


def _operator(name: str) -> Callable[[Constant, Any], Any]:
    inherited = getattr(np.ndarray, name)

    def apply(self: Constant, other: Any) -> Any:
        # A matrix has its own idea of a product, and real ones get their turn first.
        if name == "__mul__" and isinstance(other, TracedArray):
            return other.__rmul__(self)
        return inherited(self, as_operand(other))

    return apply


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(Constant, _form, _operator(_form))


class _Promoted(TracedArray, Constant):  # type: ignore[misc]
    """What a `Constant` turns into, in place, since the user's code already holds it."""

    def __getattribute__(self, name: str) -> Any:
        if name in _OF_THE_OLD_MEMORY:
            raise AttributeError(name, name=name, obj=self)
        return super().__getattribute__(name)


_OF_THE_OLD_MEMORY = {name for name in set(dir(np.ndarray)) - set(dir(TracedArray)) if name[0] != "_"}


def as_constant(array: np.ndarray, sources: tuple[Any, ...] = ()) -> Constant:
    """A copy of `array`, or `array` itself where it is a view of one of `sources`."""
    for source in sources:
        if type(source) is Constant and _owner(array) is _owner(source):
            view = array.view(Constant)
            view.join(source)
            return view
    return array.copy(order="K").view(Constant)


def writable(target: Any, tracer: Context) -> TracedArray:
    """`target`, made ready to take traced values, as are all the views of it."""
    if isinstance(target, TracedArray):
        return target
    if not isinstance(target, Constant):
        raise TraceError(
            "a value is written into an array that mlpot cannot follow, which loses its gradient"
        )
    require_no_twin(target)
    memory = np.asarray(_owner(target)).ravel(order="K")
    aliases = [target] if target.aliases is None else list(target.aliases.values())
    if len(aliases) == 1:
        sources: list[tuple[Any, ...]] = [(tracer.contents(target),)]
    elif len({(alias.ctypes.data, alias.shape, alias.strides) for alias in aliases}) == 1:
        sources = [(TracedArray(tracer, tracer.contents(target)), all_of, all_of)] * len(aliases)
    else:
        whole = TracedArray(tracer, tracer.contents(memory))
        sources = [(whole, *_views(tracer, alias, memory)) for alias in aliases]
    if memory.dtype.kind in "fc":
        # Compiled code could still read the memory, and must not find plausible numbers there.
        memory[...] = np.nan
    for alias, source in zip(aliases, sources, strict=True):
        alias.__class__ = _Promoted
        TracedArray.__init__(alias, tracer, *source)  # type: ignore[arg-type]
    return target  # type: ignore[return-value]


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(base := np.ndarray.base.__get__(array), np.ndarray):  # type: ignore[attr-defined]
        array = base
    return array


def _views(tracer: Context, view: np.ndarray, memory: np.ndarray) -> tuple[Any, Any]:
    """What takes the entries of `view` from a tensor that stands for `memory`, and from its ids."""
    start, shape = (view.ctypes.data - memory.ctypes.data) // memory.itemsize, view.shape
    steps = [stride // memory.itemsize for stride in view.strides]

    def of_ids(ids: np.ndarray) -> np.ndarray:
        return as_strided(ids[start:], shape, [step * ids.itemsize for step in steps])

    places = of_ids(np.arange(memory.size))
    return lambda tensor: tensor[tracer.tensor(places)], of_ids
