"""A network's zeros of energy: that of each element as it is bound in the data, and that of its free atom."""

import logging
import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor

from mlpot.core.potential import Potential, device_of
from mlpot.data.labelled import Frames
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.networks.periodic_table import cohesive_energies
from mlpot.serving.samples import LazySamples, Sample, Values
from mlpot.terms.coulomb import Coulomb
from mlpot.terms.dispersion import Dispersion
from mlpot.terms.offsets import Offsets
from mlpot.terms.subset import innermost
from mlpot.training.network_data import (
    batches_of,
    element_counts,
    holder_of,
    last_network,
    members,
    residuals,
)

_logger = logging.getLogger("mlpot.training")

# The usual coordination is this quantile of an element's, so that frames of gas do not set it. It is at least
# that of a small molecule, or the whole cohesive energy would be released near the cutoff.
_USUAL_QUANTILE, _LEAST_COORDINATION = 0.75, 1.5
# An atom that lacks this share of its cohesive energy tells what the free atom's is.
_NEARLY_FREE = 0.75
# The table's cohesive energy counts like so many frames of free atoms.
_PRIOR_FRAMES = 0.01
# In eV. No atom is bound by less or more than these.
_PLAUSIBLE = -1.0, 15.0


def atom_energies_by_number(given: Mapping[str, float] | None) -> dict[int, float]:
    """From eV by symbol or atomic number."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"atom_energies must map elements to eV, as in {{Si: -0.81}}, not {given!r}")
    found: dict[int, float] = {}
    for key, energy in (given or {}).items():
        number = int(key) if str(key).isdigit() else atomic_numbers.get(key, -1)
        if not 0 <= number < len(chemical_symbols):
            raise InputError(f"atom_energies: {key!r} is no element")
        if not (isinstance(energy, Real) and math.isfinite(energy)):
            raise InputError(f"atom_energies: that of {key} must be a number of eV, not {energy!r}")
        found[number] = float(energy)
    return found


def with_free_atoms(
    total: Potential, samples: Sequence[Sample], energies: Mapping[int, float]
) -> list[Sample]:
    """With a frame for each of `energies` that `total` knows, in place of any that has such an atom alone."""
    atoms = [Atoms([number], charges=[0.0]) for number in energies if number in (total.elements or energies)]
    for each in atoms:
        each.calc = SinglePointCalculator(each, energy=energies[each.numbers[0]])
    cutoff = (last_network(total) or total).cutoff or 0
    kept = [x for x in samples if not (is_alone(x, cutoff) and x.batch.numbers.item() in energies)]
    return [*kept, *(LazySamples(Frames.numbered(atoms, "atom_energies"), total) if atoms else ())]


def is_alone(sample: Sample, cutoff: float) -> bool:
    return len(sample.batch.numbers) == 1 and not sample.batch.neighborhood(cutoff).mask.any()


def _has_baseline(network: Network, total: Potential, sample: Sample) -> bool:
    """Whether another term may bind the network's atoms."""
    own = members(holder_of(network, total), sample)
    others = (innermost(term) for term in total.terms if np.isin(members(term, sample), own).any())
    return any(not (term is network or isinstance(term, Coulomb | Dispersion | Offsets)) for term in others)


def _freedoms(
    network: Network, holder: Potential, samples: Sequence[Sample]
) -> tuple[Tensor, Tensor, Tensor]:
    """Of each atom that the network sees, on the CPU: its species, its coordination and its `freedom`."""
    columns = []
    for batch in batches_of(holder, samples):
        sites = network.sites(batch.to(device_of(network)))
        pairs = network.pairs(sites)
        columns.append((sites.species, pairs.weights.sum(1).double(), network.freedom(sites, pairs).double()))
    species, coordinations, freedoms = (torch.cat(column).cpu() for column in zip(*columns, strict=True))
    return species, coordinations, freedoms


def start_cohesion(network: Network, total: Potential, samples: Sequence[Sample], new: Sequence[int]) -> None:
    """Give the atomic numbers `new` their usual coordination, and the table's cohesive energy."""
    if not network.has_cohesion:
        return
    network.isolated_shifts += network.learns_free_atom * network.free_atom_changes
    network.free_atom_changes.zero_()
    if not new:
        return
    species, coordinations, _ = _freedoms(network, holder_of(network, total), samples)
    has_baseline = _has_baseline(network, total, samples[0])
    for index, number in enumerate(network.elements or ()):
        if number in new:
            own = coordinations[(species == index) & (coordinations > 0)].numpy()
            usual = np.quantile(own, _USUAL_QUANTILE) if len(own) else 0
            network.coordinations[index] = max(usual, _LEAST_COORDINATION)
            network.isolated_shifts[index] = 0 if has_baseline else cohesive_energies([number])[0]


