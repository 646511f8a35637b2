"""Values as sums of products of powers, in which roots cancel, constants meet and like terms merge.

The base of a power is r², or any node that is no such sum itself. A product of sums is never multiplied out,
since (r - r0)**8 would lose its digits.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from mlpot.compiler.pairs.folding import Graph, Node, needed_for

# Bases and their exponents, in the order of their places. Only a positive base has halves among those.
Product = tuple[tuple[Node, float], ...]
Sum = dict[Product, float]

# The terms that a power or a constant is multiplied into. With more, a recurrence like Chebyshev's would turn
# into a polynomial whose large terms cancel.
_MOST_TIMES_POWER, _MOST_TIMES_CONSTANT = 2, 4
# What is taken for a weight or a charge, and for the shortest r² as a part of the longest, when the size of
# a product is judged. Beyond those it may overflow, which a kernel's caller sees.
_LARGE_PARAMETER, _SHORT = 1e3, 0.01


def with_merged_powers(graph: Graph, outputs: Sequence[Node]) -> list[Node]:
    """The same values to a few roundings. What must be rounded as it was recorded stays as it is."""
    powers, steps = _Powers(graph), needed_for(outputs)
    kept = graph.rounded_as_recorded(steps)
    sums: dict[Node, Sum] = {}

    def rewritten(node: Node) -> Node:
        return powers.node_of(sums[node]) if node in sums else others[node]

    others: dict[Node, Node] = {}
    for node in steps:
        if node in kept or not node.operands:
            others[node] = node
        elif node.kind == "f" and (merged := powers.merged(node, sums, others)) is not None:
            sums[node] = merged
            continue
        else:
            others[node] = graph.apply(
                node.name, node.kind, *map(rewritten, node.operands), detail=node.detail
            )
        if node.kind == "f":
            sums[node] = _sum_of(others[node])
    return list(map(rewritten, outputs))


class _Powers:
    """A method gives None where the result might be less right than the operation that was recorded."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._add, self._mul = (partial(graph.apply, name, "f") for name in ("add", "mul"))
        # The logarithm of the largest product. What an underflow then loses is far below any energy.
        self._room = math.log(np.finfo(graph.real).max) * 2 / 3

    def merged(self, node: Node, sums: dict[Node, Sum], flags: dict[Node, Node]) -> Sum | None:
        given = [sums[each] for each in node.operands if each.kind == "f"]
        match node.name, given:
            case "add", [a, b]:
                return _total(a, b)
            case "sub", [a, b]:
                return _total(a, _negated(b))
            case "neg", [a]:
                return _negated(a)
            case "mul", [a, b]:
                return self._product(a, b)
            case "div", [a, b]:
                return self._product(a, self._power(b, -1))
            case "reciprocal", [a]:
                return self._power(a, -1)
            case "sqrt", [a]:
                return self._power(a, 0.5)
            case "where", [a, b] if not (a and b) and node.bounds.is_finite:
                # As a factor, a mask does not stand between powers that cancel.
                flag = flags[node.operands[0]]
                mask = self._graph.indicator(flag if a else self._graph.apply("not", "b", flag))
                return self._product(_sum_of(mask), a or b)
        return None

    def node_of(self, terms: Sum) -> Node:
        """By Horner's rule, for the base that most terms have."""
        parts = []
        while shared := [each for each in Counter(_sides(*terms)).most_common(1) if each[1] > 1]:
            group = {product: factor for product, factor in terms.items() if shared[0][0] in _sides(product)}
            common, rest = _factored(group)
            parts.append(self._mul(self._node_of_product(common), self.node_of(rest)))
            terms = {product: factor for product, factor in terms.items() if product not in group}
        for product, factor in terms.items():
            parts.append(self._mul(self._node_of_product(product), self._graph.constant(factor)))
        return reduce(self._add, parts, self._graph.constant(0))

    def _node_of_product(self, product: Product) -> Node:
        graph, factors = self._graph, []
        for base, exponent in product:
            whole = math.floor(exponent)
            factors.append(
                graph.power(graph.apply("reciprocal", "f", base) if whole < 0 else base, abs(whole))
            )
            if whole != exponent:
                factors.append(graph.apply("sqrt", "f", base))
        return reduce(self._mul, factors, graph.constant(1))

    def _single(self, terms: Sum) -> Sum:
        """As one term, with what all have in common left outside."""
        if len(terms) < 2:
            return terms
        common, rest = _factored(terms)
        return self._times({common: 1.0}, _sum_of(self.node_of(rest))) or _sum_of(self.node_of(terms))

    def _product(self, a: Sum | None, b: Sum | None) -> Sum | None:
        if not a or not b:
            return None
        a, b = sorted([a, b], key=len)
        if len(a) > 1:
            return self._times(self._single(a), self._single(b))
        bases = {base for product in a for base, _ in product}
        if len(b) > (_MOST_TIMES_POWER if bases else _MOST_TIMES_CONSTANT):
            b = self._single(b)
        elif len(b) > 1 and bases and self.node_of(b) in bases:
            b = _sum_of(self.node_of(b))
        return self._times(a, b)

    def _times(self, a: Sum, b: Sum) -> Sum | None:
        """Where `a` has one term."""
        if len(a) != 1:
            return None
        ((first, scale),) = a.items()
        result: Sum = {}
        for second, factor in b.items():
            exponents = dict(first)
            for base, exponent in second:
                before = exponents.get(base, 0)
                if before * exponent < 0 and not (base.bounds.is_finite and base.bounds.sizes.low > 0):
                    return None
                exponents[base] = 1 if exponent > 0 and _is_mask(base) else before + exponent
            product = _product_of(exponents)
            result[product] = result.get(product, 0.0) + scale * factor
        return self._in_range(result)

    def _power(self, terms: Sum, exponent: float) -> Sum | None:
        if len(terms := self._single(terms)) != 1:
            return None
        ((product, factor),) = terms.items()
        if exponent % 1 and not (
            factor > 0 and all(base.bounds.low > 0 and own % 1 == 0 for base, own in product)
        ):
            return None
        # Python's own power raises where it overflows.
        factor = float(np.power(factor, float(exponent)))
        return self._in_range({tuple((base, own * exponent) for base, own in product): factor})

    def _in_range(self, terms: Sum) -> Sum | None:
        """If no order of a product's factors overflows."""
        for product, factor in terms.items():
            room, unbounded = self._room, 0
            for base, exponent in product:
                least, most = base.bounds.sizes
                least = max(least, _SHORT * most) if base is self._graph.square else least
                size = most if exponent > 0 else 1 / least if least else math.inf
                if not math.isfinite(size):
                    size, unbounded = _LARGE_PARAMETER, unbounded + base.varies
                room -= abs(exponent) * math.log(max(size, 1))
            if (
                unbounded > 1
                or not math.exp(-self._room) < abs(factor)
                or math.log(max(abs(factor), 1)) > room
            ):
                return None
        return terms


