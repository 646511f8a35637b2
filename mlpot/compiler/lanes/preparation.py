"""What a recorded function computes from its weights alone, as steps that can be run on other weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlpot.compiler.lanes.program import Buffer
from mlpot.errors import CompileError, InputError


class BakedWeightError(CompileError):
    """The kernel cannot take these weights, so the function must be recorded again."""


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """At any depth of lists and tuples. torch's pytrees would slow a recording down."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class _Storage(NamedTuple):
    real: torch.UntypedStorage  # kept alive, so that its address stays its own
    copy: torch.UntypedStorage  # on which the steps work
    names: set[str]  # of the weights that it depends on


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Tensor]  # where its results go


class Preparation:
    """The steps work on a copy of each storage, so views need no step, and no real tensor is written to.

    Args:
        are_random: Whether no two weights are equal, so that equal tables stay equal with any others.
    """

    def __init__(self, weights: Mapping[str, Tensor], are_random: bool = False) -> None:
        self.are_random = are_random
        self._storages: dict[int, _Storage] = {}
        self._steps: list[_Step] = []
        self._tables: dict[Buffer, Tensor] = {}
        self._baked: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self._follow(weight, {name})
        self._weights = {name: self._copy_of(weight) for name, weight in weights.items()}

    def follows(self, tensor: Tensor) -> bool:
        """Whether it depends on a weight."""
        return bool(self._storages) and tensor.untyped_storage().data_ptr() in self._storages

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Run one of torch's operations, and note it. Some of its `tensors` depend on weights."""
        names = self._names(tensors)
        if func._schema.is_mutable:
            given = dict(zip((spec.name for spec in func._schema.arguments), args, strict=False)) | kwargs
            written = [s.name for s in func._schema.arguments if s.alias_info and s.alias_info.is_write]
            for target in tensors_in(map(given.get, written)):
                was_followed = self.follows(target)
                self._follow(target, names)
                if not was_followed and target.numel():
                    copy = self._storages[target.untyped_storage().data_ptr()].copy
                    self._steps.append(_Step(copy.copy_, [copy.clone()], {}, []))
        result = func(*args, **kwargs)
        results = tensors_in([result])
        if torch.Tag.inplace_view in func.tags or not (results or result is None):
            self.bake(tensors)
        elif not (func.is_view and all(map(self.follows, results))):
            for tensor in results:
                self._follow(tensor, names)
            options = {key: self._copy_of(value) for key, value in kwargs.items()}
            self._steps.append(_Step(func, self._copy_of(args), options, self._copy_of(results)))
        return result

    def fill(self, table: Buffer, tensor: Tensor) -> None:
        """Let `run` give the values that `tensor` has at this point."""
        table.from_weights = True
        values = self._tables[table] = torch.empty(tensor.shape, dtype=tensor.dtype)
        self._steps.append(_Step(torch.clone, (self._copy_of(tensor),), {}, [values]))

    def bake(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Note that the program has the values of these, or of all weights, built into it."""
        for name in (set(self._weights) if tensors is None else self._names(tensors)) - set(self._baked):
            self._baked[name] = self._weights[name].clone()

    @torch.no_grad()
    def run(self, weights: Mapping[str, Tensor]) -> dict[Buffer, Tensor]:
        """The tables for these weights, until the next run."""
        if odd := sorted(set(weights) ^ set(self._weights)):
            raise InputError(f"the weights {odd} are missing, or the kernel was not recorded with them")
        for name, own in self._weights.items():
            if (found := (weights[name].shape, weights[name].dtype)) != (own.shape, own.dtype):
                raise InputError(f"the weight {name} has {found}, and the kernel's {own.shape, own.dtype}")
            if name in self._baked and not torch.equal(weights[name], self._baked[name]):
                raise BakedWeightError(f"the value of {name} was read, and is built into the kernel")
            own.copy_(weights[name])
        for function, args, kwargs, places in self._steps:
            for place, result in zip(places, tensors_in([function(*args, **kwargs)]), strict=True):
                if place.shape != result.shape:
                    raise BakedWeightError(f"with these weights, {function} gives an array of another size")
                place.copy_(result)
        return self._tables

    def _follow(self, tensor: Tensor, names: set[str]) -> None:
        if tensor.numel():
            real = tensor.untyped_storage()
            if real.data_ptr() not in self._storages:
                self._storages[real.data_ptr()] = _Storage(real, real.clone(), set())
            self._storages[real.data_ptr()].names.update(names)

    def _names(self, tensors: Iterable[Tensor]) -> set[str]:
        addresses = (tensor.untyped_storage().data_ptr() for tensor in tensors if self.follows(tensor))
        return {name for address in addresses for name in self._storages[address].names}

    def _copy_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return list(map(self._copy_of, value)) if isinstance(value, list | tuple) else value
        if not self.follows(value):
            return value.detach().clone()
        storage = self._storages[value.untyped_storage().data_ptr()].copy
        copy = torch.empty(0, dtype=value.dtype)
        copy.set_(storage, value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(copy, value.is_conj())
        torch._C._set_neg(copy, value.is_neg())
        return copy


_READERS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__),
    *(Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__format__, Tensor.__reduce_ex__),
    # Code that keeps its own products of weights tells by this whether they are outdated.
    Tensor._version.__get__,  # type: ignore[attr-defined]
}
# These read the tensors in a list as numbers.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}


class ValueReads(TorchFunctionMode):
    """Bakes the weights that Python reads without an operation, which a dispatch mode would not see."""

    def __init__(self, preparation: Preparation) -> None:
        super().__init__()
        self._preparation = preparation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, read = kwargs or {}, []
        if func in _READERS:
            read = args[:1]
        elif func in _CONSTRUCTORS or func in _INDEXING and isinstance(args[1], tuple):
            parts = args[1] if func in _INDEXING else (*args, *kwargs.values())
            read = [part for part in parts if not isinstance(part, Tensor)]
        elif isinstance(func, torch._ops.HigherOrderOperator):
            # It runs Python code, during which this mode is off.
            self._preparation.bake()
        if read:
            self._preparation.bake(map(torch.func.debug_unwrap, tensors_in(read)))
        return func(*args, **kwargs)
