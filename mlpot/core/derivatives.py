"""The one derivative engine: forces and virial are `torch.func.grad` of a potential's energy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mlpot.core.batch import Batch, Components, vectors_of
from mlpot.core.results import Results
from mlpot.errors import InputError

VOIGT_ROWS, VOIGT_COLUMNS = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]
# (6, 3, 3), in Voigt's order. A shear is halved, so that the derivative along each is a strain gradient.
UNIT_STRAINS = np.zeros((6, 3, 3))
UNIT_STRAINS[range(6), VOIGT_ROWS, VOIGT_COLUMNS] += 0.5
UNIT_STRAINS[range(6), VOIGT_COLUMNS, VOIGT_ROWS] += 0.5


def _gradients(
    energy: Callable[[Batch], Tensor], batch: Batch, vectors: Components
) -> tuple[tuple[Tensor, ...], Tensor]:
    """By positions, cells and each component of the pair vectors, as if independent; and the energies."""

    def total(variables: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        positions, cells, *pairs = variables
        energies = energy(replace(batch, positions=positions, cells=cells, pair_vectors=tuple(pairs) or None))
        if not isinstance(energies, Tensor) or energies.shape != batch.numbers.shape:
            found = tuple(energies.shape) if isinstance(energies, Tensor) else type(energies).__name__
            raise InputError(f"forward must return one energy per atom, of shape (atoms,), not {found}")
        return energies.sum(), energies.double()

    return torch.func.grad(total, has_aux=True)((batch.positions, batch.cells, *vectors))


def _pair_virials(vectors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Iterator[Tensor]:
    """Six times (atoms, slots)."""
    for row, column in zip(VOIGT_ROWS, VOIGT_COLUMNS, strict=True):
        yield vectors[row] * gradients[column] + vectors[column] * gradients[row]


def differentiate_term(energy: Callable[[Batch], Tensor], batch: Batch) -> Results[Tensor]:
    """One term, on a batch narrowed to its cutoff. This is the function that gets compiled.

    The pair vectors are an independent variable beside positions and cells, and the chain rule back to
    the atoms is applied here, by a gather.
    """
    table = next(iter(batch.tables.values()), None)
    vectors = () if table is None else vectors_of(batch, table)
    (by_position, by_cell, *by_vector), energies = _gradients(energy, batch, vectors)
    forces = -by_position
    strain = batch.sum_per_structure(batch.positions[:, :, None] * by_position[:, None, :])
    strain = strain + (batch.cells[..., None] * by_cell[:, :, None]).sum(1)
    # Not by a list of indices, whose copy to a GPU would wait for it.
    entries = (strain + strain.mT).flatten(1).unbind(1)
    strain = torch.stack([entries[3 * i + j] for i, j in zip(VOIGT_ROWS, VOIGT_COLUMNS, strict=True)], 1) / 2
    if table is not None:
        forces = forces + torch.stack(
            [(g - g[table.indices, table.mirrors]).sum(1) for g in by_vector], dim=1
        )
        per_atom = [values.sum(1) / 2 for values in _pair_virials(vectors, by_vector)]
        strain = strain + torch.stack([batch.sum_per_structure(values) for values in per_atom], dim=1)
    return Results(energies, forces, strain)


def shared_pair_virials(term: Callable[[Batch], Tensor], batch: Batch) -> Tensor | None:
    """(atoms, 6) eV, with half of each pair's virial on either atom. `batch` is narrowed to the term.

    None for a term that reads positions or the cell themselves, which has no such split.
    """
    if not batch.tables:
        return None
    (table,) = batch.tables.values()
    vectors = vectors_of(batch, table)
    (by_position, by_cell, *by_vector), _ = _gradients(term, batch, vectors)
    if by_position.any() or by_cell.any():
        return None
    virials = torch.stack(list(_pair_virials(vectors, by_vector)), dim=-1)
    return (virials + virials[table.indices, table.mirrors]).sum(1) / 4
