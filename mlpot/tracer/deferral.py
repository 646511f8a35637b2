"""NumPy's operations as nodes of the tape. Each raises `NotImplementedError` for what must run at once."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from mlpot.tracer import tables
from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.constants import Constant
from mlpot.tracer.context import Context
from mlpot.tracer.tables.elementwise import ARITHMETIC, EXACT
from mlpot.tracer.tape import DTYPES, Entries, Ids, Operation, listed

_KINDS = {float: "f", np.float64: "f", int: "i", np.int64: "i", np.int32: "i", bool: "b", np.bool_: "b"}
_WIDTHS = "bifc"
_PYTHON_TYPES = {"f": float, "i": int, "b": bool}
JOINS = {np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack}
# Of the ufuncs with two operands, those that may take another number in each round.
_SAME_FOR_ALL_NUMBERS = {getattr(np, name) for name in (*ARITHMETIC, *EXACT, "arctan2", "hypot", "copysign")}
_SAME_FOR_ALL_NUMBERS -= {np.power, np.float_power}


class Deferral:
    """`elementwise` runs a ufunc at once, by its name, on traced arrays and numbers."""

    def __init__(self, tracer: Context, elementwise: Callable[[str, tuple[Any, ...]], Tensor]) -> None:
        self._tracer, self._tape, self._elementwise = tracer, tracer.tape, elementwise
        # By their operands, so that `r < 2`, written twice, is known to be one mask.
        self._masks: dict[Hashable, Entries] = {}
        self._forms: dict[Any, Callable[..., Entries]] = {
            np.sum: self._sum,
            np.dot: self._dot,
            np.outer: self._outer,
            np.where: self._where,
            **dict.fromkeys([np.linalg.norm, scipy.linalg.norm], self._norm),
        }

    def entries(self, value: Any, kind: str | None = None) -> Entries:
        """Anything that NumPy would take as an array, converted to `kind`. It may share its ids."""
        if isinstance(value, TracedArray):
            entries = value.entries()
        elif (own := _KINDS.get(type(value))) is not None:
            kind = kind or own
            if kind not in _PYTHON_TYPES or (own == "f" != kind and not math.isfinite(value)):
                raise NotImplementedError
            return Entries(self._tape.number(_PYTHON_TYPES[kind](value), kind), kind)
        elif isinstance(value, list | tuple) and holds_traced(value):
            entries = self._joined(np.array, value)
        else:
            entries = self._constants(value)
        if kind is None or kind == entries.kind:
            return entries
        if "c" in (kind, entries.kind):
            raise NotImplementedError
        return self._each(self._tape.code((kind, entries.kind), self._cast, entries.kind, kind), entries.ids)

    def _constants(self, value: Any) -> Entries:
        if not (type(value) in (np.ndarray, Constant, list, tuple) or isinstance(value, np.number)):
            if (inside := self._tracer.array_inside(value)) is value:
                raise NotImplementedError
            return self.entries(inside)
        array = np.asarray(value)
        if (kind := array.dtype.kind.replace("u", "i")) not in _WIDTHS:
            raise NotImplementedError
        if not self._tracer.is_small(array.size):
            return self._tape.of_tensor(self._tracer.tensor(array))
        ids = list(map(self._tape.number, array.ravel().tolist(), repeat(kind)))
        return Entries(np.array(ids, int).reshape(array.shape) if array.ndim else ids[0], kind)

    def _cast(self, given: str, kind: str) -> Operation:
        dtype = self._tracer.torch_dtype(DTYPES[kind])
        return Operation(lambda x: x.to(dtype), lambda x: np.array(x).astype(DTYPES[kind])[()], given, kind)

    def _common(self, values: Any) -> list[Entries]:
        parts = [self.entries(value) for value in values]
        if len(kinds := {part.kind for part in parts}) == 1:
            return parts
        kind = max(kinds, key=_WIDTHS.index)
        return [x if x.kind == kind else self.entries(v, kind) for x, v in zip(parts, values, strict=True)]

    def _joined(self, move: Any, arrays: Any, *args: Any, **kwargs: Any) -> Entries:
        parts = self._common(arrays)
        try:
            return _entries(move([part.ids for part in parts], *args, **kwargs), parts[0].kind)
        except ValueError:
            raise NotImplementedError from None

    def _shape(self, operands: Sequence[Ids]) -> tuple[int, ...]:
        """Of a result that is small enough to defer."""
        shape: tuple[int, ...] = ()
        for ids in operands:
            if type(ids) is not int and ids.shape != shape:
                shape = np.broadcast(*operands).shape if shape else ids.shape
        if shape and not self._tracer.is_small(math.prod(shape)):
            raise NotImplementedError
        return shape

    def _each(self, code: int, *operands: Ids) -> Entries:
        return self._tape.note_each(code, operands, self._shape(operands))

    def array(self, entries: Entries) -> Any:
        """Integers and flags are real wherever values exist, as those that `Context.wrap` gives are."""
        if entries.kind in "bi" and self._tape.has_values:
            values = self._tape.values(entries)
            return values.view(Constant) if values.ndim else values[()]
        return TracedArray(self._tracer, entries)

    def ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
        if len(inputs) != 2:
            return self.array(self._ufunc(ufunc, *map(self.entries, inputs)))
        a, b = inputs
        if ufunc is np.matmul:
            return self.array(self._dot(a, b))
        if ufunc not in _SAME_FOR_ALL_NUMBERS:
            # An exponent or an order chooses the formula.
            fixed = a if type(a) in _KINDS else None, b if type(b) in _KINDS else None
            return self.array(self._ufunc(ufunc, self.entries(a), self.entries(b), fixed=fixed))
        left, right = self.entries(a), self.entries(b)
        if left.kind != right.kind and "f" in (left.kind, right.kind):
            left, right = self.entries(a, "f"), self.entries(b, "f")
        return self.array(self._ufunc(ufunc, left, right))

    def _ufunc(self, ufunc: np.ufunc, *operands: Entries, fixed: Hashable = None) -> Entries:
        kinds, ids = "", []
        for operand in operands:
            kinds += operand.kind
            ids.append(operand.ids)
        code = self._tape.code((ufunc, kinds, fixed), self._ufunc_operation, ufunc, kinds)
        shape = self._shape(ids)
        if not shape or self._tape.operations[code].kind != "b":
            return self._tape.note_each(code, ids, shape)
        if all(self._tape.is_one_tensor(operand) for operand in operands if operand.shape):
            # The same mask may have been made before the loop was found.
            raise NotImplementedError
        key = code, shape, *(tuple(listed(each, shape)) for each in ids)
        if key not in self._masks:
            self._masks[key] = self._tape.note_each(code, ids, shape)
        return self._masks[key].copy()

    def _ufunc_operation(self, ufunc: np.ufunc, kinds: str) -> Operation:
        if (kind := _result_kind(ufunc, kinds)) is None:
            raise NotImplementedError

        def run(*operands: Any) -> Tensor:
            given = (TracedArray(self._tracer, x) if isinstance(x, Tensor) else x for x in operands)
            return self._elementwise(ufunc.__name__, tuple(given))

        sign = {"add": 1, "subtract": -1}.get(ufunc.__name__, 0) if kinds in ("ff", "ii") else 0
        return Operation(run, ufunc, kinds, kind, sign=sign)

    def _adding(self, kind: str, sign: int = 1) -> int:
        ufunc = np.add if sign > 0 else np.subtract
        return self._tape.code((ufunc, kind * 2, None), self._ufunc_operation, ufunc, kind * 2)

    def function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One that has a form of its own here."""
        if function in self._forms:
            try:
                return self.array(self._forms[function](*args, **kwargs))
            except TypeError:
                raise NotImplementedError from None
        if function in JOINS and args and isinstance(args[0], list | tuple) and "dtype" not in kwargs:
            return self.array(self._joined(function, *args, **kwargs))
        raise NotImplementedError

    def at(self, ufunc: np.ufunc, target: TracedArray, key: Any, values: Any) -> None:
        """`ufunc.at`, as a step for each place."""
        if ufunc not in (np.add, np.subtract) or target.dtype != float or not target.ndim:
            raise NotImplementedError
        indices = [np.broadcast_to(axis, target.shape)[key] for axis in np.indices(target.shape, sparse=True)]
        terms = listed(self._floats(values).ids, self._shape(indices[:1]))
        for term, *place in zip(terms, *(np.ravel(each).tolist() for each in indices), strict=True):
            target[*place] = ufunc(target[*place], TracedArray(self._tracer, Entries(term, "f")))

    def converted(self, value: Any, kind: str | None) -> Any:
        """`np.array`"""
        return self.array(self.entries(value, kind).copy())

    def _floats(self, value: Any) -> Entries:
        return entries if (entries := self.entries(value)).kind == "f" else _refuse()

    def _sum(self, a: Any, axis: Any = None, *, keepdims: bool = False) -> Entries:
        return self._summed(self._floats(a), axis, keepdims)

    def _summed(self, terms: Entries, axis: Any, keepdims: bool = False) -> Entries:
        ids, add = terms.ids, self._adding("f")
        if not self._shape([ids]) or not (axis is None or type(axis) is int and -ids.ndim <= axis < ids.ndim):
            raise NotImplementedError
        if axis is None or ids.ndim == 1:
            total = self._tape.note_sum(add, ids.ravel().tolist())
            return Entries(np.full((1,) * ids.ndim, total) if keepdims else total, "f")
        rows = ids.swapaxes(axis, -1)
        totals = [self._tape.note_sum(add, row) for row in rows.reshape(-1, rows.shape[-1]).tolist()]
        kept = np.array(totals).reshape(*rows.shape[:-1], 1).swapaxes(axis, -1)
        return Entries((kept if keepdims else kept.squeeze(axis)).copy(), "f")

    def _norm(self, x: Any, ord: None = None, axis: Any = None, keepdims: bool = False) -> Entries:
        vectors = self._floats(x) if ord is None else _refuse()
        return self._ufunc(np.sqrt, self._summed(self._ufunc(np.multiply, vectors, vectors), axis, keepdims))

    def _dot(self, a: Any, b: Any) -> Entries:
        left, right = self._common((a, b))
        if left.kind != "f" or not left.shape or left.shape[-1:] != right.shape[:1] or len(right.shape) > 2:
            raise NotImplementedError
        if len(right.shape) == 1:
            return self._summed(self._ufunc(np.multiply, left, right), -1)
        return self._summed(self._ufunc(np.multiply, Entries(left.ids[..., None], "f"), right), -2)

    def _outer(self, a: Any, b: Any) -> Entries:
        left, right = self._common((a, b))
        sides = [Entries(np.reshape(left.ids, (-1, 1)), left.kind), Entries(np.ravel(right.ids), left.kind)]
        return self._ufunc(np.multiply, *sides)

    def _where(self, condition: Any, x: Any, y: Any) -> Entries:
        operands = [self.entries(condition, "b"), *self._common((x, y))]
        shape, kind = self._shape([each.ids for each in operands]), operands[1].kind
        if not holds_traced(condition):
            return _entries(np.where(condition, operands[1].ids, operands[2].ids), kind)
        choose = partial(self._choose, self._tape.code((np.where, kind), self._choice, kind), kind)
        if not shape:
            return Entries(choose(*[operand.ids for operand in operands]), kind)
        chosen = list(map(choose, *[listed(operand.ids, shape) for operand in operands]))
        return Entries(np.array(chosen).reshape(shape), kind)

    def _choice(self, kind: str) -> Operation:
        def run(*operands: Any) -> Tensor:
            flags, x, y = (
                each if isinstance(each, Tensor) else self._tracer.tensor(each) for each in operands
            )
            return torch.where(flags, x, y)

        return Operation(run, lambda flag, x, y: x if flag else y, f"b{kind}{kind}", kind)

    def _choose(self, code: int, kind: str, flag: int, x: int, y: int) -> int:
        """If both sides add to one total, the choice is among their terms, and the total stays one sum."""
        tape, sides = self._tape, [x, y]
        terms: list[tuple[int, int, int]] = []
        while sides[0] != sides[1]:
            later = int(sides[1] > sides[0])
            if not (sign := tape.sign_of(sides[later])):
                return tape.note(code, flag, x, y)
            _, total, term = tape.nodes[sides[later]]
            if sign > 0 and term == sides[1 - later]:
                total, term = term, total
            sides[later] = total
            terms.append((later, sign, term))
        total = sides[0]
        for side, sign, term in reversed(terms):
            zero = self.entries(0, kind).ids
            chosen = tape.note(code, flag, *((zero, term) if side else (term, zero)))
            total = tape.note(self._adding(kind, sign), total, chosen)
        return total


def _refuse() -> Any:
    raise NotImplementedError


def _entries(ids: Ids, kind: str) -> Entries:
    return Entries(ids if np.ndim(ids) else int(ids), kind)


@cache
def _result_kind(ufunc: np.ufunc, kinds: str) -> str | None:
    if ufunc.nout != 1 or ufunc.signature or "c" in kinds or not tables.has_ufunc(ufunc.__name__):
        return None
    try:
        kind = ufunc(*(np.ones(1, DTYPES[kind]) for kind in kinds)).dtype.kind
    except TypeError:
        return None
    return kind if kind in "bif" else None
