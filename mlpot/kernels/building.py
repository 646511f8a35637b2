"""Building a local term's kernels as a C++ loop comes to need them, and dropping those that are outdated."""

import warnings
from collections.abc import Iterable
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.kernel import REFERENCE_COUNTS, Kernel, record
from mlpot.compiler.lanes.source import Source
from mlpot.core.batch import bare_batch
from mlpot.core.geometry import Structure
from mlpot.core.local import AtomEnvironment, LocalPotential, PairPotential, SitePotential
from mlpot.core.verifier import Verifiers
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.kernels.loop import Loop, Status
from mlpot.kernels.recheck import Recheck, wrong_site
from mlpot.kernels.samples import Kind, atoms_by_kind, pair_samples, site_samples

# With fewer, waking a second thread takes longer than its share of the work.
_ATOMS_PER_THREAD = {"pairs": 150, "sites": 40}
# Sites on which a kernel is compared. A network's are dear, and its kernel is one text for most counts.
_SITE_SAMPLES, _FEW_SITE_SAMPLES = 32, 4
_FAILURES_TO_MENTION = 10


class KernelRunner:
    """All that does not depend on where the neighbors come from. A subclass makes `_loop`, and steps it."""

    _loop: Loop

    def __init__(self, term: LocalPotential, may_build: bool) -> None:
        self._term, self._cutoff, self._pairs = term, term.cutoff, isinstance(term, PairPotential)
        self._verifiers = Verifiers(term)
        self._real = np.float64 if term.dtype == torch.float64 else np.float32
        self._atoms_per_thread = _ATOMS_PER_THREAD["pairs" if self._pairs else "sites"]
        self.may_build = may_build
        self.codes: set[str] = set()
        self._built_for: Any = None
        self._guarded, self._failures, self._recheck = False, 0, Recheck(term)
        self._references: list[Source] | None = None
        # The pairs of kinds of atoms for which the kernels have been compared, and a site for each count.
        self._compared: set[tuple[Kind, Kind]] = set()
        self._sites: dict[int, AtomEnvironment] = {}

    def _surroundings(self, atom: int) -> AtomEnvironment:
        """Of an atom of the last step."""
        raise NotImplementedError

    def _prepare_for(self, structure: Structure) -> None:
        """Get ready for the elements and charges of this structure."""
        self._verifiers.check(batch := bare_batch(structure))
        if (route := self._verifiers.opaque_route()) is not None:
            raise NotOneGraphError(route.reason)
        self._structure, self._elements, self._charges = structure, structure.elements, batch.charges.numpy()
        # One element's number is built into the kernels, which turns every table into a constant.
        several = len(self._elements) > 1 and self._term.reads_numbers
        self._only = None if several else self._elements[0]
        numbers = structure.numbers if several else np.full_like(structure.numbers, self._only)
        self._kinds = atoms_by_kind(numbers, self._charges * self._term.reads_charges)
        if self._loop.kernels:
            self._meet_new_pairs()
        if self._built_for != self._purpose() or not self._loop.kernels:
            self._drop_kernels()

    def _meet_new_pairs(self) -> None:
        new = [pair for pair in combinations_with_replacement(self._kinds, 2) if pair not in self._compared]
        if not new or self._built_for != self._purpose():
            return
        if self._pairs:
            samples, expected = self._eager_pairs(new)
            # Unless that has shown a path through the code which the kernel lacks.
            if self._built_for == self._purpose():
                self._loop.kernels[0].require_same(samples, expected)
        else:
            # Kernels with one text differ only in their sizes.
            counts = {kernel.code: count for count, kernel in sorted(self._loop.kernels.items())}
            for count in counts.values():
                self._compare_sites(self._loop.kernels[count], self._sites[count], new)
        self._compared.update(new)

    def _purpose(self) -> tuple[Any, ...]:
        return self._verifiers.version(), self._term.reads_numbers and self._only

    def _drop_kernels(self) -> None:
        self._loop.drop_kernels()
        self._compared = set(combinations_with_replacement(self._kinds, 2))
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
                f"{self._term.name} often runs eagerly, where its kernel gives no finite result",
                stacklevel=2,
            )
        return False

    def _agrees(self, energies: np.ndarray, offsets: np.ndarray | None) -> bool:
        mismatch = self._recheck.mismatch(energies, offsets, self._surroundings)
        if not self._term.verifier.compared(mismatch is None):
            raise CompileError(f"its kernel {mismatch}")
        return mismatch is None

    def _energy(self, first: Tensor, *others: Tensor) -> Tensor:
        """Kernels take floats alone, and pairs by the square of their distance."""
        numbers = [x.long() if self._only is None else torch.full(x.shape, self._only) for x in others[:2]]
        if isinstance(self._term, PairPotential):
            return self._term.energies_of_pairs(first.sqrt(), *numbers, *others[2:])
        return cast(SitePotential, self._term).site_energy(first, *numbers)

    def _tensors(self, *arrays: Any) -> list[Tensor]:
        return [torch.from_numpy(np.array(array, self._real)) for array in arrays]

    def _eager_pairs(self, pairs: list[tuple[Kind, Kind]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A kernel's inputs over all distances, and its right outputs. This also shows the code's paths."""
        samples = self._tensors(*pair_samples(pairs, self._kinds, self._cutoff))
        with torch.inference_mode(False), torch.enable_grad():
            leaf = samples[0].clone().requires_grad_()
            energies = self._energy(leaf, *samples[1:]) + 0 * leaf
            (slopes,) = torch.autograd.grad(energies.sum(), leaf)
        return [x.numpy()[:, None] for x in samples], [energies.detach().numpy(), slopes.numpy()[:, None]]

    def _build_pair_kernel(self) -> None:
        pairs = list(combinations_with_replacement(self._kinds, 2))
        samples, expected = self._eager_pairs(pairs)
        recording = record(self._energy, self._tensors(*(x[0] for x in samples)), self._guarded)
        kernel = Kernel(recording, [], self.may_build)
        kernel.require_same(samples, expected)
        self._install(0, kernel)

    def _build_site_kernel(self, atom: AtomEnvironment) -> None:
        self._term.check_site(atom)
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
        kernel = Kernel(recording, self._references, self.may_build)
        self._compare_sites(kernel, atom, self._compared)
        self._sites[len(atom.vectors)] = atom
        self._install(len(atom.vectors), kernel)

    def _compare_sites(
        self, kernel: Kernel, atom: AtomEnvironment, kinds: Iterable[tuple[Kind, Kind]]
    ) -> None:
        pairs = sorted({(a[0], b[0]) for pair in kinds for a, b in (pair, pair[::-1])})
        count, is_new = _SITE_SAMPLES, kernel.code not in self.codes
        if self._term.is_smooth:
            count = count if is_new else _FEW_SITE_SAMPLES
            # A network looks its elements up in tables, for which a few of the pairs can stand.
            pairs = [
                pairs[k]
                for k in np.random.default_rng(len(atom.vectors)).permutation(len(pairs))[: count // 4]
            ]
        samples = list(site_samples(atom, pairs, self._cutoff, count, is_new and not self._term.is_smooth))
        if (fault := wrong_site(self._term, kernel, samples)) is not None:
            # The fault may be the tracer's, and then eager execution is no better.
            self._term.check_site(fault[0], again=True)
            raise CompileError(f"the compiled kernel differs from eager: {fault[1]}")
        self._term.verifier.compared(True)

    def _made_up_site(self, count: int) -> list[Tensor]:
        random = np.random.default_rng(0)
        vectors = random.normal(size=(count, 3))
        vectors *= (
            self._cutoff
            * random.uniform(0.7, 0.98, (count, 1))
            / np.linalg.norm(vectors, axis=1, keepdims=True)
        )
        return self._tensors(vectors, self._elements[0], np.resize(self._elements, count))

    def _install(self, count: int, kernel: Kernel) -> None:
        self._loop.set_kernel(count, kernel)
        self.codes.add(kernel.code)
        self._built_for = self._purpose()
