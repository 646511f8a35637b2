"""A term over given pairs in eager torch, for where it has no kernel."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.geometry import Structure
from mlpot.core.local import LocalPotential, SitePotential, is_local
from mlpot.core.neighbors import NeighborTable
from mlpot.core.potential import Potential
from mlpot.core.verifier import potentials_in
from mlpot.errors import InputError, TraceError
from mlpot.kernels.external import ExternalNeighbors
from mlpot.kernels.kernel_set import gradient_of
from mlpot.kernels.recheck import Recheck
from mlpot.wrapping.local import LocalFunction

# So that autograd's memory does not grow with the system.
_ATOMS_AT_ONCE = 2000


class EagerRunner:
    def __init__(self, term: Potential) -> None:
        self._term, parts = term, potentials_in(term)
        self._rechecks = {part: Recheck(part) for part in parts if isinstance(part, LocalPotential)}

    def __call__(self, pairs: ExternalNeighbors, sample: Structure, gradients: np.ndarray) -> np.ndarray:
        """As `ExternalLoop`, but the energies include any offsets, and nothing need be finite."""
        for part in self._rechecks:
            self._check(part, pairs, sample)
        start, energies = time.perf_counter(), np.empty(len(pairs.counts))
        for first in range(0, len(energies), _ATOMS_AT_ONCE):
            end = min(first + _ATOMS_AT_ONCE, len(energies))
            own = slice(pairs.starts[first], pairs.starts[end])
            energies[first:end], gradients[own] = self._results(pairs.part(first, end), sample)
        for recheck in self._rechecks.values():
            recheck.seconds_left -= time.perf_counter() - start
        return energies

    def _check(self, part: LocalPotential, pairs: ExternalNeighbors, sample: Structure) -> None:
        """What `check_inputs` and a verifier do with a whole structure, one site at a time."""
        surroundings, recheck = partial(pairs.surroundings, cutoff=part.cutoff), self._rechecks[part]
        if isinstance(part, SitePotential) and not part.is_smooth:
            counts = np.bincount(_inside(pairs, part.cutoff)[1], minlength=len(pairs.counts))
            for atom in np.unique(np.stack([counts, pairs.numbers]), axis=1, return_index=True)[1]:
                part.check_site(surroundings(atom))

        def energy_of(atom: int) -> float:
            return eager_results(part, part, pairs.part(atom, atom + 1), sample)[0][0]

        def own_energy_of(atom: int) -> float:
            return part.energy_without_kernel(surroundings(atom))

        is_due = part.verifier.wraps_code and not part.verifier.opaque_route and recheck.seconds_left < 0
        if is_due and (mismatch := recheck.mismatch(len(pairs.counts), energy_of, own_energy_of)):
            cast(LocalFunction, part).verifier.stop_tracing(TraceError(f"traced, it {mismatch}"))

    def _results(self, pairs: ExternalNeighbors, sample: Structure) -> tuple[np.ndarray, np.ndarray]:
        """Wrapped code picks its own route. Where only its trace is not finite, it runs as it is."""
        term = self._term
        energies, gradients = eager_results(term, term, pairs, sample)
        if isinstance(term, LocalFunction) and not np.isfinite(energies.sum() + gradients.sum()):
            worst = pairs.surroundings(int(np.isfinite(energies).argmin()), term.cutoff)
            if not term.verifier.opaque_route and np.isfinite(term.energy_without_kernel(worst)):
                return eager_results(term, term.opaque_energies, pairs, sample)
        return energies, gradients


def eager_results(
    term: Potential, energy: Callable[[Batch], Tensor], pairs: ExternalNeighbors, sample: Structure
) -> tuple[np.ndarray, np.ndarray]:
    """(atoms,) energies, and their sum's (pairs, 3) gradient. `energy` is the term, or a route of it."""
    assert term.cutoff is not None
    atoms, (kept, rows) = len(pairs.counts), _inside(pairs, term.cutoff)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    # A neighbor's row is read only for its element, so one extra row stands for all neighbors of an element.
    # It repeats the surroundings of a real atom, since the term may not be defined for a lone one.
    elements, firsts, kinds = np.unique(pairs.neighbor_numbers[kept], return_index=True, return_inverse=True)
    sources = np.concatenate([np.arange(atoms), rows[firsts]])
    shape = atoms, max(2, slots.max(initial=0) + 1)
    indices, filled, vectors = np.zeros(shape, np.int64), np.zeros(shape, bool), np.zeros((3, *shape))
    indices[rows, slots], filled[rows, slots] = atoms + kinds, True
    vectors[:, rows, slots] = pairs.vectors[kept].T
    gradients = np.zeros(pairs.vectors.shape)
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.from_numpy(vectors[:, sources]).requires_grad_()
        numbers = np.concatenate([pairs.numbers, elements]).astype(np.int64)
        energies = energy(_batch(term, sample, numbers, indices[sources], filled[sources], leaf))[:atoms]
        gradients[kept] = gradient_of(energies, leaf).numpy()[:, rows, slots].T
    return energies.detach().double().numpy(), gradients


def _inside(pairs: ExternalNeighbors, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs within the cutoff, and whose they are."""
    kept = np.flatnonzero(np.square(pairs.vectors).sum(axis=1) < cutoff**2)
    return kept, np.repeat(np.arange(len(pairs.counts)), pairs.counts)[kept]


def _batch(
    term: Potential,
    sample: Structure,
    numbers: np.ndarray,
    indices: np.ndarray,
    filled: np.ndarray,
    vectors: Tensor,
) -> Batch:
    assert term.cutoff is not None
    shapes = {"positions": (len(numbers), 3), "charges": (len(numbers),), "cells": (1, 3, 3)}
    unknown: dict[str, Any] = {name: vectors.new_zeros(shape) for name, shape in shapes.items()}
    if not is_local(term):
        unknown = {name: _Withheld(name, like) for name, like in unknown.items()}
    nothing = torch.zeros(indices.shape, dtype=torch.int64)
    table = NeighborTable(
        torch.from_numpy(indices), nothing, nothing.expand(3, -1, -1), torch.from_numpy(filled)
    )
    return Batch(
        numbers=torch.from_numpy(numbers),
        structure_index=nothing[:, 0],
        structures=(sample,),
        tables={term.cutoff: table},
        pair_vectors=vectors.unbind(),
        **unknown,
    )


class _Withheld:
    """In place of a tensor that LAMMPS does not pass on, so that no model reads it unnoticed."""

    def __init__(self, name: str, like: Tensor) -> None:
        self._name, self._like = name, like

    def __len__(self) -> int:
        return len(self._like)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("shape", "size", "dtype", "device") or attribute.startswith("new_"):
            return getattr(self._like, attribute)
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return self[attribute]

    def __getitem__(self, _: Any) -> Any:
        raise InputError(f"it reads the {self._name}, which LAMMPS does not pass on")
