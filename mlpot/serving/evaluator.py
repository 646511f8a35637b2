"""A potential's terms, each on its best route, and their sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.compiler.policy import CompileMode, CompilePolicy
from mlpot.core.neighbors import NeighborCache
from mlpot.core.potential import Potential, cutoffs_of, device_of
from mlpot.core.results import Results, add_up
from mlpot.core.snapshot import Snapshot, State, state_of
from mlpot.core.verifier import Route, potentials_in, refresher
from mlpot.errors import InputError
from mlpot.networks.base import featured_term
from mlpot.serving.estimates import with_neighbors
from mlpot.serving.network_runner import NetworkRunner
from mlpot.serving.runner import TermRunner
from mlpot.serving.subset_runner import runner_for

_EAGER_SKIN = 0.5


class Evaluator:
    """Evaluates one structure at a time, with gradients off.

    Args:
        members: One potential, or those of a committee, whose mean it gives. They are its own from now on:
            see `placed_copy`.
        mode: As the calculator's `compile`.
        skin: Of the neighbor lists in Å, or None to let each term pick.

    Attributes:
        reads_details: Whether any part reads more of an `Atoms` than its geometry, elements and charges.
        networks: The runner of each member's featured network.
        has_uncertainties: Whether it is a committee, or its network's uncertainty is calibrated.
        has_grades: Whether each member has a network with an extrapolation grade.
        is_estimating: Whether results come with those two. The grades are each atom's own.
    """

    def __init__(self, members: Sequence[Potential], mode: CompileMode, skin: float | None = None) -> None:
        if len({device_of(member) for member in members}) > 1:
            raise InputError("the committee's models are on different devices: choose one with `device`")
        self.members, self.mode, self._skin = list(members), mode, skin
        terms = [term for member in members for term in member.terms]
        self.reads_details = any(part.reads_details for term in terms for part in potentials_in(term))
        # Whether something that the user's code reads has just been found changed.
        self.refresh = refresher(terms)
        reported: set[str] = set()
        self._by_member = [self._runners_for(member, reported) for member in members]
        self.runners = [runner for member in self._by_member for runner in member]
        self.networks = [runner for runner in self.runners if isinstance(runner, NetworkRunner)]
        known = [network.calibration for network in self.networks if network.calibration]
        self.has_uncertainties = len(members) > 1 or any(each.scales is not None for each in known)
        self.has_grades = sum(each.domain is not None for each in known) == len(members)
        self.is_estimating = False
        cutoffs = sorted({cutoff for member in members for cutoff in cutoffs_of(member)})
        skin = _EAGER_SKIN if skin is None else skin
        self._caches = [NeighborCache(cutoff, skin, device_of(members[0])) for cutoff in cutoffs]

    def __reduce__(self) -> tuple[Any, ...]:
        # Built kernels cannot be pickled.
        return Evaluator, (self.members, self.mode, self._skin), self.is_estimating

    def __setstate__(self, is_estimating: bool) -> None:
        if is_estimating:
            self.start_estimating()

    def start_estimating(self) -> None:
        """A committee's spread takes nothing but its members' forces."""
        for network in self.networks if len(self.members) == 1 or self.has_grades else ():
            network.start_estimating()
        self.is_estimating = True

    def routes(self) -> list[Route]:
        """Of each term, in the calls so far."""
        return [runner.route() for runner in self.runners]

    def builds(self) -> list[tuple[Any, ...]]:
        """For each term, a value that changes whenever something is built for it, and is empty until then."""
        return [runner.builds() for runner in self.runners]

    def __call__(self, atoms: Atoms, wants_stress: bool, state: State | None = None) -> Results[np.ndarray]:
        """`state` is that of `atoms`, if the caller has it."""
        self.refresh()
        snapshot = Snapshot(
            atoms, state or state_of(atoms, self.reads_details, None), self._caches, wants_stress
        )
        if len(self._by_member) > 1:
            return self._mean(snapshot)
        results = None
        # Spelled out, since a small step is a few microseconds in all.
        for runner in self.runners:
            results = runner(snapshot) if results is None else results + runner(snapshot)
        assert results is not None
        if self.is_estimating:
            results.uncertainties, results.grades = self.networks[0].estimates(snapshot)
        return results

    def with_neighbors(self, grades: np.ndarray, atoms: Atoms) -> np.ndarray:
        """(atoms,) extrapolation grades as they are served, from the atoms' own."""
        return with_neighbors(grades, atoms, max(network.term.radius for network in self.networks))

    def descriptors(self, atoms: Atoms, state: State) -> np.ndarray:
        """(atoms, width), of the last call."""
        snapshot = Snapshot(atoms, state, self._caches, False)
        return np.hstack([network.descriptors(snapshot) for network in self.networks])

    def _mean(self, snapshot: Snapshot) -> Results[np.ndarray]:
        """The uncertainty is the RMS distance of the members' forces from their mean."""
        each = [add_up(runner(snapshot) for runner in member) for member in self._by_member]
        mean = add_up(each).map(lambda total: total / len(each))
        if self.is_estimating:
            mean.uncertainties = np.sqrt(np.var([results.forces for results in each], axis=0).sum(1))
        if self.is_estimating and self.has_grades:
            mean.grades = np.array([network.estimates(snapshot)[1] for network in self.networks]).mean(0)
        return mean

    def _runners_for(self, member: Potential, reported: set[str]) -> list[TermRunner]:
        policies = [CompilePolicy(self.mode, term.name, reported) for term in member.terms]
        runners = [runner_for(*each, self._skin) for each in zip(member.terms, policies, strict=True)]
        if (network := featured_term(member)) is not None:
            index = member.terms.index(network)
            runners[index] = NetworkRunner(network, policies[index], self._skin)
        return runners
