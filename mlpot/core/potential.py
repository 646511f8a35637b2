"""The base class of every energy, and the sum of several."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.core.batch import Batch
from mlpot.core.references import CodeReference
from mlpot.errors import InputError
from mlpot.func.module_watch import ModuleWatch

if TYPE_CHECKING:
    from mlpot.core.derivatives import Derivatives


class AtomEnvironment(NamedTuple):
    """One atom and its neighbors within a cutoff."""

    vectors: np.ndarray  # (neighbors, 3) Å
    number: int
    numbers: np.ndarray  # (neighbors,)
    charge: float
    charges: np.ndarray  # (neighbors,) e


class Potential(nn.Module):
    """Maps a `Batch` to one energy per atom. Potentials add with `+`.

    Subclass it, and write `forward(batch)` to return (atoms,) energies in eV. Write no force code: forces
    and stress are derivatives of that energy.

    Args:
        cutoff: The largest radius in Å that `forward` passes to `batch.neighborhood`, or None if it
            reads no neighbors.
        elements: The atomic numbers that it is defined for, or None for all.

    Attributes:
        has_stress: False where the energy ignores the cell, so that asking for stress raises.
        has_atom_energies: False where only the sum over each structure means anything.
    """

    has_stress = True
    has_atom_energies = True
    # Buffers that `.float()` and `.to(dtype)` leave in float64.
    _float64_buffers: tuple[str, ...] = ()
    # For `save`: a wrapper's constructor takes the user's function first, and the file holds its name.
    _wraps_function = False
    _function_reference: CodeReference | None = None
    # Whether it may read more of an `Atoms` than a `Batch` shows, so that any change needs a new result.
    _reads_details = False
    # False where no graph should ever be tried.
    _can_compile = True
    # Why its code is a black box, whose derivatives are its own or numerical ones.
    _opaque_reason: str | None = None
    # Goes up when the graphs compiled from it so far no longer hold.
    _graph_version = 0
    # For a term that has `_local_energy`: what that is the energy of, and which of "numbers" and "charges"
    # it reads. Such a term gets kernels of its own on the CPU.
    _local_form: Literal["pairs", "sites"] | None = None
    _local_facts: tuple[str, ...] = ()
    _precision: Tensor
    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Remembering the call lets `save` store any subclass with no help from its author.
        instance = super().__new__(cls)
        instance.__dict__["_constructor_call"] = _copied((args, kwargs))
        return instance

    def __init__(self, cutoff: float | None = None, elements: Iterable[int] | None = None) -> None:
        super().__init__()
        if cutoff is not None and not (isinstance(cutoff, Real) and 0 < float(cutoff) < math.inf):
            raise InputError(f"cutoff must be a positive number of Å, not {cutoff!r}")
        self.cutoff: float | None = None if cutoff is None else float(cutoff)
        self.elements = None if elements is None else tuple(sorted({int(number) for number in elements}))
        self._code_watch = ModuleWatch()
        self.register_buffer("_precision", torch.empty(0), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """The arithmetic inside this term. It follows `.to(dtype)`, as weights do."""
        return self._precision.dtype

    @property
    def reach(self) -> float:
        """The distance in Å beyond which an atom cannot change another's energy. Override it if that
        is not the cutoff, as with message passing."""
        return math.inf if self.cutoff is None else self.cutoff

    @property
    def terms(self) -> tuple["Potential", ...]:
        """The potentials that this one is the sum of: itself alone, unless it was made by `+`."""
        return (self,)

    def forward(self, batch: Batch) -> Tensor:
        """(atoms,) energies in eV."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(batch)")

    def __add__(self, other: "Potential") -> "Potential":
        return Sum([self, other]) if isinstance(other, Potential) else NotImplemented

    def __radd__(self, other: int) -> "Potential":
        # The builtin `sum` starts from zero.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def _label(self) -> str:
        """What messages call this term."""
        return type(self).__name__

    def _admit(self, batch: Batch) -> None:
        """Raise unless this term can be trusted on `batch`. It runs outside all tracing."""
        if self.elements is None:
            return
        for structure in batch._structures:
            unknown = set(structure.elements) - set(self.elements)
            if unknown:
                atom = np.flatnonzero(structure.numbers == min(unknown))[0]
                raise InputError(
                    f"atom {atom} is {chemical_symbols[min(unknown)]}, an element that {self._label} does "
                    f"not know: it has {', '.join(chemical_symbols[number] for number in self.elements)}"
                )

    def _differentiate(self, batch: Batch, engine: Callable[[Batch], "Derivatives"]) -> "Derivatives":
        """The place for a term to check what `engine` gives for it, or to get its derivatives elsewhere."""
        derivatives = engine(batch)
        # What its own code has changed, as a counter, outdates nothing.
        self._code_watch.changed(self)
        return derivatives

    def _explain_route(self, route: str, reason: str) -> str:
        """For `check`: the reason for `route`, where the term knows a better one than `reason`."""
        return reason

    def _is_outdated(self) -> bool:
        """Whether something that it reads has just been found changed, so that no earlier result holds."""
        if not self._code_watch.changed(self):
            return False
        self._graph_version += 1
        return True

    def _local_energy(self, first: Tensor, *others: Tensor) -> Tensor:
        """In eV, less `_energy_offsets`.

        Of pairs, from their distances, their atoms' numbers (two tensors) and their charges (two more).
        Or of one site, from its (neighbors, 3) vectors, its own number and its neighbors' numbers.
        """
        raise NotImplementedError

    def _energy_offsets(self, numbers: np.ndarray) -> np.ndarray | None:
        """(atoms,) eV, to be added to `_local_energy` in float64."""
        return None

    def _admit_site(self, atom: AtomEnvironment, again: bool = False) -> None:
        """`_admit`, for the first atom with some count of neighbors, or `again` for one that raised doubt."""

    def _reference_energy(self, atom: AtomEnvironment) -> float:
        """One atom's `_local_energy`, without compiling."""
        vectors = torch.tensor(atom.vectors, dtype=self.dtype)
        return self._local_energy(vectors, torch.tensor(atom.number), torch.tensor(atom.numbers)).item()

    def _after_comparison(self, agrees: bool) -> bool:
        """Told whether a kernel gave `_reference_energy`. False if no rebuilt kernel would, either."""
        return agrees

    def _graph_key(self, batch: Batch) -> Hashable | None:
        """What a compiled graph of this term has built in, or None if one graph serves every size."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {name: getattr(self, name) for name in self._float64_buffers}
        super()._apply(fn, recurse)
        for name, tensor in exact.items():
            setattr(self, name, tensor.to(self._precision.device))
        return self


def _copied(value: Any) -> Any:
    """Containers and arrays, which the caller may go on to change. All else keeps its identity."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


