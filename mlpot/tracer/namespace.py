"""Running a user's code with `np`, `math` and `float` rebound, in a private copy of all that it can reach.

NumPy's protocols see only calls that have a traced array as an argument. `np.array([x, y])`,
`math.exp(r)` and `float(e)` need the names themselves replaced. No module or object is changed.
"""

import abc
import builtins
import inspect
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from ase.calculators.calculator import equal

from mlpot.errors import TraceError
from mlpot.tracer import isolation
from mlpot.tracer.array import TracedArray
from mlpot.tracer.builtins import (
    NUMBER_TYPES,
    NumberType,
    is_instance,
    is_subclass,
    length,
    original,
    type_of,
)
from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import CALCULATORS, Context, package_of
from mlpot.tracer.control.build import HOOKS
from mlpot.tracer.control.hooks import Hooks
from mlpot.tracer.control.syntax import with_masks
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.isolation import OUTSIDE
from mlpot.tracer.jitted import JittedCode, is_of_numba
from mlpot.tracer.kept_state import LazyCopies, is_unchanged, keeps_state
from mlpot.tracer.library_calls import Callee, LibraryCalls, is_followed_class
from mlpot.tracer.library_objects import needs_stand_in
from mlpot.tracer.matrices import Matrix
from mlpot.tracer.neighbor_lists import is_compiled_search, search_form
from mlpot.tracer.records import Records, has_float_fields
from mlpot.tracer.rewriting import rewritten
from mlpot.tracer.watch import Reads

_LIBRARIES = ("numpy", "scipy", "math", "cmath", "statistics")
_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes, np.float64, np.int64, range, slice])
_NOT_COPIED = ("__dict__", "__weakref__", "__slots__", "__del__", "__init_subclass__", "_abc_impl")
_STEERING = ("__call__", "__getattr__", "__getattribute__", "__setattr__", "mro")


class _Namespace(dict[str, Any]):
    """A module's globals, each rebound when it is first read."""

    def __init__(self, source: dict[str, Any], rebinder: "Rebinder") -> None:
        super().__init__({name: value for name, value in source.items() if name.startswith("__")})
        self["__builtins__"], self._source, self._rebinder = rebinder.builtins, source, rebinder
        self[HOOKS] = rebinder.hooks
        self.pop("__warningregistry__", None)
        self.is_watched = package_of(source.get("__name__")) not in _LIBRARIES

    def __missing__(self, name: str) -> Any:
        if name in self._source:
            self[name] = self._rebinder(self._source[name])
        # One that is missing counts too, since the code may have a default for it.
        if self.is_watched and (name in self or name not in self._rebinder.builtins):
            self._rebinder.reads.add_entry(self._source, name, self._source, self)
        if name not in self:
            raise KeyError(name)
        return self[name]


