"""A function as a list of loop nests over strided buffers, in no target's language.

The kind of a value is "f", "i" or "b", as in NumPy. Where a table or a literal holds flags, true is 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# As in torch. Operands and results are of one kind.
FLOAT_FUNCTIONS = (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos"),
    *("atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "sigmoid", "reciprocal"),
    *("rsqrt", "silu", "silu_backward", "sigmoid_backward", "tanh_backward", "div", "atan2", "copysign"),
)
ROUNDINGS = ("floor", "ceil", "trunc", "round")
DIVISIONS = ("fmod", "remainder", "floor_divide", "trunc_divide")
ARITHMETIC = ("add", "sub", "rsub", "mul", "neg", "abs", "sign", "sgn", "maximum", "minimum", *DIVISIONS)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# These write their target themselves, and not one final entry in each step.
STORES = {
    # target = operation(target, x), where the target's stride is zero along the reduced axes
    **dict.fromkeys(["reduce_add", "reduce_maximum", "reduce_minimum"], "fi"),
    **dict.fromkeys(["reduce_or", "reduce_and"], "b"),
    **dict.fromkeys(["scatter", "scatter_add"], "fib"),  # (position, x), into the target's address
    # (target's two strides, left, its strides, right, its strides, rows, columns, depth)
    "matmul": "f",
    "matmul_by_table": "f",  # the same, where `right` is a table
    "lookup_four": "f",  # (table, offset, target's stride): `lookup` of four entries in a row
    # These sum over the lanes, into a matrix of plain numbers at (start, stride of its rows) in the target.
    "add_product": "f",  # (start, stride, left, its strides, right, its strides, rows, columns, depth)
    "add_to_row": "f",  # (start, stride, each lane's row, values, their stride, columns)
}
# All that a target must render, with the kinds for which it must.
OPERATIONS = {
    **dict.fromkeys([*FLOAT_FUNCTIONS, *ROUNDINGS], "f"),
    **dict.fromkeys([*ARITHMETIC, *COMPARISONS, "pow"], "fi"),
    **dict.fromkeys(["and", "or", "xor", "not"], "ib"),
    "fixed_pow": "f",  # (x, fixed exponent)
    "where": "fib",  # (flag, x, y)
    # Each of these is of its operand's kind.
    "to_f": "ib",
    "to_i": "fb",
    "to_b": "fi",
    "gather": "fib",  # (address, position), with one position for all lanes
    "gather_from_table": "fib",
    "lookup": "fib",  # (table, offset), with an offset for each lane
    "offset": "i",  # (index as in Python, length of its axis, stride). One out of range is a fault.
    "add_offsets": "i",
    **dict.fromkeys(["search_left", "search_right"], "f"),  # (sorted table, its length, x)
    **STORES,
}


@dataclass(eq=False)
class Buffer:
    """Vectors that differ between inputs, or a table that all inputs share."""

    size: int
    kind: str
    values: np.ndarray | None = None  # of a table
    from_weights: bool = False  # whether those may change once the program is built
    is_joined: bool = False  # whether it is written in parts that do not overlap, so in any order


class Access(NamedTuple):
    """One entry of a buffer for each step of a loop nest."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    # Or the entry's address, or a table's single number, and not a vector of equal numbers.
    form: str = "vector"  # or "address", or "number"


class Literal(NamedTuple):
    value: float
    kind: str  # or "size", for an integer that is not a vector, or "fixed", for one that a compiler must see


class Operation(NamedTuple):
    name: str  # in OPERATIONS
    kind: str
    operands: tuple["Value", ...]


Value = Access | Literal | Operation


def leaves(value: Value) -> Iterator[Access | Literal]:
    if isinstance(value, Operation):
        for operand in value.operands:
            yield from leaves(operand)
    else:
        yield value


class Statement(NamedTuple):
    """For each index in `shape`: `target = value`, unless the value is one of the STORES."""

    shape: tuple[int, ...]
    target: Access
    value: Value
    reads: tuple[Access, ...]  # those in `value`
    exact: bool = False  # whether it must round as NumPy does, which scheduling decides

    @property
    def is_plain(self) -> bool:
        """Whether each step gives one entry its final value."""
        return not (isinstance(self.value, Operation) and self.value.name in STORES)


@dataclass
class Program:
    arguments: list[Buffer] = field(default_factory=list)  # the inputs, then the outputs
    statements: list[Statement] = field(default_factory=list)

    def add(self, shape: tuple[int, ...], target: Access, value: Value) -> None:
        """Axes of length one are left out, so that nests that differ only by those can be fused."""
        if 0 in shape:
            return
        kept, reads = [axis for axis, length in enumerate(shape) if length != 1], []

        def squeezed(access: Access) -> Access:
            return Access(access.buffer, access.offset, tuple(access.strides[k] for k in kept), access.form)

        def visit(part: Value) -> Value:
            if isinstance(part, Operation):
                return Operation(part.name, part.kind, tuple(map(visit, part.operands)))
            if isinstance(part, Access):
                reads.append(part := squeezed(part))
            return part

        value = visit(value)
        self.statements.append(Statement(tuple(shape[k] for k in kept), squeezed(target), value, (*reads,)))
