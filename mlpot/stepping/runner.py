"""Running a local term through its own compiled kernels."""

import time
import warnings
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.batch import bare_batch
from mlpot.compiler.lanes.kernel import LaneKernel, record
from mlpot.compiler.lanes.source import Source
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.geometry import Structure, compact_basis
from mlpot.potential import Potential, Surroundings
from mlpot.snapshot import Results, Snapshot
from mlpot.stepping.stepper import Status, Stepper

# The time between two comparisons with the term's own code, over the time that the last one took.
RECHECK_RATIO = 200.0
# With fewer, waking a second thread takes longer than its share of the work.
_ATOMS_PER_THREAD = {"pairs": 150, "sites": 40}
# Counts of neighbors that equal no other size in most code. What differs between them depends on the count.
_REFERENCE_COUNTS = (7, 11)
_PAIR_SAMPLES = 512
_FAILURES_TO_MENTION = 10


class LocalRunner:
    """Gives None for a structure that the kernels cannot do, which the caller must then do eagerly.

    Attributes:
        companions: Of the last call, (atoms,) float64, where a site's `_local_energy` returns a tuple of its
            energy and one more number. None for other terms, and after a call that gave None.
    """

    def __init__(self, term: Potential, skin: float | None, may_build: bool) -> None:
        assert term.cutoff is not None and term._local_form is not None
        self._term, self._cutoff, self._pairs = term, term.cutoff, term._local_form == "pairs"
        self._real = np.float64 if term.dtype == torch.float64 else np.float32
        self._atoms_per_thread = _ATOMS_PER_THREAD[term._local_form]
        if skin is None:
            # Sorting out a site's list is a small part of its cost, so it can afford a wider one.
            skin = min(1.0, (0.13 if self._pairs else 0.3) * term.cutoff)
        self.stepper = Stepper(term.cutoff, skin, self._pairs, self._real, may_build)
        self.may_build = may_build
        self.codes: set[str] = set()
        self.companions: np.ndarray | None = None
        self._described: Any = None
        self._built_for: Any = None
        self._guarded, self._until_recheck, self._rechecks = False, 0.0, 0
        self._failures = 0
        self._references: list[Source] | None = None

    def __call__(self, snapshot: Snapshot) -> Results | None:
        start, state, term = time.perf_counter(), snapshot.state, self._term
        self.companions = None
        if term._is_outdated() or (state.cell, state.numbers, state.others) != self._described:
            self._describe(snapshot)
        count = len(state.positions) // 24
        threads = min(torch.get_num_threads(), self._most_threads) if self._most_threads > 1 else 1
        if term._graph_version != self._built_for[0]:
            self._drop_kernels()
        status, row = self.stepper.step(state.positions, threads)
        while status:
            if not self._recover(status):
                self._failures += 1
                if self._failures == _FAILURES_TO_MENTION:
                    warnings.warn(
                        f"{term._label} often runs eagerly, where its kernel gives no finite result",
                        stacklevel=2,
                    )
                return None
            status, row = self.stepper.step(state.positions, threads)
            start = time.perf_counter()
        energies = row[-count:]
        self._until_recheck -= time.perf_counter() - start
        if self._until_recheck < 0 and not self._agrees(energies):
            return None
        if self.stepper.companions is not None:
            self.companions = self.stepper.companions.copy()
        return row.item(0), energies, row[7:-count].reshape(count, 3), row[1:7]

    def _describe(self, snapshot: Snapshot) -> None:
        structure, term = snapshot.structure, self._term
        self._described, self._most_threads = None, len(structure.numbers) // self._atoms_per_thread
        term._admit(batch := bare_batch(structure))
        self._charges = batch.charges.numpy()
        self.stepper.set_cell(compact_basis(structure.cell, structure.pbc)[0], structure.pbc)
        self._structure, self._elements = structure, structure.elements
        # One element's number is built into the kernels, which turns every table into a constant.
        self._only = (
            self._elements[0] if len(self._elements) == 1 or "numbers" not in term._local_facts else None
        )
        numbers = structure.numbers if self._only is None else None
        charges = structure.charges if "charges" in term._local_facts else None
        self._offsets = term._energy_offsets(structure.numbers)
        self.stepper.set_atoms(len(structure.numbers), numbers, charges, self._offsets)
        if self._built_for != self._purpose():
            self._drop_kernels()
        self._described = snapshot.state.cell, snapshot.state.numbers, snapshot.state.others

    def _purpose(self) -> tuple[Any, ...]:
        return self._term._graph_version, "numbers" in self._term._local_facts and self._only

    def _drop_kernels(self) -> None:
        self.stepper.drop_kernels()
        self._built_for, self._references, self._until_recheck = self._purpose(), None, 0.0

    def _recover(self, status: int) -> bool:
        """Whether another try may succeed."""
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("there is no room for the neighbor list")
        if status == Status.NEEDS_KERNELS:
            while (atom := self.stepper.atom_without_kernel()) >= 0:
                if self._pairs:
                    self._build_pair_kernel()
                else:
                    self._build_site_kernel(self._surroundings(atom))
            return True
        if status == Status.NOT_FINITE and not self._guarded:
            self._guarded = True
            self._drop_kernels()
            return True
        return False

    def _energy(self, first: Tensor, *others: Tensor) -> Tensor:
        """Kernels take floats alone, and pairs by the square of their distance."""
        numbers = [x.long() if self._only is None else torch.full(x.shape, self._only) for x in others[:2]]
        return self._term._local_energy(first.sqrt() if self._pairs else first, *numbers, *others[2:])

    def _tensors(self, *arrays: Any) -> list[Tensor]:
        return [torch.from_numpy(np.array(array, self._real)) for array in arrays]

    def _build_pair_kernel(self) -> None:
        # Eagerly first, over all distances, which also shows the paths that the code takes.
        random, structure = np.random.default_rng(0), self._structure
        kinds = list(combinations_with_replacement(self._elements if self._only is None else [self._only], 2))
        members = {number: np.flatnonzero(structure.numbers == number) for number in self._elements}
        atoms = np.concatenate(
            [[random.choice(members[n], _PAIR_SAMPLES) for n in kind] for kind in kinds], axis=1
        )
        squares = np.tile(self._cutoff * np.linspace(0.9993, 0.1, _PAIR_SAMPLES), len(kinds)) ** 2
        samples = self._tensors(squares, *structure.numbers[atoms], *self._charges[atoms])
        with torch.inference_mode(False), torch.enable_grad():
            leaf = samples[0].clone().requires_grad_()
            energies = self._energy(leaf, *samples[1:]) + 0 * leaf
            expected = [energies.detach().numpy(), torch.autograd.grad(energies.sum(), leaf)[0].numpy()]
        kernel = LaneKernel(record(self._energy, [x[:1] for x in samples], self._guarded), [], self.may_build)
        kernel.require_same([x.numpy()[:, None] for x in samples], [expected[0], expected[1][:, None]])
        self._install(0, kernel)

    def _build_site_kernel(self, atom: Surroundings) -> None:
        self._term._admit_site(atom)
        record_site = partial(record, self._energy, wants_guards=self._guarded)
        # Shaken, since the forces in a perfect crystal are zero, which a wrong kernel might get right.
        noise = np.random.default_rng(0).normal(0, 0.01, atom.vectors.shape)
        recording = record_site(self._tensors(0.99 * atom.vectors + noise, atom.number, atom.numbers))
        if self._references is None:
            try:
                self._references = [
                    record_site(self._made_up_site(count)).source for count in _REFERENCE_COUNTS
                ]
            except NotOneGraphError:
                self._references = []
        self._install(len(atom.vectors), LaneKernel(recording, self._references, self.may_build))

    def _made_up_site(self, count: int) -> list[Tensor]:
        random = np.random.default_rng(0)
        vectors = random.normal(size=(count, 3))
        vectors *= (
            self._cutoff
            * random.uniform(0.7, 0.98, (count, 1))
            / np.linalg.norm(vectors, axis=1, keepdims=True)
        )
        return self._tensors(vectors, self._elements[0], np.resize(self._elements, count))

    def _install(self, count: int, kernel: LaneKernel) -> None:
        self.stepper.set_kernel(count, kernel)
        self.codes.add(kernel.code)
        self._built_for = self._purpose()

    def _surroundings(self, atom: int) -> Surroundings:
        structure: Structure = self._structure
        vectors, others = self.stepper.surroundings(atom)
        return Surroundings(
            vectors,
            int(structure.numbers[atom]),
            structure.numbers[others],
            self._charges[atom],
            self._charges[others],
        )

    def _agrees(self, energies: np.ndarray) -> bool:
        """One atom's energy, another each time, against the term's own code and a search without the list."""
        start, self._rechecks = time.perf_counter(), self._rechecks + 1
        atom = self._rechecks * 7919 % len(energies)
        expected = self._term._reference_energy(self._surroundings(atom))
        found = energies[atom] - (0 if self._offsets is None else self._offsets[atom])
        tolerance = 1e-8 if self._real is np.float64 else 1e-3
        agrees = abs(found - expected) <= tolerance * (abs(expected) + 0.1)
        if not self._term._after_comparison(agrees):
            raise CompileError(
                f"its kernel gives atom {atom} {found:.9g} eV, but its own code gives {expected:.9g} eV"
            )
        self._until_recheck = RECHECK_RATIO * (time.perf_counter() - start) if agrees else 0.0
        return agrees