class _Module:
    def __init__(self, module: ModuleType, namespace: _Namespace, rebind: Callable[[Any], Any]) -> None:
        vars(self).update(_module=module, _namespace=namespace, _rebind=rebind)

    def __getattr__(self, name: str) -> Any:
        try:
            return self._namespace[name]
        except KeyError:
            return self._rebind(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._namespace[name] = value


class Rebinder:
    """Maps each object that a function can reach to its stand-in, for one call."""

    def __init__(self, tracer: Tracer, home: str | None, isolated: bool = False) -> None:
        """`home` is the module of the function, whose package counts as the user's even if installed.

        If `isolated`, as for an ASE calculator, every package does, and code that could reach beyond the
        copy is refused before it runs.
        """
        self._tracer, self._home, self._isolated = tracer, package_of(home), isolated
        tracer.follow = self._follow
        self.reads, self._calls = Reads(), LibraryCalls(tracer, self)
        self._lazy = LazyCopies(self, self.reads)
        self._jitted = JittedCode(tracer, self, self.reads, self._calls.compiled)
        # By id, with the original, which must stay alive for its id to stay its own.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._unfinished: deque[Callable[[], Any]] = deque()
        self.builtins = vars(builtins) | {
            "len": length,
            "isinstance": is_instance,
            "issubclass": is_subclass,
            "__import__": self._import,
            **{kind.__name__: self(kind) for kind in (float, complex)},
            **{function.__name__: partial(self._calls.extreme, function) for function in (min, max)},
        }
        self.hooks = Hooks(tracer.flow, self.builtins, self)
        if isolated:
            self.builtins["open"] = lambda *args, **kwargs: tracer.attempt(
                partial(isolation.open_to_read, *args, **kwargs)
            )

    def __call__(self, value: Any) -> Any:
        return self._finished(self._stand_in(value))

    def _finished(self, result: Any) -> Any:
        # Contents are filled in afterwards, so that neither a cycle nor a long chain recurses.
        while self._unfinished:
            self._unfinished.popleft()()
        return result

    def _stand_in(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._stand_ins:
            made = self._make(value)
            self._stand_ins.setdefault(id(value), (value, made))
            self._stand_ins.setdefault(id(made), (made, made))
        return self._stand_ins[id(value)][1]

    def _make(self, value: Any) -> Any:
        kind, each = type(value), self._stand_in
        if kind in (np.ndarray, np.recarray) and has_float_fields(value.dtype):
            self.reads.add_array(value, value)
            return Records.of(self._tracer, value)
        if kind is np.ndarray:
            self.reads.add_array(value, copy := as_constant(value))
            if value.dtype == object:
                self._unfinished.append(partial(self._fill_objects, copy))
            return copy
        if kind is np.matrix:
            return Matrix(self._tracer, self._tracer.tensor(each(np.asarray(value))))
        if kind is tuple:
            return tuple(map(each, value))
        if kind in (list, set, deque, dict, defaultdict, OrderedDict):
            return self._container(value)
        if isinstance(value, TracedArray | Constant | Records | np.generic):
            return value
        if is_of_numba(value):
            return self._jitted.stand_in(value)
        if self._isolated and not isinstance(value, type | ModuleType) and not is_compiled_search(value):
            is_standard = package_of(kind.__module__) in sys.stdlib_module_names
            self._tracer.attempt(isolation.require_harmless, value, self._is_users(kind), is_standard)
        if isinstance(value, np.ndarray | torch.Tensor):
            self.reads.add_state(value)
            return value
        if kind is partial:
            self.reads.add_contents(value.keywords, value.keywords)
            return partial(
                each(value.func), *each(value.args), **{k: each(v) for k, v in value.keywords.items()}
            )
        if kind in (staticmethod, classmethod):
            return kind(each(value.__func__))
        if kind is property:
            return property(each(value.fget), each(value.fset), each(value.fdel))
        if kind is cached_property:
            return cached_property(partial(self.hooks.for_all_sides, each(value.func)))
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if kind is SimpleNamespace or (self._is_users(kind) and each(kind) is not kind):
            return self._instance(value)
        if kind is np.vectorize:
            self.reads.add_attribute(value, "pyfunc")
            value = np.vectorize(
                each(value.pyfunc), value.otypes, None, value.excluded, False, value.signature
            )
        elif _is_foreign_method(value):
            self.reads.add_state(value.__self__)
        elif not (callable(value) and hasattr(kind, "__get__") or isinstance(value, np.ufunc)):
            # It is no function, and no copy is made of it, so its data is not seen to be read.
            self.reads.add_state(value)
        if needs_stand_in(kind):
            return self._calls.stand_in(value)
        return self._callable(value) if callable(value) else value

    def _fill_objects(self, array: np.ndarray) -> None:
        for index in np.ndindex(array.shape):
            np.ndarray.__setitem__(array, index, self._stand_in(array[index]))

    def _callable(self, value: Any) -> Any:
        owner = getattr(value, "__self__", None)
        module = getattr(value, "__module__", None) or type(value if owner is None else owner).__module__
        # A function that `eval` has made, as SymPy's are, belongs to no module.
        package = "" if type(value) is FunctionType and not value.__module__ else package_of(module)
        if isinstance(value, np.ufunc):
            return Callee(value, self._calls.library)
        if getattr(value, "__objclass__", None) is np.ndarray:
            # Unbound, as ASE's `Cell` keeps them, it would work on the memory that a traced array has left.
            return lambda array, *args, **kwargs: getattr(array, value.__name__)(*args, **kwargs)
        if (form := is_unchanged if value is equal else search_form(value)) is not None:
            # A function, so that it is bound where it stands for a method.
            return lambda *args, **kwargs: self._tracer.attempt(
                partial(form, self._tracer, value, *args, **kwargs)
            )
        if package in OUTSIDE or value in (os.system, os.popen) or self._must_not_run(value, package):
            return lambda *args, **kwargs: self._tracer.attempt(
                partial(_refuse_outside, getattr(value, "__name__", package))
            )
        if value in (min, max):
            return partial(self._calls.extreme, value)
        if package in _LIBRARIES:
            return partial(self._calls.library, value) if hasattr(value, "__name__") else value
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return MethodType(self._stand_in(value.__func__), self._stand_in(owner))
        if type(value).__name__ != "fortran" and (package in sys.stdlib_module_names or package == "torch"):
            return value
        if isinstance(value, FunctionType) and {"dispatch", "registry"} <= vars(value).keys():
            return partial(self._dispatched, value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            # Uncached, so that no traced array stays behind in the user's cache.
            return _Uncached(value, self._stand_in(value.__wrapped__), self)
        return Callee(value, self._calls.compiled)

    def _dispatched(self, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call under `singledispatch`, by the type that the real run has."""
        return self(function.dispatch(original(type_of(self, first))))(first, *args, **kwargs)

    def _must_not_run(self, function: Any, package: str) -> bool:
        if not self._isolated or is_compiled_search(function):
            return False
        is_known = package in sys.stdlib_module_names or package in isolation.HARMLESS
        return isolation.changes_files(function) or (inspect.isbuiltin(function) and not is_known)

    def _container(self, value: Any, copy: Any = None) -> Any:
        """`copy` is an empty one, for a class of the user's own."""
        if copy is None:
            copy = value.copy()
            copy.clear()
        self.reads.add_contents(value, copy)
        if isinstance(value, dict):
            items = list(value.items())
            if type(value) is defaultdict:
                self._unfinished.append(
                    lambda: setattr(copy, "default_factory", self._stand_in(value.default_factory))
                )
            add = copy.update if type(copy) is type(value) else partial(dict.update, copy)
            self._unfinished.append(lambda: add((self._stand_in(k), self._stand_in(v)) for k, v in items))
        else:
            add = copy.update if isinstance(value, set) else copy.extend
            add = partial(list.extend, copy) if isinstance(value, list) else add
            self._unfinished.append(lambda: add([self._stand_in(item) for item in value]))
        return copy

    def _module(self, module: ModuleType) -> Any:
        package = package_of(module.__name__)
        followed = (*_LIBRARIES, *OUTSIDE, "os", *isolation.FILE_PACKAGES * self._isolated)
        if package == "torch" or (package in sys.stdlib_module_names and package not in followed):
            return module
        return _Module(module, self._namespace(vars(module)), self)

    def _namespace(self, source: dict[str, Any]) -> _Namespace:
        if id(source) not in self._namespaces:
            self._namespaces[id(source)] = _Namespace(source, self)
        return self._namespaces[id(source)]

    def _function(self, function: FunctionType) -> FunctionType:
        if isinstance(function.__globals__, _Namespace):
            return function
        cells = tuple(map(self._cell, function.__code__.co_freevars, function.__closure__ or ()))
        code = rewritten(function.__code__, (with_masks,)) if _is_rewritten(function) else function.__code__
        copy = FunctionType(code, self._namespace(function.__globals__), function.__name__, None, cells)

        def finish() -> None:
            copy.__defaults__ = self._stand_in(function.__defaults__)
            copy.__kwdefaults__ = self._stand_in(function.__kwdefaults__)
            vars(copy).update({k: self._stand_in(v) for k, v in vars(function).items()})
            # Nobody edits ASE's hundreds of functions in place, and each would cost time at every step.
            is_of_ase = package_of(function.__globals__.get("__name__")) == "ase"
            if self._namespace(function.__globals__).is_watched and not is_of_ase:
                self._watch_namespace(function, copy)
                # A notebook's autoreload replaces the code of a function that is in use.
                for name in ("__code__", "__defaults__", "__kwdefaults__"):
                    if getattr(function, name) is not None:
                        self.reads.add_attribute(function, name)

        self._unfinished.append(finish)
        return copy

    def _watch_namespace(self, owner: Any, copy: Any) -> None:
        """Of a function, a class or an instance, once its copy is filled."""
        for name, value in vars(owner).items():
            # ASE's classes have hundreds of methods, which nobody replaces.
            is_code = callable(value) or isinstance(value, property | classmethod)
            is_fixed = is_code and isinstance(owner, type) and package_of(owner.__module__) == "ase"
            is_own = name not in _NOT_COPIED and (callable(value) or not name.startswith("__"))
            if is_own and not is_fixed and name in vars(copy):
                self.reads.add_entry(owner, name, vars(owner), vars(copy))
        # Each place costs time at every call, and a method is given no new attributes.
        if not (isinstance(owner, FunctionType) and owner.__code__.co_varnames[:1] == ("self",)):
            self.reads.add_size(owner, copy)

    def _cell(self, name: str, cell: CellType) -> CellType:
        """One for each original, since closures that share a variable must go on sharing it."""
        if id(cell) not in self._stand_ins:
            copy = CellType()
            self._stand_ins[id(cell)] = cell, copy
            with suppress(ValueError):  # not yet assigned
                contents = cell.cell_contents
                self.reads.add(cell, name, lambda places: places.cell(cell, name))
                self._unfinished.append(lambda: setattr(copy, "cell_contents", self._stand_in(contents)))
        return self._stand_ins[id(cell)][1]

    def _is_users(self, kind: type) -> bool:
        package = package_of(kind.__module__)
        if package in (*_LIBRARIES, "torch", "mlpot") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_followed = package in (self._home, "ase", CALCULATORS) or "-packages" not in file
        is_followed |= self._isolated and package not in isolation.HARMLESS
        return is_followed and _is_plain_python(kind)

    def _class(self, kind: type) -> Any:
        if kind in NUMBER_TYPES:
            return NumberType(kind, self._tracer)
        if is_followed_class(kind):
            return self._calls.stand_in(kind)
        if package_of(kind.__module__) in OUTSIDE and not issubclass(kind, BaseException):
            return self._callable(kind)
        if not self._is_users(kind):
            return kind
        members = {
            name: value
            for name, value in vars(kind).items()
            if name not in _NOT_COPIED and not isinstance(value, MemberDescriptorType)
        }
        # Its methods' `super()` then finds the copy, by the same cell that names any other variable.
        bases = tuple(self._stand_in(base) if self._is_users(base) else base for base in kind.__bases__)
        contents = {
            name: value if name.startswith("__") and not hasattr(value, "__get__") else None
            for name, value in members.items()
        }
        if "__array__" in members:
            # NumPy's operators then leave it to the class's own, instead of asking it for a real array.
            contents.setdefault("__array_ufunc__", None)
        if keeps_state(kind):
            contents = self._lazy.methods() | contents
        # Past any metaclass of the user's, which might register the copy.
        new: Any = abc.ABCMeta.__new__ if isinstance(kind, abc.ABCMeta) else type.__new__
        copy = new(
            type(kind),
            kind.__name__,
            bases,
            contents | {"__orig_bases__": getattr(kind, "__orig_bases__", ())},
        )

        def finish() -> None:
            for name, value in members.items():
                if contents[name] is None:
                    member = self._stand_in(value)
                    is_operator = name.startswith("__") and callable(getattr(np.ndarray, name, None))
                    if is_operator and "__array__" in members and isinstance(member, property):
                        member = partialmethod(_on_arrays, member)
                    setattr(copy, name, member)
                    if isinstance(member, cached_property):
                        member.__set_name__(copy, name)
            self._watch_namespace(kind, copy)

        self._unfinished.appendleft(finish)
        return copy

    def _instance(self, value: Any) -> Any:
        kind = self._stand_in(type(value))
        if isinstance(value, tuple):
            return tuple.__new__(kind, map(self._stand_in, value))
        base: Any = next(each for each in (SimpleNamespace, dict, list, object) if isinstance(value, each))
        copy = base.__new__(kind)
        if base in (dict, list):
            self._container(value, copy)
        if keeps_state(type(value)):
            self._lazy.add(value, copy)
            return copy

        def finish() -> None:
            for name, item in _state(value).items():
                vars(copy)[name] = self._stand_in(item)
                if name not in getattr(value, "__dict__", ()):
                    self.reads.add_attribute(value, name)
            if hasattr(value, "__dict__"):
                self._watch_namespace(value, copy)

        self._unfinished.append(finish)
        return copy

    def _import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        module = __import__(name, *args, **kwargs)
        # NumPy's own C code imports through the calling frame, with a list where a statement has a tuple.
        from_statement = len(args) < 3 or not isinstance(args[2], list)
        return self(module) if from_statement else module

    def _follow(self, function: Any) -> Callable[..., Any] | None:
        """A library's function that is written in Python, to be traced as the user's are."""
        source = inspect.unwrap(function) if not isinstance(function, MethodType) else None
        return self._finished(self._function(source)) if isinstance(source, FunctionType) else None


class _Uncached:
    """A function under `lru_cache`. Calls with traced arguments go past the cache."""

    def __init__(self, cached: Any, plain: Callable[..., Any], rebind: Rebinder) -> None:
        self._cached, self._plain, self._rebind = cached, plain, rebind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if all(type(x) in _PLAIN for x in (*args, *kwargs.values())):
            read = partial(self._cached, *args, **kwargs)
            # The cache may be cleared, as it is after a parameter has changed.
            key, label = (args, *kwargs.items()), getattr(self._cached, "__name__", "a cache")
            self._rebind.reads.add(self._cached, repr(key), lambda places: places.result(read, label))
            return self._rebind(read())
        return self._plain(*args, **kwargs)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else partial(self, instance)


def _is_rewritten(function: FunctionType) -> bool:
    """Not a library's own code, nor ASE's outside its calculators, which is much and holds no energy."""
    module = str(function.__globals__.get("__name__"))
    package = package_of(module)
    return (
        module.startswith("ase.calculators.") if package == "ase" else package not in (*_LIBRARIES, "mlpot")
    )


def _is_foreign_method(value: Any) -> bool:
    """Bound to an object, by code that is not followed."""
    if isinstance(value, MethodType):
        package = package_of(getattr(value, "__module__", None))
        return package in (*_LIBRARIES, "torch") or package in sys.stdlib_module_names
    return isinstance(value, BuiltinMethodType | MethodWrapperType)


def _on_arrays(instance: Any, method: property, *args: Any) -> Any:
    """An operator that ASE's `Cell` leaves to its array, which would not take a second `Cell`."""
    return method.__get__(instance)(*map(Context.array_inside, args))


def _refuse_outside(name: str) -> None:
    raise TraceError(f"{name} runs code outside Python")


def _is_plain_python(kind: type) -> bool:
    """Whether a copy of the class can stand for it: no metaclass that steers its use, and no hidden state."""
    heap_type, immutable = 1 << 9, 1 << 8
    metaclasses = set(type(kind).__mro__) - {type, abc.ABCMeta, object}
    steers = any(name in vars(each) for each in metaclasses for name in _STEERING)
    is_python = all(each.__flags__ & (heap_type | immutable) == heap_type for each in metaclasses)
    return (
        is_python
        and not steers
        and all(
            base in (object, tuple, dict, list)
            or base.__module__ == "typing"
            or base.__flags__ & (heap_type | immutable) == heap_type
            for base in kind.__mro__
        )
    )


def _state(value: Any) -> dict[str, Any]:
    slots = [
        name
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__") and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | dict(getattr(value, "__dict__", {}))
