"""What code under a mask does beyond its own variables: writes to arrays and objects, and calls."""

import builtins
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.builtins import is_instance, is_subclass, length
from mlpot.tracer.constants import Constant, writable
from mlpot.tracer.context import Context, package_of
from mlpot.tracer.control.build import HOOKS
from mlpot.tracer.control.flow import Flow
from mlpot.tracer.control.merging import is_numeric, merged
from mlpot.tracer.control.syntax import OPERATORS, with_masks
from mlpot.tracer.library_calls import Callee
from mlpot.tracer.rewriting import rewritten

_CONTAINERS = (list, dict, set, deque)
_IMMUTABLE = (str, bytes, tuple, int, float, complex, frozenset, range, np.generic)
_READING_METHODS = frozenset(
    ["get", "keys", "values", "items", "index", "count", "copy", "__getitem__", "__contains__"]
    + ["union", "intersection", "difference", "issubset", "issuperset", "isdisjoint"]
)
_WRITING_METHODS = frozenset(["__setitem__", "fill", "sort", *(f"__i{name}__" for name in OPERATORS)])
_PURE_MODULES = ("builtins", "_operator", "itertools", "_functools", "_bisect", "math", "cmath", "copy")
_WITH_EFFECTS = frozenset(
    [getattr(builtins, name) for name in ("print", "next", "setattr", "delattr", "exec", "open", "input")]
    + [getattr(operator, name) for name in ("setitem", "delitem", *(f"i{name}" for name in OPERATORS))]
)


class Effects:
    """Each either happens only where the mask holds, or first settles the mask."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._tracer = flow, flow.tracer
        self._running: list[CodeType] = []

    def made(self, value: Any) -> Any:
        """Note a new object, which the side that made it may change freely."""
        if self._tracer.mask is not None:
            self._tracer.mask.made[id(value)] = value
        return value

    def begun(self, instance: Any) -> None:
        """At the start of `__init__`, which may also be called to reset an old object."""
        if self._tracer.mask is not None and getattr(instance, "__dict__", None) == {}:
            self.made(instance)

    def _is_private(self, value: Any) -> bool:
        return self._tracer.mask is None or id(value) in self._tracer.mask.made

    def about_to_change(self, value: Any) -> Any:
        if not self._is_private(value):
            self._flow.settle()
        return value

    def iterable(self, value: Any) -> Any:
        return self.about_to_change(value) if isinstance(value, Iterator) else value

    def target(self, owner: Any) -> Any:
        """For an assignment to an item or an attribute."""
        return owner if self._is_private(owner) else _Target(self, owner)

    def stored(self, new: Any, old: Callable[[], Any]) -> Any:
        """What to put in a place that all sides share."""
        if self._tracer.mask is None:
            return new
        try:
            earlier = old()
        except (NameError, AttributeError):
            self._flow.settle()
            return new
        return merged(self._tracer.mask.flag, new, earlier)

    def updated(self, name: str, value: Any, other: Any) -> Any:
        """`value += other`, or the same with the operator of that name."""
        if not self._is_private(value):
            if is_numeric(value) and getattr(value, "shape", None):
                self.set_item(value, ..., getattr(operator, f"__{name}__")(value, other))
                return value
            if not isinstance(value, TracedArray) and hasattr(value, f"__i{name}__"):
                result = self.callee(getattr(value, f"__i{name}__"))(other)
                if result is not NotImplemented:
                    return result
        return getattr(operator, f"__i{name}__")(value, other)

    def item_to_update(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, dict) and key not in owner:
            self._flow.settle()
        if is_numeric(owner):
            return _Update(
                lambda name, value, other: getattr(operator, f"__{name}__")(value, other), owner[key]
            )
        return _Update(self.updated, owner[key])

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        tracer, mask = self._tracer, self._tracer.mask
        if mask is not None and is_numeric(owner):
            if holds_traced(key):
                writable(owner, tracer)[key] = value
                return
            value = np.where(mask.flag, value, owner[key])
            with self._flow.unmasked():
                owner[key] = value
        elif type(owner) is list and not isinstance(key, slice) or isinstance(owner, dict) and key in owner:
            owner[key] = self.stored(value, lambda: owner[key])
        else:
            self.callee(owner.__setitem__)(key, value)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        member = getattr(type(owner), name, None)
        if isinstance(owner, TracedArray | np.ndarray):
            self._flow.settle()
        if isinstance(member, property) and member.fset is not None:
            self.callee(member.fset)(owner, value)
        else:
            setattr(owner, name, self.stored(value, partial(getattr, owner, name)))

    def callee(self, function: Any) -> Any:
        """What to call instead. This comes before the arguments are computed, which may read values."""
        if self._tracer.mask is None:
            return function
        if isinstance(function, partial):
            return partial(self.callee(function.func), *function.args, **function.keywords)
        if isinstance(function, type):
            return lambda *args, **kwargs: self._construct(function, args, kwargs)
        if not isinstance(function, FunctionType | MethodType | BuiltinFunctionType):
            is_compiled = isinstance(function, Callee) and not isinstance(function.stands_for, np.ufunc)
            if not is_compiled and isinstance(function.__call__, MethodType):
                return self.callee(function.__call__)
        plain, owner = getattr(function, "__func__", function), getattr(function, "__self__", None)
        if isinstance(plain, FunctionType) and HOOKS in plain.__globals__:
            hooked = _with_hooks(plain)
            if hooked is not None:
                bound = hooked if plain is function else MethodType(hooked, owner)
                return self._followed(bound, hooked.__code__)
        elif self._changes_only_arrays(function, owner):
            return partial(self._call_on_arrays, function, owner)
        self._flow.settle()
        return function

    def _construct(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = kind(*map(self.iterable, args), **kwargs)
        return self.made(result) if all(result is not each for each in args) else result

    def _followed(self, function: Any, code: CodeType) -> Any:
        # A recursion that only the values end would go on for ever.
        if self._running.count(code) > 1:
            self._flow.settle()

        def call(*args: Any, **kwargs: Any) -> Any:
            self._running.append(code)
            try:
                result = function(*args, **kwargs)
                return self.made(result) if code.co_flags & inspect.CO_GENERATOR else result
            finally:
                self._running.pop()

        return call

    def _changes_only_arrays(self, function: Any, owner: Any) -> bool:
        if owner is None or isinstance(owner, ModuleType):
            if not isinstance(function, FunctionType | BuiltinFunctionType):
                return False
            is_pure = function.__module__ in _PURE_MODULES and "insort" not in function.__name__
            return is_pure and function not in _WITH_EFFECTS or function in (length, is_instance, is_subclass)
        if isinstance(owner, _CONTAINERS):
            return function.__name__ in _READING_METHODS or self._is_private(owner)
        if isinstance(owner, np.ndarray) and not is_numeric(owner):
            return function.__name__ in _READING_METHODS
        if function.__name__ in _WRITING_METHODS and not isinstance(owner, TracedArray | Constant):
            return False
        is_stand_in = package_of(type(owner).__module__) == "mlpot" and not isinstance(owner, Context)
        return (
            is_stand_in
            or isinstance(owner, (*_IMMUTABLE, type))
            and isinstance(function, BuiltinFunctionType)
        )

    def _call_on_arrays(self, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traced arrays mask a write themselves. One to a constant is found afterwards, and made again."""
        out = kwargs.get("out")
        given = (owner, *args, *kwargs.values(), *(out if type(out) is tuple else ()))
        arrays = [each for each in given if type(each) in (Constant, np.ndarray) and each.flags.writeable]
        copies = [np.array(each) for each in arrays]
        result = function(*map(self.iterable, args), **kwargs)
        for array, before in zip(arrays, copies, strict=True):
            if not isinstance(array, TracedArray) and array.tobytes() != before.tobytes():
                after = np.array(array)
                array[...] = before
                self.set_item(array, ..., after)
        return self.made(result) if isinstance(result, Iterator) else result


