"""What numba has compiled, as the Python code that it was compiled from.

Numba freezes globals and lets integers overflow, so the two can differ. The comparison with the real
function finds that out. Numba is never imported here: code that uses it has done so.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from mlpot.compiler.values import has_values, is_recording
from mlpot.tracer.array import traced_in
from mlpot.tracer.context import Context, package_of
from mlpot.tracer.watch import Reads

_DECORATORS = ("jit", "njit")


class _List(list[Any]):
    @classmethod
    def empty_list(cls, *_: Any, **__: Any) -> "_List":
        return cls()


class _Dict(dict[Any, Any]):
    @classmethod
    def empty(cls, *_: Any, **__: Any) -> "_Dict":
        return cls()


def is_of_numba(value: Any) -> bool:
    owners = [type(value), *[value] * isinstance(value, type | FunctionType)]
    return any(package_of(owner.__module__) == "numba" for owner in owners)


class JittedCode:
    """Gives the stand-ins for numba's objects in one traced call."""

    def __init__(
        self, tracer: Context, rebind: Callable[[Any], Any], reads: Reads, compiled: Callable[..., Any]
    ) -> None:
        """`compiled` runs a function for real, on the values of its arguments."""
        self._tracer, self._rebind, self._reads, self._compiled = tracer, rebind, reads, compiled

    def stand_in(self, value: Any) -> Any:
        numba = sys.modules["numba"]
        if isinstance(value, numba.types.Number | numba.types.Boolean):
            return self._rebind(np.dtype(value.name).type)
        if isinstance(value, numba.types.Type):
            return value
        if isinstance(value, type):
            if hasattr(value, "class_type"):
                return self._class(value.class_type)
            return {numba.typed.List: _List, numba.typed.Dict: _Dict}.get(value, value)
        if isinstance(value, numba.typed.List | numba.typed.Dict):
            return self._container(value, isinstance(value, numba.typed.Dict))
        if hasattr(getattr(value, "_numba_type_", None), "class_type"):
            return self._instance(value, numba.typeof(value).class_type)
        if hasattr(value, "py_func"):
            return self._function(value)
        if hasattr(value, "nin") and value.signature is None:
            return self._rebind(np.vectorize(value.__wrapped__))
        if any(value is getattr(numba, name) for name in _DECORATORS):
            return _undecorated
        return partial(self._compiled, value) if hasattr(value, "nin") else value

    def _function(self, jitted: Any) -> Callable[..., Any]:
        source, self._tracer.has_jitted_source = self._rebind(jitted.py_func), True

        def search(*args: Any, **kwargs: Any) -> Any:
            """Far quicker than its source, and indices have no gradient."""
            given = [array.tensor for array in traced_in([args, list(kwargs.values())])]
            if given and all(map(has_values, given)):
                with self._tracer.trial():
                    return self._compiled(jitted, *args, **kwargs)
            return source(*args, **kwargs)

        function = search if _gives_only_indices(jitted) and not is_recording() else source
        vars(function)["py_func"] = source
        return function

    def _class(self, description: Any) -> type:
        each = self._rebind
        members = {name: each(method.py_func) for name, method in description.jit_methods.items()}
        for name, method in description.jit_static_methods.items():
            members[name] = staticmethod(each(method.py_func))
        for name, methods in description.jit_props.items():
            members[name] = property(*(each(methods[k].py_func) for k in ("get", "set") if k in methods))
        return type(description.class_name, (), members)

    def _instance(self, value: Any, description: Any) -> Any:
        copy: Any = object.__new__(self._class(description))
        for name in description.struct:
            self._watch(value, name, partial(getattr, value, name))
            vars(copy)[name] = self._rebind(getattr(value, name))
        return copy

    def _container(self, value: Any, is_dictionary: bool) -> Any:
        self._watch(value, "", lambda: value)
        if is_dictionary:
            return _Dict({key: self._rebind(item) for key, item in value.items()})
        return _List(map(self._rebind, value))

    def _watch(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        """By value, since numba gives a new object each time."""
        label = name or f"a {type(owner).__name__}"
        self._reads.add(owner, name, lambda places: places.value(lambda: _contents(read()), label))


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, sys.modules["numba"].typed.Dict):
        return tuple(map(_contents, value.items()))
    if isinstance(value, tuple | list | sys.modules["numba"].typed.List):
        return tuple(map(_contents, value))
    # An object of a compiled class is watched by itself.
    return None if is_of_numba(value) else value


def _gives_only_indices(jitted: Any) -> bool:
    types = sys.modules["numba"].types

    def are_indices(kind: Any) -> bool:
        if isinstance(kind, types.BaseTuple):
            return all(map(are_indices, kind.types))
        if isinstance(kind, types.Array | types.List):
            return are_indices(kind.dtype)
        return isinstance(kind, types.Integer | types.Boolean)

    results = [signature.return_type for signature in jitted.nopython_signatures]
    return bool(results) and all(
        are_indices(kind) and isinstance(kind, types.IterableType | types.BaseTuple) for kind in results
    )


def _undecorated(function: Any = None, *signatures: Any, **options: Any) -> Any:
    is_function = callable(function) and not is_of_numba(function)
    return function if is_function else lambda decorated: decorated
