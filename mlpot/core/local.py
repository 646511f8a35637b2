"""Potentials that are a sum over pairs or over sites. On a CPU, these run on kernels of their own."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, combinations_with_replacement
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.modes import IndexingByTensors
from mlpot.compiler.values import is_symbolic, values_of
from mlpot.core.batch import Batch
from mlpot.core.potential import Potential
from mlpot.core.verifier import inner_potentials
from mlpot.errors import InputError

_DISTANCES_TO_CHECK = 12


class AtomEnvironment(NamedTuple):
    """One atom and its neighbors within a cutoff."""

    vectors: np.ndarray  # (neighbors, 3) Å
    number: int
    numbers: np.ndarray  # (neighbors,)
    charge: float
    charges: np.ndarray  # (neighbors,) e


class LocalPotential(Potential):
    """What all potentials with kernels share."""

    cutoff: float
    # What its one method depends on besides the geometry. Kernels fetch no more than that.
    reads_numbers, reads_charges = True, False
    # True where that method has no masks or branches, so that a few samples show whether a kernel is right.
    is_smooth = has_stages = False
    # True where a neighbor far beyond the cutoff changes nothing, so that one kernel serves several counts.
    takes_padding = False

    def __init__(self, cutoff: float, elements: Iterable[int | str] | None = None) -> None:
        if cutoff is None:
            raise InputError("a pair or site potential needs a cutoff, in Å")
        super().__init__(cutoff, elements)
        self._precision = self._precision.double()

    @property
    def dtype(self) -> torch.dtype:
        """float64, unless it has weights in float32 or is cast with `.float()`."""
        has_float32 = any(x.dtype == torch.float32 for x in chain(self.parameters(), self.buffers()))
        return torch.float32 if has_float32 else torch.float64

    @property
    def is_local(self) -> bool:
        """False once a subclass or a hook changes `forward`, of which a kernel would know nothing."""
        is_own = getattr(self.forward, "__module__", "").startswith("mlpot.")
        return is_own and not self._forward_hooks and not self._forward_pre_hooks

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        # Their methods are called directly, and check nothing.
        for part in inner_potentials(self):
            part.check_inputs(batch)

    def check_site(self, atom: AtomEnvironment, again: bool = False) -> None:
        """As `check_inputs`, for the first atom with some count of neighbors, or `again` for one in doubt."""

    def offsets_beside_kernel(self, numbers: np.ndarray) -> np.ndarray | None:
        """(atoms,) eV that `forward` adds in float64, being too large for the term's own arithmetic."""
        return None

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        """One atom's energy in eV, less `offsets_beside_kernel`, from the most trusted form of the code."""
        raise NotImplementedError

    def _require_same(self, found: np.ndarray, expected: np.ndarray, fault: str, precision: float) -> None:
        """`precision` is relative, and holds in float64."""
        tolerance = precision if self.dtype == torch.float64 else 1e-4
        floor = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        if not np.allclose(found, expected, tolerance, floor, equal_nan=True):
            raise InputError(f"{self.name} {fault}")


def has_kernels(term: Potential) -> TypeGuard[LocalPotential]:
    """Whether its pair energy, its site energy or its stages are all there is to it."""
    return isinstance(term, LocalPotential) and term.is_local


def is_local(term: Potential) -> TypeGuard[LocalPotential]:
    """The same, but not for a term that passes messages."""
    return has_kernels(term) and not term.has_stages


def passes_messages(term: Potential) -> bool:
    return has_kernels(term) and term.has_stages


