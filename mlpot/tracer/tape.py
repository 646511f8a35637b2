"""The operations of a loop, noted entry by entry, and run in batches once a result is needed.

Each entry of an array on the tape has a number, its id. Indexing, views and writes only move ids, which NumPy
does, so an iteration depends on another only if it really uses its results. Like operations that do not
depend on each other then run as one, and those that no result needs never run.

An id below zero is a place in a tensor that exists. Any other is the index of a node.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import maybe_current_level

from mlpot.compiler.values import can_guard, first_sample, has_values, is_recording, is_symbolic, values_of
from mlpot.errors import TraceError, ValuesNeededError

Ids = Any  # an int for a single number, and otherwise an array

# The codes of two kinds of node that have no operation: a number, and a further result of an earlier node.
_NUMBER, _FURTHER = -1, -2
_PLACE_BITS = 32
DTYPES = {kind: np.dtype(each) for kind, each in zip("bifc", (bool, int, float, complex), strict=True)}


class Entries:
    """An array on the tape. `kind` is that of NumPy's dtype."""

    __slots__ = ("ids", "kind")

    def __init__(self, ids: Ids, kind: str) -> None:
        self.ids, self.kind = ids, kind

    @property
    def shape(self) -> tuple[int, ...]:
        return () if type(self.ids) is int else self.ids.shape

    def copy(self) -> "Entries":
        return Entries(self.ids if type(self.ids) is int else self.ids.copy(), self.kind)


class Operation(NamedTuple):
    """A node is its operation's code, and then the ids of all entries of the operands.

    Attributes:
        run: On tensors with a first axis for the batch.
        real: On NumPy's values, for one node.
        kinds: Of the operands.
        kind: Of the result.
        shapes: Of the operands. None if all are single numbers, and `run` then takes Python's numbers too.
        size: Of the result.
        sign: 1 for the sum of two floats or integers, and -1 for their difference.
    """

    run: Callable[..., Tensor]
    real: Callable[..., Any]
    kinds: str
    kind: str
    shapes: tuple[tuple[int, ...], ...] | None = None
    size: int = 1
    sign: int = 0


def kind_of(tensor: Tensor) -> str:
    dtype = tensor.dtype
    return (
        "f" if dtype.is_floating_point else "c" if dtype.is_complex else "b" if dtype == torch.bool else "i"
    )


