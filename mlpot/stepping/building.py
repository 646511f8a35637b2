"""Building a local term's kernels as a C++ loop comes to need them, and dropping those that are outdated."""

import warnings
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.batch import bare_batch
from mlpot.compiler.lanes.kernel import REFERENCE_COUNTS, LaneKernel, record
from mlpot.compiler.lanes.source import Source
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.geometry import Structure
from mlpot.potential import Potential, Surroundings
from mlpot.stepping.loop import Loop, Status
from mlpot.stepping.recheck import Recheck

# With fewer, waking a second thread takes longer than its share of the work.
_ATOMS_PER_THREAD = {"pairs": 150, "sites": 40}
_PAIR_SAMPLES = 512
_FAILURES_TO_MENTION = 10


class KernelRunner:
    """All that does not depend on where the neighbors come from. A subclass makes `_loop`, and steps it."""

    _loop: Loop

    def __init__(self, term: Potential, may_build: bool) -> None:
        assert term.cutoff is not None and term._local_form is not None
        self._term, self._cutoff, self._pairs = term, term.cutoff, term._local_form == "pairs"
        self._real = np.float64 if term.dtype == torch.float64 else np.float32
        self._atoms_per_thread = _ATOMS_PER_THREAD[term._local_form]
        self.may_build = may_build
        self.codes: set[str] = set()
        self._built_for: Any = None
        self._guarded, self._failures, self._recheck = False, 0, Recheck(term)
        self._references: list[Source] | None = None

    def _surroundings(self, atom: int) -> Surroundings:
        """Of an atom of the last step."""
        raise NotImplementedError

    def _admit(self, structure: Structure) -> None:
        """Get ready for the elements and charges of this structure."""
        self._term._admit(batch := bare_batch(structure))
        self._structure, self._elements, self._charges = structure, structure.elements, batch.charges.numpy()
        # One element's number is built into the kernels, which turns every table into a constant.
        several = len(self._elements) > 1 and "numbers" in self._term._local_facts
        self._only = None if several else self._elements[0]
        if self._built_for != self._purpose():
            self._drop_kernels()

    def _purpose(self) -> tuple[Any, ...]:
        return self._term._graph_version, "numbers" in self._term._local_facts and self._only

    def _drop_kernels(self) -> None:
        self._loop.drop_kernels()
        self._built_for, self._references, self._recheck.seconds_left = self._purpose(), None, 0.0

    def _recover(self, status: int) -> bool:
        """Whether another try may succeed."""
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("there is no room for the neighbor list")
        if status == Status.NEEDS_KERNELS:
            while (atom := self._loop.atom_without_kernel()) >= 0:
                if self._pairs:
                    self._build_pair_kernel()
                else:
                    self._build_site_kernel(self._surroundings(atom))
            return True
        if status == Status.NOT_FINITE and not self._guarded:
            self._guarded = True
            self._drop_kernels()
            return True
        self._failures += 1
        if self._failures == _FAILURES_TO_MENTION:
            warnings.warn(
                f"{self._term._label} often runs eagerly, where its kernel gives no finite result",
                stacklevel=2,
            )
        return False

    def _agrees(self, energies: np.ndarray, offsets: np.ndarray | None) -> bool:
        mismatch = self._recheck.mismatch(energies, offsets, self._surroundings)
        if not self._term._after_comparison(mismatch is None):
            raise CompileError(f"its kernel {mismatch}")
        return mismatch is None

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
                    record_site(self._made_up_site(count)).source for count in REFERENCE_COUNTS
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
        self._loop.set_kernel(count, kernel)
        self.codes.add(kernel.code)
        self._built_for = self._purpose()
