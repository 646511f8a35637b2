"""Comparing a lifted potential with the code that it was made from."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from mlpot.core.batch import search_batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.geometry import Structure, compact_basis
from mlpot.errors import LiftError, WrapError
from mlpot.lifting.clusters import Clusters, edge_for, heights_of
from mlpot.lifting.code import Code
from mlpot.lifting.potentials import Lifted

# Dense clusters grow until a call takes this many seconds. With angles, the first two are dear enough.
_CROWDS, _LONGEST_CALL = (20, 40, 80, 160), 0.5
_FEWEST_CLUSTERS = 8
# Up to this size, code that deals with the cell itself is compared on the whole structure.
_LARGEST_WHOLE = 5000


def kind_of_cell(structure: Structure, reach: float) -> tuple[bytes, bool, bool]:
    """Its periodic axes, whether an atom can meet two images of another, and whether it is skewed."""
    cell, pbc = structure.cell, structure.pbc
    if not pbc.any():
        return pbc.tobytes(), False, bool((cell - np.diag(cell.diagonal())).any())
    whole = cell if pbc.all() else np.where(pbc[:, None], cell, compact_basis(cell, pbc)[0])
    return (
        pbc.tobytes(),
        bool(heights_of(whole)[pbc].min() < 2 * reach),
        bool((cell - np.diag(cell.diagonal())).any()),
    )


class Proof:
    """Equal energies at random positions make equal functions, and so equal derivatives.

    Args:
        potential: With all neighbors that the code feels, whatever cutoff the user has asked for.
        radius: Of the largest cluster, in Å.

    Attributes:
        same_shares: For each comparison in which the code gave each atom's energy, whether those agreed.
        force_gap: How far a calculator's own forces are from its energy's, relatively, on a piece.
    """

    def __init__(self, code: Code, potential: Lifted, clusters: Clusters, radius: float) -> None:
        self._code, self._potential, self._clusters = code, potential, clusters
        self._radius, self._edge = radius, edge_for(2 * radius)
        self.same_shares: set[bool] = set()
        self.force_gap = 0.0

    def on_clusters(self) -> None:
        """Those that either cannot do are passed over, since a run would leave them to the code."""
        self.on_piece()
        done = [self._compared(each, "a cluster") for each in self._clusters.varied(self._radius, self._edge)]
        for pair, distance in self._potential.ranges.items():
            numbers, width = [*pair, *self._clusters.elements], 0.8 * distance or self._clusters.spacing / 2
            self._compared(self._clusters.compact(numbers, width, self._edge), "a small cluster")
        # Code may count its neighbors, or keep only so many.
        for size in _CROWDS[: 2 if self._potential.formulas.bonded.depth > 1 else None]:
            start = time.perf_counter()
            self._compared(self._clusters.crowd(size, self._radius / 1.4, self._edge), "a dense cluster")
            if time.perf_counter() - start > _LONGEST_CALL:
                break
        if done.count(True) < _FEWEST_CLUSTERS:
            raise LiftError("it fails on nearly all small clusters, or takes a path that could not be traced")
        if done.count(False) > done.count(True):
            raise LiftError("on most clusters it takes a path that could not be traced")

    def on_piece(self) -> None:
        if self._compared(self.piece(), "a piece of the structure") is False:
            raise LiftError("on a piece of the structure it takes a path that could not be traced")

    def piece(self, size: int = 13) -> Structure:
        return self._clusters.piece(size, self._radius, self._edge)

    def on(self, piece: Structure) -> None:
        """Unless either fails there."""
        self._compared(piece, "a piece of the structure")

    def on_structure(self) -> None:
        """That shows whether the code goes by the atoms' indices, their count or their details."""
        structure = self._clusters.structure
        if self._code.owns_images:
            self._compare_forces(self.piece())
        if not self._code.owns_images and structure.pbc.all():
            self._in_own_box(structure.volume ** (1 / 3))
        if not self._code.owns_images or len(structure.numbers) > _LARGEST_WHOLE:
            return self.on_piece()
        # A perfect lattice may have a shell right at the cutoff.
        noise = np.random.default_rng(0).normal(0, 0.002, structure.positions.shape)
        self._require([replace(structure, positions=structure.positions + noise)], "the whole structure")

    def on_cells(self) -> None:
        """Of the structure's kind. Code with a minimum image is matched only in large ones."""
        _, is_small, is_skewed = kind_of_cell(self._clusters.structure, reach := self._potential.cutoff)
        smallest = self._clusters.spacing * max(1.3, np.cbrt(2 * len(self._clusters.elements)))
        for height in [min(smallest, 1.9 * reach), 1.5 * reach] if is_small else [2.02 * reach] * 2:
            gases = (self._clusters.in_cell(height, is_skewed, reach, gap) for gap in (0.8, 0.7, 0.6, 0.5))
            self._require(gases, f"a cell {height:.1f} Å high")

    def _compare_forces(self, piece: Structure) -> None:
        try:
            gradient = self._code.run(piece)[1]
        except WrapError:
            return
        if gradient is not None:
            energies = partial(self._potential.energies, parameters=self._code.parameters)
            with torch.inference_mode(False), torch.no_grad():
                forces = differentiate_term(
                    energies, search_batch(piece, [self._potential.cutoff])
                ).forces.numpy()
            self.force_gap = np.nan_to_num(np.abs(gradient + forces).max() / (np.abs(forces).max() + 1e-3))

    def _in_own_box(self, edge: float) -> None:
        """Code may take its cutoff or a correction from the box. It may count the images there, or not."""
        if 0.24 * edge > self._clusters.spacing and self._potential.cutoff < edge:
            piece = self._clusters.piece(9, min(0.24 * edge, self._radius), edge)
        else:
            piece = self._clusters.compact(self._clusters.elements[:1] * 2, 0.49 * edge, edge)
        piece = replace(piece, pbc=self._clusters.structure.pbc)
        try:
            self._compared(piece, "a cluster in the structure's box", has_images=False)
        except LiftError:
            self._compared(piece, "a cluster in the structure's box")

    def _require(self, structures: Iterable[Structure], place: str) -> None:
        """On the first that both can do."""
        if not any(self._compared(structure, place) for structure in structures):
            raise LiftError(f"on {place} it fails, or takes a path that could not be traced")

    def _compared(self, structure: Structure, place: str, has_images: bool = True) -> bool | None:
        """None where the code has no energy, and False where only the lifted potential has none."""
        try:
            expected = self._code.run(structure)[0]
        except WrapError:
            return None
        if not np.isfinite(expected).all():
            return None
        with torch.no_grad():
            batch = search_batch(replace(structure, pbc=structure.pbc & has_images), [self._potential.cutoff])
            found = self._potential.energies(batch, self._code.parameters).numpy()
        if not np.isfinite(found).all():
            return False
        tolerance = 1e-10 * (np.abs(found).sum() + 0.1 * len(found))
        if abs(found.sum() - expected.sum()) > tolerance:
            raise LiftError(
                f"on {place}, with {len(found)} atoms, it gives {expected.sum():.12g} eV, and the sum of "
                f"what its trace gives each atom is {found.sum():.12g} eV"
            )
        if expected.size > 1:
            self.same_shares.add(bool(np.abs(found - expected).max() <= tolerance))
        return True
