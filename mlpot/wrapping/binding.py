"""Which of a function's arguments are filled from the structure, and with what."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from operator import itemgetter
from typing import Any

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from mlpot.core.geometry import Structure
from mlpot.errors import InputError, WrapError
from mlpot.tracer.dispatch import Tracer
from mlpot.tracer.namespace import Rebinder
from mlpot.wrapping.user_function import Deferred, UserFunction

COORDINATES = ("positions", "flat_positions", "transposed_positions", "x", "y", "z", "atoms")
BOXES = ("cell", "box_lengths", "box_edge")
SOURCES = (*COORDINATES, *BOXES, "pbc", "numbers", "symbols", "charges", "masses", "atom_count")
# From the positions or the cell, as arrays or as tensors.
_FORMS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["positions", "cell"], lambda whole: whole),
    **{name: itemgetter((slice(None), axis)) for axis, name in enumerate("xyz")},
    "flat_positions": lambda positions: positions.reshape(-1),
    "transposed_positions": lambda positions: positions.T,
    "box_lengths": lambda cell: cell.diagonal(),
    "box_edge": lambda cell: cell.diagonal().mean(),
}

# By name, without case or underscores: the sources that it may mean, the likeliest first.
_POSITIONS = ("positions", "flat_positions")
_USUAL_NAMES = {
    **dict.fromkeys(["positions", "pos", "coords", "coordinates", "xyz", "crd"], _POSITIONS),
    **dict.fromkeys(["cell", "lattice", "unitcell", "latticevectors", "boxvectors"], BOXES),
    **dict.fromkeys(
        ["box", "boxsize", "boxlength", "boxlengths", "boxl", "lbox"], ("box_lengths", "cell", "box_edge")
    ),
    **dict.fromkeys(["numbers", "atomicnumbers"], ("numbers",)),
    **dict.fromkeys(["symbols", "elements", "chemicalsymbols"], ("symbols",)),
    **dict.fromkeys(["natoms", "natom", "numatoms"], ("atom_count",)),
    **{name: (name,) for name in ("pbc", "charges", "masses")},
}
# These may mean anything, so they are filled only where they have no default.
_SHORT_NAMES = {"L": _USUAL_NAMES["box"], "Z": ("numbers",), "q": ("charges",)}
_OF_ATOMS = ("atoms", "structure", "system", "molecule", "mol", "frame", "image")


def names_coordinates(argument: str) -> bool:
    """Whether an argument of this name is an energy's structure, even if it has a default."""
    name = argument.lower().replace("_", "")
    return _USUAL_NAMES.get(name) is _POSITIONS or name in (*_OF_ATOMS, "x", "r")


def in_unit(lengths: Any, unit: float) -> Any:
    """From Å. A graph is spared a division by one."""
    return lengths if unit == 1 else lengths / unit


