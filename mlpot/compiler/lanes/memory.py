"""Which buffer of a program stands for each real tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.program import Access, Buffer, Literal, Operand, Program


def kind_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return "f" if value.is_floating_point() else "b" if value.dtype == torch.bool else "i"
    return "f" if isinstance(value, float) else "b" if isinstance(value, bool) else "i"


class Memory:
    def __init__(self) -> None:
        self.program = Program()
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

    def read(self, value: Any, shape: Sequence[int]) -> Operand:
        """A tensor or a number, broadcast to `shape`."""
        if not isinstance(value, Tensor):
            return Literal(value, kind_of(value))
        if not self.varies(value) and value.numel() and (value == value.flatten()[0]).all():
            return Literal(value.flatten()[0].item(), kind_of(value))
        return self.access(value, shape)

    def access(self, tensor: Tensor, shape: Sequence[int], form: str = "vector") -> Access:
        if self.varies(tensor):
            buffer = self._buffers[tensor.untyped_storage().data_ptr()][0]
            return Access(buffer, int(tensor.storage_offset()), tensor.expand(tuple(shape)).stride(), form)
        table = tensor.detach().clone(memory_format=torch.contiguous_format)
        buffer = Buffer(table.numel(), kind_of(table), table.numpy().ravel())
        return Access(buffer, 0, table.expand(tuple(shape)).stride(), form)

    def overwrite(self, target: Tensor, values: Tensor) -> None:
        """`target.copy_(values)`, into a new buffer, since earlier statements may yet be moved later."""
        size = target.untyped_storage().nbytes() // target.element_size()
        source, everything = self.read(values, target.shape), target.as_strided((size,), (1,), 0)
        before = self.read(everything, (size,)) if target.numel() != size else None
        target.copy_(values)
        whole = self.new(everything)
        if before is not None:
            self.program.add((size,), whole, "{0}", before)
        text = converted("{0}", kind_of(values), kind_of(target))
        self.program.add(tuple(target.shape), self.access(target, target.shape), text, source)


def places(numbers: np.ndarray) -> Access:
    """A table of positions in a buffer, one for each step of a loop."""
    return Access(Buffer(len(numbers), "i", numbers), 0, (1,), "number")


def converted(text: str, kind: str, wanted: str) -> str:
    if kind == wanted:
        return text
    if wanted == "b":
        return f"({text} != 0)"
    if kind == "f":
        return f"to_whole({text}, faults)"
    number = f"(-{text})" if kind == "b" else text
    return f"to_real({number})" if wanted == "f" else number
