"""One atom's share of a cluster's energy, with the loops over its neighbors found again."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

from mlpot.errors import LiftError
from mlpot.lifting.algebra import NO_EDGES, Algebra, Edges, Node, Sum, is_absolute, scaled, terms_of

Atoms = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Template:
    """A function of some neighbors of the center, whichever they are.

    Attributes:
        operands: Each with the places of its neighbors among this one's.
        detail: A "sum" has its factors. A "loop" runs over one more neighbor, whose place is -1, and has
            the element of each operand and the places of the neighbors that it passes over.
        shape: The same for templates that differ only in their numbers.
        serial: Gives an order that does not depend on the atoms.
        is_symmetric: Whether it depends only on the distance between its two neighbors.
    """

    name: str
    operands: tuple[tuple["Template", Atoms], ...]
    detail: Any
    shape: int
    serial: int
    is_symmetric: bool


class _Loop(NamedTuple):
    variable: int  # negative, so that it is no atom
    excluded: Atoms
    element: int


class _Part(NamedTuple):
    factor: float
    template: Template
    atoms: Atoms
    loops: tuple[_Loop, ...] = ()


def split_by_center(algebra: Algebra, total: Sum) -> tuple[dict[int, Sum], Sum]:
    """Each atom's terms, and those that depend on no position."""
    shares: dict[int, Sum] = defaultdict(dict)
    rest: Sum = {}
    waiting = list(total.items())[::-1]
    while waiting:
        (node, edges), factor = waiting.pop()
        if not node.edges:
            rest[node, NO_EDGES] = rest.get((node, NO_EDGES), 0.0) + factor
            continue
        if is_absolute(edges):
            raise LiftError("its energy depends on more than the differences of positions")
        centers = _centers(node)
        if (parts := _multiplied_out(algebra, node, not centers)) is not None:
            waiting += [each for part in parts for each in scaled(part, factor).items()][::-1]
            continue
        if not centers:
            raise LiftError("it has a term that is no function of one atom and that atom's own neighbors")
        for center in centers:
            shares[center][node, edges] = shares[center].get((node, edges), 0.0) + factor / len(centers)
    return shares, rest


def _centers(node: Node) -> list[int]:
    degrees = Counter(atom for edge in node.edges for atom in edge)
    found = [atom for atom, degree in degrees.items() if degree == len(degrees) - 1]
    if len(found) < 2 or len(degrees) == 2:
        return found
    # A triangle, as from the law of cosines: less is computed from the side that lies opposite the center.
    seen, waiting, weights = {node}, [node], Counter[int]()
    while waiting:
        new = set(waiting.pop().operands) - seen
        seen, waiting = seen | new, [*waiting, *new]
        weights.update(atom for each in new if len(each.edges) == 1 for atom in min(each.edges))
    found = [atom for atom in found if weights[atom] == max(weights[each] for each in found)]
    return found if len(found) == 1 or len(degrees) == 3 else []


def _multiplied_out(algebra: Algebra, node: Node, must: bool) -> list[Sum] | None:
    """For a sum of unlike terms under a condition or a factor. That of a bond stays outside, if it can."""
    if node.name == "where" and (must or len(node.operands[0].edges) < 2):
        flag, (left, right) = terms_of(node.operands[0]), map(_by_edges, node.operands[1:])
        if len(keys := [*left, *(key for key in right if key not in left)]) > 1 + (NO_EDGES in keys):
            return [algebra.where(flag, left.get(key, {}), right.get(key, {})) for key in keys]
    if node.name == "mul":
        for one, other in (node.operands, node.operands[::-1]):
            if len(groups := _by_edges(one)) > 1 and (not other.edges or (must and len(other.edges) == 1)):
                return [algebra.apply("mul", group, terms_of(other)) for group in groups.values()]
        # A sum may lie deeper in a product.
        for one, other in (node.operands, node.operands[::-1]):
            is_factor = len(one.operands) == 1 and (not other.edges or (must and len(other.edges) == 1))
            if is_factor and (parts := _multiplied_out(algebra, one.operands[0], must)) is not None:
                return [algebra.apply("mul", part, terms_of(other)) for part in parts]
    return None


def _by_edges(node: Node) -> dict[Edges, Sum]:
    groups: dict[Edges, Sum] = defaultdict(dict)
    for term, factor in terms_of(node).items():
        groups[term[1]][term] = factor
    return groups