class Sum(Potential):
    """Several potentials as one. Each keeps its own cutoff and arithmetic."""

    def __init__(self, potentials: Sequence[Potential]) -> None:
        terms = [term for potential in potentials for term in potential.terms]
        known = [set(term.elements) for term in terms if term.elements is not None]
        super().__init__(
            cutoff=max((term.cutoff for term in terms if term.cutoff is not None), default=None),
            elements=set.intersection(*known) if known else None,
        )
        self.parts = nn.ModuleList(terms)

    # Asked anew each time, since wrapped code shows what it has only when it is first called.
    @property
    def has_stress(self) -> bool:  # type: ignore[override]
        return all(term.has_stress for term in self.terms)

    @property
    def has_atom_energies(self) -> bool:  # type: ignore[override]
        return all(term.has_atom_energies for term in self.terms)

    @property
    def dtype(self) -> torch.dtype:
        """The finest arithmetic among its terms."""
        return reduce(torch.promote_types, (term.dtype for term in self.terms))

    @property
    def _graph_version(self) -> int:  # type: ignore[override]
        return sum(term._graph_version for term in self.terms)

    @property
    def reach(self) -> float:
        return max(term.reach for term in self.terms)

    @property
    def terms(self) -> tuple[Potential, ...]:
        return tuple(term for term in self.parts if isinstance(term, Potential))

    def _is_outdated(self) -> bool:
        # Each must be asked, since that is when it takes note.
        return sum(term._is_outdated() for term in self.terms) > 0

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack([term(batch).double() for term in self.terms]).sum(0)


def device_of(potential: Potential) -> torch.device:
    """Asked of a term, since a sum made from terms on a GPU has not itself been moved there."""
    return potential.terms[0]._precision.device


def cutoffs_of(potential: Potential) -> list[float]:
    """The distinct cutoffs of its terms, each of which gets a neighbor table."""
    return sorted({term.cutoff for term in potential.terms if term.cutoff is not None})