def refit_offsets(
    network: Network, total: Potential, samples: Sequence[Sample], new: Sequence[int] | None = None
) -> Values:
    """Weighted least squares on the energy per atom, but exact for isolated atoms.

    Returns the earlier residuals. Before training, `new` has the atomic numbers that the network has yet to
    learn. It is then also decided which free atoms' energies are trained.
    """
    holder, errors, count = holder_of(network, total), residuals(total, samples), len(network.offsets)
    counts, missing = element_counts(holder, samples), errors.energy
    sizes = torch.tensor([len(sample.batch.numbers) for sample in samples])[:, None]
    alone = torch.tensor([is_alone(sample, network.radius) for sample in samples]) & counts.any(1)
    weights = torch.tensor([sample.weights[0, 0].item() for sample in samples], dtype=torch.float64)
    counting = missing.isfinite() & (weights > 0)
    singles, bonded = counting & alone, counting & ~alone
    is_known = counts[singles].any(0)
    isolated = counts[singles].T @ missing[singles] / counts[singles].sum(0).clamp(min=1)

    species, _, freedoms = _freedoms(network, holder, samples)
    frames = torch.repeat_interleave(torch.tensor([len(members(holder, sample)) for sample in samples]))
    free = (torch.zeros_like(counts).index_put_((frames, species), freedoms, True) / sizes)[bonded]
    # One composition cannot tell the elements' zeros apart, so they start from the isolated atoms'. Moving a
    # known one's then changes its cohesion. By each frame's own freedom, noise would seem to tell them apart.
    fractions = (counts / sizes)[bonded]
    missing, is_bound = missing[bonded] - fractions @ isolated, fractions.any(0)
    fractions = fractions * (1 - is_known * free.sum(0) / fractions.sum(0).clamp(min=1e-12))
    is_new = torch.tensor([number in (new or ()) for number in network.elements or ()])
    shifts = torch.zeros(count, dtype=torch.float64)
    if new is not None and network.has_cohesion:
        is_learned = (
            species[(freedoms > _NEARLY_FREE) & bonded[frames]].bincount(minlength=count).bool() & ~is_known
        )
        network.learns_free_atom.copy_(is_learned)
        shifts = _ridge_fit(free * (is_learned & is_new), missing, fractions)
        missing = missing - free @ shifts
    # The rest goes to the least known elements.
    change, weights = torch.zeros_like(shifts), weights[bonded] / weights.max().clamp(min=1e-30)
    fractions, missing = fractions * weights[:, None], missing * weights
    for chosen in (is_new & ~is_known, ~is_known, torch.ones(count)):
        change += torch.linalg.pinv(fractions * chosen, atol=1e-6, rtol=1e-8) @ (missing - fractions @ change)
    # What was learned of an element that is in no bond here stays where it is.
    change -= isolated * ~(is_bound | is_new)
    network.offsets += (isolated + change).to(network.offsets.device)
    network.isolated_shifts += (shifts - change * is_known).to(network.offsets.device)
    if new is not None and network.has_cohesion:
        _report(network, _has_baseline(network, total, samples[0]), is_known, is_new)
    return errors


def _ridge_fit(columns: Tensor, values: Tensor, others: Tensor) -> Tensor:
    """The coefficients of `columns`, where those of `others` are free."""
    inverse = torch.linalg.pinv(others, atol=1e-6, rtol=1e-8)
    columns = columns - others @ (inverse @ columns)
    prior = _PRIOR_FRAMES * torch.eye(columns.shape[1], dtype=columns.dtype)
    return torch.linalg.solve(columns.T @ columns + prior, columns.T @ values)


def _report(network: Network, has_baseline: bool, is_known: Tensor, is_new: Tensor) -> None:
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_rank()
    ):
        return
    shifts = network.isolated_shifts.cpu()

    def listed(chosen: Tensor) -> str:
        pairs = zip(network.elements or (), shifts.tolist(), chosen.tolist(), strict=True)
        words = [f"{chemical_symbols[number]} {shift:.3g} eV" for number, shift, is_in in pairs if is_in]
        return ", ".join(words[:6]) + f" and {len(words) - 6} more" * (len(words) > 6)

    # Beside a baseline, the network has only what that lacks, or has too much.
    least, most = -_PLAUSIBLE[1] if has_baseline else _PLAUSIBLE[0], _PLAUSIBLE[1]
    if (odd := is_known & ((shifts < least) | (shifts > most))).any():
        _logger.warning(
            "The free atoms' energies give cohesive energies that no element has: %s. Do they have the same "
            "units and zero of energy as the other frames?",
            listed(odd),
        )
    if (guessed := is_new & ~is_known & (network.learns_free_atom.cpu() == 0)).any():
        source = "the other terms" if has_baseline else f"experiment ({listed(guessed)})"
        _logger.info(
            "The data have no free atoms, so cohesive energies are taken from %s. If atoms may evaporate or "
            "bonds break, give atom_energies, or add a frame of one atom for each element",
            source,
        )
