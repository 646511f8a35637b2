"""From traces of small clusters to the formula of a site's energy."""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch

from mlpot.compiler.lanes.program import COMPARISONS
from mlpot.compiler.scalar.graph import ScalarGraph, record_graph
from mlpot.core.geometry import Structure
from mlpot.errors import NotOneGraphError, WrapError
from mlpot.lifting.algebra import Algebra, Node, Sum, constant, is_absolute, scaled, value_of
from mlpot.lifting.clusters import Clusters, edge_for
from mlpot.lifting.code import Code
from mlpot.lifting.formula import Formula
from mlpot.lifting.ranges import Ranges
from mlpot.lifting.sites import Templates, split_by_center


class SiteFormulas(NamedTuple):
    bonded: Formula
    # For an atom with no neighbors, which code often treats apart.
    alone: Formula
    # By atomic number, in eV, if the energy is a sum over pairs. `bonded` then leaves them out.
    offsets: dict[int, float] | None


def graph_of(code: Code, cluster: Structure) -> ScalarGraph:
    inputs = [torch.tensor(cluster.positions), code.parameters]
    return record_graph(lambda positions, parameters: code.trace(cluster, positions, parameters), inputs)


class Extraction:
    """Traces clusters whose atoms are all within range of each other, each once.

    Args:
        width: Of those clusters, over the shortest range.
    """

    def __init__(self, code: Code, clusters: Clusters, ranges: Ranges, width: float) -> None:
        self._diameter = width * min(filter(None, ranges.values()))
        self._code, self._clusters, self._ranges = code, clusters, ranges
        self._elements, self._extent = clusters.elements, 2 * max(ranges.values())
        self._graphs: dict[tuple[int, ...], ScalarGraph] = {}

    def formulas(self, copies: int, uses_ranges: bool, ranges: Ranges) -> Iterator[SiteFormulas]:
        """Guesses, which remain to be proved.

        Args:
            copies: Of each element in the cluster. Four show most loops, and five all.
            uses_ranges: Whether to take it that every distance in a term is within range, as all are but
                those between two neighbors. That drops the code's own tests of its cutoff.
            ranges: Beyond these, the formulas leave neighbors out.
        """
        algebra = Algebra(edge_for(self._extent) / 2, self._extent)
        numbers = np.repeat(self._elements, copies).tolist()
        shares, rest, short = self._terms(algebra, numbers, uses_ranges)
        alone = {number: self._energy_alone(algebra, number) for number in self._elements}
        for_atoms, for_pairs = self._constants(algebra, copies, uses_ranges, rest, alone)
        templates, masks = Templates(numbers), ranges if len(set(ranges.values())) > 1 else {}

        def formula(*parts: tuple[dict[int, Sum], Ranges]) -> Formula:
            found = [
                ({z: templates.of_site(terms, numbers.index(z)) for z, terms in sites.items()}, limits)
                for sites, limits in parts
            ]
            return Formula(found, algebra.tables)

        sites = {}
        for number in self._elements:
            sites[number] = dict(shares[center := numbers.index(number)])
            for other in set(range(len(numbers))) - {center}:
                edges = frozenset([(min(center, other), max(center, other))])
                terms = for_pairs.get(tuple(sorted([number, numbers[other]])), {})
                sites[number] |= {(node, edges): factor / 2 for (node, _), factor in terms.items()}
        offsets = {number: value for number in alone if (value := value_of(alone[number])) is not None}
        is_plain = len(offsets) == len(alone) and all(
            _are_close(algebra, for_atoms[k], alone[k]) for k in alone
        )
        lone, whole = formula((alone, {})), {z: sites[z] | for_atoms[z] for z in sites}
        if is_plain and (pairs := formula((sites, masks))).pair_step() is not None:
            yield SiteFormulas(pairs, lone, offsets)
        else:
            yield SiteFormulas(formula((whole, masks)), lone, None)
        if short:
            # A shorter list mostly serves the terms of several bonds, and may be all that ends them.
            plain, others = (
                {
                    z: {term: x for term, x in whole[z].items() if (len(term[1]) > 1) == has_several}
                    for z in whole
                }
                for has_several in (False, True)
            )
            yield SiteFormulas(formula((plain, masks), (others, ranges | short)), lone, None)

    def _terms(
        self, algebra: Algebra, numbers: list[int], uses_ranges: bool
    ) -> tuple[dict[int, Sum], Sum, Ranges]:
        """Each atom's, those that depend on no position, and the ranges of any shorter neighbor list."""
        if (key := tuple(numbers)) not in self._graphs:
            cluster = self._clusters.compact(numbers, self._diameter, edge_for(self._extent))
            self._graphs[key] = graph_of(self._code, cluster)
        graph, ranges = self._graphs[key], self._ranges
        longest = np.array([[max(ranges[a, b], ranges[b, a]) for a in numbers] for b in numbers])
        longest = np.where(uses_ranges & (longest > 0), longest * (1 - 1e-9), self._extent)
        sums = algebra.read(graph, longest)
        total, short = sums[int(graph.outputs[0])], Ranges()
        for node in (
            each for read, value in graph.guards for each in _other_paths(algebra, sums[read], value)
        ):
            if (fraction := _end_of_list(node)) is None:
                total = algebra.add(total, algebra.where({(node, node.edges): 1.0}, constant(math.nan), {}))
            else:
                ((i, j),) = node.edges
                short |= dict.fromkeys(
                    [(numbers[i], numbers[j]), (numbers[j], numbers[i])], fraction * longest[i, j]
                )
        return *split_by_center(algebra, total), short

    def _energy_alone(self, algebra: Algebra, number: int) -> Sum:
        """NaN if the code has none."""
        atom = self._clusters.bare([number], np.zeros((1, 3)), edge_for(self._extent))
        try:
            energy = constant(self._code.run(atom)[0].sum())
            return self._terms(algebra, [number], False)[1] if len(self._code.parameters) else energy
        except (WrapError, NotOneGraphError):
            return constant(math.nan)

    def _constants(
        self, algebra: Algebra, copies: int, uses_ranges: bool, rest: Sum, alone: dict[int, Sum]
    ) -> tuple[dict[int, Sum], dict[tuple[int, ...], Sum]]:
        """What each atom and each pair adds whatever the positions, of which a cluster shows the sum."""
        for guess in (alone, {number: constant(0) for number in alone}):
            if _are_close(algebra, rest, _combined(algebra, *((copies, terms) for terms in guess.values()))):
                return guess, {}
        pairs = combinations_with_replacement(self._elements, 2)
        dimers = {pair: self._terms(algebra, list(pair), uses_ranges)[1] for pair in pairs}
        trimers = {number: self._terms(algebra, [number] * 3, uses_ranges)[1] for number in alone}
        atoms = {k: _combined(algebra, (1, dimers[k, k]), (-1 / 3, trimers[k])) for k in alone}
        return atoms, {
            (a, b): _combined(algebra, (1, terms), (-1, atoms[a]), (-1, atoms[b]))
            for (a, b), terms in dimers.items()
        }


