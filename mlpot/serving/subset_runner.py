"""Running wrapped code on some of the atoms as it would run on those alone."""

import numpy as np

from mlpot.compiler.policy import CompilePolicy
from mlpot.core.potential import Potential
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot, state_of
from mlpot.core.verifier import Route
from mlpot.errors import InputError
from mlpot.serving.runner import TermRunner
from mlpot.terms.subset import Subset
from mlpot.wrapping.structure import WrappedStructure


class SubsetRunner(TermRunner):
    """For code that may be lifted and takes no neighbor table, which no graph of the subset could hold."""

    def __init__(self, term: Subset, policy: CompilePolicy, skin: float | None) -> None:
        super().__init__(term, policy, skin)
        self._subset, self._inner = term, TermRunner(term.potential, policy, skin)

    @property
    def compilations(self) -> int:
        return self._inner.compilations

    def builds(self) -> tuple[object, ...]:
        return self._inner.builds()

    def route(self) -> Route:
        return self._inner.route()

    def __call__(self, snapshot: Snapshot) -> Results[np.ndarray]:
        selection, count = self._subset.selection, len(snapshot.numbers)
        results = Results(np.zeros(count), np.zeros((count, 3)), np.zeros((1, 6)))
        if not len(members := selection.members(snapshot.structure)):
            return results
        atoms = (part := snapshot.structure.part(members)).to_atoms()
        inner = Snapshot(atoms, state_of(atoms, True, None), [], snapshot.wants_stress)
        # It knows that it is a part, whose total charge is not the whole's.
        inner.structure = part
        try:
            found = self._inner(inner).map(lambda values: self._subset.weight * values)
        except InputError as error:
            raise type(error)(f"among {selection}, numbered anew from 0: {error}") from error
        results.energies[members], results.forces[members], results.strain_gradients = found
        return results


def runner_for(term: Potential, policy: CompilePolicy, skin: float | None) -> TermRunner:
    if type(term) is Subset and policy.may_compile:
        inner = term.potential
        if isinstance(inner, WrappedStructure) and inner.may_be_lifted and inner.cutoff is None:
            return SubsetRunner(term, policy, skin)
    return TermRunner(term, policy, skin)
