"""Whether a potential may be given some atoms, and whether what was built from it still holds.

Each potential has one `Verifier`, which answers for that potential alone. `Verifiers` asks all those within
a term, so that wrapped code and networks are checked alike at any depth.
"""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import Structure
from mlpot.core.results import Results
from mlpot.errors import InputError
from mlpot.func.module_watch import ModuleWatch

if TYPE_CHECKING:
    from mlpot.core.local import LocalPotential
    from mlpot.core.potential import Potential

# Gives a term's derivatives, eagerly or by a graph.
Engine = Callable[[Batch], Results[Tensor]]

# From the best to the worst.
BACKENDS = ("compiled", "eager", "own-forces", "finite-difference", "refused")
# The work between two comparisons with the code itself, over the work that the last one took.
RECHECK_RATIO = 70.0


class Route(NamedTuple):
    """How a term gets its derivatives."""

    backend: str  # one of `BACKENDS`
    reason: str
    linear: bool = False  # whether it runs over a neighbor list, in O(N)


class Verifier:
    """Of torch code, which is its own reference: it only has to notice when what the code reads changes.

    Attributes:
        version: Goes up when the graphs and kernels that were built so far no longer hold.
        verified: Whatever the potential has been found sound for, such as pairs of elements.
        built: What has been compiled for its Hessians. A copy or a pickle is made without it.
    """

    # Whether the potential stands for other code, with which it must be compared.
    wraps_code = False
    # Whether that code is a black box only because nobody has called `try_tracing` yet.
    is_untried = False
    why_not_lifted: str | None = None
    built: Any = None

    def __init__(self, potential: "Potential") -> None:
        self._potential, self._watch = potential, ModuleWatch()
        self.version = 0
        self.verified: set[Hashable] = set()
        self._warned: set[str] = set()
        self._work_until_recheck = 0.0

    def __getstate__(self) -> dict[str, Any]:
        # Weights may have changed since, unwatched. Only wrapped code is too costly to check again.
        return vars(self) | {"built": None, "verified": self.verified if self.wraps_code else set()}

    @property
    def opaque_route(self) -> Route | None:
        """If the code is a black box, whose derivatives are its own or numerical ones."""
        return None

    @property
    def may_be_lifted(self) -> bool:
        """Whether `lifted` is worth asking."""
        return False

    def lifted(self, structure: Structure) -> "LocalPotential | None":
        """A pair or site potential that is proved to equal this one, for such elements and such a cell.

        Finding it takes about a second. It is the same object for as long as it holds.
        """
        return None

    @property
    def shares_otherwise(self) -> bool:
        """Whether the code splits the total among the atoms in another way than its lifted form."""
        return False

    def recheck_lifted(self, structure: Structure) -> None:
        """Compare that with the code on a piece of the structure, and drop it if they differ."""

    def try_tracing(self, batch: Batch) -> None:
        """Trace code that has so far run on its own forces. `opaque_route` then tells if that has failed."""

    def has_own_results(self, batch: Batch) -> bool:
        """Whether the code's own forces may serve in place of those of its trace."""
        return False

    def own_results(self, batch: Batch) -> Results[Tensor]:
        """From those, with no gradients."""
        raise NotImplementedError

    def explain(self, route: Route) -> Route:
        """`route`, with a better reason if it knows one."""
        return route

    def check(self, batch: Batch) -> None:
        self._potential.check_inputs(batch)
        # An override may not have passed the call on.
        self.require_known_elements(batch)

    def require_known_elements(self, batch: Batch) -> None:
        known = self._potential.elements
        if known is None or all(set(known).issuperset(each.elements) for each in batch.structures):
            return
        # By the tensor, since a model may have put other numbers in it for the potentials that it holds.
        numbers, owners = batch.numbers.numpy(force=True), batch.structure_index.numpy(force=True)
        for atom in np.flatnonzero(~np.isin(numbers, known))[:1]:
            raise InputError(
                f"atom {atom - np.searchsorted(owners, owners[atom])} is {chemical_symbols[numbers[atom]]}, "
                f"an element that {self._potential.name} does not know: it has "
                f"{', '.join(chemical_symbols[number] for number in known)}"
            )

    def make_private(self) -> None:
        """Nobody else holds the potential, so only what it shares with its original can change."""
        self._watch = ModuleWatch(is_private=True)

    def refresh(self) -> bool:
        """Whether something that the code reads has just been found changed, so that no result holds."""
        if not self._watch.changed(self._potential):
            return False
        self.outdate()
        return True

    def outdate(self) -> None:
        self.version += 1
        self.verified.clear()

    def remember(self) -> None:
        """After the code has run. It may move a counter or fill a cache, and outdates nothing by that."""
        self._watch.changed(self._potential)

    def report_staleness(self) -> None:
        """Something that cannot be watched has changed."""
        self.outdate()
        self.warn("has stopped agreeing with the code made from it, so some earlier results may be stale")

    def compared(self, agrees: bool) -> bool:
        """Told whether a kernel gave the code's own energy. False if no rebuilt kernel would, either."""
        for part in potentials_in(self._potential):
            part.verifier.remember()
        return agrees

    def graph_key(self, batch: Batch) -> Hashable | None:
        """What a graph has built in of this batch, or None if one graph serves any."""
        return None

    def recheck(self, batch: Batch) -> None:
        """Compare with the wrapped code now, and change the route if they differ."""

    def limit_stress(self, batch: Batch, results: Results[Tensor]) -> Results[Tensor]:
        """`results` include this potential's: take out of their stress whatever it leaves undefined."""
        return results

    def differentiate(self, batch: Batch, engine: Engine) -> Results[Tensor]:
        """What `engine` gives. Now and then, it is compared with any wrapped code within the potential."""
        start, results = time.perf_counter(), engine(batch)
        inner = list(_within(self._potential, batch))
        wrapped = [(part, given) for part, given in inner if part.verifier.wraps_code]
        self._work_until_recheck -= time.perf_counter() - start
        if wrapped and self._work_until_recheck < 0:
            start, earlier = time.perf_counter(), results
            for part, given in wrapped:
                # If the part is really given these atoms, the eager call raises it again.
                with suppress(InputError), torch.no_grad():
                    part.verifier.recheck(given.narrowed(part.cutoff))
            results = differentiate_term(self._potential, batch)
            if abs(results.energy - earlier.energy) > self.tolerance(results, 1e-6):
                self.report_staleness()
            self._work_until_recheck = RECHECK_RATIO * (time.perf_counter() - start)
        self.remember()
        for part, given in inner:
            part.verifier.remember()
            results = part.verifier.limit_stress(given, results)
        return results

    def tolerance(self, results: Results[Tensor], in_float64: float = 1e-9) -> float:
        """In eV, on the total energy."""
        relative = in_float64 if self._potential.dtype == torch.float64 else 1e-4
        return relative * results.energies.detach().abs().sum().item() + 1e-11

    def warn(self, message: str) -> None:
        """Once for each kind of message."""
        if message[:30] not in self._warned:
            self._warned.add(message[:30])
            warnings.warn(f"{self._potential.name} {message}", stacklevel=2)