def possible_sources(
    function: UserFunction, given: set[str], explicit: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """For each argument to fill, the sources that it may mean. `given` have their values from `params`."""
    arguments = function.signature.parameters
    for name, source in explicit.items():
        takes_any = any(argument.kind is Parameter.VAR_KEYWORD for argument in arguments.values())
        if not (name in arguments or takes_any) or source not in SOURCES:
            raise WrapError(
                f"cannot bind {name!r} to {source!r}: {function.name} takes {function.signature}, "
                f"and the sources are {', '.join(SOURCES)}"
            )
    options = {name: (source,) for name, source in explicit.items()}
    free = {
        name: argument
        for name, argument in arguments.items()
        if name not in (*given, *explicit)
        and argument.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    }
    required = [name for name, argument in free.items() if argument.default is Parameter.empty]
    found: dict[str, tuple[str, ...]] = {
        name: _USUAL_NAMES[key] for name in free if (key := name.lower().replace("_", "")) in _USUAL_NAMES
    }
    if {"x", "y", "z"} <= set(required):
        found |= {axis: (axis,) for axis in "xyz"}
    rest = [name for name in free if name not in found]
    if not any(sources[0] in COORDINATES for sources in (options | found).values()):
        if not rest:
            raise WrapError(f"{function.name}{function.signature} has no argument for the positions")
        first = next((name for name in required if name in ("x", "X", "R")), rest[0])
        first = (
            next((name for name in rest if name not in _SHORT_NAMES), first) if first in ("L", "Z") else first
        )
        is_atoms = first.lower() in _OF_ATOMS or "Atoms" in str(free[first].annotation)
        found[first] = ("atoms", *_POSITIONS) if is_atoms else (*_POSITIONS, "atoms")
    for name in required:
        if name not in found and name not in _SHORT_NAMES:
            raise WrapError(
                f"argument {name!r} of {function.name} has no value. Give it one with "
                f"params={{{name!r}: ...}}, or fill it from the structure with bind={{{name!r}: source}}, "
                f"where the source is one of {', '.join(SOURCES)}"
            )
        found.setdefault(name, _SHORT_NAMES.get(name, ()))
    return options | found


@dataclass(frozen=True)
class _WholeAtoms(Deferred):
    structure: Structure
    positions: Any
    cell: Any

    def real(self) -> Any:
        return self.structure.to_atoms(self.positions, self.cell)

    def traced(self, tracer: Tracer, rebind: Rebinder) -> Any:
        atoms = rebind(self.structure.to_atoms())
        atoms.arrays["positions"], atoms.cell.array = tracer.wrap((self.positions, self.cell))
        tracer.cell = self.cell, np.asarray(self.structure.cell.any(axis=1))
        tracer.positions = self.positions
        return atoms


class Binding:
    """Each argument's source, for structures of one kind."""

    def __init__(self, function: UserFunction, sources: Mapping[str, str], length_unit: float) -> None:
        self.sources, self._length_unit, self._name = dict(sources), length_unit, function.name

    def uses(self, *sources: str) -> bool:
        return any(source in sources for source in self.sources.values())

    def arguments(self, structure: Structure, positions: Any, cell: Any) -> dict[str, Any]:
        """`positions` and `cell` are in Å, as arrays or as tensors."""
        return {
            name: self._value(source, structure, positions, cell) for name, source in self.sources.items()
        }

    def _value(self, source: str, structure: Structure, positions: Any, cell: Any) -> Any:
        if source == "atoms":
            return _WholeAtoms(structure, positions, cell)
        if source in (*COORDINATES, *BOXES):
            return _FORMS[source](in_unit(cell if source in BOXES else positions, self._length_unit))
        if source == "symbols":
            return [chemical_symbols[number] for number in structure.numbers]
        if source == "masses":
            return structure.arrays.get("masses", atomic_masses[structure.numbers])
        return len(structure.numbers) if source == "atom_count" else getattr(structure, source)

    def require_fit(self, structure: Structure) -> None:
        """Raise if the structure has a cell that the function cannot be told of."""
        if not self.uses("box_lengths", "box_edge"):
            return
        cell, lengths = structure.cell, structure.cell.diagonal()
        is_open = not (lengths > 0)[structure.pbc | ~structure.pbc.any()].all()
        if is_open or np.abs(cell - self.possible(cell)).max() > 1e-10 * lengths.max():
            shape = "one box length, so the cell must be cubic"
            if self.uses("box_lengths"):
                shape = "three box lengths, so the cell must be orthorhombic"
            raise InputError(f"{self._name} takes {shape} and along the axes, but it is {cell.tolist()}")

    def possible(self, strain: np.ndarray) -> np.ndarray:
        """The part of a (3, 3) strain, deformation or cell that the function can be told of."""
        if self.uses("box_lengths"):
            return np.diag(strain.diagonal())
        return np.eye(3) * strain.trace() / 3 if self.uses("box_edge") else strain

    def constants(self, structure: Structure) -> tuple[Any, ...]:
        """All that is passed and is not a tensor, in a form that can be compared and hashed."""
        facts = (source for source in self.sources.values() if source not in (*COORDINATES, *BOXES))
        values: list[Any] = [
            np.asarray(self._value(source, structure, None, None)).tobytes() for source in facts
        ]
        if self.uses("atoms"):
            values += [structure.numbers.tobytes(), structure.pbc.tobytes(), structure.details()]
            values.append(structure.cell.any(axis=1).tobytes())
        return *self.sources.items(), *values
