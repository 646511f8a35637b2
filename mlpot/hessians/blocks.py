"""A local term's Hessian as one small block for each site or pair, by the vectors to its neighbors.

Moving one neighbor of every site at once gives a column of every block, so the cost is that of a few
hundred force calls at any size.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import torch

from mlpot.compiler.lanes.kernel import Kernel
from mlpot.core.batch import Batch
from mlpot.core.local import AtomEnvironment, LocalPotential, PairPotential
from mlpot.errors import NotOneGraphError
from mlpot.hessians.smoothness import is_contradicted
from mlpot.kernels.kernel_set import KernelSet, gradient_of

_ENTRIES_AT_ONCE = 200_000


class Group(NamedTuple):
    """Sites with one count of neighbors. A pair is a site with one."""

    centers: np.ndarray  # (sites,)
    neighbors: np.ndarray  # (sites, count)
    vectors: np.ndarray  # (sites, count, 3) Å

    def part(self, rows: slice | np.ndarray) -> "Group":
        return Group(*(values[rows] for values in self))


# From (sites, count, 3) directions: each energy's directional derivative, and its Hessian times its own.
Multiply = Callable[[Group, np.ndarray], list[np.ndarray]]


class LocalCurvature:
    """Raises `NotOneGraphError` for a term or a geometry that needs the general route.

    `kernels` are of the second order, and prepared for `batch`. A pair potential has none.
    """

    def __init__(self, term: LocalPotential, batch: Batch, kernels: KernelSet | None) -> None:
        self._term, self._numbers, self._charges = term, batch.numbers.numpy(), batch.charges.numpy()
        self._threads = torch.get_num_threads() if kernels else 1
        self._groups: list[tuple[Group, Multiply]] = []
        for group in _groups(batch, term):
            multiply: Multiply = self._multiply_pairs
            if kernels is not None:
                multiply = partial(self._multiply_sites, kernels.kernel_for(self._site(group)))
            self._groups.append((group, multiply))
            if not term.is_smooth:
                self._verify(group, multiply)
                for site in self._unlike_sites(group) if kernels else ():
                    self._require_own_derivative(group.part(slice(site, site + 1)), multiply)

    def products(self, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of (directions, atoms, 3)."""
        results = torch.zeros(directions.shape, dtype=torch.float64)
        for group, multiply in self._groups:
            centers, neighbors = torch.from_numpy(group.centers), torch.from_numpy(group.neighbors).flatten()
            for direction, result in zip(directions, results, strict=True):
                changes = direction[group.neighbors] - direction[group.centers, None]
                products = torch.from_numpy(_finite(multiply(group, changes)[1])).double()
                result.index_add_(0, neighbors, products.flatten(0, 1))
                result.index_add_(0, centers, products.sum(1), alpha=-1)
        return results.numpy()

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some sites' atoms, (sites, members), with their blocks, (sites, members, members, 3, 3)."""
        jobs = (
            partial(_blocks, group.part(slice(start, start + step)), multiply)
            for group, multiply in self._groups
            for step in [max(1, _ENTRIES_AT_ONCE // group.vectors[0].size ** 2)]
            for start in range(0, len(group.centers), step)
        )
        if self._threads == 1:
            yield from (job() for job in jobs)
            return
        with ThreadPoolExecutor(self._threads) as pool:
            # A few at a time, so that finished blocks do not pile up.
            while some := list(islice(jobs, 8 * self._threads)):
                yield from pool.map(lambda job: job(), some)

    def _multiply_pairs(self, group: Group, directions: np.ndarray) -> list[np.ndarray]:
        ends = group.centers, group.neighbors[:, 0]
        numbers = [torch.from_numpy(self._numbers[end]) for end in ends]
        floats = group.vectors, directions, *(self._charges[end] for end in ends)
        vectors, along, *charges = (torch.tensor(array, dtype=self._term.dtype) for array in floats)
        with torch.enable_grad():
            distances = vectors.requires_grad_()[:, 0].norm(dim=1)
            energy = cast(PairPotential, self._term).energies_of_pairs(distances, *numbers, *charges)
            derivatives = (gradient_of(energy, vectors, create_graph=True) * along).sum((1, 2))
            return [derivatives.detach().numpy(), gradient_of(derivatives, vectors).numpy()]

    def _multiply_sites(self, kernel: Kernel, group: Group, directions: np.ndarray) -> list[np.ndarray]:
        numbers = self._numbers[group.centers], self._numbers[group.neighbors]
        return kernel([group.vectors, *numbers, directions])

    def _site(self, group: Group) -> AtomEnvironment:
        """Its first."""
        center, others, numbers, charges = group.centers[0], group.neighbors[0], self._numbers, self._charges
        return AtomEnvironment(
            group.vectors[0], int(numbers[center]), numbers[others], charges[center], charges[others]
        )

    def _verify(self, group: Group, multiply: Multiply) -> None:
        along, across = np.random.default_rng(0).uniform(-1, 1, (2, *group.vectors.shape))

        def derivatives_at(step: float) -> np.ndarray:
            return multiply(group._replace(vectors=group.vectors + step * along), across)[0]

        products = multiply(group, along)[1]
        sizes = np.sqrt((products**2).sum((1, 2)))
        if is_contradicted((products * across).sum((1, 2)), sizes, derivatives_at, self._term.dtype):
            raise NotOneGraphError("its second derivative is not that of its forces")

    def _unlike_sites(self, group: Group) -> set[int]:
        """The one with the shortest bond, and one for each pair of elements."""
        pairs = 256 * self._numbers[group.centers, None] + self._numbers[group.neighbors]
        shortest = np.square(group.vectors).sum(2).argmin()
        return {int(k) // pairs.shape[1] for k in (shortest, *np.unique(pairs, return_index=True)[1])}

    def _require_own_derivative(self, group: Group, multiply: Multiply) -> None:
        """Of one site. Its kernel was compared on another, and has built in what the function read then."""
        atom, along = self._site(group), np.random.default_rng(0).uniform(-1, 1, group.vectors[0].shape)

        def energy_at(step: float) -> np.ndarray:
            return np.array(
                [self._term.energy_without_kernel(atom._replace(vectors=atom.vectors + step * along))]
            )

        # Off the geometry itself, where the derivative may be zero whatever the function.
        atom = atom._replace(vectors=0.99 * atom.vectors)
        derivative = multiply(group._replace(vectors=atom.vectors[None]), along[None])[0]
        if is_contradicted(derivative, np.abs(derivative), energy_at, self._term.dtype):
            self._term.verifier.compared(False)
            raise NotOneGraphError("its kernel does not agree with it")


def _groups(batch: Batch, term: LocalPotential) -> Iterator[Group]:
    found = batch.neighborhood(term.cutoff)
    mask, indices, vectors = found.mask.numpy(), found.indices.numpy(), found.vectors.numpy()
    if isinstance(term, PairPotential):
        mirrors = indices * mask.shape[1] + batch.table(term.cutoff).mirrors.numpy()
        once = mask & (np.arange(mask.size).reshape(mask.shape) < mirrors)
        if once.any():
            yield Group(once.nonzero()[0], indices[once][:, None], vectors[once][:, None])
        return
    counts = mask.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        chosen = mask & (counts == count)[:, None]
        centers = np.flatnonzero(counts == count)
        yield Group(centers, indices[chosen].reshape(-1, count), vectors[chosen].reshape(-1, count, 3))


def _blocks(group: Group, multiply: Multiply) -> tuple[np.ndarray, np.ndarray]:
    sites, count = group.neighbors.shape
    units = np.tile(np.eye(3 * count, dtype=np.float32), (sites, 1)).reshape(-1, count, 3)
    columns = _finite(multiply(group.part(np.repeat(np.arange(sites), 3 * count)), units)[1])
    columns = columns.reshape(sites, 3 * count, 3 * count)
    columns = (columns + columns.mT) / 2
    blocks = np.empty((sites, count + 1, count + 1, 3, 3))
    blocks[:, 1:, 1:] = columns.reshape(sites, count, 3, count, 3).transpose(0, 1, 3, 2, 4)
    # Moving the center shortens every vector by as much.
    blocks[:, 0, 1:] = -blocks[:, 1:, 1:].sum(1)
    blocks[:, :, 0] = -np.einsum("sijab->siab", blocks[:, :, 1:])
    return np.column_stack([group.centers, group.neighbors]), blocks


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotOneGraphError("its second derivative is not finite")
    return values
