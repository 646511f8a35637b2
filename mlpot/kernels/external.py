"""Running a local term through its own compiled kernels, over pairs that another program has listed."""

import time
from ctypes import c_double, c_int, c_long, c_void_p
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.core.local import AtomEnvironment
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.loop import Loop, address_of


@dataclass(frozen=True, eq=False)
class ExternalNeighbors:
    """Some atoms, each with all its neighbors within a cutoff, in contiguous arrays of int32 and float64."""

    counts: np.ndarray  # (atoms,) of neighbors. The first atom's pairs come first, and so on
    numbers: np.ndarray  # (atoms,)
    neighbor_numbers: np.ndarray  # (pairs,)
    vectors: np.ndarray  # (pairs, 3) Å, from the atom to its neighbor

    def __post_init__(self) -> None:
        # C++ reads them where they are.
        whole = self.counts, self.numbers, self.neighbor_numbers
        assert all(array.dtype == np.intc for array in whole) and self.vectors.dtype == np.float64
        assert all(array.flags.c_contiguous for array in (*whole, self.vectors))

    @cached_property
    def starts(self) -> np.ndarray:
        """(atoms + 1,): where each atom's pairs begin."""
        return np.append(0, np.cumsum(self.counts))

    def part(self, first: int, end: int) -> "ExternalNeighbors":
        atoms, own = slice(first, end), slice(self.starts[first], self.starts[end])
        return ExternalNeighbors(
            self.counts[atoms], self.numbers[atoms], self.neighbor_numbers[own], self.vectors[own]
        )

    def surroundings(self, atom: int, cutoff: float) -> AtomEnvironment:
        own = slice(*self.starts[atom : atom + 2])
        inside = np.square(self.vectors[own]).sum(axis=1) < cutoff**2
        vectors, numbers = self.vectors[own][inside], self.neighbor_numbers[own][inside].astype(np.int64)
        return AtomEnvironment(vectors, int(self.numbers[atom]), numbers, 0.0, np.zeros(len(vectors)))


class ExternalLoop(Loop):
    """For a term that reads no charges. Gives None for pairs that the kernels cannot do."""

    _files = ("external.cpp",)
    _signatures = {
        "create": (c_void_p, c_double, c_int),
        "step": (c_int, c_void_p, c_long, c_int, *[c_void_p] * 6),
    }

    def __init__(self, kernels: KernelSet) -> None:
        super().__init__(kernels, kernels.term.cutoff, kernels.is_pair)
        # The sample and the version of the term for which the kernels are ready.
        self._ready_for: tuple[Structure | None, int] = None, 0

    def __call__(
        self, pairs: ExternalNeighbors, sample: Structure, threads: int, gradients: np.ndarray
    ) -> np.ndarray | None:
        """(atoms,) eV, less the term's `offsets_beside_kernel`.

        Args:
            pairs: Within the term's cutoff at least.
            sample: Any structure with all their elements, on which the term is verified.
            threads: The most that it may use.
            gradients: (pairs, 3), filled with the energy's gradient by each vector, in eV/Å.
        """
        start, self._given = time.perf_counter(), pairs
        self._verifiers.refresh()
        if sample is not self._ready_for[0] or self._verifiers.version() != self._ready_for[1]:
            self._ready_for = None, 0
            self.kernels.prepare(sample)
            self._send_kernels()
            self._ready_for = sample, self._verifiers.version()
        energies = np.empty(len(pairs.counts))
        while status := self._step(pairs, threads, energies, gradients):
            if not self._recover(status):
                return None
            start = time.perf_counter()
        self._recheck.seconds_left -= time.perf_counter() - start
        return None if self._recheck.seconds_left < 0 and not self._agrees(energies) else energies

    def _step(self, pairs: ExternalNeighbors, threads: int, *results: np.ndarray) -> int:
        atoms, numbers = len(pairs.counts), pairs.numbers if self.kernels.needs_numbers else None
        threads = max(1, min(threads, atoms // self._atoms_per_thread))
        arrays = pairs.counts, numbers, pairs.neighbor_numbers, pairs.vectors, *results
        return self._library.step(self._handle, atoms, threads, *map(address_of, arrays))

    def _surroundings(self, atom: int) -> AtomEnvironment:
        return self._given.surroundings(atom, self._term.cutoff)