class Templates:
    """Makes each distinct template once, for a cluster of these atomic numbers."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers
        self._known: dict[tuple[Any, ...], Template] = {}
        self._shapes: dict[tuple[Any, ...], int] = {}
        self._of_nodes: dict[tuple[Node, int], tuple[Template, Atoms]] = {}

    def of_site(self, terms: Sum, center: int) -> Template:
        template, atoms = self._of_sum(terms, center)
        if atoms:
            raise LiftError("it does not treat all neighbors of one element alike")
        return template

    def _of_node(self, node: Node, center: int) -> tuple[Template, Atoms]:
        if (node, center) in self._of_nodes:
            return self._of_nodes[node, center]
        if node.name == "sum":
            found = self._of_sum(terms_of(node), center)
        elif node.name in ("difference", "squared_distance"):
            ends = node.detail[:2]
            detail = tuple(end != center for end in ends) if node.name == "difference" else None
            atoms = tuple(end for end in ends if end != center)
            found = self._made(node.name, [], detail and (*detail, node.detail[2]), atoms)
        else:
            found = self._made(
                node.name, [self._of_node(each, center) for each in node.operands], node.detail
            )
        self._of_nodes[node, center] = found
        return found

    def _of_sum(self, terms: Sum, center: int) -> tuple[Template, Atoms]:
        groups: dict[tuple[Any, ...], list[_Part]] = defaultdict(list)
        for (node, edges), factor in terms.items():
            template, atoms = self._of_node(node, center)
            if not node.edges:
                atoms = tuple(sorted({atom for edge in edges for atom in edge} - {center}))
            key = template, _rounded(factor), *(self._numbers[atom] for atom in atoms)
            groups[key].append(_Part(factor, template, atoms))
        self._join_orders(groups)
        return self._summed(
            [part for group in groups.values() if group for part in self._as_loops(group, center)]
        )

    def _join_orders(self, groups: dict[tuple[Any, ...], list[_Part]]) -> None:
        """Code that takes each pair of unlike neighbors once may take them in either order."""
        for first, second in combinations([key for key in groups if len(key) == 4 and key[2] != key[3]], 2):
            if first[2:] == second[:1:-1] and first[0].shape == second[0].shape and groups[first]:
                turned = [groups[first][0]._replace(atoms=part.atoms[::-1]) for part in groups[second]]
                if (
                    len({part.atoms for part in groups[first] + turned})
                    == len(groups[first]) + len(turned)
                    > 2
                ):
                    groups[first], groups[second] = groups[first] + turned, []

    def _as_loops(self, group: list[_Part], center: int) -> Iterator[_Part]:
        """Like terms as one, if they cover the neighbors. Two alone may be a pair of bonds, spelled out."""
        first, found = group[0], [part.atoms for part in group]
        varying = [k for k, column in enumerate(zip(*found, strict=True)) if len(set(column)) > 1]
        excluded = [atom for k, atom in enumerate(first.atoms) if k not in varying]
        choices = [
            [atom for atom, number in enumerate(self._numbers) if number == self._numbers[first.atoms[k]]]
            for k in varying
        ]
        present = [frozenset(atoms[k] for k in varying) for atoms in found]
        if len(varying) == 1 and not excluded:
            excluded = [atom for atom in choices[0] if atom != center and {atom} not in present][:1]
        taken = {center, *excluded}
        every = [set(each) for each in product(*choices) if len(set(each) - taken) == len(each)]
        is_enough = len(group) > 2 or len(varying) < len(first.atoms)
        if not (varying and is_enough and set(present) == set(map(frozenset, every))):
            yield from group
            return
        atoms, loops = list(first.atoms), list[_Loop]()
        for place in varying:
            others = (*excluded, *(loop.variable for loop in loops))
            loops.append(_Loop(-1 - len(loops), others, self._numbers[atoms[place]]))
            atoms[place] = loops[-1].variable
        # Where the code takes each set of neighbors once, its term must be symmetric in them.
        yield _Part(first.factor * len(group) / len(every), first.template, tuple(atoms), tuple(loops))

    def _summed(self, parts: list[_Part]) -> tuple[Template, Atoms]:
        plain: dict[tuple[Template, Atoms], float] = defaultdict(float)
        bodies: dict[tuple[int, Atoms], dict[int, list[_Part]]] = defaultdict(lambda: defaultdict(list))
        for part in parts:
            if part.loops:
                variable, excluded, element = part.loops[0]
                bodies[variable, excluded][element].append(part._replace(loops=part.loops[1:]))
            else:
                plain[part.template, part.atoms if _reads_atoms(part.template) else ()] += part.factor
        for (variable, excluded), by_element in bodies.items():
            operands = [self._summed(by_element[element]) for element in sorted(by_element)]
            detail = tuple(sorted(by_element)), tuple(range(len(excluded)))
            plain[self._made("loop", operands, detail, excluded, variable)] += 1.0
        order = sorted(filter(plain.get, plain), key=lambda key: (key[0].serial, _rounded(plain[key])))
        return self._made("sum", order, tuple(plain[key] for key in order))

    def _made(
        self,
        name: str,
        operands: list[tuple[Template, Atoms]],
        detail: Any,
        first_atoms: Atoms = (),
        variable: int | None = None,
    ) -> tuple[Template, Atoms]:
        # The two ends of a distance come in the order of their indices, which must not show in a template.
        telling = sorted(operands, key=lambda operand: operand[0].is_symmetric)
        every = dict.fromkeys([*first_atoms, *(atom for _, atoms in telling for atom in atoms)])
        own = tuple(atom for atom in every if atom != variable)
        places = ([-1 if atom == variable else own.index(atom) for atom in atoms] for _, atoms in operands)
        placed = tuple(
            (each, tuple(sorted(where) if each.is_symmetric else where))
            for (each, _), where in zip(operands, places, strict=True)
        )
        is_symmetric = len(own) == 2 and name not in ("difference", "loop")
        is_symmetric &= all(each.is_symmetric or not where for each, where in placed)
        key = name, placed, len(own), tuple(map(_rounded, detail)) if name == "sum" else detail
        if key not in self._known:
            parts = frozenset((each.shape, places) for each, places in placed if each.name != "one")
            outline = name, parts, None if name in ("sum", "loop", "lookup") else detail
            shape = self._shapes.setdefault(outline, len(self._shapes))
            self._known[key] = Template(name, placed, detail, shape, len(self._known), is_symmetric)
        return self._known[key], own


def _reads_atoms(template: Template) -> bool:
    if template.name in ("difference", "squared_distance"):
        return True
    is_loop_with_gaps = template.name == "loop" and bool(template.detail[1])
    return is_loop_with_gaps or any(place >= 0 for _, places in template.operands for place in places)


def _rounded(factor: float) -> str:
    """Like terms may have had their factors multiplied in another order."""
    return f"{factor:.11e}" if math.isfinite(factor) else str(factor)
