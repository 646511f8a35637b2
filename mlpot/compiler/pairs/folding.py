"""A graph of single numbers, in which equal work is done once and what the bounds on r² decide is decided.

No step here changes how any value is rounded, though a zero may change its sign.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlpot.compiler.lanes.program import COMPARISONS, DIVISIONS, ROUNDINGS, Access
from mlpot.compiler.pairs.bounds import Bounds, any_of, around, bounds_of, constant_of

_COMMUTING = ("add", "mul", "and", "or", "xor", "eq", "ne")
_JUMPING = (*ROUNDINGS, *DIVISIONS, "copysign", "atan2")
_SINGULAR_AT_ZERO = ("reciprocal", "sqrt", "log", "log2", "log10", "pow")
# In the search for the distances at which a comparison changes: nodes to evaluate, and distances to find.
_MOST_EVALUATIONS, _MOST_THRESHOLDS = 8000, 2


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """An operation of `mlpot.compiler.lanes.program`, a "constant", or an "entry" of an input or a weight."""

    name: str
    kind: str  # of its result
    operands: tuple["Node", ...]
    detail: Any  # the Access of an entry or of a table's start, or the length of an axis
    bounds: Bounds
    place: int  # after those of its operands
    varies: bool  # with r²
    reads_others: bool  # any other input, or a table

    @property
    def value(self) -> float | None:
        return self.bounds.low if self.name == "constant" else None


def needed_for(roots: Iterable[Node]) -> list[Node]:
    """They and all that they depend on, each after its operands."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.operands
    return sorted(found, key=lambda node: node.place)


def _tests_finiteness(operands: Iterable[Node]) -> bool:
    return any(each.value in (math.inf, -math.inf) for each in operands)


