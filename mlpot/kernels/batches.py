"""A site potential's results on a batch, and their gradients by its weights, from kernels."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_long, c_void_p, cast
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.cache import load_library
from mlpot.compiler.inductor import Tolerance, compare
from mlpot.compiler.lanes.cpp import table_values
from mlpot.compiler.lanes.kernel import aligned, header
from mlpot.compiler.lanes.source import Sizes
from mlpot.core.batch import Batch
from mlpot.core.local import LocalPotential, has_kernels
from mlpot.core.potential import Potential, device_of, differentiate
from mlpot.core.results import Results
from mlpot.core.staged import StagedPotential
from mlpot.errors import CompileError
from mlpot.kernels.training_step import COUNTS, Recorded, TrainingStep, trained_tensors

_FAR = 1000.0  # Å, where padding stands
# With fewer, waking another thread takes longer than its share of the work.
_GROUPS_PER_THREAD = 3
_BATCHES_TO_COMPARE = 2
# In a perfect crystal, forces are sums that cancel.
_TOLERANCES = {torch.float32: Tolerance(2e-3, floor=0.05), torch.float64: Tolerance(1e-8, floor=0.05)}


class _Rows(IntEnum):
    """What an array has a row for. A message is written in its pair's row, and read from the mirror's."""

    ATOM, PAIR, MIRROR = range(3)


def trains_on_kernels(term: Potential) -> bool:
    """True of mlpot's own networks on a CPU. A subclass may do work that is not linear in the neighbors."""
    is_own = type(term).__module__.startswith("mlpot.") and device_of(term).type == "cpu"
    return is_own and has_kernels(term) and term.takes_padding


def _call(function: Callable[..., int], *arguments: Any) -> int:
    return function(*(c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else c_long(x) for x in arguments))


class _Pairs:
    """Those of a batch, in arrays with a last row for padding.

    Attributes:
        header: `Pairs` of batches.cpp.
        site: The inputs of the first kernel.
        order: The atoms, from the one with the most neighbors down. Each run of `lanes` is a group.
        slots: For each group, the most neighbors in it.
    """

    def __init__(self, batch: Batch, cutoff: float, real: Any, library: Any) -> None:
        indices, mirrors, shifts, filled = (np.ascontiguousarray(x.numpy()) for x in batch.table(cutoff))
        counts, numbers = np.count_nonzero(filled, axis=1), batch.numbers.numpy()
        starts = np.concatenate([[0], counts.cumsum()])
        self.atoms, self.pairs, self.structures = len(counts), int(starts[-1]), len(batch.cells)
        vectors = np.empty((self.pairs + 1, 3), real)
        neighbors, own_mirrors = np.empty((2, self.pairs + 1), np.int64)
        vectors[-1], neighbors[-1], own_mirrors[-1] = _FAR, 0, self.pairs
        self._arrays = starts, np.ascontiguousarray(batch.structure_index), neighbors, own_mirrors, vectors
        self.header = np.array([self.atoms, *(array.ctypes.data for array in self._arrays)])
        geometry = (np.ascontiguousarray(x.numpy()) for x in (batch.positions, batch.cells))
        _call(library.find_pairs, self.header, filled.shape[1], *geometry, indices, mirrors, shifts)
        numbers = np.concatenate([numbers, numbers[:1]]).astype(real)
        self.site = [vectors, numbers, numbers[neighbors]]
        self.order = np.argsort(-counts, kind="stable")
        self.slots = np.maximum(counts[self.order[:: library.lanes()]], 1)


