"""A cluster's scalar graph in a normal form, in which like terms look alike however the code spelled them.

Sums are flat, positions occur only as differences, and what the atoms' distances decide is decided: a minimum
image in a large box, or a test against the cutoff.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlpot.compiler.lanes.program import COMPARISONS, ROUNDINGS
from mlpot.compiler.scalar.graph import ScalarGraph
from mlpot.lifting.operations import OPERATIONS

# The pairs of atoms whose vectors something depends on. A lone atom stands for its absolute position.
Edges = frozenset[tuple[int, ...]]
NO_EDGES: Edges = frozenset()
_ANY = -math.inf, math.inf
_CLOSEST = 1e-6
_INCREASING = ("sqrt", "maximum", "minimum", *ROUNDINGS)
_OF_INDICES = ("sum", "maximum", "minimum")
_QUOTIENTS: dict[str, Callable[[float], int]] = {"remainder": math.floor, "fmod": math.trunc}


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A "sum" has each operand's edges and factor as its detail. Other nodes take only sums."""

    name: str
    operands: tuple["Node", ...]
    detail: Any
    edges: Edges
    low: float
    high: float


ONE = Node("one", (), None, NO_EDGES, 1.0, 1.0)
# A constant takes the edges of what it is added to, so that one for each pair can be told from one in all.
Term = tuple[Node, Edges]
Sum = dict[Term, float]


def terms_of(node: Node) -> Sum:
    return {(each, edges): factor for each, (edges, factor) in zip(node.operands, node.detail, strict=True)}


def constant(value: float) -> Sum:
    return {(ONE, NO_EDGES): float(value)} if value else {}


def value_of(terms: Sum) -> float | None:
    """If it is a constant."""
    return float(sum(terms.values())) if all(node is ONE for node, _ in terms) else None


def scaled(terms: Sum, factor: float) -> Sum:
    return terms if factor == 1 else {term: each * factor for term, each in terms.items() if factor}