def _combined(algebra: Algebra, *parts: tuple[float, Sum]) -> Sum:
    """Without what is left over from rounding."""
    total: Sum = {}
    for factor, terms in parts:
        total = algebra.add(total, scaled(terms, factor))
    size = {term: max(abs(factor * terms.get(term, 0)) for factor, terms in parts) for term in total}
    return {term: factor for term, factor in total.items() if not abs(factor) < 1e-12 * size[term]}


def _are_close(algebra: Algebra, a: Sum, b: Sum) -> bool:
    return not _combined(algebra, (1, a), (-1, b))


def _other_paths(algebra: Algebra, read: Sum, value: float) -> list[Node]:
    """The conditions under which the code would have read another value, and taken an untraced path.

    Real numbers, the order of two, and an atom's bin are left out. They differ in nearly every cluster, so
    if that matters the proof fails.
    """
    is_bin = not isinstance(value, bool) and any(is_absolute(edges) for _, edges in read)
    if isinstance(value, float) or is_bin:
        return []
    if isinstance(value, bool):
        differs = algebra.apply("not", read) if value else read
    else:
        differs = algebra.apply("ne", read, constant(value))
    nodes = [node for node, _ in differs]
    nodes = list(nodes[0].operands[0].operands) if [node.name for node in nodes] == ["any"] else nodes
    return [node for node in nodes if not _is_order(node)]


def _end_of_list(node: Node) -> float | None:
    """If it says that a pair has left a list that is clearly shorter than the range: at what part of that."""
    tests = ("lt", "le") if node.name == "not" else ("gt", "ge")
    test = node.operands[0].operands[0] if node.name == "not" else node
    if test.name not in tests or len(test.edges) != 1:
        return None
    distance, limit = test.operands
    power = {("sqrt",): 1.0, ("squared_distance",): 0.5}.get(tuple(each.name for each in distance.operands))  # type: ignore[arg-type]
    is_shorter = distance.low > 0 and limit.low == limit.high < 0.98 * distance.high
    return (limit.low / distance.high) ** power if power and is_shorter else None


def _is_order(node: Node) -> bool:
    if node.name in ("not", "any"):
        return all(map(_is_order, node.operands[0].operands))
    return node.name in COMPARISONS and all(side.edges for side in node.operands)
