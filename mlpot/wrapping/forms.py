"""Finding out in which form a function takes its coordinates and its box, by trying each.

The danger is a function that runs on the wrong form without complaint, so a second form that also
works and gives another energy is an error, unless the physics settles it.
"""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from types import CodeType, TracebackType
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.errors import WrapError
from mlpot.tracer.context import is_users_file
from mlpot.wrapping.binding import BOXES
from mlpot.wrapping.user_function import UserFunction

_SEARCHES = frozenset(
    ["neighbor_list", "neighbour_list", "primitive_neighbor_list", "build_neighbor_list", "ase_neighbor_list"]
    + ["NeighborList", "PrimitiveNeighborList", "NewPrimitiveNeighborList", "KDTree", "cKDTree"]
)

Sources = dict[str, str]
# The energies, with these sources and this structure. The text is `np.errstate`'s answer to a NaN.
Attempt = Callable[[Sources, Structure, str], np.ndarray]


def choose_sources(
    function: UserFunction, options: Mapping[str, tuple[str, ...]], structure: Structure, attempt: Attempt
) -> tuple[Sources, bool]:
    """Each argument's source, and whether that is settled: a lone atom has no energy in any form."""
    if all(len(sources) == 1 for sources in options.values()):
        return {name: sources[0] for name, sources in options.items()}, True
    trial = _Trial(function, options, structure, attempt)
    return trial.against_flat(trial.first_that_works()), trial.settled


class _Trial:
    def __init__(
        self,
        function: UserFunction,
        options: Mapping[str, tuple[str, ...]],
        structure: Structure,
        attempt: Attempt,
    ) -> None:
        self._function, self._options, self._attempt = function, options, attempt
        self._box = next(
            (name for name, sources in options.items() if len(sources) > 1 and sources[0] in BOXES), None
        )
        if self._box is not None:
            # Only the zeros of an orthorhombic cell expose code that divides by it as if by three lengths.
            structure = replace(structure, cell=np.diag(np.linalg.norm(structure.cell, axis=1)))
        self._structure = structure
        self._errors: list[WrapError] = []
        self.settled = True

    def _energies(self, sources: Sources, structure: Structure | None = None, invalid: str = "ignore") -> Any:
        try:
            return self._attempt(sources, structure or self._structure, invalid)
        except WrapError as error:
            if invalid == "ignore":
                self._errors.append(error)
            return None

    def first_that_works(self) -> Sources:
        others = {name: sources for name, sources in self._options.items() if name != self._box}
        for choice in product(*others.values()):
            sources = self._with_box(dict(zip(others, choice, strict=True)))
            # An index past the last atom also works on flat coordinates, so those need evidence.
            if sources is not None and (
                not self._guesses_flat(sources)
                or _counts_in_threes(self._function)
                or self._is_rigid(sources)
            ):
                return sources
        name = next(name for name, sources in self._options.items() if len(sources) > 1)
        if self._errors[0].__cause__ is None:
            raise self._errors[0]
        furthest = max(self._errors, key=_progress)
        if _is_own_objection(furthest):
            raise furthest
        raise WrapError(
            f"{self._errors[0]}. If an argument needs another form, name it, as in "
            f"bind={{{name!r}: {self._options[name][1]!r}}}"
        ) from self._errors[0].__cause__

    def _guesses_flat(self, sources: Sources) -> bool:
        return any(
            source == "flat_positions" and len(self._options[name]) > 1 for name, source in sources.items()
        )

    def _with_box(self, sources: Sources) -> Sources | None:
        if self._box is None:
            return None if self._energies(sources) is None else sources
        box, forms = self._box, self._options[self._box]
        for invalid in ("raise", "ignore"):
            working: dict[str, np.ndarray] = {}
            for form in forms:
                # Three atoms' energies look like one energy that was broadcast over three lengths.
                doubtful = any(energies.shape == (3,) for energies in working.values())
                if working and (next(iter(working)) == "cell" or (form == "box_edge" and not doubtful)):
                    break
                if (energies := self._energies(sources | {box: form}, invalid=invalid)) is not None:
                    working[form] = energies
            telling = {form: energies.sum() for form, energies in working.items() if energies.any()}
            if not np.allclose(list(telling.values()), next(iter(telling.values()), 0), rtol=1e-9, atol=0):
                raise self._ambiguous(box, *telling)
            if working:
                self.settled = bool(telling) or len(working) == 1
                # Code that takes either form can do more with the whole cell.
                return sources | {box: "cell" if "cell" in telling else next(iter(telling or working))}
        return None

    def against_flat(self, sources: Sources) -> Sources:
        """A loop over `len(x) // 3` atoms runs on (atoms, 3) positions too, and gives nonsense."""
        name = next(
            (k for k, source in sources.items() if source == "positions" and len(self._options[k]) > 1), None
        )
        if name is None or not _counts_in_threes(self._function):
            return sources
        flat = sources | {name: "flat_positions"}
        energies = self._energies(flat)
        if energies is None:
            return sources
        if np.isclose(energies.sum(), self._energies(sources).sum(), rtol=1e-9, atol=0):
            self.settled &= len(self._structure.numbers) > 1 and bool(energies.any())
            return sources
        if self._is_rigid(flat):
            return flat
        if self._is_rigid(sources):
            return sources
        raise self._ambiguous(name, "positions", "flat_positions")

    def _is_rigid(self, sources: Sources) -> bool:
        """Whether the energy depends on the atoms, but not on a shift and a quarter turn of all of them."""
        start = self._structure
        shaken = start.positions + np.random.default_rng(0).normal(0, 0.01, start.positions.shape)
        turn = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
        turned = replace(start, positions=shaken @ turn + [0.3, -0.7, 1.1], cell=turn.T @ start.cell @ turn)
        before, here, there = (
            self._energies(sources, each) for each in (start, replace(start, positions=shaken), turned)
        )
        if before is None or here is None or there is None:
            return False
        return bool(abs(there.sum() - here.sum()) < 1e-6 * abs(before.sum() - here.sum()))

    def _ambiguous(self, name: str, *sources: str) -> WrapError:
        choices = " or ".join(f"bind={{{name!r}: {source!r}}}" for source in sources)
        return WrapError(
            f"{self._function.name} runs with {name} in more than one form, and gives different energies: "
            f"choose with {choices}"
        )


