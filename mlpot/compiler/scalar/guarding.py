"""A recorder that refuses next to nothing.

Python may read values, and each is noted as a condition of what is recorded. An operation that cannot be
lowered is noted as a call of torch's own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.preparation import Preparation, tensors_in
from mlpot.compiler.lanes.program import Access
from mlpot.compiler.lanes.recorder import Recorder
from mlpot.compiler.scalar.complex_numbers import as_reals, in_real_operations, is_on_complex_numbers
from mlpot.errors import NotOneGraphError

_READING = ("_local_scalar_dense", "equal", "_linalg_check_errors")
_REWRITTEN = frozenset([*_READING, "nonzero", "is_nonzero", "linalg_inv_ex"])
_PLACE_OF_INDICES = {
    **dict.fromkeys(["index", "index_put", "_index_put_impl", "take", "masked_select"], 1),
    **dict.fromkeys(["index_select", "gather", "index_add", "scatter", "scatter_add"], 2),
}
# These leave out their vectors if told that no gradient will follow. Their third argument says so.
_WITH_VECTORS = {"_linalg_eigh": ("L",), "_linalg_svd": (False,)}
# Other operations of `torch.linalg` are on matrices, and are calls at once.
_ON_VECTORS = ("linalg_cross", "linalg_vector_norm")
# The interpreter lacks these, which NumPy code meets only within a solver's derivatives.
_OF_NETWORKS = ("silu", "silu_backward", "sigmoid_backward", "tanh_backward")
# Along a longer one, a call is quicker than work for each two entries.
_LONG_AXIS = 64


class Read(NamedTuple):
    access: Access
    values: np.ndarray


class Held(NamedTuple):
    """A tensor. A complex one is held as real, with one more axis."""

    access: Access
    shape: tuple[int, ...]
    dtype: torch.dtype


class NotedCall(NamedTuple):
    name: str
    function: Callable[..., Any]  # of the arguments that vary
    arguments: list[Held]
    results: list[Held]
    place: int  # among the program's statements
    decides_shapes: bool  # on which Python may depend, even if it uses no entry


class GuardingRecorder(Recorder):
    maximum_statements = 400_000

    def __init__(self, inputs: Sequence[Tensor], may_call: bool) -> None:
        """Unless it `may_call`, it keeps the graph plain: an order or an index is a guard, not a choice."""
        super().__init__(inputs, False, Preparation({}))
        self._may_call = may_call
        self.reads: list[Read] = []
        self.calls: list[NotedCall] = []

    def read(self, tensor: Tensor) -> Tensor:
        """Its values, as a constant."""
        if not self.varies(tensor):
            return tensor
        with torch._C._DisableTorchDispatch():
            self.reads.append(Read(self._held(tensor).access, as_reals(tensor.detach()).numpy().copy()))
            return tensor.detach().clone()

    def call(self, name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`function` on tensors or lists of them, as one step whose gradient autograd gives."""
        given = [x for x in tensors_in((*args, *options.values())) if self.varies(x)]
        with torch._C._DisableTorchDispatch():
            # With a place's number for each tensor that varies, so that the call keeps none of those alive.
            places = iter(range(len(given)))
            kept = _mapped(
                (args, [*options.values()]), lambda x: _Place(next(places)) if self.varies(x) else x.clone()
            )
            names = list(options)

            def again(*tensors: Tensor) -> Any:
                positional, named = _mapped(kept, lambda x: x if isinstance(x, Tensor) else tensors[x.number])
                return function(*positional, **dict(zip(names, named, strict=True)))

            result = _mapped(again(*given), lambda x: x.clone(memory_format=torch.contiguous_format))
            for tensor in (results := tensors_in([result])):
                if tensor.numel():
                    self._memory.new(as_reals(tensor))
            held = [list(map(self._held, each)) for each in (given, results)]
        if not results:
            raise NotOneGraphError(f"the operation {name} has no scalar form")
        decides = torch.Tag.dynamic_output_shape in getattr(function, "tags", ()) and name != "index"
        self.calls.append(
            NotedCall(name, again, held[0], held[1], len(self._memory.program.statements), decides)
        )
        return result

    def _held(self, tensor: Tensor) -> Held:
        reals = as_reals(tensor)
        return Held(self._memory.access(reals, reals.shape), tuple(reals.shape), tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, tensors = func.overloadpacket.__name__, kwargs or {}, tensors_in(args)
        if not any(map(self.varies, tensors)):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if name in ("mm", "bmm") and args[0].dtype == torch.int64:
            with self:
                return (args[0].unsqueeze(-1) * args[1].unsqueeze(-3)).sum(-2)
        if name in _REWRITTEN or is_on_complex_numbers(name, args, kwargs, tensors):
            with self:
                result = self._rewritten(name, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if name == "sort" and not self._may_call:
            with self:
                return self._in_guarded_order(*args, **kwargs)
        if (place := _PLACE_OF_INDICES.get(name)) is not None:
            keeps_integers = self._may_call or name == "index" and not self.varies(args[0])
            key = _mapped(
                args[place], lambda x: x if keeps_integers and x.dtype != torch.bool else self.read(x)
            )
            args = *args[:place], key, *args[place + 1 :]
        elif name in _WITH_VECTORS:
            args, kwargs = (*args, *_WITH_VECTORS[name])[:2] + (True,), {}
        is_long = self._may_call and name in ("sort", "cumsum") and max(args[0].shape, default=0) > _LONG_AXIS
        if (
            is_long
            or name in _OF_NETWORKS
            or func.namespace == "aten"
            and "linalg" in name
            and name not in _ON_VECTORS
        ):
            return self.call(name, func, *args, **kwargs)
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except NotOneGraphError:
            is_too_long = len(self._memory.program.statements) > self.maximum_statements
            if is_too_long or func.namespace != "aten" or func._schema.is_mutable:
                raise
            return self.call(name, func, *args, **kwargs)

    def _in_guarded_order(
        self, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        with torch._C._DisableTorchDispatch():
            order = x.argsort(dim=dim, descending=descending, stable=True)
        values = x.gather(dim, order)
        if x.ndim and (count := x.shape[dim] - 1) > 0:
            earlier, later = values.narrow(dim, 0, count), values.narrow(dim, 1, count)
            low, high = (later, earlier) if descending else (earlier, later)
            self.read(torch.where(order.diff(dim=dim) > 0, low <= high, low < high))
        return values, order

    def _rewritten(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """The result by way of reads and other operations, or NotImplemented."""
        if name in ("nonzero", "is_nonzero"):
            return func(self.read(args[0] != 0))
        if name in _READING:
            return func(*(self.read(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
        if name == "linalg_inv_ex":
            if args[0].shape[-1] != 3 or args[0].is_complex():
                return NotImplemented
            return _inverse(args[0]), torch.zeros(args[0].shape[:-2], dtype=torch.int32)
        return in_real_operations(name, func, args, kwargs)


class _Place:
    def __init__(self, number: int) -> None:
        self.number = number


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor | _Place) else value


def _inverse(matrix: Tensor) -> Tensor:
    """Of a cell, which is quicker by formula than by a call."""
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(1, -2))
    return cofactors.mT / (cofactors * matrix)[..., :1, :].sum(-1, keepdim=True)
