"""The templates of all elements as one list of tensor operations, with tables where their numbers differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from mlpot.compiler.lanes.program import COMPARISONS
from mlpot.lifting.operations import OPERATIONS
from mlpot.lifting.sites import Template

# The atomic numbers of the center and of each loop's neighbor, from the outside in.
Case = tuple[int, ...]
# A template, and the loop that gives each of its neighbors. The outermost is 1.
Use = tuple[Template, tuple[int, ...]]
# Kernels fetch this many entries in a row at once.
_ROW = 4


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...]
    detail: Any


class Formula:
    """A site's energy in eV. A value has one axis for each loop that it is in, the innermost first.

    Args:
        parts: What it is the sum of. Each has a template for each atomic number of the center, and the
            ranges in Å of its loops by the elements of center and neighbor, or none if the cutoff ends all.
        tables: Those that the templates name.
    """

    def __init__(
        self,
        parts: Sequence[tuple[Mapping[int, Template], Mapping[Case, float]]],
        tables: Sequence[np.ndarray],
    ) -> None:
        self._steps: dict[Step, int] = {}
        self._arrays: list[Tensor] = []
        results = [
            _Merger(self, sorted(sites), tables, ranges).merged(
                {(z,): (site, ()) for z, site in sites.items()}
            )
            for sites, ranges in parts
        ]
        self._result = reduce(lambda a, b: self.step("add", a, b), results)
        self._program = list(self._steps)
        self._join_entries()

    def _join_entries(self) -> None:
        """Entries at one index, as a spline's coefficients are, come quicker from one row."""
        by_index = defaultdict(list)
        for place, step in enumerate(self._program):
            if step.name == "entry" and self._arrays[step.detail].is_floating_point():
                by_index[step.operands, len(self._arrays[step.detail])].append(place)
        for ((index,), length), places in by_index.items():
            # One that is left over is fetched alone.
            places = places[len(places) % _ROW == 1 :]
            if len(places) > 1:
                columns = [self._arrays[self._program[place].detail] for place in places]
                columns += columns[:1] * (-len(columns) % _ROW)
                self._arrays.append(torch.stack(columns, dim=1).reshape(length, -1, _ROW))
                for column, place in enumerate(places):
                    self._program[place] = Step("column", (index,), (len(self._arrays) - 1, column))

    def step(self, name: str, *operands: int, detail: Any = None) -> int:
        return self._steps.setdefault(Step(name, operands, detail), len(self._steps))

    def array(self, values: np.ndarray) -> int:
        """Its place among those that steps read."""
        for place, known in enumerate(self._arrays):
            if known.numpy().dtype == values.dtype and np.array_equal(known.numpy(), values, equal_nan=True):
                return place
        self._arrays.append(torch.tensor(values))
        return len(self._arrays) - 1

    @property
    def depth(self) -> int:
        """Of its loops."""
        return max((step.detail for step in self._steps if step.name == "loop"), default=0)

    def pair_step(self) -> int | None:
        """The step that a site's energy is the sum of, if that is a function of one distance."""
        steps, loops = list(self._steps), [step for step in self._steps if step.name == "loop"]
        is_pair = len(loops) == 1 and steps[self._result] == loops[0] and loops[0].detail == 1
        return loops[0].operands[0] if is_pair and all(step.name != "difference" for step in steps) else None

    def __call__(
        self, geometry: Tensor, number: Tensor, neighbor_numbers: Tensor, parameters: Tensor, last: int | None
    ) -> Tensor:
        """`geometry` is (neighbors, 3) vectors, or with `pair_step` as `last`, (pairs,) of r²."""
        values: list[Any] = []
        rows: dict[int, Tensor] = {}
        for name, operands, detail in self._program:
            given = [values[k] for k in operands]
            if name == "element":
                values.append(_along(neighbor_numbers, detail) if detail else number)
            elif name == "column":
                array, column = detail
                if array not in rows:
                    rows[array] = self._computed("entry", given, array, geometry)
                values.append(rows[array][..., column // _ROW, column % _ROW])
            elif name == "parameter":
                values.append(parameters[detail])
            elif name in ("difference", "squared_distance", "distinct", "loop"):
                values.append(_of_neighbors(name, geometry, detail, given))
            else:
                values.append(self._computed(name, given, detail, geometry))
            if len(values) > (self._result if last is None else last):
                break
        return _real(values[-1], geometry)

    def _computed(self, name: str, given: list[Any], detail: Any, like: Tensor) -> Any:
        match name, given:
            case "constant", _:
                return detail
            case "entry", [index]:
                index = index.detach().long() if index.is_floating_point() else index
                return self._arrays[detail].to(like.device)[index[None]][0]
            case "interval", [x]:
                start, width, count = detail
                x = x.detach() * (1 / width) + (1 - start / width)
                # By comparisons, so that NaN has one too.
                return torch.where(x > 0, torch.where(x < count + 1, x, count + 1), 0).trunc()
            case "index", [*indices]:
                return reduce(lambda total, index: total * detail + index, indices)
            case (("search_left" | "search_right"), [x]):
                table, side = self._arrays[detail].to(like.device), name.removeprefix("search_")
                return torch.searchsorted(table, x.detach().contiguous(), side=side).to(like.dtype)
            case "add", [a, b]:
                return _number(a, like) + _number(b, like)
            case "scale", [a, b]:
                return _number(a, like) * b
            case "where", [flag, a, b]:
                return torch.where(_flag(flag, like), _real(a, like), _real(b, like))
            case "both", [a, b]:
                return _flag(a, like) & _flag(b, like)
            case "not", [a]:
                return ~_flag(a, like)
            case "any", [a]:
                return _flag(a, like)
            case "square", [a]:
                return a * a
            case "fixed_pow", [a]:
                return OPERATIONS["pow"](_real(a, like), detail)
            case "pow", [a, b]:
                return OPERATIONS["pow"](_real(a, like), _number(b, like))
        if name in COMPARISONS:
            return OPERATIONS[name](_real(given[0], like), _number(given[1], like))
        return OPERATIONS[name](*(_real(x, like) for x in given))


def _along(values: Tensor, loop: int) -> Tensor:
    return values.reshape(len(values), *[1] * (loop - 1))


def _number(value: Any, like: Tensor) -> Any:
    return value.to(like.dtype) if isinstance(value, Tensor) and value.dtype != like.dtype else value


def _real(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return _number(value, like)
    return torch.full((), value, dtype=like.dtype, device=like.device)


def _flag(value: Any, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) and value.dtype == torch.bool else _real(value, like) != 0


def _of_neighbors(name: str, geometry: Tensor, detail: Any, given: list[Any]) -> Tensor:
    if name == "difference":
        loop, axis = detail
        return _along(geometry[:, axis], loop)
    if name == "squared_distance":
        return _along(geometry if geometry.ndim == 1 else (geometry * geometry).sum(1), detail)
    places = torch.arange(len(geometry), device=geometry.device)
    if name == "distinct":
        return _along(places, detail[0]) != _along(places, detail[1])
    body = _real(given[0], geometry)
    return body.expand(torch.broadcast_shapes(body.shape, _along(places, detail).shape)).sum(-detail)


class _Merger:
    """Adds the steps that give, for the elements of each case, what that case's template does."""

    def __init__(
        self,
        formula: Formula,
        elements: list[int],
        tables: Sequence[np.ndarray],
        ranges: Mapping[Case, float],
    ) -> None:
        self._formula, self._step = formula, formula.step
        self._elements, self._tables, self._ranges = elements, tables, ranges
        self._done: dict[tuple[Any, ...], int] = {}

    def merged(self, cases: dict[Case, Use]) -> int:
        if (key := tuple(cases.items())) not in self._done:
            self._done[key] = self._new(cases)
        return self._done[key]

    def _new(self, cases: dict[Case, Use]) -> int:
        template, loops = next(iter(cases.values()))
        name, step = template.name, self._step
        if name == "sum":
            return self._sum(cases)
        if name == "loop":
            return self._loop(cases)
        if name == "difference":
            *has_ends, axis = template.detail
            ends = [step("difference", detail=(loop, axis)) for loop in loops]
            if all(has_ends):
                return step("add", ends[1], self._negative(ends[0]))
            return self._negative(ends[0]) if has_ends[0] else ends[0]
        if name == "squared_distance" and len(loops) == 1:
            return step(name, detail=loops[0])
        if name == "squared_distance":
            pairs = ([step("difference", detail=(loop, axis)) for loop in sorted(loops)] for axis in range(3))
            squares = [step("square", step("add", a, self._negative(b))) for a, b in pairs]
            return step("add", step("add", *squares[:2]), squares[2])
        operands = [
            self.merged({case: _operand(use, k) for case, use in cases.items()})
            for k in range(len(template.operands))
        ]
        if name == "lookup":
            return self._lookup({case: use[0].detail for case, use in cases.items()}, *operands)
        if name.startswith("search"):
            return step(name, *operands, detail=self._formula.array(self._tables[template.detail]))
        return step(name, *operands, detail=template.detail)

    def _negative(self, value: int) -> int:
        return self._step("scale", value, self._step("constant", detail=-1.0))

    def _sum(self, cases: dict[Case, Use]) -> int:
        constants = dict.fromkeys(cases, 0.0)
        # The terms that are computed together: one of each case at most.
        columns: list[dict[Case, tuple[float, Use]]] = []
        for case, use in cases.items():
            terms = [(factor, _operand(use, k)) for k, factor in enumerate(use[0].detail)]
            constants[case] = sum((factor for factor, (each, _) in terms if each.name == "one"), 0.0)
            waiting = [term for term in terms if term[1][0].name != "one"]
            for likeness in (_same_shape, _same_operation):
                for term in list(waiting):
                    free = (each for each in columns if case not in each)
                    for column in (each for each in free if likeness(next(iter(each.values()))[1], term[1])):
                        column[case] = term
                        waiting.remove(term)
                        break
            columns += [{case: term} for term in waiting]
        parts = []
        for column in columns:
            value = self.merged({case: use for case, (_, use) in column.items()})
            if any(factor != 1 for factor, _ in column.values()):
                value = self._step("scale", value, self._table({case: x[0] for case, x in column.items()}))
            if len(column) < len(cases):
                value = self._masked(self._table({case: float(case in column) for case in cases}), value)
            parts.append(value)
        if any(constants.values()) or not parts:
            parts.append(self._table(constants))
        return reduce(lambda a, b: self._step("add", a, b), parts)

    def _loop(self, cases: dict[Case, Use]) -> int:
        (first, use), step = next(iter(cases.items())), self._step
        loop, bodies = len(first), {}
        for case, (template, loops) in cases.items():
            for k, element in enumerate(template.detail[0]):
                bodies[*case, element] = _operand((template, (*loops, loop)), k)
        masks = [step("distinct", detail=(other, loop)) for other in _excluded(use)]
        every = [(*case, element) for case in cases for element in self._elements]
        if len(bodies) < len(every):
            masks.append(self._table({case: float(case in bodies) for case in every}))
        if self._ranges:
            limits = self._table({case: self._ranges[case[0], case[-1]] ** 2 for case in bodies})
            masks.append(step("lt", step("squared_distance", detail=loop), limits))
        body = self.merged(bodies)
        if masks:
            body = self._masked(reduce(lambda a, b: step("both", a, b), masks), body)
        return step("loop", body, detail=loop)

    def _masked(self, flag: int, value: int) -> int:
        return self._step("where", flag, value, self._step("constant", detail=0.0))

    def _lookup(self, places: dict[Case, int], index: int) -> int:
        distinct = list(dict.fromkeys(places.values()))
        tables = [self._tables[place] for place in distinct]
        starts = dict(zip(distinct, np.cumsum([0.0, *map(len, tables)]).tolist(), strict=False))
        if len(distinct) > 1:
            index = self._step("add", index, self._table({case: starts[k] for case, k in places.items()}))
        if len(places) < len(self._elements) ** len(next(iter(places))):
            # For elements that are masked later, the index may be any number.
            size = self._step("constant", detail=float(sum(map(len, tables))))
            above = self._step("ge", index, self._step("constant", detail=0.0))
            index = self._masked(self._step("both", above, self._step("lt", index, size)), index)
        return self._step("entry", index, detail=self._formula.array(np.concatenate(tables)))

    def _table(self, values: dict[Case, float]) -> int:
        """A number for each case, looked up by as few elements as tell them apart."""
        depth, count = len(next(iter(values))), len(self._elements)
        for axes in (each for size in range(depth + 1) for each in combinations(range(depth), size)):
            entries = defaultdict(set)
            for case, value in values.items():
                entries[tuple(self._elements.index(case[axis]) for axis in axes)].add(float(value).hex())
            if all(len(each) == 1 for each in entries.values()):
                break
        table = np.full([count] * len(axes), next(iter(values.values())), float)
        if not axes:
            return self._step("constant", detail=table.item())
        for place, (text,) in entries.items():
            table[place] = float.fromhex(text)
        ranks = np.zeros(len(chemical_symbols), np.int64)
        ranks[self._elements] = range(count)
        numbers = (self._step("element", detail=axis) for axis in axes)
        indices = [self._step("entry", each, detail=self._formula.array(ranks)) for each in numbers]
        index = self._step("index", *indices, detail=count)
        return self._step("entry", index, detail=self._formula.array(table.ravel()))


def _operand(use: Use, which: int) -> Use:
    template, places = use[0].operands[which]
    return template, tuple(use[1][place] for place in places)


def _excluded(loop: Use) -> list[int]:
    return sorted(loop[1][place] for place in loop[0].detail[1])


def _same_operation(a: Use, b: Use) -> bool:
    if a[0].name != b[0].name:
        return False
    if a[0].name == "loop":
        return _excluded(a) == _excluded(b)
    return (
        (a[0].name == "lookup" or a[0].detail == b[0].detail)
        and sorted(a[1]) == sorted(b[1])
        and (bool(a[0].operands) or a[1] == b[1])
    )


def _same_shape(a: Use, b: Use) -> bool:
    return a[0].shape == b[0].shape and a[1] == b[1] and _same_operation(a, b)
