"""A function as a list of loop nests over strided buffers."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(eq=False)
class Buffer:
    """Vectors that differ between inputs, or a table of constants that all inputs share."""

    size: int
    kind: str  # "f", "i" or "b", as in NumPy
    constants: np.ndarray | None = None


class Access(NamedTuple):
    """One entry of a buffer for each step of a loop nest."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    # For a table: its address, or a single number, and not a vector of equal numbers.
    form: str = "vector"  # or "address", or "number"


class Literal(NamedTuple):
    value: float
    kind: str  # or "size", for an integer that is not a vector


Operand = Access | Literal


class Statement(NamedTuple):
    """For each index in `shape`: `target = text`, or `text` alone where the target is an address.

    `text` is C++ with {0}, {1}, ... for the operands and {out} for the target. EXACT in it stands for
    whether a statement that `jumps`, as a comparison does at the last digit, depends on its result.
    """

    shape: tuple[int, ...]
    target: Access
    text: str
    operands: tuple[Operand, ...]
    jumps: bool

    @property
    def reads(self) -> list[Access]:
        return [operand for operand in self.operands if isinstance(operand, Access)]

    @property
    def is_plain(self) -> bool:
        """Whether each step gives one entry its final value."""
        return self.target.form == "vector" and "{out}" not in self.text


@dataclass
class Program:
    arguments: list[Buffer] = field(default_factory=list)  # the inputs, then the outputs
    statements: list[Statement] = field(default_factory=list)

    def largest_integer(self) -> float:
        """In size, among its constants."""
        sizes = [0.0]
        for operand in (operand for statement in self.statements for operand in statement.operands):
            if isinstance(operand, Literal):
                sizes += [abs(operand.value)] * (operand.kind == "i" and math.isfinite(operand.value))
            elif operand.buffer.kind == "i" and operand.buffer.constants is not None:
                sizes.append(np.abs(operand.buffer.constants.astype(float)).max(initial=0))
        return max(sizes)

    def add(
        self, shape: tuple[int, ...], target: Access, text: str, *operands: Operand, jumps: bool = False
    ) -> None:
        """Axes of length one are left out, so that nests that differ only by those can be fused."""
        kept = [axis for axis, length in enumerate(shape) if length != 1]

        def squeezed(operand: Operand) -> Operand:
            if isinstance(operand, Literal):
                return operand
            return operand._replace(strides=tuple(operand.strides[axis] for axis in kept))

        # Any flag or integer that is made from floats, unless it only tells whether they are finite.
        jumps |= target.buffer.kind != "f" and not any(
            isinstance(operand, Literal) and math.isinf(operand.value) for operand in operands
        )
        if 0 not in shape:
            out = target._replace(strides=tuple(target.strides[axis] for axis in kept))
            lengths = tuple(shape[axis] for axis in kept)
            self.statements.append(Statement(lengths, out, text, tuple(map(squeezed, operands)), jumps))