class Verifiers:
    """Those of a potential and of all the potentials within it, asked as one."""

    def __init__(self, potential: "Potential") -> None:
        self._potential = potential
        self._all = [part.verifier for part in potentials_in(potential)]

    def refresh(self) -> bool:
        return _refresh_all(self._all)

    def version(self) -> int:
        total = 0
        for verifier in self._all:
            total += verifier.version
        return total

    def opaque_route(self) -> Route | None:
        """The worst, if any part is a black box."""
        routes = filter(None, (verifier.opaque_route for verifier in self._all))
        return max(routes, key=lambda route: BACKENDS.index(route.backend), default=None)

    def try_tracing(self, batch: Batch) -> None:
        for part, given in [(self._potential, batch), *_within(self._potential, batch)]:
            # A model may give that part other atoms.
            with suppress(InputError):
                part.verifier.try_tracing(given)

    def check(self, batch: Batch) -> None:
        """Raise unless every part can be trusted on `batch`. A graph or a kernel checks nothing itself."""
        self.refresh()
        self._potential.verifier.check(batch)
        try:
            for part, given in _within(self._potential, batch):
                part.verifier.check(given)
            return
        except InputError:
            pass
        # A model may give that part other atoms, or not call it at all. An eager call checks what it does.
        with torch.no_grad():
            self._potential(batch)

    def graph_key(self, batch: Batch) -> Hashable | None:
        """What a graph has built in of this batch, or None if one graph serves any."""
        parts = [(self._potential, batch), *_within(self._potential, batch)]
        keys = [key for part, given in parts if (key := part.verifier.graph_key(given)) is not None]
        return (len(batch.numbers), *keys) if keys else None


def refresher(terms: Sequence["Potential"]) -> Callable[[], bool]:
    """`refresh` of all within `terms`, in as few calls as can be, since an MD step asks three times."""
    for term in terms:
        _warn_of_hidden_potentials(term)
    verifiers = [part.verifier for term in terms for part in potentials_in(term)]
    return verifiers[0].refresh if len(verifiers) == 1 else partial(_refresh_all, verifiers)


def _refresh_all(verifiers: list[Verifier]) -> bool:
    changed = False
    # Each must be asked, since that is when it takes note.
    for verifier in verifiers:
        changed |= verifier.refresh()
    return changed


# These are not methods, since users call their own submodules "potentials" and the like.
def potentials_in(module: nn.Module) -> list["Potential"]:
    """Itself, and those within it at any depth."""
    return list(filter(_is_potential, module.modules()))


def inner_potentials(module: nn.Module) -> Iterator["Potential"]:
    """Those within it that are within no other."""
    for child in module.children():
        yield from [child] if _is_potential(child) else inner_potentials(child)


def _warn_of_hidden_potentials(term: "Potential") -> None:
    """A plain list hides them from torch, and so from every check but that of an eager call."""
    known = potentials_in(term)
    for name, value in (entry for module in term.modules() for entry in vars(module).items()):
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
        if any(_is_potential(item) and item not in known for item in items):
            term.verifier.warn(
                f"keeps potentials in the plain {type(value).__name__} `{name}`, where they are neither "
                "checked nor watched for changes, so results may be stale: use nn.ModuleList or nn.ModuleDict"
            )


def _is_potential(value: Any) -> TypeGuard["Potential"]:
    return isinstance(value, nn.Module) and isinstance(vars(value).get("verifier"), Verifier)


def _within(potential: "Potential", batch: Batch) -> Iterator[tuple["Potential", Batch]]:
    """The potentials inside it at any depth, each with the batch that it is taken to get."""
    for part in inner_potentials(potential):
        # A model may call a subset only where its atoms exist. If it does call it, that raises again.
        with suppress(InputError):
            if (given := potential.inner_batch(batch)) is not None:
                yield part, given
                yield from _within(part, given)