def _users_steps(error: WrapError) -> list[TracebackType]:
    """Where the user's code was when it failed, from the outermost call."""
    step = None if error.__cause__ is None else error.__cause__.__traceback__
    steps: list[TracebackType] = []
    while step is not None:
        steps += [step] * is_users_file(step.tb_frame.f_code.co_filename)
        step = step.tb_next
    return steps


def _progress(error: WrapError) -> list[int]:
    return [step.tb_lasti for step in _users_steps(error)]


def _is_own_objection(error: WrapError) -> bool:
    """Whether it comes from a `raise` or an `assert` in the user's code, which says best what is wrong."""
    return any(
        dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"
        for step in _users_steps(error)[-1:]
    )


def _counts_in_threes(function: UserFunction) -> bool:
    """Whether its code, or that of a helper, divides by three or takes steps of three."""
    for code in _reachable_code(function.function, set()):
        for first, second in pairwise(dis.get_instructions(code)):
            three = first.opname.startswith("LOAD") and type(first.argval) is int and first.argval == 3
            third_argument = second.opname in ("BUILD_SLICE", "PRECALL", "CALL") and second.arg == 3
            if (three and (second.argrepr in ("//", "/") or third_argument)) or getattr(
                first.argval, "step", 0
            ) == 3:
                return True
    return False


def names_a_search(function: UserFunction) -> bool:
    """Whether its code, or that of a helper, names a library's neighbor list or tree."""
    return any(_SEARCHES.intersection(code.co_names) for code in _reachable_code(function.function, set()))


def _reachable_code(value: Any, seen: set[int]) -> Iterator[CodeType]:
    owner = getattr(value, "__self__", None)
    function = (
        value.func
        if isinstance(value, partial)
        else getattr(value, "__func__", getattr(value, "py_func", value))
    )
    if (
        not inspect.isfunction(function)
        or id(function) in seen
        or not is_users_file(function.__code__.co_filename)
    ):
        return
    seen.add(id(function))
    codes = [function.__code__]
    for code in codes:
        yield code
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            method = getattr(type(owner), name, None)
            yield from _reachable_code(method.__get__(owner) if inspect.isfunction(method) else None, seen)
            yield from _reachable_code(function.__globals__.get(name), seen)
    for helper in inspect.getclosurevars(function).nonlocals.values():
        yield from _reachable_code(helper, seen)