class PairPotential(LocalPotential):
    r"""A sum over the pairs within a cutoff: $E = \sum_{i<j} u(r_{ij}, Z_i, Z_j)$.

    Subclass it, and write `pair_energy` in torch. That alone gives forces, stress, Hessians, training,
    saving, compiled kernels and LAMMPS. Each atom gets half the energy of its pairs.

    Args:
        cutoff: In Å. Pairs at this distance or beyond are left out, so bring the energy to zero there.
        elements: The symbols or atomic numbers that it is defined for, or None for all.

    Attributes:
        reads_charges: Set it to True, and `pair_energy` also gets `charges_i` and `charges_j`, in e.
    """

    _averages_orders = False

    def pair_energy(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor) -> Tensor:
        """Each pair's energy in eV, which must not change when its two atoms swap places.

        If it does in a class with parameters, as a fitted table can, the mean of both orders is used, with a
        warning. Training fits only that mean.

        Args:
            r: (pairs,) distances in Å, in the potential's `dtype`.
            numbers_i: (pairs,) atomic numbers of the first atoms.
            numbers_j: The same of the second.
        """
        raise NotImplementedError(f"{type(self).__name__} must define pair_energy(r, numbers_i, numbers_j)")

    def forward(self, batch: Batch) -> Tensor:
        self._check_if_eager(batch)
        return self._sum_over_pairs(self.energies_of_pairs, batch, self.dtype)

    def energies_of_pairs(self, r: Tensor, numbers_i: Tensor, numbers_j: Tensor, *charges: Tensor) -> Tensor:
        """`pair_energy`, for a caller that has the charges whether or not it reads them."""
        charges = charges if self.reads_charges else ()
        energies = self.pair_energy(r, numbers_i, numbers_j, *charges)
        if not isinstance(energies, Tensor) or energies.shape != r.shape:
            found = tuple(energies.shape) if isinstance(energies, Tensor) else type(energies).__name__
            raise InputError(
                f"pair_energy of {self.name} must return a tensor of the shape of r, which is "
                f"{tuple(r.shape)}, not {found}"
            )
        if self._averages_orders:
            return (energies + self.pair_energy(r, numbers_j, numbers_i, *charges[::-1])) / 2
        return energies

    def energies_of_squares(self, squares: Tensor, *columns: Tensor) -> Tensor:
        """`energies_of_pairs` by r², which is what a kernel has."""
        return self.energies_of_pairs(squares.sqrt(), *columns)

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        for structure in batch.structures:
            if self.reads_charges:
                structure.require_charges(self.name)
            present = structure.elements if self.reads_numbers else [0]
            for pair in combinations_with_replacement(present, 2):
                if pair not in self.verifier.verified:
                    self._check_pair(pair, structure.charges, structure.numbers)
                    self.verifier.verified.add(pair)

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        with torch.no_grad():
            return self._energy_of_atom(self.energies_of_pairs, atom, self.dtype)

    def _check_pair(self, pair: tuple[int, int], charges: np.ndarray | None, numbers: np.ndarray) -> None:
        """For two elements of a structure that has these (atoms,) charges and numbers."""
        distances = self.cutoff * np.linspace(0.35, 0.99, _DISTANCES_TO_CHECK)

        def energies(rows: slice, order: int) -> np.ndarray:
            r = self._precision.new_tensor(distances[rows].copy(), dtype=self.dtype)
            both = [torch.full(r.shape, number, device=r.device) for number in pair[::order]]
            with torch.no_grad():
                return values_of(self.energies_of_pairs(r, *both, *(q + 0 * r for q in (0.4, -0.7)[::order])))

        self._require_pair_energy(energies, False)
        try:
            self._require_pair_energy(energies, True)
        except InputError:
            if not list(self.parameters()):
                raise
            self._averages_orders = True
            self.verifier.version += 1
            self.verifier.warn(
                "changes when the two atoms swap places, so it gets the mean of both orders, at twice the "
                "cost. To keep a table A symmetric as it is fitted, index (A + A.T) / 2"
            )

    def _require_pair_energy(self, energies: Callable[[slice, int], np.ndarray], reads_atoms: bool) -> None:
        """`energies` are of some rows of a sample of pairs, whose atoms swap places at an order of -1."""
        expected, some = energies(slice(None), 1), slice(None, None, -3)
        fault = "is not a pair energy: its result for one distance depends on the others"
        self._require_same(energies(some, 1), expected[some], fault, 1e-10)
        if reads_atoms:
            fault = "changes when the two atoms swap places, but a pair has no order"
            # torch computes `14.4 * numbers_i * numbers_j` in float32, whatever the potential's dtype.
            precision = 1e-10 if self.verifier.wraps_code else 1e-5
            self._require_same(energies(slice(None), -1), expected, fault, precision)

    def _sum_over_pairs(self, energy: Callable[..., Tensor], batch: Batch, dtype: torch.dtype) -> Tensor:
        """(atoms,) eV. Only a graph evaluates the padding, since it cannot leave it out."""
        neighbors = batch.neighborhood(self.cutoff, dtype)
        mask, indices, is_graph = neighbors.mask, neighbors.indices, is_symbolic(neighbors.distances)
        columns = [neighbors.distances]
        for values in [batch.numbers, *([batch.charges.to(dtype)] if self.reads_charges else [])]:
            columns += [values[:, None].expand(indices.shape), values[indices]]
        if is_graph:
            energies = energy(*(column.flatten() for column in columns))
            return torch.where(mask, energies.reshape(mask.shape), 0).sum(1).double() / 2
        pairs = mask.nonzero(as_tuple=True)
        energies = energy(*(column[pairs] for column in columns)) if len(pairs[0]) else columns[0][pairs]
        return batch.positions.new_zeros(len(mask)).index_add(0, pairs[0], energies.double()) / 2

    @staticmethod
    def _energy_of_atom(energy: Callable[..., Tensor], atom: AtomEnvironment, dtype: torch.dtype) -> float:
        r = torch.tensor(np.linalg.norm(atom.vectors, axis=1), dtype=dtype)
        numbers = torch.full(r.shape, atom.number), torch.tensor(atom.numbers)
        return (
            energy(r, *numbers, torch.full_like(r, atom.charge), r.new_tensor(atom.charges)).sum().item() / 2
        )


