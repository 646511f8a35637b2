"""Fusing a program's loops, and writing them as C++."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mlpot.compiler.lanes.program import Access, Buffer, Literal, Operand, Program, Statement

# A program whose buffers have no more vectors than this keeps them in variables, which the compiler can
# put in registers, and its tables of no more entries than this in its text.
_SMALL = 64
_NUMBER = re.compile(r"@(\d+)@")


@dataclass(frozen=True)
class Source:
    """C++ with its numbers kept apart, so that one compiled form can serve several sizes."""

    template: str  # has @k@ in place of numbers[k]
    numbers: tuple[float, ...]
    tables: tuple[Buffer, ...]
    work: int  # vectors of scratch memory
    always_variable: frozenset[int]

    def text(self, variable: frozenset[int]) -> str:
        """With those numbers read at run time, and the others written out."""
        variable |= self.always_variable

        def written(match: re.Match[str]) -> str:
            return f"n{match[1]}" if int(match[1]) in variable else _written(self.numbers[int(match[1])])

        kinds = {k: "long" if isinstance(self.numbers[k], int) else "double" for k in sorted(variable)}
        head = "".join(f"  const {kind} n{k} = numbers[{k}];\n" for k, kind in kinds.items())
        return _NUMBER.sub(written, self.template).replace("@head@", head)


def _written(number: float) -> str:
    return f"({number!r})" if number < 0 else repr(number)


def write_source(program: Program) -> Source:
    return _Writer(program).source()


def _needed(program: Program) -> list[Statement]:
    """Those that an output depends on, each in its quick or its exact form."""
    live, kept = set(program.arguments), []
    exact: set[Buffer] = set()
    for statement in reversed(program.statements):
        if statement.target.buffer in live:
            is_exact = statement.target.buffer in exact
            kept.append(statement._replace(text=statement.text.replace("EXACT", str(is_exact).lower())))
            live.update(access.buffer for access in statement.reads)
            if is_exact or statement.jumps:
                exact.update(access.buffer for access in statement.reads if access.buffer.kind == "f")
    return kept[::-1]


def _fused(statements: list[Statement]) -> list[list[Statement]]:
    """Each statement joins the earliest nest of its shape in which all that it reads is ready."""
    nests: list[list[Statement]] = []
    writers: dict[Buffer, list[tuple[int, Statement]]] = defaultdict(list)
    for statement in statements:
        earliest = max((nest + 1 for nest, _ in writers[statement.target.buffer]), default=0)
        for access in statement.reads:
            for nest, writer in writers[access.buffer]:
                same_step = writer.is_plain and (writer.shape, writer.target) == (statement.shape, access)
                earliest = max(earliest, nest + (not same_step))
        alone = statement.target.form == "address"
        fitting = (
            k
            for k in range(earliest, len(nests))
            if nests[k][0].shape == statement.shape and nests[k][0].target.form != "address"
        )
        place = len(nests) if alone else next(fitting, len(nests))
        if place == len(nests):
            nests.append([])
        nests[place].append(statement)
        writers[statement.target.buffer].append((place, statement))
    return nests


class _Writer:
    def __init__(self, program: Program) -> None:
        self._arguments, self._nests = program.arguments, _fused(_needed(program))
        self._numbers: list[float] = []
        self._offsets: set[int] = set()
        self._names: dict[Buffer, str] = {}
        self._tables: list[Buffer] = []
        uses: dict[Buffer, list[int]] = defaultdict(list)
        self._stored = set(self._arguments)
        for index, nest in enumerate(self._nests):
            for statement in nest:
                for access in (statement.target, *statement.reads):
                    uses[access.buffer].append(index)
                if not statement.is_plain:
                    self._stored.add(statement.target.buffer)
        # The first and last nest of each scratch buffer. Any other value lives only within one step.
        self._lives = {
            buffer: (nests[0], nests[-1])
            for buffer, nests in uses.items()
            if buffer.constants is None and buffer not in self._arguments
            if nests[0] != nests[-1] or buffer in self._stored
        }
        self._stored |= set(self._lives)
        self._small = all(buffer.size <= _SMALL for buffer in self._stored) and self._arguments[0].size == 1

    def source(self) -> Source:
        starts, work = ({}, 0) if self._small else self._allocate()
        lines = []
        for index, buffer in enumerate(self._arguments):
            lines.append(
                f"V *__restrict {self._name(buffer)} = io[{index}] + block * {self._number(buffer.size)};"
            )
        if self._small:
            lines += [
                f"{_type(buffer)} {self._name(buffer)}[{max(buffer.size, 1)}];" for buffer in self._lives
            ]
        for nest in self._nests:
            lines += self._nest(nest, starts)
        tables: list[str] = []
        runtime_tables: list[Buffer] = []
        for buffer in self._tables:
            kind = "R" if buffer.kind == "f" else "Z"
            if self._small and buffer.size <= _SMALL:
                entries = ", ".join(map(_finite_or_named, table_values(buffer, np.float64).tolist()))
                tables.append(f"  static const {kind} {self._name(buffer)}[] = {{{entries}}};")
            else:
                tables.append(
                    f"  const {kind} *{self._name(buffer)} = (const {kind} *)tables[{len(runtime_tables)}];"
                )
                runtime_tables.append(buffer)
        text = [
            'extern "C" int kernel(',
            "    long blocks, const double *numbers, void *const *tables, V *work, V *const *io) {",
            "@head@  I faults = {};",
            *tables,
            "  for (long block = 0; block < blocks; block++) {",
            *(f"    {line}" for line in lines),
            "  }",
            "  return any(faults);" if any("faults" in line for line in lines) else "  return 0;",
            "}\n",
        ]
        return Source(
            "\n".join(text), tuple(self._numbers), tuple(runtime_tables), work, frozenset(self._offsets)
        )

    def _allocate(self) -> tuple[dict[Buffer, int], int]:
        """The first gap that fits, so that what is in use stays in a small part of the cache."""
        starts: dict[Buffer, int] = {}
        taken: list[tuple[int, int, int]] = []
        for buffer, (first, last) in self._lives.items():
            taken = sorted(span for span in taken if span[2] >= first)
            start = 0
            for low, high, _ in taken:
                if start + buffer.size <= low:
                    break
                start = high
            starts[buffer] = start
            taken.append((start, start + buffer.size, last))
        return starts, max((start + buffer.size for buffer, start in starts.items()), default=0)

    def _nest(self, nest: list[Statement], starts: dict[Buffer, int]) -> list[str]:
        used = dict.fromkeys(
            access.buffer for statement in nest for access in (statement.target, *statement.reads)
        )
        lines = ["{"]
        for buffer in used:
            if buffer in starts:
                self._offsets.add(len(self._numbers))
                kind, start = _type(buffer), self._number(starts[buffer])
                lines.append(f"{kind} *__restrict {self._name(buffer)} = ({kind} *)work + {start};")
        for axis, length in enumerate(nest[0].shape):
            lines += ["#pragma GCC unroll 64"] * self._small
            lines.append(f"for (long i{axis} = 0; i{axis} < {self._number(length)}; i{axis}++)")
        lines.append("{")
        variables: dict[Access, str] = {}
        for statement in nest:
            operands = [variables.get(x) or self._operand(x) for x in statement.operands]  # type: ignore[arg-type]
            target = statement.target
            place = self._operand(target) if target.buffer in self._stored else ""
            text = statement.text.format(*operands, out=place)
            if statement.is_plain:
                name = variables[target] = f"v{len(variables)}"
                lines.append(
                    f"  const {_type(target.buffer)} {name} = {text};" + f" {place} = {name};" * bool(place)
                )
            else:
                lines.append(f"  {text};" if target.form == "address" else f"  {place} = {text};")
        return [*lines, "}}"]

    def _operand(self, operand: Operand) -> str:
        if isinstance(operand, Literal):
            value, kind = operand
            if kind == "f":
                return (
                    f"real({self._number(float(value)) if math.isfinite(value) else _finite_or_named(value)})"
                )
            if math.isinf(value):
                return "whole(LARGEST_WHOLE)" if value > 0 else "whole(~LARGEST_WHOLE)"
            number = self._number(-int(value) if kind == "b" else int(value))
            return number if kind == "size" else f"whole({number})"
        buffer = operand.buffer
        terms = [f"i{axis} * {self._number(stride)}" for axis, stride in enumerate(operand.strides) if stride]
        index = " + ".join([*terms, self._number(operand.offset)])
        if buffer.constants is not None and buffer not in self._names:
            self._tables.append(buffer)
        if operand.form == "address":
            return f"({self._name(buffer)} + {index})"
        entry = f"{self._name(buffer)}[{index}]"
        if buffer.constants is None or operand.form == "number":
            return entry
        return f"real({entry})" if buffer.kind == "f" else f"whole({entry})"

    def _number(self, value: float) -> str:
        self._numbers.append(value)
        return f"@{len(self._numbers) - 1}@"

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"b{len(self._names)}")


def _type(buffer: Buffer) -> str:
    return "V" if buffer.kind == "f" else "I"


def _finite_or_named(value: float) -> str:
    if isinstance(value, int):
        return repr(value)
    return (
        f"(R){value!r}"
        if math.isfinite(value)
        else "(R)NOT_A_NUMBER"
        if value != value
        else "(R)INF"
        if value > 0
        else "(R)-INF"
    )


def table_values(buffer: Buffer, real: type) -> np.ndarray:
    """As a kernel that works in `real` reads them."""
    assert buffer.constants is not None
    if buffer.kind == "f":
        return buffer.constants.astype(real)
    values = buffer.constants.astype(f"i{np.dtype(real).itemsize}")
    return -values if buffer.kind == "b" else values
