"""Refusing terms that cannot be right where only each atom's neighbor vectors and elements are known."""

from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms

from mlpot.adapters.lammps.eager import eager_results
from mlpot.core.batch import bare_batch, search_batch, vectors_of
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential, is_local, passes_messages
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential
from mlpot.core.verifier import Verifiers, potentials_in
from mlpot.errors import InputError, WrapError
from mlpot.kernels.external import ExternalNeighbors
from mlpot.kernels.samples import made_up_cluster
from mlpot.terms.offsets import Offsets
from mlpot.terms.subset import Subset
from mlpot.wrapping.lifting import WrappedPairSum
from mlpot.wrapping.structure import WrappedStructure

_OTHER_ROUTE = "Run it with `mlpot md`, or through i-PI's sockets as docs/other-engines.md shows"
# In Å, for clusters as dense as molecules and as metals.
_SPACINGS = (1.2, 2.4)


def require_local(potential: Potential, before_lifting: bool = False) -> None:
    """All that can be told without knowing the elements."""
    for term in potential.terms:
        if before_lifting and term.verifier.may_be_lifted and not is_local(term):
            continue
        if not isinstance(term, Offsets) or len(potential.terms) == 1:
            _require_local_term(term)


def _require_local_term(term: Potential) -> None:
    if passes_messages(term):
        raise InputError(
            f"{term.name} passes messages over {term.reach:g} Å, which pair_style mliap cannot carry between "
            "processes. Use `mlpot export`, which takes it unless the sum has Coulomb or dispersion"
        )
    for part in potentials_in(term):
        if isinstance(part, Subset):
            raise _refusal(part, "it applies to a subset, and LAMMPS does not pass on which atom is which")
        may_read_charges = isinstance(part, WrappedPairSum) and part.may_read_charges
        if may_read_charges or (isinstance(part, LocalPotential) and part.reads_charges):
            raise _refusal(part, "it reads charges, which LAMMPS does not pass on")
        if isinstance(part, WrappedStructure):
            raise InputError(
                f"{part.name} cannot run in LAMMPS: it is a function of a whole structure, and no process "
                'there has all atoms. If it is a sum over pairs or sites, give it a cutoff, or cutoff="auto"'
            )
        if part.cutoff is not None and part.cutoff < part.reach < np.inf:
            raise _refusal(
                part,
                f"it passes messages over {part.reach:g} Å, beyond its cutoff of {part.cutoff:g} Å, "
                "and LAMMPS cannot carry those between processes",
            )
    if is_local(term):
        return
    if term.cutoff is None or term.reach == np.inf:
        raise _refusal(term, "it is not confined to a cutoff, and no process there has all the atoms")
    if type(term).__module__.partition(".")[0] == "mlpot" or not term.has_atom_energies:
        raise _refusal(term, "it needs more than each atom's own neighbors, as with message passing")


def require_elements(potential: Potential, elements: Sequence[int]) -> None:
    for term in potential.terms:
        if term.elements is not None and (unknown := set(elements) - set(term.elements)):
            found, known = (", ".join(Atoms(sorted(numbers)).symbols) for numbers in (unknown, term.elements))
            raise InputError(f"{term.name} does not know the element {found}: it has {known}")


def admit(term: Potential, elements: Sequence[int]) -> Structure:
    """Verify a local term with a cutoff for these elements. Gives the cluster that it was shown."""
    assert term.cutoff is not None
    sample, was_local = made_up_cluster(elements, 0.55 * term.cutoff), is_local(term)
    try:
        Verifiers(term).check(bare_batch(sample) if was_local else search_batch(sample, [term.cutoff]))
    except WrapError as error:
        if any(isinstance(part, WrappedPairSum) and part.has_own_box for part in potentials_in(term)):
            raise InputError(
                f"{term.name} cannot run in LAMMPS: it has a box built into it, or depends on direction. "
                "Let it take the box as an argument"
            ) from error
        raise
    if not was_local:
        exact = placed_copy(term, dtype=torch.float64)
        for spacing in (*_SPACINGS, 0.55 * term.cutoff):
            _require_same_from_pairs(exact, made_up_cluster(elements, spacing))
    return sample


def _refusal(term: Potential, reason: str) -> InputError:
    return InputError(f"{term.name} cannot run in LAMMPS: {reason}. {_OTHER_ROUTE}")


def _require_same_from_pairs(term: Potential, cluster: Structure) -> None:
    """For a user's torch model, which may pass messages without saying so in its `reach`."""
    assert term.cutoff is not None
    batch = search_batch(cluster, [term.cutoff])
    table = batch.table(term.cutoff)
    whole = table.filled.sum(1), batch.numbers, batch.numbers[table.indices[table.filled]]
    vectors = torch.stack(vectors_of(batch, table), dim=-1)[table.filled].numpy()
    counts, numbers, neighbor_numbers = (tensor.numpy().astype(np.intc) for tensor in whole)
    with torch.no_grad():
        expected = term(batch).numpy()
    try:
        pairs = ExternalNeighbors(counts, numbers, neighbor_numbers, vectors)
        found = eager_results(term, term, pairs, cluster)[0]
    except InputError as error:
        raise _refusal(term, str(error)) from error
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise _refusal(term, f"it fails without positions, charges and the cell ({reason})") from error
    if not np.allclose(found, expected, rtol=1e-12, atol=1e-10, equal_nan=True):
        raise _refusal(
            term,
            "an atom's energy in it depends on more than its own neighbors' vectors and elements, "
            "as with message passing",
        )
