"""Rendering a scheduled program as C++ that calls `lanes.h`."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from mlpot.compiler.lanes.program import OPERATIONS, Access, Buffer, Literal, Operation, Statement, Value
from mlpot.compiler.lanes.schedule import Schedule
from mlpot.compiler.lanes.source import Source

# {0}, {1}, ... are the operands and {out} is the target. `lanes.h` says what {exact} is for.
# Any other operation is the function of one operand that has its name after "v_".
_TEXTS = {
    **{name: f"v_{name}<{{exact}}>({{0}})" for name in ("exp", "log", "sin", "cos")},
    **{name: f"v_{name}<{{exact}}>({{0}}, {{1}})" for name in ("mul", "div", "pow")},
    **{
        name: f"v_{name}({{0}}, {{1}})"
        for name in ("atan2", "copysign", "fmod", "remainder", "floor_divide", "trunc_divide")
    },
    **{
        name: f"({{0}} {symbol} {{1}})"
        for name, symbol in (
            {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^"}
            | {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
        ).items()
    },
    "rsub": "({1} - {0})",
    "neg": "(-{0})",
    "sgn": "v_sign({0})",
    "not": "(~{0})",
    "maximum": "v_max({0}, {1})",
    "minimum": "v_min({0}, {1})",
    "reciprocal": "(1 / {0})",
    "rsqrt": "(1 / v_sqrt({0}))",
    "silu": "({0} * v_sigmoid({0}))",
    "silu_backward": "({0} * v_sigmoid({1}) * (1 + {1} * (1 - v_sigmoid({1}))))",
    "sigmoid_backward": "({0} * {1} * (1 - {1}))",
    "tanh_backward": "({0} * (1 - {1} * {1}))",
    "fixed_pow": "v_power<{1}, {exact}>({0})",
    "where": "({0} ? {1} : {2})",
    "to_f": "to_real({0})",
    "to_i": "to_whole({0}, faults)",
    "to_b": "({0} != 0)",
    "gather": "{0}[{1}]",
    "gather_from_table": "whole({0}[{1}])",
    "lookup": "take({0}, {1})",
    "lookup_four": "take_four({out}, {2}, {0}, {1})",
    "add_product": "add_product((R *){out} + {0}, {1}, {{{2}, {3}, {4}}}, {{{5}, {6}, {7}}}, {8}, {9}, {10})",
    "add_to_row": "add_to_row((R *){out} + {0}, {1}, {2}, {3}, {4}, {5})",
    "offset": "checked({0}, {1}, faults) * {2}",
    "add_offsets": "{0} + {1}",
    "search_left": "v_search({0}, {1}, {2}, false)",
    "search_right": "v_search({0}, {1}, {2}, true)",
    "reduce_add": "{out} = ({out} + {0})",
    "reduce_maximum": "{out} = v_max({out}, {0})",
    "reduce_minimum": "{out} = v_min({out}, {0})",
    "reduce_or": "{out} = ({out} | {0})",
    "reduce_and": "{out} = ({out} & {0})",
    "scatter": "{out}[{0}] = {1}",
    "scatter_add": "{out}[{0}] = ({out}[{0}] + {1})",
    **{
        name: product + "({{{out}, {0}, {1}}}, {{{2}, {3}, {4}}}, {{{5}, {6}, {7}}}, {8}, {9}, {10})"
        for name, product in [("matmul", "product<V>"), ("matmul_by_table", "product<R>")]
    },
}
# By name and kind. An integer must not outgrow its type unseen, and a true flag is -1.
CPP = {
    (name, kind): _TEXTS.get(name, f"v_{name}({{0}})") for name, kinds in OPERATIONS.items() for kind in kinds
} | {
    ("gather_from_table", "f"): "real({0}[{1}])",
    **{(name, "i"): f"whole_{name}({{0}}, {{1}}, faults)" for name in ("add", "mul", "pow")},
    ("sub", "i"): "whole_add({0}, -{1}, faults)",
    ("rsub", "i"): "whole_add({1}, -{0}, faults)",
    ("reduce_add", "i"): "{out} = whole_add({out}, {0}, faults)",
    ("scatter_add", "i"): "{out}[{0}] = whole_add({out}[{0}], {1}, faults)",
    ("scatter_add", "b"): "{out}[{0}] = ({out}[{0}] | {1})",
    ("to_f", "b"): "to_real((-{0}))",
    ("to_i", "b"): "(-{0})",
}

# A program whose buffers have no more vectors than this keeps them in variables, which the compiler can
# put in registers, and its tables of no more entries than this in its text.
_SMALL = 64


def render(schedule: Schedule, places: Mapping[Buffer, tuple[int, int]] | None = None) -> Source:
    """With `places`, the arguments share arrays: each has the index of its array, and its start in that."""
    return _Renderer(schedule, places or {}).source()


class _Renderer:
    def __init__(self, schedule: Schedule, places: Mapping[Buffer, tuple[int, int]]) -> None:
        self._schedule, self._stored = schedule, {*schedule.arguments, *schedule.starts}
        self._shared, is_small = places, all(buffer.size <= _SMALL for buffer in self._stored)
        self._small = is_small and not places and schedule.arguments[0].size == 1
        self._numbers: list[float] = []
        self._offsets: dict[int, int] = {}
        self._places = {buffer: place for place, buffer in enumerate(schedule.starts)}
        self._names: dict[Buffer, str] = {}
        self._tables: list[Buffer] = []

    def source(self) -> Source:
        arguments, nests, starts, work, lives = self._schedule
        lines = []
        for index, buffer in enumerate([] if self._shared else arguments):
            lines.append(
                f"V *__restrict {self._name(buffer)} = io[{index}] + block * {self._number(buffer.size)};"
            )
        if self._small:
            lines += [f"{_type(buffer)} {self._name(buffer)}[{max(buffer.size, 1)}];" for buffer in starts]
            starts, work = {}, 0
        for nest in nests:
            lines += self._nest(nest, starts)
        tables: list[str] = []
        runtime_tables: list[Buffer] = []
        for buffer in self._tables:
            kind, name = "R" if buffer.kind == "f" else "Z", self._name(buffer)
            if self._small and buffer.size <= _SMALL and not buffer.from_weights:
                entries = ", ".join(map(_finite_or_named, table_values(buffer, np.float64).tolist()))
                tables.append(f"  static const {kind} {name}[] = {{{entries}}};")
                continue
            address = f"(const {kind} *)tables[{len(runtime_tables)}]"
            runtime_tables.append(buffer)
            if buffer.from_weights and buffer.size == 1:
                # No store can change a copy, so the compiler takes its reciprocal once, outside the loops.
                tables.append(f"  const {kind} {name}[] = {{*{address}}};")
            else:
                tables.append(f"  const {kind} *{name} = {address};")
        text = [
            'extern "C" int kernel(',
            "    long blocks, const double *numbers, void *const *tables, V *work, V *const *io) {",
            "  @head@I faults = {};",
            *tables,
            "  for (long block = 0; block < blocks; block++) {",
            *(f"    {line}" for line in lines),
            "  }",
            "  return any(faults);" if any("faults" in line for line in lines) else "  return 0;",
            "}\n",
        ]
        numbers = tuple(self._numbers)
        return Source("\n".join(text), numbers, tuple(runtime_tables), work, self._offsets, lives)

    def _nest(self, nest: list[Statement], starts: dict[Buffer, int]) -> list[str]:
        used = dict.fromkeys(
            access.buffer for statement in nest for access in (statement.target, *statement.reads)
        )
        # With all numbers read at the top, a large kernel would take twice as long to compile.
        lines = ["{" if self._small else "{ @head@"]
        for buffer in used:
            if buffer in starts:
                self._offsets[len(self._numbers)] = self._places[buffer]
                kind, start = _type(buffer), self._number(starts[buffer])
                lines.append(f"{kind} *__restrict {self._name(buffer)} = ({kind} *)work + {start};")
            elif buffer in self._shared:
                kind, (array, first) = _type(buffer), self._shared[buffer]
                address = f"({kind} *)io[{array}] + {self._number(first)}"
                lines.append(f"{kind} *__restrict {self._name(buffer)} = {address};")
        # The compiler cannot tell that no other store reaches a sum, and would keep it in memory.
        totals = {each.target: f"s{k}" for k, each in enumerate(nest) if _reduces_last_axis(each)}
        for axis, length in enumerate(shape := nest[0].shape):
            if totals and axis == len(shape) - 1:
                lines += ["{", *(f"auto {name} = {self._operand(x)};" for x, name in totals.items())]
            lines += ["#pragma GCC unroll 64"] * (self._small or 0 < axis == len(shape) - 1 and length == 3)
            lines.append(f"for (long i{axis} = 0; i{axis} < {self._number(length)}; i{axis}++)")
        lines.append("{")
        variables: dict[Value, str] = {}
        for statement in nest:
            target, text = statement.target, self._value(statement.value, statement.exact, variables)
            place = totals.get(target) or (self._operand(target) if target.buffer in self._stored else "")
            if statement.is_plain:
                name = variables[target] = f"v{len(variables)}"
                lines.append(
                    f"  const {_type(target.buffer)} {name} = {text};" + f" {place} = {name};" * bool(place)
                )
            else:
                lines.append(f"  {text.replace('@out@', place)};")
        stores = (f"{self._operand(total)} = {name};" for total, name in totals.items())
        return [*lines, "}", *stores, "}" * (1 + bool(totals))]

    def _value(self, value: Value, exact: bool, variables: dict[Value, str]) -> str:
        if not isinstance(value, Operation):
            return variables.get(value) or self._operand(value)
        operands = [self._value(operand, exact, variables) for operand in value.operands]
        return CPP[value.name, value.kind].format(*operands, out="@out@", exact=str(exact).lower())

    def _operand(self, operand: Access | Literal) -> str:
        if isinstance(operand, Literal):
            value, kind = operand
            if kind == "fixed":
                return str(value)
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
        if buffer.values is not None and buffer not in self._names:
            self._tables.append(buffer)
        if operand.form == "address":
            return f"({self._name(buffer)} + {index})"
        entry = f"{self._name(buffer)}[{index}]"
        if buffer.values is None or operand.form == "number":
            return entry
        return f"real({entry})" if buffer.kind == "f" else f"whole({entry})"

    def _number(self, value: float) -> str:
        self._numbers.append(value)
        return f"@{len(self._numbers) - 1}@"

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"b{len(self._names)}")


def _reduces_last_axis(statement: Statement) -> bool:
    is_reduction = isinstance(statement.value, Operation) and statement.value.name.startswith("reduce_")
    return is_reduction and statement.target.strides[-1:] == (0,)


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


def table_values(buffer: Buffer, real: DTypeLike) -> np.ndarray:
    """As a kernel that works in `real` reads them."""
    assert buffer.values is not None
    if buffer.kind == "f":
        return buffer.values.astype(real)
    values = buffer.values.astype(f"i{np.dtype(real).itemsize}")
    return -values if buffer.kind == "b" else values