class Tape:
    def __init__(self, dtypes: dict[str, torch.dtype], device: torch.device) -> None:
        self._dtypes, self._device, self._with_gradients = dtypes, device, torch.is_grad_enabled()
        self.nodes: list[tuple[int, ...]] = []
        self.operations: list[Operation] = []
        self._codes: dict[Hashable, int] = {}
        self._numbers: dict[str, dict[Any, int]] = defaultdict(dict)
        self._tensors: list[Tensor] = []
        self._tensor_indices: dict[int, int] = {}
        # Where each node that has run left its result.
        self._places: dict[int, int] = {}
        # By their ids, so that the same entries are always the same tensor.
        self._gathered: dict[Hashable, Tensor] = {}
        self._frozen: dict[Hashable, Entries] = {}
        # What NumPy gives for the nodes that Python has read, and for those that lead to them.
        self._values: dict[int, Any] = {}
        self._tensor_values: dict[int, np.ndarray] = {}
        self._guards: dict[str, list[int]] = defaultdict(list)
        # The lowest levels of `torch.func` at which some tensor has no values, and cannot be guarded either.
        self._hidden_from, self._unreadable_from = 0 if is_recording() else math.inf, math.inf
        # The tensors that it has taken in or made, each of which stands for about one operation in torch.
        self.cost = 0

    @property
    def has_values(self) -> bool:
        return (maybe_current_level() or 0) < self._hidden_from

    @property
    def is_readable(self) -> bool:
        """Whether `values` works."""
        return (maybe_current_level() or 0) < self._unreadable_from

    def of_tensor(self, tensor: Tensor) -> Entries:
        if id(tensor) not in self._tensor_indices and not has_values(tensor):
            level = 0 if is_symbolic(tensor) else maybe_current_level() or 0
            self._hidden_from = min(self._hidden_from, level)
            if not can_guard(tensor):
                level = 0 if type(tensor) is not Tensor else maybe_current_level() or 0
                self._unreadable_from = min(self._unreadable_from, level)
        first = self._first_place(tensor)
        ids = np.arange(first, first - tensor.numel(), -1).reshape(tensor.shape) if tensor.ndim else first
        return Entries(ids, kind_of(tensor))

    def _first_place(self, tensor: Tensor) -> int:
        index = self._tensor_indices.setdefault(id(tensor), len(self._tensors))
        if index == len(self._tensors):
            self._tensors.append(tensor)
            self.cost += 1
        return ~(index << _PLACE_BITS)

    def number(self, value: Any, kind: str) -> int:
        # Zeros of either sign are equal.
        numbers, key = self._numbers[kind], value or repr(value)
        if key not in numbers:
            node = numbers[key] = self.note(_NUMBER)
            self._values[node] = value
        return numbers[key]

    def code(self, key: Hashable, make: Callable[..., Operation], *args: Any) -> int:
        """Of the operation `make(*args)`, which is made once for each key."""
        # A batch that mixed levels would put what is computed outside a `vmap` inside it.
        key = key, maybe_current_level()
        if (code := self._codes.get(key)) is None:
            self.operations.append(make(*args))
            code = self._codes[key] = len(self.operations) - 1
        return code

    def note(self, *node: int) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def note_each(self, code: int, operands: Sequence[Ids], shape: tuple[int, ...]) -> Entries:
        """A node for each entry of the operands, which broadcast to `shape`."""
        nodes, kind = self.nodes, self.operations[code].kind
        start = len(nodes)
        if not shape:
            nodes.append((code, *operands))
            return Entries(start, kind)
        nodes.extend(zip(repeat(code), *map(listed, operands, repeat(shape))))
        ids = np.arange(start, len(nodes))
        return Entries(ids if len(shape) == 1 else ids.reshape(shape), kind)

    def note_whole(self, code: int, operands: Sequence[Ids], shape: tuple[int, ...]) -> Entries:
        """One node that takes whole operands, and gives an array of this shape."""
        start, size = len(self.nodes), self.operations[code].size
        self.nodes.append((code, *chain.from_iterable(map(_flat, operands))))
        self.nodes.extend(repeat((_FURTHER, start), size - 1))
        ids = np.arange(start, start + size).reshape(shape) if shape else start
        return Entries(ids, self.operations[code].kind)

    def note_sum(self, add: int, terms: Sequence[int]) -> int:
        start = len(self.nodes)
        self.nodes.extend(zip(repeat(add), (terms[0], *range(start, start + len(terms))), terms[1:]))
        return len(self.nodes) - 1 if len(terms) > 1 else terms[0]

    def sign_of(self, node: int) -> int:
        return self.operations[code].sign if node >= 0 and (code := self.nodes[node][0]) >= 0 else 0

    def _leading_to(self, ids: Iterable[int], done: Container[int]) -> dict[int, bool]:
        """The nodes that are needed for these and are not done, and whether each is used only once."""
        nodes, once = self.nodes, {node: False for node in ids if node >= 0 and node not in done}
        waiting = list(once)
        for node in waiting:
            for operand in nodes[node][1:]:
                if operand in once:
                    once[operand] = False
                elif operand >= 0 and operand not in done:
                    once[operand] = True
                    waiting.append(operand)
        return once

    def tensor(self, entries: Entries) -> Tensor:
        ids, shape = entries.ids, entries.shape
        key = (shape, entries.kind, ids.tobytes()) if shape else ids
        if key not in self._gathered:
            flat = ids.ravel() if shape else np.array([ids])
            with torch.set_grad_enabled(self._with_gradients or torch.is_grad_enabled()):
                self._run(flat[flat >= 0].tolist())
                self._gathered[key] = self._gather(flat, entries.kind, shape)
        return self._gathered[key]

    def frozen(self, entries: Entries) -> Tensor | Entries:
        """The same object for the same ids. That is the tensor itself, if there is one already."""
        if not np.any(entries.ids >= 0):
            return self.tensor(entries)
        key = entries.shape, np.asarray(entries.ids).tobytes()
        return self._frozen.setdefault(key, entries.copy())

    def is_one_tensor(self, entries: Entries) -> bool:
        """Whether they are all of a tensor that exists, in its own shape and order."""
        if (first := int(np.ravel(entries.ids)[0])) >= 0:
            return False
        tensor = self._tensors[~first >> _PLACE_BITS]
        return tensor.shape == entries.shape and np.array_equal(self.of_tensor(tensor).ids, entries.ids)

    def is_computed(self, entries: Entries) -> bool:
        """Whether any is the result of an operation on the tape."""
        return any(node >= 0 and self.nodes[node][0] != _NUMBER for node in _flat(entries.ids))

    def _run(self, ids: list[int]) -> None:
        """Each node as early as it can. A running total is one sum, which waits only for its terms."""
        nodes, signs = self.nodes, [*(operation.sign for operation in self.operations), 0, 0]
        once = self._leading_to(ids, self._places)
        depths: dict[int, int] = {}
        batches: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
        sums: dict[int, list[tuple[int, int]]] = {}
        for node in sorted(once):
            code, *operands = nodes[node]
            if sign := signs[code]:
                first, second = operands
                if sign > 0 and once.get(second) and len(sums.get(second, ())) > len(sums.get(first, ())):
                    first, second = second, first
                if first in sums and once[first]:
                    sums[node], depth = sums.pop(first), depths[first]
                else:
                    sums[node], depth = [(first, 1)], depths.get(first, 0) + 1
                sums[node].append((second, sign))
                depths[node] = max(depth, depths.get(second, 0) + 1)
            elif code >= 0:
                depth = depths[node] = max(map(depths.get, operands, repeat(0))) + 1
                batches[depth, code, False].append(node)
            elif code == _FURTHER:
                depths[node] = depths[operands[0]]
        for node, terms in sums.items():
            batches[depths[node], nodes[node][0], len(terms) > 2].append(node)
        for (_, code, is_sum), batch in sorted(batches.items()):
            operation = self.operations[code]
            result = (
                self._sums([sums[node] for node in batch], operation.kind)
                if is_sum
                else self._batch(operation, batch)
            )
            if operation.size > 1:
                batch = [node + k for node in batch for k in range(operation.size)]
            if result.numel() != len(batch):
                raise TraceError("the size of a result in a loop depends on the values")
            first = self._first_place(result)
            self._places.update(zip(batch, range(first, first - len(batch), -1), strict=True))

    def _sums(self, sums: list[list[tuple[int, int]]], kind: str) -> Tensor:
        pairs = np.fromiter(chain.from_iterable(chain.from_iterable(sums)), int).reshape(-1, 2)
        terms = self._gather(pairs[:, 0], kind, (len(pairs),))
        if pairs[:, 1].min() < 0:
            terms = terms * torch.tensor(pairs[:, 1], dtype=terms.dtype, device=self._device)
        owners = np.repeat(np.arange(len(sums)), list(map(len, sums)))
        return terms.new_zeros(len(sums)).index_add(0, torch.tensor(owners, device=self._device), terms)

    def _batch(self, operation: Operation, batch: list[int]) -> Tensor:
        table = np.fromiter(chain.from_iterable(map(self.nodes.__getitem__, batch)), int).reshape(
            len(batch), -1
        )
        operands: list[Any] = []
        start = 1
        for kind, shape in zip(operation.kinds, operation.shapes or repeat(()), strict=False):
            ids = table[:, start : (start := start + math.prod(shape))].ravel()
            may_be_number = not operation.shapes and (
                start < table.shape[1] or any(map(torch.is_tensor, operands))
            )
            first = int(ids[0])
            if may_be_number and first >= 0 and self.nodes[first][0] == _NUMBER and (ids == first).all():
                operands.append(self._values[first])
            else:
                operands.append(self._gather(ids, kind, (len(batch), *shape)))
        return operation.run(*operands)

    def _gather(self, ids: np.ndarray, kind: str, shape: tuple[int, ...]) -> Tensor:
        """Entries that are numbers or have run."""
        dtype, places = self._dtypes[kind], self._places
        if not len(ids):
            return torch.zeros(shape, dtype=dtype, device=self._device)
        if ids.max() >= 0:
            nodes = ids.tolist()
            ids = np.fromiter(map(places.get, nodes, nodes), int, len(nodes))
            if (is_number := ids >= 0).any():
                numbers = [self._values[node] for node in ids[is_number].tolist()]
                first = self._first_place(torch.tensor(numbers, dtype=dtype, device=self._device))
                ids[is_number] = np.arange(first, first - len(numbers), -1)
        indices, offsets = np.divmod(~ids, 1 << _PLACE_BITS)
        if (indices == indices[0]).all():
            source = self._tensors[indices[0]]
        else:
            distinct, inverse = np.unique(indices, return_inverse=True)
            parts = [_shaped(self._tensors[index], None, dtype) for index in distinct]
            source, offsets = torch.cat(parts), offsets + np.cumsum([0, *map(len, parts)])[inverse]
        if (offsets[1:] - offsets[:-1] != 1).any():
            source = _shaped(source, None, dtype).index_select(0, torch.tensor(offsets, device=self._device))
        elif len(offsets) < source.numel():
            source = _shaped(source, None, dtype)[int(offsets[0]) : int(offsets[-1]) + 1]
        return _shaped(source, shape, dtype)

    def values(self, entries: Entries) -> np.ndarray:
        """Of flags or integers. NumPy finds them, so that nothing need run yet. `finish` guards them."""
        ids = _flat(entries.ids)
        if not self.has_values:
            self._guards[entries.kind] += ids
        for node in sorted(self._leading_to(ids, self._values)):
            code, *operands = self.nodes[node]
            if code >= 0:
                operation, given = self.operations[code], list(map(self._value, operands))
                if operation.shapes is None:
                    self._values[node] = operation.real(*given)
                else:
                    rest = iter(given)
                    parts = [
                        np.reshape([next(rest) for _ in range(math.prod(s))], s) for s in operation.shapes
                    ]
                    self._values.update(enumerate(np.ravel(operation.real(*parts)), node))
        return np.array(list(map(self._value, ids)), DTYPES[entries.kind]).reshape(entries.shape)

    def _value(self, node: int) -> Any:
        if node >= 0:
            return self._values[node]
        index, offset = divmod(~node, 1 << _PLACE_BITS)
        if index not in self._tensor_values:
            tensor = self._tensors[index]
            self._tensor_values[index] = (first_sample if can_guard(tensor) else values_of)(tensor).ravel()
        return self._tensor_values[index][offset]

    def finish(self) -> None:
        """Make all that Python has read a condition of the graph."""
        for kind, ids in self._guards.items():
            found = values_of(self.tensor(Entries(np.array(ids, int), kind)))
            if found.tolist() != list(map(self._value, ids)):
                raise ValuesNeededError("its path depends on how a value is rounded")


def listed(ids: Ids, shape: tuple[int, ...]) -> list[int]:
    """Broadcast to `shape`, in order."""
    if type(ids) is int:
        return [ids] * math.prod(shape)
    if ids.shape != shape:
        whole = np.empty(shape, int)
        whole[...] = ids
        ids = whole
    return (ids if ids.ndim == 1 else ids.ravel()).tolist()


def _flat(ids: Ids) -> list[int]:
    return [ids] if type(ids) is int else ids.ravel().tolist()


def _shaped(tensor: Tensor, shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    """Flat if there is no shape. The same tensor if possible, by which a copy is known to be unchanged."""
    shape = (tensor.numel(),) if shape is None else shape
    tensor = tensor if tensor.shape == shape else tensor.reshape(shape)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
