"""Which terms an exported model can hold, and why it cannot hold others."""

from collections.abc import Sequence

from mlpot.adapters.lammps.lifted import with_lifted_terms
from mlpot.adapters.lammps.overlay import split_off_overlay
from mlpot.adapters.lammps.suitability import admit, require_elements, require_local
from mlpot.core.local import has_kernels, is_local, passes_messages
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.terms.offsets import Offsets


def require_exportable(potential: Potential, before_lifting: bool = False) -> None:
    """All that can be told without knowing the elements."""
    rest, overlay = split_off_overlay(potential)
    for term in overlay:
        route = "`mlpot lammps` runs this sum, and prints those lines"
        if any(map(passes_messages, rest.terms)):
            route = "With message passing, this sum runs only in `mlpot md`, or through i-PI"
        raise InputError(
            f"{term.name} cannot be exported: it reaches beyond any cutoff, and LAMMPS takes pair_style kim "
            f"neither within hybrid/overlay nor with a kspace_style, which would add it. {route}"
        )
    if all(isinstance(term, Offsets) for term in potential.terms):
        raise InputError("a constant for each element gives no forces, so there is nothing to export")
    for term in potential.terms:
        if isinstance(term, Offsets) or passes_messages(term):
            continue
        require_local(term, before_lifting)
        if not has_kernels(term) and not (before_lifting and term.verifier.may_be_lifted):
            raise InputError(
                f"{term.name} cannot be exported: it has no kernels, since its energy comes from a `forward` "
                "of its own. Write it as a PairPotential or SitePotential, or run it with `mlpot lammps`"
            )


def exportable_terms(potential: Potential, elements: Sequence[int]) -> tuple[Potential, ...]:
    """Lifted, and verified for these atomic numbers."""
    require_elements(potential, elements)
    lifted = with_lifted_terms(potential, elements)
    require_exportable(lifted)
    for term in filter(is_local, lifted.terms):
        admit(term, elements)
    return lifted.terms