class Algebra:
    """Makes each distinct node once.

    Args:
        center: Each coordinate of the cluster's middle, in Å.
        extent: No two atoms that interact are further apart.

    Attributes:
        tables: The detail of a lookup or a search is a place among these.
    """

    def __init__(self, center: float, extent: float) -> None:
        self._center, self._extent = center, extent
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.tables: list[np.ndarray] = []
        self._table_places: dict[bytes, int] = {}

    def read(self, graph: ScalarGraph, longest: np.ndarray) -> list[Sum]:
        """For each node. The first input is the positions, and any others are parameters.

        Args:
            longest: (atoms, atoms) Å. Each pair is taken to be closer than this.
        """
        sums: list[Sum] = []
        self._longest, coordinates = longest, graph.inputs[0].size
        for name, operands, detail in map(graph.node, range(len(graph))):
            given = [sums[k] for k in operands]
            if name == "input" and detail < coordinates:
                span = self._center - self._extent, self._center + self._extent
                sums.append(self._leaf("position", divmod(detail, 3), [(detail // 3,)], *span))
            elif name == "input":
                sums.append(self._leaf("parameter", detail - coordinates, [], *_ANY))
            elif name == "constant":
                sums.append(constant(detail))
            elif name == "lookup":
                sums.append(self._lookup(given[0], detail))
            elif name.startswith("search"):
                sums.append(self._search(name, given[0], detail))
            else:
                sums.append(self.apply(name, *given, detail=detail))
        return sums

    def apply(self, name: str, *given: Sum, detail: Any = None) -> Sum:
        match name, given:
            case "add", [a, b]:
                return self.add(a, b)
            case "sub", [a, b]:
                return self.add(a, scaled(b, -1))
            case "neg", [a]:
                return scaled(a, -1)
            case "mul", [a, b]:
                return self._product(a, b)
            case "div", [a, b]:
                return self._product(a, self._power(b, -1))
            case "reciprocal", [a]:
                return self._power(a, -1)
            case "fixed_pow", [a]:
                return self._power(a, detail)
            case "where", [flag, a, b]:
                return self.where(flag, a, b)
            case "to_f", [a]:
                return a
            case "to_i", [a]:
                return a if all(node.name in _FLAGS for node, _ in a) else self.apply("trunc", a)
            case "to_b", [a]:
                return self.apply("ne", a, {})
            case "xor", [a, b]:
                return self.apply("ne", a, b)
            case "not", [a]:
                return self._not(a)
            case "or", [a, b]:
                return self._any(a, b)
            case "and", [a, b]:
                return self._not(self._any(self._not(a), self._not(b)))
            case "offset", [a]:
                index = self.add(a, self.where(self.apply("lt", a, {}), constant(detail), {}))
                inside = self.apply("ge", index, {}), self.apply("lt", index, constant(detail))
                return self.where(self.apply("and", *inside), index, constant(math.nan))
        return self._function(name, given)

    def add(self, a: Sum, b: Sum) -> Sum:
        if not a or not b:
            return a or b
        a, b = _placed(a, b), _placed(b, a)
        total = dict(a)
        for term, factor in b.items():
            if (value := total.pop(term, 0.0) + factor) != 0:
                total[term] = value
        for node, _ in b:
            if node.name in ("position", "square"):
                self._combine(total, node)
        return total

    def where(self, flag: Sum, a: Sum, b: Sum) -> Sum:
        if (known := value_of(flag)) is not None:
            return a if known else b
        # A running total is on both sides, and stays outside.
        common = {}
        for term in (term for term in a if term in b):
            if a[term] == b[term] or term[0].edges and 1e-3 < a[term] / b[term] < 1e3:
                common[term] = min(a[term], b[term], key=abs)
        sides = [self.closed(_without(side, common)) for side in (a, b)]
        if sides[0] is sides[1]:
            return a
        span = min(side.low for side in sides), max(side.high for side in sides)
        return self.add(common, self._node("where", (self.closed(flag), *sides), None, *span))

    def closed(self, terms: Sum) -> Node:
        key = "sum", *terms.items()
        if key not in self._nodes:
            # Terms of several bonds may be a loop, which is longer or shorter than in this cluster.
            low, high, is_loop = 0.0, 0.0, len({edges for _, edges in terms} - {NO_EDGES}) > 1
            for (node, edges), factor in terms.items():
                least, most = sorted([factor * node.low, factor * node.high])
                if is_loop and edges:
                    least, most = (0 if least >= 0 else -math.inf), (0 if most <= 0 else math.inf)
                low, high = low + least, high + most
            operands = tuple(node for node, _ in terms)
            detail = tuple((edges, factor) for (_, edges), factor in terms.items())
            span = (low, high) if low <= high else _ANY
            self._nodes[key] = Node("sum", operands, detail, _edges_of(operands), *span)
        return self._nodes[key]

    def _node(self, name: str, operands: tuple[Node, ...], detail: Any, low: float, high: float) -> Sum:
        if (key := (name, operands, detail)) not in self._nodes:
            self._nodes[key] = Node(name, operands, detail, _edges_of(operands), low, high)
        node = self._nodes[key]
        return {(node, node.edges): 1.0}

    def _leaf(self, name: str, detail: Any, edges: list[tuple[int, ...]], low: float, high: float) -> Sum:
        node = self._nodes.setdefault(
            (name, detail, high), Node(name, (), detail, frozenset(edges), low, high)
        )
        return {(node, node.edges): 1.0}

    def _difference(self, start: int, end: int, axis: int) -> Sum:
        edge = min(start, end), max(start, end)
        return self._leaf("difference", (start, end, axis), [edge], -self._extent, self._extent)

    def _squared_distance(self, edge: tuple[int, ...]) -> Sum:
        return self._leaf("squared_distance", edge, [edge], _CLOSEST**2, self._longest[edge].item() ** 2)

    def _combine(self, total: Sum, new: Node) -> None:
        """Two positions become their difference, and three squares a squared distance."""
        if (factor := total.get((new, new.edges))) is None:
            return
        if new.name == "position":
            alike = [term for term in total if term[0].name == "position"]
            parts = sorted(
                (term for term in alike if term[0].detail[1] == new.detail[1]), key=total.__getitem__
            )
            if len(parts) != 2 or total[parts[0]] != -total[parts[1]]:
                return
            start, end = (node.detail[0] for node, _ in parts)
            found = scaled(self._difference(start, end, new.detail[1]), abs(factor))
        else:
            (edge,) = new.edges
            parts = [term for axis in range(3) for term in self._square(edge, axis)]
            if any(total.get(term) != factor for term in parts):
                return
            found = scaled(self._squared_distance(edge), factor)
        for term in parts:
            del total[term]
        for term, each in found.items():
            if (value := total.pop(term, 0.0) + each) != 0:
                total[term] = value

    def _square(self, edge: tuple[int, ...], axis: int) -> Sum:
        operand = self.closed(self._difference(edge[0], edge[1], axis))
        return self._node("square", (operand,), None, 0, self._extent**2)

    def _product(self, a: Sum, b: Sum) -> Sum:
        for one, other in ((a, b), (b, a)):
            if (known := value_of(one)) is not None:
                return scaled(other, known)
        (first, left), (second, right) = _factored(a), _factored(b)
        if left == right:
            return scaled(self._power(left, 2), first * second)
        return scaled(self._node("mul", (self.closed(left), self.closed(right)), None, *_ANY), first * second)

    def _power(self, a: Sum, exponent: int) -> Sum:
        if (known := value_of(a)) is not None:
            return constant(_computed("pow", known, exponent))
        if exponent in (0, 1):
            return a if exponent else constant(1)
        factor, rest = _factored(a)
        node = next(iter(rest))[0] if len(rest) == 1 else ONE
        if node.name == "difference" and exponent == 2:
            found = self._square(min(node.edges), node.detail[2])
        elif node.name == "sqrt" and exponent % 2 == 0 and node.operands[0].low >= 0:
            found = self._power(terms_of(node.operands[0]), exponent // 2)
        else:
            base, span = self.closed(rest), (0 if exponent % 2 == 0 else -math.inf, math.inf)
            if base.low > 0:
                span = tuple(sorted(_computed("pow", end, exponent) for end in (base.low, base.high)))  # type: ignore[assignment]
            found = self._node("fixed_pow", (base,), exponent, *span)
        return scaled(found, _computed("pow", factor, exponent))

    def _not(self, flag: Sum) -> Sum:
        if (known := value_of(flag)) is not None:
            return constant(not known)
        node = self.closed(flag)
        if len(flag) == 1 and node.operands[0].name == "not":
            return terms_of(node.operands[0].operands[0])
        return self._node("not", (node,), None, 0, 1)

    def _any(self, *flags: Sum) -> Sum:
        """As a count, so that a loop over the neighbors is found in it as in any sum."""
        count: Sum = {}
        for flag in flags:
            if value_of(flag):
                return constant(1)
            for (node, edges), _ in flag.items():
                count |= terms_of(node.operands[0]) if node.name == "any" else {(node, edges): 1.0}
        if sum(map(bool, flags)) < 2:
            return next(filter(None, flags), {})
        return self._node("any", (self.closed(count),), None, 0, 1)

    def _lookup(self, index: Sum, table: np.ndarray) -> Sum:
        if (known := value_of(index)) is not None:
            return constant(table[int(known)] if math.isfinite(known) else math.nan)
        if (found := self._by_interval(self.closed(index))) is not None:
            return self._entry(found[0], table[found[1].astype(int)])
        exists = self.apply("eq", index, index)
        entry = self._entry(self.closed(self.where(exists, index, {})), table)
        return self.where(exists, entry, constant(math.nan))

    def _entry(self, index: Node, table: np.ndarray) -> Sum:
        span = (table.min().item(), table.max().item()) if np.isfinite(table).all() else _ANY
        return self._node("lookup", (index,), self._place_of(table), *span)

    def _place_of(self, table: np.ndarray) -> int:
        place = self._table_places.setdefault((table * 1.0).tobytes(), len(self.tables))
        self.tables += [table * 1.0] * (place == len(self.tables))
        return place

    def _search(self, name: str, x: Sum, knots: np.ndarray) -> Sum:
        """As an entry for each interval, which among evenly spaced knots is found by a division."""
        if (known := value_of(x)) is not None:
            return constant(int(knots.searchsorted(known, "left" if name == "search_left" else "right")))
        if (count := _even_intervals(knots)) is None:
            interval = self._node(name, (self.closed(x),), self._place_of(knots), 0, len(knots))
            return self._entry(self.closed(interval), np.arange(len(knots) + 1))
        width = (knots[-1] - knots[0]).item() / count
        interval = self._node("interval", (self.closed(x),), (knots[0].item(), width, count), 0, count + 1)
        return self._entry(
            self.closed(interval), knots.searchsorted(knots[0] + width * np.arange(-0.5, count + 1))
        )

    def _by_interval(self, node: Node) -> tuple[Node, np.ndarray] | None:
        """If it depends only on the interval that one search has found: that, and its value in each."""
        if node.name == "lookup":
            is_searched = node.operands[0].operands[0].name.startswith(("interval", "search"))
            return (node.operands[0], self.tables[node.detail]) if is_searched else None
        parts = [self._by_interval(each) for each in node.operands if each.edges and node.name in _OF_INDICES]
        if not parts or None in parts or len({part[0] for part in parts if part}) > 1:
            return None
        found, values = iter(part[1] for part in parts if part), []
        for each in node.operands:
            if not each.edges and each.low != each.high:
                return None
            values.append(next(found) if each.edges else each.low)
        interval = next(part[0] for part in parts if part)
        if node.name == "sum":
            return interval, np.asarray(
                sum(value * factor for value, (_, factor) in zip(values, node.detail, strict=True))
            )
        return interval, getattr(np, node.name)(*values)

    def _function(self, name: str, given: tuple[Sum, ...]) -> Sum:
        known = [value_of(each) for each in given]
        if None not in known:
            return constant(_computed(name, *known))
        operands = tuple(map(self.closed, given))
        first, last, span = operands[0], operands[-1], _ANY
        if name in (*COMPARISONS, "abs", "maximum", "minimum") and is_absolute(_edges_of(operands)):
            # Atoms may be anywhere. Only a fold into the box is taken to leave them where they are.
            span = (0, 1) if name in COMPARISONS else _ANY
        elif name in COMPARISONS:
            if (outcome := _decided(name, first, last)) is not None:
                return constant(outcome)
            span = 0, 1
        elif name == "abs":
            if first.low >= 0:
                return given[0]
            span = 0, max(-first.low, first.high)
        elif name in ("maximum", "minimum") and (first.low >= last.high or last.low >= first.high):
            return given[(first.low >= last.high) != (name == "maximum")]
        elif name in (*_QUOTIENTS, "floor_divide") and known[1] and math.isfinite(first.high - first.low):
            whole = {_QUOTIENTS.get(name, math.floor)(end / known[1]) for end in (first.low, first.high)}
            if len(whole) == 1 and name in _QUOTIENTS:
                return self.add(given[0], constant(-whole.pop() * known[1]))
            if len(whole) == 1:
                return constant(whole.pop())
        elif name in _INCREASING and not (name == "sqrt" and first.low < 0):
            span = _computed(name, *(x.low for x in operands)), _computed(name, *(x.high for x in operands))
            if name in ROUNDINGS and span[0] == span[1]:
                return constant(span[0])
        return self._node(name, operands, None, *span)


_FLAGS = (*COMPARISONS, "any", "not")


def _even_intervals(knots: np.ndarray) -> int | None:
    """How many of one width reach from the first knot to the last, if every knot lies between two."""
    if len(knots) < 2 or not (least := np.diff(knots).min()) > 0:
        return None
    count = round((knots[-1] - knots[0]) / least)
    places = (knots - knots[0]) * count / (knots[-1] - knots[0])
    return count if count < 4 * len(knots) and np.abs(places - places.round()).max() < 1e-9 else None


def is_absolute(edges: Edges) -> bool:
    return any(len(edge) == 1 for edge in edges)


def _edges_of(nodes: Iterable[Node]) -> Edges:
    return NO_EDGES.union(*(node.edges for node in nodes))


def _placed(terms: Sum, beside: Sum) -> Sum:
    edges = next(reversed(beside))[1]
    if not edges or any(own for _, own in terms):
        return terms
    # An absolute position is on its way to a difference, in which its constant must cancel.
    return terms if is_absolute(edges) else {(node, edges): each for (node, _), each in terms.items()}


def _without(terms: Sum, part: Sum) -> Sum:
    return {term: each - part.get(term, 0.0) for term, each in terms.items() if each != part.get(term)}


def _factored(terms: Sum) -> tuple[float, Sum]:
    if len(terms) > 1:
        return 1.0, terms
    ((term, factor),) = terms.items()
    return factor, {term: 1.0}


def _computed(name: str, *values: Any) -> float:
    return float(OPERATIONS[name](*torch.tensor(values, dtype=torch.float64)))


def _decided(name: str, a: Node, b: Node) -> bool | None:
    if a is b and math.isfinite(a.high - a.low):
        return name in ("eq", "le", "ge")
    if a.high < b.low or (a.high == b.low and name in ("le", "gt")):
        return name in ("lt", "le", "ne")
    if a.low > b.high or (a.low == b.high and name in ("ge", "lt")):
        return name in ("gt", "ge", "ne")
    return None
