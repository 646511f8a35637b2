"""Changes to what torch does inside a model. Each holds in one thread, for one call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlpot.adapters.dgl.loops import stored
from mlpot.adapters.dgl.stand_in import Rows

# Attributes reach a mode as the methods of their descriptors.
_SET_REQUIRES_GRAD, _GET_DATA, _GET_GRAD = (
    getattr(getattr(Tensor, attribute), method)
    for attribute, method in (("requires_grad", "__set__"), ("data", "__get__"), ("grad", "__get__"))
)
# What cutoff functions and distances are made of.
_COSTLY = frozenset(["cos", "sin", "exp", "sqrt", "pow", "__pow__", "tanh", "sigmoid", "log", "where"])


class OwnGradients(TorchFunctionMode):
    """For a model that takes forces inside `forward`, and expects to own the autograd graph.

    Such code detaches its inputs to make leaves of them, which would cut its energy off from the positions,
    and frees the graph as it differentiates. Here it does neither.
    """

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD):
            self.used = True
            if args[0].requires_grad:
                return args[0] if func is Tensor.requires_grad_ else None
        elif func is torch.autograd.grad:
            self.used = True
            # Distances and vectors are separate inputs, so the energy need not depend on the one asked for.
            kwargs = kwargs | {"retain_graph": True, "create_graph": True, "allow_unused": True}
            kwargs["materialize_grads"] = True
        elif func in (Tensor.backward, torch.autograd.backward):
            # It would add to the gradients of the weights. An energy that needs its result comes out as NaN.
            self.used = True
            return None
        elif func == _GET_GRAD and args[0].requires_grad:
            return torch.full_like(args[0], math.nan)
        elif func in (Tensor.detach, torch.detach, _GET_DATA) and args[0].requires_grad:
            return args[0].clone()
        elif func in (Tensor.numpy, Tensor.__array__):
            args = args[0].detach(), *args[1:]
        return func(*args, **kwargs)


class Float64(TorchFunctionMode):
    """For a model that says `.float()`, or makes tensors of the default type, to run in float64."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            self.used, func = True, Tensor.double
        keywords = {name: self._widened(value) for name, value in (kwargs or {}).items()}
        result = func(*map(self._widened, args), **keywords)
        return self._widened(result) if isinstance(result, Tensor) else result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == torch.float32:
            self.used = True
            return value.double()
        if value is torch.float32 or value is torch.FloatTensor:
            self.used = True
            return torch.float64
        return value


class OnStandIn(TorchFunctionMode):
    """Repeating by the graph's counts, as `dgl.broadcast_nodes` does, becomes a gather, whose size is known.

    And a costly function of one number per edge is kept in memory.
    """

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.repeat_interleave, Tensor.repeat_interleave):
            given = dict(zip(("input", "repeats", "dim"), args, strict=False)) | kwargs
            if "repeats" not in given and (owners := self._rows.owners(given.get("input"))) is not None:
                return owners.clone()
            if (owners := self._rows.owners(given.get("repeats"))) is not None:
                values, axis = given["input"], given.get("dim")
                return values.flatten()[owners] if axis is None else values.index_select(axis, owners)
        result = func(*args, **kwargs)
        is_costly = (
            getattr(func, "__name__", "") in _COSTLY and isinstance(result, Tensor) and result.ndim > 0
        )
        return stored(result) if is_costly and all(size == 1 for size in result.shape[1:]) else result
