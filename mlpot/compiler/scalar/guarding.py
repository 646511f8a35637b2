"""A recorder that lets Python read values, and notes each as a condition of what it records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.memory import kind_of
from mlpot.compiler.lanes.preparation import Preparation, tensors_in
from mlpot.compiler.lanes.program import Access
from mlpot.compiler.lanes.recorder import Recorder
from mlpot.compiler.scalar.decompositions import DECOMPOSITIONS

# Those whose arguments from this place on are indices, or are otherwise needed as numbers.
_READ_FROM = {
    **dict.fromkeys(["_local_scalar_dense", "equal"], 0),
    **dict.fromkeys(["index", "index_select", "gather", "take", "masked_select"], 1),
}
# And those with only one such argument.
_READ_AT = {"index_put": 1, "_index_put_impl": 1, "index_add": 2, "scatter": 2, "scatter_add": 2}


class Read(NamedTuple):
    access: Access
    values: np.ndarray


class GuardingRecorder(Recorder):
    maximum_statements = 400_000

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs, False, Preparation({}))
        self.reads: list[Read] = []

    def read(self, tensor: Tensor) -> Tensor:
        """Its values, as a constant."""
        if not self.varies(tensor):
            return tensor
        with torch._C._DisableTorchDispatch():
            values = tensor.detach().clone()
            self.reads.append(Read(self._memory.access(tensor, tensor.shape), values.numpy().copy()))
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in DECOMPOSITIONS and any(map(self.varies, tensors_in(args))):
            with self:
                result = DECOMPOSITIONS[name](self.read, *args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        elif name in _READ_FROM and not (name == "index" and self._is_lookup(*args)):
            args = (*args[: _READ_FROM[name]], *self._all_read(args[_READ_FROM[name] :]))
        elif name in _READ_AT:
            args = tuple(self._all_read(x) if k == _READ_AT[name] else x for k, x in enumerate(args))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _is_lookup(self, table: Tensor, key: Any) -> bool:
        return not self.varies(table) and all(kind_of(part) == "i" for part in tensors_in(key))

    def _all_read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._all_read(item) for item in value]
        return self.read(value) if isinstance(value, Tensor) else value