class SitePotential(LocalPotential):
    r"""A sum over atoms, each with its neighbors within a cutoff: $E = \sum_i e(Z_i, \vec{r}_{ij}, Z_j)$.

    Subclass it, and write `site_energy` in torch. That alone gives forces, stress, Hessians, training,
    saving, compiled kernels and LAMMPS. Kernels need code that does not branch on a tensor's values, or
    index with a mask: use `torch.where`. Other code runs eagerly, one atom at a time.

    Args:
        cutoff: In Å. Neighbors at this distance or beyond are left out, so let their effect fade by then.
        elements: The symbols or atomic numbers that it is defined for, or None for all.
    """

    why_eager: str | None = "its atoms are grouped by their count of neighbors, which no graph can do"

    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        """One atom's energy in eV, as a tensor of one number.

        Args:
            vectors: (neighbors, 3) Å, from the atom to each neighbor, in the potential's `dtype`. There may
                be none, and they come in no set order.
            number: () the atom's atomic number.
            neighbor_numbers: (neighbors,) those of its neighbors.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define site_energy(vectors, number, neighbor_numbers)"
        )

    def forward(self, batch: Batch) -> Tensor:
        self._check_if_eager(batch)
        return self._sum_over_sites(self._energies_of_sites, batch, self.dtype)

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        # Inside the derivative engine it has been checked already, and without a table there are no counts.
        if batch.pair_vectors is not None or not batch.tables or self.is_smooth:
            return
        with torch.no_grad():
            for _, *columns in self._groups(batch, torch.float64):
                vectors, numbers, others = map(values_of, columns)
                for row in np.unique(numbers, return_index=True)[1]:
                    no_charges = np.zeros(vectors.shape[1])
                    self.check_site(
                        AtomEnvironment(vectors[row], int(numbers[row]), others[row], 0.0, no_charges)
                    )

    def check_site(self, atom: AtomEnvironment, again: bool = False) -> None:
        count = len(atom.vectors)
        key = (count, atom.number, *np.unique(atom.numbers)) if self.reads_numbers else count
        if not self.is_smooth and (again or key not in self.verifier.verified):
            self._check_new_site(atom, again)
            self.verifier.verified.add(key)

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        vectors = self._precision.new_tensor(atom.vectors, dtype=self.dtype)
        number, others = (torch.tensor(x, device=vectors.device).long() for x in (atom.number, atom.numbers))
        with torch.no_grad():
            return self.energy_of_site(vectors, number, others).item()

    def _check_new_site(self, atom: AtomEnvironment, again: bool) -> None:
        for part in inner_potentials(self):
            if isinstance(part, SitePotential):
                part.check_site(atom, again)
        # Shaken, since in a perfect lattice the neighbors are alike.
        factors = np.random.default_rng(0).uniform(0.9, 1, (len(atom.vectors), 1))
        self._require_no_order(atom._replace(vectors=atom.vectors * factors))

    def _require_no_order(self, atom: AtomEnvironment) -> None:
        order = np.random.default_rng(0).permutation(len(atom.vectors))[::-1]
        reordered = atom._replace(vectors=atom.vectors[order], numbers=atom.numbers[order])
        found, expected = (np.array(self.energy_without_kernel(each)) for each in (reordered, atom))
        self._require_same(found, expected, "depends on the order of the neighbors, and they have none", 1e-9)

    def energy_of_site(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Tensor:
        """`site_energy`, in which a user's code may index a table by `number`."""
        if self.is_smooth or self.verifier.wraps_code:
            return self.site_energy(vectors, number, neighbor_numbers)
        with IndexingByTensors():
            energy = self.site_energy(vectors, number, neighbor_numbers)
        if isinstance(energy, int | float) and not len(vectors):
            # As from a loop over no neighbors.
            return vectors.new_tensor(energy)
        if not isinstance(energy, Tensor) or energy.numel() != 1:
            found = (
                f"shape {tuple(energy.shape)}" if isinstance(energy, Tensor) else f"a {type(energy).__name__}"
            )
            raise InputError(f"site_energy of {self.name} must return a tensor of one number, not {found}")
        return energy.reshape(())

    def _energies_of_sites(self, *columns: Tensor) -> Tensor:
        """Of atoms with one count of neighbors: the arguments of `site_energy`, with a row for each."""
        try:
            return torch.vmap(self.energy_of_site)(*columns)
        except RuntimeError:
            # The code branches on values. Any other fault shows again.
            return torch.stack([self.energy_of_site(*row) for row in zip(*columns, strict=True)])

    def _groups(self, batch: Batch, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """By count of neighbors, so that no code sees padding: the atoms, and `site_energy`'s arguments."""
        neighbors = batch.neighborhood(self.cutoff, dtype)
        mask, vectors = values_of(neighbors.mask), neighbors.vectors
        counts = mask.sum(axis=1)
        for count in np.unique(counts):
            (atoms,) = np.nonzero(counts == count)
            slots = mask[atoms].nonzero()[1].reshape(len(atoms), count)
            rows, columns = (torch.tensor(index, device=vectors.device) for index in (atoms, slots))
            pairs = rows[:, None], columns
            yield rows, vectors[pairs], batch.numbers[rows], batch.numbers[neighbors.indices[pairs]]

    def _sum_over_sites(self, energy: Callable[..., Tensor], batch: Batch, dtype: torch.dtype) -> Tensor:
        energies = batch.positions.new_zeros(len(batch.numbers))
        for atoms, *columns in self._groups(batch, dtype):
            energies = energies.index_add(0, atoms, energy(*columns).double())
        return energies