class _Kernel:
    """One part of the step, which the compiler builds in `pool`.

    Args:
        layouts: The rows and the width of each input and output.
        inputs: How many of those are inputs.
        starts: Of each distinct table among all that are taken from the weights. It adds its own.
    """

    def __init__(
        self,
        recorded: Sequence[Recorded],
        layouts: Sequence[tuple[_Rows, int]],
        inputs: int,
        real: Any,
        pool: ThreadPoolExecutor,
        starts: dict[bytes, int],
    ) -> None:
        sources, self.outputs = [each.source for each in recorded], layouts[inputs:]
        self.library = pool.submit(load_library, header(real) + sources[0].text(sources))
        self._sizes = Sizes(sources, COUNTS)
        self._by_slots: dict[int, tuple[int, int, np.ndarray]] = {}
        growths = np.subtract(recorded[1].starts, recorded[0].starts) // (COUNTS[1] - COUNTS[0])
        *spans, self.kept = zip(recorded[0].starts - COUNTS[0] * growths, growths, strict=True)
        # `Argument`s of batches.cpp, but for their addresses.
        self.arguments = np.array(
            [(0, width, rows, *span) for (rows, width), span in zip(layouts, spans, strict=True)]
        )
        self._constants, addresses = [table_values(table, real) for table in sources[0].tables], []
        for places, array in zip(recorded[0].places, self._constants, strict=True):
            if places is None:
                addresses.append((array.ctypes.data, 0))
            else:
                start = starts.setdefault(places.tobytes(), sum(map(len, starts)) // places.itemsize)
                addresses.append((start * array.itemsize, 1))
        self._addresses, self._is_relative = np.array(addresses, np.int64).reshape(-1, 2).T

    def tables(self, weights: np.ndarray) -> np.ndarray:
        return self._addresses + weights.ctypes.data * self._is_relative

    def at(self, slots: int) -> tuple[int, int, np.ndarray]:
        """The address of its numbers, its vectors of scratch memory, and those numbers."""
        if slots not in self._by_slots:
            numbers, work = self._sizes.at(slots)
            self._by_slots[slots] = numbers.ctypes.data, work, numbers
        return self._by_slots[slots]


class BatchKernels:
    """Built at once, or it raises CompileError. All of the term but its trained weights must stay as it is.

    Args:
        term: One that `trains_on_kernels`, on the CPU.
        threads: They sleep when idle, and each has a fixed share, so that results can be repeated.
    """

    def __init__(self, term: LocalPotential, threads: int) -> None:
        self._term, self._threads, self._compared = term, threads, 0
        self._real = np.float64 if term.dtype == torch.float64 else np.float32
        self._pool, self._scratch = ThreadPoolExecutor(threads), threading.local()
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            step, starts = TrainingStep(term), dict[bytes, int]()
        width = term.sizes[1] if isinstance(term, StagedPotential) else 0
        results = [(_Rows.ATOM, 1), (_Rows.PAIR, 3)]
        given = {0: [(_Rows.PAIR, 3), (_Rows.ATOM, 1), (_Rows.PAIR, 1)], step.second_half: results}
        found = {step.second_half - 1: results, len(step.parts) - 1: []}
        kernels = []
        for index, part in enumerate(step.parts):
            inputs, outputs = (
                given.get(index, [(_Rows.MIRROR, width)]),
                found.get(index, [(_Rows.PAIR, width)]),
            )
            kernels.append(_Kernel(part, inputs + outputs, len(inputs), self._real, self._pool, starts))
        source = header(self._real) + Path(__file__).with_name("batches.cpp").read_text("utf-8")
        self._library = self._pool.submit(load_library, source).result()
        for kernel in kernels:
            kernel.library.result()
        self._halves = kernels[: step.second_half], kernels[step.second_half :]
        # Only the tensors that a kernel reads are passed to it, and their entries are numbered anew.
        places, owners = (
            np.frombuffer(b"".join(starts), np.int64),
            np.repeat(list(step.sizes), list(step.sizes.values())),
        )
        read = set(owners[places].tolist())
        self._names, is_read = [name for name in step.sizes if name in read], np.isin(owners, list(read))
        numbers = np.append(0, is_read.cumsum() * is_read)
        self._places, self._summed = numbers[places + 1] - 1, numbers[step.summed]
        # The memory that the last step kept its values in. Fresh pages would cost more than the step.
        self._spare = [aligned(0, self._real)]

    def __call__(self, batch: Batch) -> Results[Tensor]:
        """They backpropagate to the weights, once. The first few are compared with eager execution."""
        with torch.autocast("cpu", enabled=False):
            if self._compared < _BATCHES_TO_COMPARE:
                self._compare(batch)
            return self._results(batch)

    def _results(self, batch: Batch) -> Results[Tensor]:
        tensors = trained_tensors(self._term)
        return Results(*_Differentiated.apply(self, batch, *(tensors[name] for name in self._names)))

    def _compare(self, batch: Batch) -> None:
        parameters, both = [each for each in self._term.parameters() if each.requires_grad], []
        for results in (self._results(batch), differentiate([self._term], batch)):
            generator = torch.Generator().manual_seed(0)
            total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results)
            both.append([*results, *torch.autograd.grad(total, parameters, materialize_grads=True)])
        # Weights that have diverged are for the trainer to report.
        if all(each.isfinite().all() for each in both[1]):
            compare(both[0], both[1], _TOLERANCES[self._term.dtype])
        self._compared += bool(batch.table(self._term.cutoff).filled.any())

    def evaluated(
        self, batch: Batch, weights: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], Callable[..., np.ndarray]]:
        """The results, and a function from a loss's gradients by those to the flat one by the weights."""
        pairs, flat = (
            _Pairs(batch, self._term.cutoff, self._real, self._library),
            np.concatenate(weights, None),
        )
        (start, growth), lanes = self._halves[0][0].kept, self._library.lanes()
        ends = np.cumsum(lanes * (start + growth * pairs.slots))
        memory = self._spare.pop() if self._spare else np.empty(0)
        memory = memory if len(memory) >= ends[-1] else aligned(ends[-1] * 5 // 4, self._real)
        kept, tables = memory.ctypes.data + memory.itemsize * np.append(0, ends[:-1]), flat.take(self._places)
        threads = max(1, min(self._threads, len(pairs.slots) // _GROUPS_PER_THREAD))
        sums = [aligned(len(self._summed), self._real) for _ in range(threads)]

        shares = [range(thread, len(pairs.slots), threads) for thread in range(threads)]

        def run(half: int, arrays: list[np.ndarray]) -> list[np.ndarray]:
            for kernel in self._halves[half]:
                arrays = self._run(kernel, pairs, kept, tables, list(zip(sums, shares, strict=True)), arrays)
                # The groups that came last are still in the cache.
                shares[:] = [share[::-1] for share in shares]
            return arrays

        own, by_vector = run(0, pairs.site)
        energies, forces, strain = (
            own[:-1, 0].astype(float),
            np.zeros((pairs.atoms, 3)),
            np.zeros((pairs.structures, 6)),
        )
        _call(self._library.add_forces, pairs.header, by_vector, forces, strain)
        if (offsets := self._term.offsets_beside_kernel(batch.numbers.numpy())) is not None:
            energies += offsets

        def backward(by_energy: np.ndarray, by_force: np.ndarray, by_strain: np.ndarray) -> np.ndarray:
            own[:-1, 0] = by_energy
            _call(self._library.find_directions, pairs.header, by_force, by_strain, by_vector)
            run(1, [own, by_vector])
            self._spare[:] = [memory]
            return np.bincount(self._summed, sum(sums[1:], sums[0]), len(flat) + 1)[1:].astype(self._real)

        return [energies, forces, strain], backward

    def _run(
        self,
        kernel: _Kernel,
        pairs: _Pairs,
        kept: np.ndarray,
        weights: np.ndarray,
        shares: list[tuple[np.ndarray, range]],
        inputs: list[np.ndarray],
    ) -> list[np.ndarray]:
        counts = 1 + pairs.atoms, 1 + pairs.pairs
        outputs = [np.empty((counts[rows], width), self._real) for rows, width in kernel.outputs]
        for output in outputs:
            output[-1] = 0
        arguments = kernel.arguments.copy()
        arguments[:, 0] = [array.ctypes.data for array in (*inputs, *outputs)]
        addresses, works, _ = zip(*map(kernel.at, pairs.slots.tolist()), strict=True)
        function, size = (
            cast(kernel.library.result().kernel, c_void_p).value,
            max(works) * self._library.lanes(),
        )
        shared = (
            pairs.header,
            pairs.order,
            pairs.slots,
            kept,
            function,
            np.array(addresses),
            kernel.tables(weights),
        )

        def share(sums: np.ndarray, groups: range) -> int:
            if len(getattr(self._scratch, "work", ())) < size:
                self._scratch.work = aligned(size, self._real)
            own = self._scratch.work, sums, groups[0], groups[-1], groups.step
            return _call(self._library.run_groups, *shared, arguments, len(inputs), len(arguments), *own)

        others = [self._pool.submit(share, *each) for each in shares[1:]]
        try:
            faults = [share(*shares[0])]
        finally:
            # They write into arrays that an exception would free.
            faults_of_others = [other.result() for other in others]
        if any(faults + faults_of_others):
            raise CompileError("an index is out of range in a kernel")
        return outputs


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernels: BatchKernels, batch: Batch, *weights: Tensor) -> tuple[Tensor, ...]:
        results, context.by_weights = kernels.evaluated(
            batch, [tensor.detach().numpy() for tensor in weights]
        )
        context.shapes = [tensor.shape for tensor in weights]
        return tuple(map(torch.from_numpy, results))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        flat = torch.from_numpy(context.by_weights(*(each.contiguous().numpy() for each in gradients)))
        # Its memory now serves another step.
        del context.by_weights
        parts = flat.split_with_sizes([shape.numel() for shape in context.shapes])
        return None, None, *map(Tensor.view, parts, context.shapes)