def _sum_of(node: Node) -> Sum:
    if node.value is not None and node.bounds.is_finite:
        return {(): node.value} if node.value else {}
    if node.name == "sqrt" and node.operands[0].bounds.low > 0:
        return {((node.operands[0], 0.5),): 1.0}
    return {((node, 1),): 1.0}


def _is_mask(node: Node) -> bool:
    return node.name == "where" and {each.value for each in node.operands[1:]} == {0, 1}


def _negated(terms: Sum) -> Sum:
    return {product: -factor for product, factor in terms.items()}


def _total(a: Sum, b: Sum) -> Sum | None:
    total = dict(a)
    for product, factor in b.items():
        total[product] = total.get(product, 0.0) + factor
        if not total[product]:
            # NaN stands for a path that was not recorded, and must not cancel.
            if not all(
                base.bounds.is_finite and (own > 0 or base.bounds.sizes.low > 0) for base, own in product
            ):
                return None
            del total[product]
    return total


def _product_of(exponents: dict[Node, float]) -> Product:
    return tuple(sorted((each for each in exponents.items() if each[1]), key=lambda each: each[0].place))


def _sides(*products: Product) -> list[tuple[Node, bool]]:
    """Each base, and whether it is in the numerator."""
    return [(base, exponent > 0) for product in products for base, exponent in product]


def _factored(terms: Sum) -> tuple[Product, Sum]:
    """What all terms have in common, and the terms without it."""
    rows = [dict(product) for product in terms]
    common = {
        base: min((row[base] for row in rows), key=abs)
        for base, exponent in rows[0].items()
        if all(row.get(base, 0) * exponent > 0 for row in rows)
    }
    rests = (_product_of({base: own - common.get(base, 0) for base, own in row.items()}) for row in rows)
    return _product_of(common), dict(zip(rests, terms.values(), strict=True))