def _with_hooks(function: FunctionType) -> FunctionType | None:
    """Code that is not rewritten from the start, such as ASE's, is so once it is called under a mask."""
    code = function.__code__
    if HOOKS in code.co_names:
        return function
    if (code := rewritten(code, (with_masks,))) is function.__code__:
        return None
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Update:
    """An item or an attribute, between its being read by `+=` and its being written."""

    def __init__(self, update: Callable[[str, Any, Any], Any], value: Any) -> None:
        self._update, self._value = update, value

    def apply(self, name: str, other: Any) -> Any:
        return self._update(name, self._value, other)


for _name in OPERATORS:
    setattr(_Update, f"__i{_name}__", partialmethod(_Update.apply, _name))


class _Target:
    """Stands for an object on the left of `=` or `+=`."""

    def __init__(self, effects: Effects, owner: Any) -> None:
        object.__setattr__(self, "_parts", (effects, owner))

    def __getitem__(self, key: Any) -> Any:
        effects, owner = object.__getattribute__(self, "_parts")
        return effects.item_to_update(owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        effects, owner = object.__getattribute__(self, "_parts")
        effects.set_item(owner, key, value)

    def __getattribute__(self, name: str) -> Any:
        effects, owner = object.__getattribute__(self, "_parts")
        return _Update(effects.updated, getattr(owner, name))

    def __setattr__(self, name: str, value: Any) -> None:
        effects, owner = object.__getattribute__(self, "_parts")
        effects.set_attribute(owner, name, value)
