"""Gradients by weights, which a kernel sums over its lanes as it goes.

Autograd gives each lane a gradient of its own, as large as the weights. Those are recorded, but never run.
Each is traced back through its additions and moves, to the products and scatters that it is made of, and
these add into plain arrays.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.lowering import SHAPE_ONLY
from mlpot.compiler.lanes.parts import Part
from mlpot.compiler.lanes.preparation import Preparation
from mlpot.compiler.lanes.program import Access, Buffer, Literal, Operation, Program, Statement, Value
from mlpot.compiler.lanes.recorder import Recorder
from mlpot.errors import NotOneGraphError

# The most lanes of any vector. Rows are padded to a multiple.
_WIDEST = 16


class Sums:
    """The layout of the array that kernels add into. Matrices for the same weights share their place."""

    def __init__(self) -> None:
        self._starts: dict[tuple[Any, ...], int] = {}
        self._weights: list[np.ndarray] = []

    def place(self, weights: Tensor) -> tuple[int, int]:
        """The start and the stride of a matrix of gradients by these weights, numbered from 1."""
        rows = np.pad(weights.numpy(), [(0, 0), (0, -weights.shape[1] % _WIDEST)])
        if (key := (rows.shape, rows.tobytes())) not in self._starts:
            self._starts[key] = sum(map(len, self._weights))
            self._weights.append(rows.ravel())
        return self._starts[key], rows.shape[1]

    def weights(self) -> np.ndarray:
        """For each entry, the number of its weight, or 0 for none."""
        return np.concatenate([np.zeros(0, np.int64), *self._weights])


class _Origin(NamedTuple):
    name: str
    args: Sequence[Any]
    result: Tensor
    position: int  # among the statements


class SummingRecorder(Recorder):
    """Records a program in parts, which adds into the buffer `target` as `sums` lays it out."""

    maximum_statements = 50_000

    def __init__(self, inputs: Sequence[Tensor], preparation: Preparation, sums: Sums) -> None:
        super().__init__(inputs, False, preparation)
        self._sums, self.target = sums, Buffer(0, "f", is_joined=True)
        self._origins: dict[int, _Origin] = {}
        self._additions: list[tuple[int, Statement]] = []
        self._inputs, self._outputs = [list(self._memory.program.arguments)], list[list[Buffer]]()
        self._ends: list[int] = []

    def cut(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """End a part with `outputs`. Returns the next part's inputs, which have the same shapes."""
        self._outputs.append([self._output(output.detach()) for output in outputs])
        self._ends.append(len(self._memory.program.statements))
        inputs = [torch.full(output.shape, 0.1, dtype=output.dtype) for output in outputs]
        self._inputs.append([self._memory.new(tensor).buffer for tensor in inputs])
        return inputs

    def parts(self) -> list[Part]:
        parts = [
            Part(inputs, [], outputs)
            for inputs, outputs in zip(self._inputs, [*self._outputs, []], strict=True)
        ]
        # Each addition stands where its operands are new, so that they need not be kept.
        for position, statement in sorted(
            [*self._additions, *enumerate(self.finish([]).statements)], key=itemgetter(0)
        ):
            parts[bisect_right(self._ends, position)].statements.append(statement)
        return parts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "index_put" and not self.varies(args[0]) and any(map(self.varies, args[1])):
            result, name = func(*args, **(kwargs or {})), "add_to_rows"
            rows = torch.zeros((), dtype=torch.int64)
            with self:
                for length, index in zip(result.shape, args[1], strict=False):
                    rows = rows * length + index
                values = args[2].expand(*rows.shape, *result.shape[len(args[1]) :])
                args = rows.flatten(), values.reshape(rows.numel(), -1)
            self._memory.new(result)
        else:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        if isinstance(result, Tensor) and self.varies(result):
            address, position = result.untyped_storage().data_ptr(), len(self._memory.program.statements)
            if name.endswith("_") and name not in SHAPE_ONLY:
                self._origins.pop(address, None)
            self._origins.setdefault(address, _Origin(name, args, result, position))
        return result

    def add(self, gradient: Tensor, weights: Tensor) -> None:
        """Have each entry of `gradient` summed for the weight whose number `weights` has in its place."""
        if not self.varies(gradient):
            if gradient.any():
                raise NotOneGraphError("the gradient by a weight does not depend on the atoms")
            return
        origin = self._origins.get(gradient.untyped_storage().data_ptr())
        if origin is None or any(
            n > 1 and not s for n, s in zip(gradient.shape, gradient.stride(), strict=True)
        ):
            return self._add_entries(gradient, weights, len(self._memory.program.statements))
        name, args, result, position = origin
        # From a view to the tensor that was computed.
        stored = torch.zeros(result.untyped_storage().nbytes() // result.element_size(), dtype=torch.int64)
        stored.as_strided(gradient.shape, gradient.stride(), gradient.storage_offset()).copy_(weights)
        own = stored.as_strided(result.shape, result.stride(), result.storage_offset())
        if not own.any():
            return
        if (parts := _parts(name, args, own)) is not None and all(
            isinstance(part, Tensor) and part.shape == numbers.shape and (self.varies(part) or not part.any())
            for part, numbers in parts
        ):
            for part, numbers in parts:
                self.add(part, numbers)
        elif name in ("mm", "bmm") and all(map(self.varies, args)):
            own, left, right = (each if name == "bmm" else each[None] for each in (own, *args))
            self._add_products(own, left, right, position)
        elif name == "add_to_rows":
            self._add_to_rows(own.reshape(-1, args[1].shape[1]), args[0], args[1], position)
        else:
            self._add_entries(result, own, position)

    def _add_products(self, weights: Tensor, left: Tensor, right: Tensor, position: int) -> None:
        def cost(rows: int, columns: int) -> int:
            return (rows + 3) * (columns + -columns % _WIDEST)

        if cost(*weights.shape[:0:-1]) < cost(*weights.shape[1:]):
            weights, left, right = weights.mT, right.mT, left.mT
        start = 0
        for end in range(1, len(weights) + 1):
            # Outer products for the same weights make one product.
            if end < len(weights) and left.shape[2] == 1 and torch.equal(weights[end], weights[start]):
                continue
            pair = (
                (left[start:end, :, 0].T, right[start:end, 0])
                if end > start + 1
                else (left[start], right[start])
            )
            operands: list[Access | Literal] = []
            for matrix in pair:
                access = self._memory.access(matrix, matrix.shape, "address")
                operands += [access._replace(strides=(0,)), *_sizes(*access.strides)]
            operands += _sizes(*weights.shape[1:], len(pair[1]))
            self._emit("add_product", weights[start], 1, operands, position)
            start = end

    def _add_to_rows(self, weights: Tensor, rows: Tensor | None, values: Tensor, position: int) -> None:
        """`values` is (count, columns), and `rows` (count,), or None for the first."""
        access = self._memory.access(values, values.shape, "address")
        row = Literal(0, "i") if rows is None else self._memory.read(rows, rows.shape)
        operands = [
            row,
            access._replace(strides=access.strides[:1]),
            *_sizes(access.strides[1], values.shape[1]),
        ]
        self._emit("add_to_row", weights, len(values), operands, position)

    def _add_entries(self, values: Tensor, weights: Tensor, position: int) -> None:
        """The axes along which the weight stays the same become a loop, since their lengths may vary."""
        same = [k for k in range(values.ndim) if (weights == weights.narrow(k, 0, 1)).all()]
        order = same + [k for k in range(values.ndim) if k not in same]
        count, before = int(np.prod([values.shape[k] for k in same])), len(self._memory.program.statements)
        with self:
            values = values.detach().permute(order).reshape(count, -1)
        if len(self._memory.program.statements) > before:
            position = len(self._memory.program.statements)
        self._add_to_rows(weights.permute(order).reshape(count, -1)[:1], None, values, position)

    def _emit(self, name: str, weights: Tensor, count: int, operands: Sequence[Value], position: int) -> None:
        if not weights.any():
            return
        single, value = Program(), Operation(name, "f", (*_sizes(*self._sums.place(weights)), *operands))
        single.add((count,), Access(self.target, 0, (0,), "address"), value)
        self._additions.append((position, single.statements[0]))


def _sizes(*values: int) -> list[Literal]:
    return [Literal(value, "size") for value in values]


def _parts(name: str, args: Sequence[Any], weights: Tensor) -> list[tuple[Any, Tensor]] | None:
    """For an operation that only adds or moves: each operand, with the weights that its entries are for."""
    if name in ("add", "clone"):
        return [(operand, weights) for operand in args]
    # Any sum but one over a batch of matrices has less to add than its operand.
    if name == "sum" and args[0].numel() == weights.numel():
        return [(args[0], weights.reshape(args[0].shape))]
    if name == "sum" and args[0].ndim == 3 and list(args[1:2]) == [[0]]:
        return [(args[0], weights.expand(args[0].shape))]
    if name in ("cat", "stack"):
        parts, axis = args[0], args[1] if len(args) > 1 else 0
        pieces = (
            weights.unbind(axis) if name == "stack" else weights.split([x.shape[axis] for x in parts], axis)
        )
        return list(zip(parts, pieces, strict=True))
    if name in ("select_backward", "slice_backward"):
        return [(args[0], getattr(torch.ops.aten, name.removesuffix("_backward"))(weights, *args[2:]))]
    if name == "index_put" and len(args) > 3 and args[3]:
        return [(args[0], weights), (args[2], torch.ops.aten.index(weights, args[1]))]
    return None