class Graph:
    """Makes each distinct node once. NumPy's warnings of overflows and the like must be off.

    Attributes:
        square: The input r², which lies within `span`.
    """

    def __init__(self, square: Access, span: Bounds, real: type[np.floating]) -> None:
        self.real = real
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._results: dict[tuple[Any, ...], Node] = {}
        self.square = self._nodes["entry", "f", (), square] = Node(
            "entry", "f", (), square, span, 0, True, False
        )

    def constant(self, value: float, kind: str = "f") -> Node:
        value = float(self.real(value) if kind == "f" else value)
        return self.unfolded("constant", kind, detail=value.hex(), bounds=Bounds(value, value))

    def unfolded(
        self, name: str, kind: str, *operands: Node, detail: Any = None, bounds: Bounds | None = None
    ) -> Node:
        if (key := (name, kind, operands, detail)) not in self._nodes:
            varies = any(each.varies for each in operands)
            reads = name != "constant" and detail is not None or any(each.reads_others for each in operands)
            self._nodes[key] = Node(*key, bounds or any_of(kind), len(self._nodes), varies, reads)
        return self._nodes[key]

    def apply(self, name: str, kind: str, *operands: Node, detail: Any = None) -> Node:
        if name in _COMMUTING:
            operands = tuple(sorted(operands, key=lambda each: (each.name == "constant", each.place)))
        if (key := (name, kind, operands, detail)) not in self._results:
            self._results[key] = self._folded(*key)
        return self._results[key]

    def power(self, base: Node, exponent: int) -> Node:
        """By the products of `v_power`."""
        if exponent < 0:
            return self.apply("reciprocal", "f", self.power(base, -exponent))
        if exponent < 2:
            return base if exponent else self.constant(1)
        if exponent % 2:
            return self.apply("mul", "f", base, self.power(base, exponent - 1))
        return self.power(self.apply("mul", "f", base, base), exponent // 2)

    def indicator(self, flag: Node) -> Node:
        return self.apply("where", "f", flag, self.constant(1), self.constant(0))

    def threshold_of(self, node: Node) -> float | None:
        """The least r² for which it holds, if it is such a test."""
        is_test = node.name == "ge" and node.operands[0] is self.square and node.operands[1].bounds.is_finite
        return node.operands[1].value if is_test else None

    def rounded_as_recorded(self, steps: Iterable[Node]) -> set[Node]:
        """Those whose result can turn on the last digit of what they read, and all that those depend on."""
        return set(needed_for(filter(self._jumps, steps)))

    def _jumps(self, node: Node) -> bool:
        if node.kind != "f":
            return any(each.kind == "f" for each in node.operands) and not _tests_finiteness(node.operands)
        if node.name in ("add", "sub"):
            # Code rounds to a whole number by adding a huge one, and taking it away again.
            far = float(np.finfo(self.real).eps) ** -0.25
            return any(far * min(far, node.bounds.sizes.high) < x.bounds.sizes.low for x in node.operands)
        if node.name in ("div", *_SINGULAR_AT_ZERO):
            # It must agree with a test of r² itself on which side of a pole a pair is.
            low, high = node.operands[node.name == "div"].bounds
            return low < 0 < high
        return node.name in _JUMPING

    def _folded(self, name: str, kind: str, operands: tuple[Node, ...], detail: Any) -> Node:
        if name == "lookup":
            entries = detail.buffer.values[detail.offset :]
            bounds = around(
                [float(self.real(end) if kind == "f" else end) for end in (entries.min(), entries.max())],
                kind,
            )
            return self.unfolded(name, kind, *operands, detail=detail, bounds=bounds)
        values: list[Any] = [each.value for each in operands]
        if (
            operands
            and None not in values
            and (known := constant_of(name, kind, values, self.real)) is not None
        ):
            return self.constant(known, kind)
        bounds = self._bounds(name, kind, operands, [each.bounds for each in operands])
        if bounds.is_point:
            return self.constant(bounds.low, kind)
        if (
            other := self._respelled(name, kind, operands) or self._decided(name, kind, operands)
        ) is not None:
            return other
        node = self.unfolded(name, kind, *operands, detail=detail, bounds=bounds)
        return self._by_thresholds(node) if name in COMPARISONS else node

    def _bounds(self, name: str, kind: str, operands: Sequence[Node], given: Sequence[Bounds]) -> Bounds:
        if len(operands) == 2 and operands[0] is operands[1]:
            if name == "mul":
                return bounds_of("square", kind, given[:1], self.real)
            if name in ("sub", *COMPARISONS) and given[0].is_finite:
                given = [Bounds(0.0, 0.0)] * 2
        return bounds_of(name, kind, given, self.real)

    def _respelled(self, name: str, kind: str, operands: tuple[Node, ...]) -> Node | None:
        """In terms of operations that have more rules, or without one that does nothing."""
        apply, constant = self.apply, self.constant
        match name, operands:
            case "rsqrt", [x]:
                return apply("reciprocal", kind, apply("sqrt", kind, x))
            case "to_b", [x]:
                return apply("ne", "b", x, constant(0, x.kind))
            case "to_f", [x] if x.kind == "b":
                return self.indicator(x)
            case "sign", [x]:
                above, below = (apply(test, "b", x, constant(0, kind)) for test in ("gt", "lt"))
                otherwise = apply("where", kind, below, constant(-1, kind), constant(0, kind))
                return apply("where", kind, above, constant(1, kind), otherwise)
            case (("add" | "sub" | "or" | "xor"), [x, Node(value=0)]) | (("mul" | "div"), [x, Node(value=1)]):
                return x
            case "sub", [Node(value=0), x]:
                return apply("neg", kind, x)
            case "mul", [x, Node(value=-1)]:
                return apply("neg", kind, x)
            case ("add", [x, Node(name="neg") as y]) | ("add", [Node(name="neg") as y, x]):
                return apply("sub", kind, x, *y.operands)
            case (("neg" | "not"), [x]) if x.name == name:
                return x.operands[0]
            case (("and" | "xor"), [x, Node(kind="b", value=1)]):
                return x if name == "and" else apply("not", kind, x)
            case (("and" | "or"), [x, y]) | ("where", [_, x, y]) if x is y:
                return x
            case "where", [Node(name="not") as flag, x, y]:
                return apply(name, kind, *flag.operands, y, x)
            case "where", [flag, x, y]:
                if x.name == name and x.operands[0] is flag:
                    return apply(name, kind, flag, x.operands[1], y)
                if y.name == name and y.operands[0] is flag:
                    return apply(name, kind, flag, x, y.operands[2])
        return None

    def _decided(self, name: str, kind: str, operands: tuple[Node, ...]) -> Node | None:
        """Where the bounds tell which case of the operation applies."""
        match name, operands:
            case "where", [flag, x, y] if flag.value is not None:
                return x if flag.value else y
            case "abs", [x] if x.bounds.low >= 0 or x.bounds.high <= 0:
                return x if x.bounds.low >= 0 else self.apply("neg", kind, x)
            case "copysign", [x, y] if y.bounds.sizes.low > 0:
                size = self.apply("abs", kind, x)
                return size if y.bounds.low > 0 else self.apply("neg", kind, size)
            case (("maximum" | "minimum"), [x, y]):
                for small, large in ((x, y), (y, x)):
                    if small.bounds.high <= large.bounds.low:
                        return large if name == "maximum" else small
            case (("remainder" | "fmod"), [x, y]) if kind == "f" and y.value and 0 < y.value < math.inf:
                # No larger multiple need be exact.
                for times in (0, 1, -1):
                    rests = [end - times * y.value for end in x.bounds]
                    if name == "fmod" and not times:
                        fits = x.bounds.sizes.high < y.value
                    else:
                        fits = rests[0] >= 0 and x.bounds.high < (times + 1) * y.value
                    if fits and (name == "remainder" or times >= 0):
                        return self.apply("sub", kind, x, self.constant(times * y.value))
        return None

    def _by_thresholds(self, test: Node) -> Node:
        """The same flag from r² itself, so that nothing else need be rounded as the code rounds it.

        The numbers that r² can be are halved until the bounds decide the test for each part.
        """
        if self.threshold_of(test) is not None or test.reads_others or _tests_finiteness(test.operands):
            return test
        steps, whole = needed_for([test]), f"i{np.dtype(self.real).itemsize}"
        # Positive floats are in the order of their bits.
        parts = [np.array(self.square.bounds, self.real).view(whole).tolist()]
        starts: list[tuple[float, float]] = []
        for _ in range(_MOST_EVALUATIONS // len(steps)):
            first, last = parts.pop()
            span = Bounds(*np.array([first, last], whole).view(self.real).tolist())
            if not (outcome := self._bounds_within(span, steps)).is_point:
                if first == last:
                    break
                parts += [(first + last) // 2 + 1, last], [first, (first + last) // 2]
            elif not starts or starts[-1][1] != outcome.low:
                starts.append((span.low, outcome.low))
            if not parts:
                flag = self.constant(starts[0][1], "b")
                for start, _ in starts[1:]:
                    flag = self.apply(
                        "xor", "b", flag, self.apply("ge", "b", self.square, self.constant(start))
                    )
                return flag if len(starts) <= _MOST_THRESHOLDS + 1 else test
        return test

    def _bounds_within(self, span: Bounds, steps: Sequence[Node]) -> Bounds:
        """Of the last step."""
        found = {self.square: span}
        for node in steps:
            if node.operands:
                given = [found.get(each, each.bounds) for each in node.operands]
                found[node] = self._bounds(node.name, node.kind, node.operands, given)
        return found[steps[-1]]
