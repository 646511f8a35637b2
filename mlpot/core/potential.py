"""The base class of every energy, and the sum of several."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.values import is_symbolic, outside_transforms, unwrapped
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import numbers_of
from mlpot.core.results import Results, add_up
from mlpot.core.verifier import Engine, Verifier, Verifiers, inner_potentials
from mlpot.errors import InputError


class _Default:
    """A property that an instance may overwrite, as it could a plain attribute of its class."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._function(instance)


# To a type checker, the plain attribute that it stands for.
_default: Any = _Default


class MixedPrecision(nn.Module):
    """`.float()` and `.to(dtype)` leave the buffers and parameters in `_kept_in_float64` as they are."""

    _kept_in_float64: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {name: getattr(self, name).data for name in self._kept_in_float64}
        super()._apply(fn, recurse)
        for name, tensor in exact.items():
            getattr(self, name).data = tensor.to(getattr(self, name).device)
        return self


class Potential(MixedPrecision):
    """Maps a `Batch` to one energy per atom. Potentials add with `+`.

    Subclass it, and write `forward(batch)` to return (atoms,) energies in eV. Write no force code: forces
    and stress are derivatives of that energy. `PairPotential` and `SitePotential` are simpler and faster,
    where the energy has their form. Potentials that it holds as submodules are checked as if they stood
    alone.

    Args:
        cutoff: The largest radius in Å that `forward` passes to `batch.neighborhood`, or None if it
            reads no neighbors.
        elements: The symbols or atomic numbers that it is defined for, or None for all.

    Attributes:
        cutoff: As given.
        elements: As given, in a sorted tuple.
        name: What messages call it. By default its class's.
        has_stress: False where the energy ignores the cell, so that asking for stress raises.
        has_atom_energies: False where only the sum over each structure means anything. By default, either
            is True unless a potential within it has it False.
    """

    name: str = _default(lambda self: type(self).__name__)
    # Asked anew each time, since wrapped code shows what it has only when it is first called.
    has_stress: bool = _default(lambda self: all(part.has_stress for part in inner_potentials(self)))
    has_atom_energies: bool = _default(
        lambda self: all(part.has_atom_energies for part in inner_potentials(self))
    )
    # Why no graph should be made of its `forward`, if none should.
    why_eager: str | None = _default(
        lambda self: next(filter(None, (part.why_eager for part in inner_potentials(self))), None)
    )
    # Whether it may read more of an `Atoms` than a `Batch` shows, so that any change needs a new result.
    reads_details = False
    # The arguments and keywords from which `load` builds it again.
    constructor_call: tuple[tuple[Any, ...], dict[str, Any]]
    verifier: Verifier
    _precision: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Remembering the call lets `save` store any subclass with no help from its author.
        instance = super().__new__(cls)
        instance.__dict__["constructor_call"] = _copied((args, kwargs))
        instance.__dict__["verifier"] = Verifier(instance)
        return instance

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The name that it has in pickles of earlier releases.
        self.constructor_call = self.__dict__.pop("_constructor_call", self.constructor_call)

    def __copy__(self) -> Self:
        # The verifier must answer for the copy, which may be given other attributes.
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, verifier=copy.deepcopy(self.verifier, {id(self): twin}))
        return twin

    def __init__(self, cutoff: float | None = None, elements: Iterable[int | str] | None = None) -> None:
        super().__init__()
        if cutoff is not None and not (isinstance(cutoff, Real) and 0 < float(cutoff) < math.inf):
            raise InputError(f"cutoff must be a positive number of Å, not {cutoff!r}")
        self.cutoff: float | None = None if cutoff is None else float(cutoff)
        self.elements = None if elements is None else tuple(sorted(set(numbers_of(elements))))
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

    def check_inputs(self, batch: Batch) -> None:
        """Raise unless the energy is defined for `batch`. This one refuses elements that are not its own.

        It runs before eager and compiled calls alike, outside all tracing, so an override may branch on
        values. Kernels call it only when the elements, the charges or the cell change.
        """
        self.verifier.require_known_elements(batch)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Batch):
            self._check_if_eager(args[0])
        return super().__call__(*args, **kwargs)

    def __add__(self, other: "Potential") -> "Potential":
        return Sum([self, other]) if isinstance(other, Potential) else NotImplemented

    def __radd__(self, other: int) -> "Potential":
        # The builtin `sum` starts from zero.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def inner_batch(self, batch: Batch) -> Batch | None:
        """What it gives its inner potentials for `batch`, or None if it does not call them."""
        return batch

    def _check_if_eager(self, batch: Batch) -> None:
        """mlpot's own potentials also call this from `forward`, since some models call that directly."""
        if torch.compiler.is_dynamo_compiling():
            # A user's own `torch.compile` cannot follow the checks, but it can keep an assertion.
            if self.elements is not None:
                known = torch.isin(batch.numbers, batch.numbers.new_tensor(self.elements))
                torch._assert_async(known.all(), "there is an element that the potential does not know")
            return
        if is_symbolic(batch.numbers):
            return
        with outside_transforms() as was_inside:
            if was_inside:
                vectors = batch.pair_vectors and tuple(map(unwrapped, batch.pair_vectors))
                batch = replace(batch.map(unwrapped), pair_vectors=vectors)
            self.verifier.check(batch)

    def _differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        """The hook for a term that has its derivatives from elsewhere than `engine`."""
        return self.verifier.differentiate(batch, engine)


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

    @property
    def dtype(self) -> torch.dtype:
        """The finest arithmetic among its terms."""
        return reduce(torch.promote_types, (term.dtype for term in self.terms))

    @property
    def reach(self) -> float:
        return max(term.reach for term in self.terms)

    @property
    def terms(self) -> tuple[Potential, ...]:
        return tuple(term for term in self.parts if isinstance(term, Potential))

    @property
    def params(self) -> Any:
        """Those of its one wrapped function, as in a fitted model with offsets."""
        found = [term.params for term in self.terms if term.verifier.wraps_code and hasattr(term, "params")]
        if len(found) != 1:
            raise AttributeError("params")
        return found[0]

    def check_inputs(self, batch: Batch) -> None:
        for term in self.terms:
            term.check_inputs(batch)

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack([term(batch).double() for term in self.terms]).sum(0)


def device_of(potential: Potential) -> torch.device:
    """Asked of a term, since a sum made from terms on a GPU has not itself been moved there."""
    return potential.terms[0]._precision.device


def cutoffs_of(potential: Potential) -> list[float]:
    """The distinct cutoffs of its terms, each of which gets a neighbor table."""
    return sorted({term.cutoff for term in potential.terms if term.cutoff is not None})


def results_of(term: Potential, batch: Batch, engine: Engine | None = None) -> Results[Tensor]:
    """One term, which has passed its `Verifiers.check` on `batch`. `engine` is by default the eager one."""
    return term._differentiate(batch.narrowed(term.cutoff), engine or partial(differentiate_term, term))


def differentiate(
    terms: Iterable[Potential], batch: Batch, known: Mapping[Potential, Results[Tensor]] | None = None
) -> Results[Tensor]:
    """The sum, checked and evaluated eagerly but for the terms that are `known`.

    With gradients enabled, the results backpropagate to the weights.
    """

    def evaluated(term: Potential) -> Results[Tensor]:
        Verifiers(term).check(batch)
        return results_of(term, batch)

    training = torch.is_grad_enabled()
    # Inference mode would make every derivative zero, and Lightning validates in it.
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        batch = batch.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
        return add_up(known[term] if known and term in known else evaluated(term) for term in terms)
