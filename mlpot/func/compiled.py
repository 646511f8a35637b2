"""`compile`: a function or module as Inductor graphs that autograd can differentiate any number of times."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import update_wrapper
from itertools import starmap
from operator import is_
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from mlpot.compiler.inductor import ONE_AT_A_TIME
from mlpot.compiler.modes import RandomState, is_autocast, is_ordinary, is_transformed, write_counts
from mlpot.compiler.orders import MOST_GRAPHS, Axes
from mlpot.compiler.policy import CompilePolicy
from mlpot.errors import CompileError, InputError, NotOneGraphError
from mlpot.func.calls import SOURCE
from mlpot.func.programs import IS_INSIDE, Arguments, Program
from mlpot.func.reads import Reads

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# Sets of Python values that get graphs of their own.
_MOST_VARIANTS = 8
# A cache is filled once, but a counter or a log is written to at every call.
_MOST_CALLS_THAT_WRITE = 3


def compile(function: _Callable) -> _Callable:
    """Compile a function or module so that ordinary autograd can differentiate it any number of times.

    Each order of derivative is built on first use, and compared with eager execution. What cannot be one
    graph runs eagerly, with a warning that says why.

    Args:
        function: Takes and returns tensors and other values, nested in any way. It may itself call
            `torch.autograd.grad`, which then works under `no_grad` and `inference_mode` too.

    Returns:
        For a module, one of a subclass that shares its parameters, buffers, mode and other attributes.
    """
    if isinstance(function, _Compiled | _CompiledModule):
        return cast(_Callable, function)
    if isinstance(function, nn.Module):
        return cast(_Callable, _compile_module(function))
    if not callable(function) or isinstance(function, type):
        raise InputError(f"only a function or a module can be compiled, not {function!r}")
    return cast(_Callable, _Compiled(function, getattr(function, "__name__", type(function).__name__)))


class _CompiledModule:
    """Marks the classes that `_compile_module` makes."""


def _compile_module(module: nn.Module) -> nn.Module:
    kind = type(module)
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"{kind.__name__}'s class does not define its forward: compile module.forward instead"
        )
    compiled = _Compiled(MethodType(kind.forward, module), kind.__name__)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A slice of a `Sequential`, or a replica for another GPU, has this class but other attributes.
        return (
            compiled(*args, **kwargs) if vars(self) is vars(module) else kind.forward(self, *args, **kwargs)
        )

    def plain(self: nn.Module) -> nn.Module:
        return module if vars(self) is vars(module) else _sharing_attributes(kind, self)

    members = {
        "forward": update_wrapper(forward, kind.forward, updated=()),
        "__reduce_ex__": lambda self, protocol: (compile, (plain(self),)),
        "__deepcopy__": lambda self, memo: compile(copy.deepcopy(plain(self), memo)),
    }
    return _sharing_attributes(type(kind.__name__, (kind, _CompiledModule), members), module)


def _sharing_attributes(kind: type[nn.Module], module: nn.Module) -> nn.Module:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


class _Variant:
    """The programs for one set of Python values and kinds of tensors, which differ in their sizes."""

    def __init__(self, call: Arguments, tensors: Sequence[Tensor], policy: CompilePolicy) -> None:
        self.programs: list[Program] = []
        self.policy = policy
        self._shapes = [tensor.shape for tensor in tensors]
        # A guess, to spare a second build: the first axis of an argument is its batch.
        count = len({id(tensor) for tensor in call.tensors})
        self._varying = {(k, 0) for k in range(count) if tensors[k].ndim}

    def varying_axes(self, tensors: Sequence[Tensor]) -> Axes:
        for k, (tensor, first) in enumerate(zip(tensors, self._shapes, strict=True)):
            self._varying |= {(k, axis) for axis, size in enumerate(first) if tensor.shape[axis] != size}
        return frozenset(self._varying)


class _Compiled:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        update_wrapper(self, function, updated=())
        setattr(self, SOURCE, function)
        self._function, self._name = function, name
        self._reads: Reads | None = None
        self._last_change = "an argument that is not a tensor"
        # By the Python values, beside the walk that keeps their key valid; then by the kinds of the tensors.
        self._variants: dict[Hashable, tuple[Reads, dict[Hashable, _Variant]]] = {}
        self._reported: set[str] = set()
        self._policy, self._calls_that_wrote = self._new_policy(), 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_transformed() or IS_INSIDE.get():
            return self._function(*args, **kwargs)
        call = Arguments(self._function, args, kwargs)
        if not self._policy.may_compile:
            return call.eagerly()[0]
        if is_autocast():
            # For this call alone.
            self._new_policy().failed(NotOneGraphError("autocast is on"))
            return call.eagerly()[0]
        try:
            with ONE_AT_A_TIME:
                reads = self._present_reads(call)
            every = [*call.tensors, *reads.tensors]
            tensors = list({id(tensor): tensor for tensor in every}.values())
            variant = self._variant(call, reads, every, tensors)
        except NotOneGraphError as error:
            self._give_up(error)
            return call.eagerly()[0]
        for program in variant.programs:
            if program.order.accepts(tensors):
                return program(tensors)
        if len(variant.programs) == MOST_GRAPHS:
            advice = "`len(x)` ties a graph to one size, where `x.shape[0]` does not"
            reason = f"it has needed graphs for {MOST_GRAPHS} sets of sizes. {advice}"
            variant.policy.failed(NotOneGraphError(reason))
        if variant.policy.may_compile and all(x.order.policy.may_compile for x in variant.programs):
            return self._first_call(call, reads, tensors, variant)
        return call.eagerly()[0]

    def _present_reads(self, call: Arguments) -> Reads:
        last = self._reads
        if last is not None and len(last.roots) == len(call.roots) and all(map(is_, last.roots, call.roots)):
            if last.places.are_unchanged():
                return last
            self._reads = Reads(call.roots, last.names)
            if self._reads.key != last.key:
                self._last_change = last.places.first_change()
        else:
            self._reads = Reads(call.roots, () if last is None else last.names)
        return self._reads

    def _variant(self, call: Arguments, reads: Reads, every: list[Tensor], tensors: list[Tensor]) -> _Variant:
        values = call.template.key(), reads.key
        if (found := self._variants.get(values)) is None:
            if len(self._variants) == _MOST_VARIANTS:
                raise NotOneGraphError(
                    f"{self._last_change} keeps changing, and each value needs a graph: make it a tensor"
                )
            found = self._variants[values] = reads, {}
        repeats = len(every) > len(tensors) and tuple(map([id(x) for x in tensors].index, map(id, every)))
        kinds = [(type(x), x.layout, x.dtype, x.device, x.ndim, x.requires_grad, x.is_leaf) for x in tensors]
        key = torch.get_default_dtype(), repeats, *kinds
        return found[1].get(key) or found[1].setdefault(key, _Variant(call, tensors, self._new_policy()))

    def _first_call(self, call: Arguments, reads: Reads, tensors: list[Tensor], variant: _Variant) -> Any:
        """The function runs for real first, so that whatever else it does is done once, and is seen."""
        state, counts = RandomState.now(), write_counts(reads.tensors)
        # Writes through `.data`, and those of batch norm's kernel, are not counted.
        before = [(tensor, tensor.detach().clone()) for tensor in tensors if is_ordinary(tensor)]
        result, effect = call.eagerly()
        try:
            if reads.obstacle or RandomState.now() != state:
                raise NotOneGraphError(
                    reads.obstacle or "it draws random numbers, as dropout does in training"
                )
            if effect or write_counts(reads.tensors) != counts or not all(starmap(_same_values, before)):
                raise NotOneGraphError(
                    f"it {effect or 'updates a tensor in place, as batch norm does in training'}"
                )
            if not reads.places.are_unchanged():
                self._calls_that_wrote += 1
                if self._calls_that_wrote == _MOST_CALLS_THAT_WRITE:
                    self._give_up(NotOneGraphError(f"it changes {reads.places.first_change()} as it runs"))
                return result
            self._calls_that_wrote = 0
            if not tensors or not all(map(is_ordinary, tensors)):
                raise NotOneGraphError("it takes no tensor, or one that is sparse, complex or of a subclass")
            program = Program(call, reads, tensors, result, variant.varying_axes(tensors), self._new_policy)
        except CompileError as error:
            variant.policy.failed(error)
            return result
        variant.programs.append(program)
        return program(tensors)

    def _new_policy(self, order: int = 0) -> CompilePolicy:
        """Each part that can fail by itself has one. All warn, and none raises."""
        subject = f"a derivative of order {order} of {self._name}" if order else self._name
        return CompilePolicy("auto", subject, self._reported)

    def _give_up(self, error: NotOneGraphError) -> None:
        self._variants, self._reads = {}, None
        self._policy.failed(error)


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
