"""Calculators and many-body functions in the form that LAMMPS can run."""

from collections.abc import Sequence

from ase.data import covalent_radii

from mlpot.adapters.lammps.suitability import admit
from mlpot.core.potential import Potential, Sum
from mlpot.errors import InputError
from mlpot.kernels.samples import made_up_cluster
from mlpot.wrapping.lifting import WrappedPairSum


def with_lifted_terms(potential: Potential, elements: Sequence[int]) -> Potential:
    """Itself, if no term needs lifting. Otherwise it knows only these elements."""
    terms = [_lifted(term, elements) for term in potential.terms]
    return potential if terms == list(potential.terms) else Sum(terms)


def _lifted(term: Potential, elements: Sequence[int]) -> Potential:
    if not term.verifier.may_be_lifted or (isinstance(term, WrappedPairSum) and term.may_read_charges):
        return term
    if isinstance(term, WrappedPairSum) and not term.is_only_lifted:
        # That shows whether it is more than a sum over pairs.
        admit(term, elements)
        if not term.is_only_lifted:
            return term
    lifted = term.verifier.lifted(made_up_cluster(elements, 2 * covalent_radii[list(elements)].mean()))
    if lifted is None:
        raise InputError(
            f"{term.name} cannot run in LAMMPS, since it is no sum over sites: {term.verifier.why_not_lifted}"
        )
    return lifted
