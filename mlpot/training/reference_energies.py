"""The data's zeros of energy, where no network covers all atoms and takes them into its own offsets."""

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mlpot.core.potential import Potential, Sum, device_of
from mlpot.serving.samples import Sample, frozen_terms
from mlpot.terms.coulomb import Coulomb
from mlpot.terms.offsets import Offsets
from mlpot.terms.subset import innermost
from mlpot.training.constants import is_formula
from mlpot.training.data import StructureDataModule
from mlpot.training.free_atoms import refit_offsets, with_free_atoms
from mlpot.training.network_data import element_counts, holder_of, last_network, residuals

_logger = logging.getLogger("mlpot.training")

# In eV/atom. A torch model can learn a cohesive energy by itself, and then stays the one term that it was.
_LEARNABLE = 10.0
# The same for atoms outside a network's region, of which it can learn nothing, and for learned charges.
_NEGLIGIBLE = 0.02


def sum_of(terms: Sequence[Potential]) -> Potential:
    return Sum(terms) if len(terms) > 1 else terms[0]


def offsets_in(potential: Potential) -> Offsets | None:
    return next((term for term in potential.terms if isinstance(term, Offsets)), None)


@torch.no_grad()
def with_offsets_for(potential: Potential, elements: Sequence[int]) -> Potential:
    """With a term of offsets that knows `elements`, in the place of the one that it has, or else last."""
    old = offsets_in(potential)
    known = list(old.elements or ()) if old else []
    if old is not None and set(elements) <= set(known):
        return potential
    new = Offsets([*known, *elements]).to(device_of(potential))
    if old is None:
        return potential + new
    new.offsets[new.species_of[known]] = old.offsets
    return sum_of([new if term is old else term for term in potential.terms])


def with_needed_offsets(
    potential: Potential,
    data: StructureDataModule,
    atom_energies: Mapping[int, float],
    agreed: Callable[[bool], bool],
) -> Potential:
    """With fitted offsets, if it has or needs such a term. `agreed` turns a rank's verdict into that of all.

    Wrapped code and formulas alone get none unasked: their few constants are fitted for what they mean.
    """
    network = last_network(potential)
    if offsets_in(potential) is None:
        learners = [innermost(term) for term in potential.terms if term not in frozen_terms(potential)]
        are_formulas = all(term.verifier.wraps_code or is_formula(term) for term in learners)
        if network in potential.terms or (network is None and are_formulas):
            return potential
        samples = data.representative_samples(potential)
        _, size, scatter = _lacking(potential, samples, Offsets(data.elements()))
        # With few frames, constants would also fit some of what is only yet to be learned.
        can_learn = network is None and not all(isinstance(term, Coulomb) for term in learners)
        if not agreed(size > (_LEARNABLE if can_learn else max(_NEGLIGIBLE, 2 * scatter))):
            return potential
        _logger.warning(
            "The data's zeros of energy lie %.3g eV/atom from the model's, so it gets a last term with a "
            "constant for each element",
            size,
        )
        potential = with_offsets_for(potential, data.elements())
    refit_zeros(potential, data, atom_energies)
    if network is not None and (offsets := offsets_in(potential)) is not None:
        # Their steps would only be noise on the network's energy.
        offsets.requires_grad_(False)
    return potential


@torch.no_grad()
def refit_zeros(potential: Potential, data: StructureDataModule, atom_energies: Mapping[int, float]) -> None:
    """Take out the mean energy error of each element, in whichever terms have a place for it."""
    term, network = offsets_in(potential), last_network(potential)
    samples = data.representative_samples(potential) if term or network else []
    if term is not None:
        term.offsets.add_(_lacking(potential, samples, term)[0].to(term.offsets.device))
    if network is not None:
        refit_offsets(network, potential, with_free_atoms(potential, samples, atom_energies))


def _lacking(potential: Potential, samples: Sequence[Sample], term: Offsets) -> tuple[Tensor, float, float]:
    """What no network's offsets can take: eV per element; the RMS of that and of the rest, in eV/atom."""
    missing = residuals(potential, samples).energy
    sizes = torch.tensor([len(sample.batch.numbers) for sample in samples])[:, None]
    known = missing.isfinite()
    missing, fractions = missing[known], (element_counts(term, samples) / sizes)[known]
    if (network := last_network(potential)) is not None:
        own = (element_counts(holder_of(network, potential), samples) / sizes)[known]
        inverse = torch.linalg.pinv(own, rtol=1e-8)
        fractions, missing = (each - own @ (inverse @ each) for each in (fractions, missing))
    change = torch.linalg.pinv(fractions, atol=1e-9, rtol=1e-8) @ missing
    parts = fractions @ change, missing - fractions @ change
    size, scatter = (part.square().mean().sqrt().nan_to_num().item() for part in parts)
    return change, size, scatter
