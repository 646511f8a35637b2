"""Which buffer of a program stands for each real tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.preparation import Preparation
from mlpot.compiler.lanes.program import Access, Buffer, Literal, Operation, Program, Value


def kind_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return "f" if value.is_floating_point() else "b" if value.dtype == torch.bool else "i"
    return "f" if isinstance(value, float) else "b" if isinstance(value, bool) else "i"


class Memory:
    def __init__(self, preparation: Preparation) -> None:
        self.program, self.preparation = Program(), preparation
        # By storage, with a tensor that keeps the storage alive and so its address its own.
        self._buffers: dict[int, tuple[Buffer, Tensor]] = {}

    def varies(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._buffers and tensor.numel() > 0

    def new(self, tensor: Tensor) -> Access:
        """A fresh buffer for the whole storage of `tensor`."""
        storage = tensor.untyped_storage()
        buffer = Buffer(storage.nbytes() // tensor.element_size(), kind_of(tensor))
        self._buffers[storage.data_ptr()] = buffer, tensor
        return Access(buffer, int(tensor.storage_offset()), tensor.stride())

    def read(self, value: Any, shape: Sequence[int], kind: str | None = None) -> Value:
        """A tensor or a number, broadcast to `shape` and converted to `kind`."""
        if kind is not None:
            return converted(self.read(value, shape), kind_of(value), kind)
        if not isinstance(value, Tensor):
            return Literal(value, kind_of(value))
        is_constant = not (self.varies(value) or self.preparation.follows(value))
        if is_constant and value.numel() and (value == value.flatten()[0]).all():
            return Literal(value.flatten()[0].item(), kind_of(value))
        return self.access(value, shape)

    def access(self, tensor: Tensor, shape: Sequence[int], form: str = "vector") -> Access:
        if self.varies(tensor):
            buffer = self._buffers[tensor.untyped_storage().data_ptr()][0]
            return Access(buffer, int(tensor.storage_offset()), tensor.expand(tuple(shape)).stride(), form)
        table = tensor.detach().clone(memory_format=torch.contiguous_format)
        buffer = Buffer(table.numel(), kind_of(table), table.numpy().ravel())
        if self.preparation.follows(tensor):
            self.preparation.fill(buffer, tensor)
        return Access(buffer, 0, table.expand(tuple(shape)).stride(), form)

    def overwrite(self, target: Tensor, values: Tensor) -> None:
        """`target.copy_(values)`, into a new buffer, since earlier statements may yet be moved later."""
        size = target.untyped_storage().nbytes() // target.element_size()
        source = self.read(values, target.shape, kind_of(target))
        everything = target.as_strided((size,), (1,), 0)
        before = self.read(everything, (size,)) if target.numel() != size else None
        target.copy_(values)
        whole = self.new(everything)
        if before is not None:
            self.program.add((size,), whole, before)
        self.program.add(tuple(target.shape), self.access(target, target.shape), source)


def places(numbers: np.ndarray) -> Access:
    """A table of positions in a buffer, one for each step of a loop."""
    return Access(Buffer(len(numbers), "i", numbers), 0, (1,), "number")


def converted(value: Value, kind: str, wanted: str) -> Value:
    return value if kind == wanted else Operation(f"to_{wanted}", kind, (value,))
