"""A network's results on a batch, and a loss's gradients by its weights, from kernels."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, c_long, c_void_p, cast
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.cpp import table_values
from mlpot.compiler.lanes.kernel import header
from mlpot.compiler.lanes.source import Sizes
from mlpot.core.batch import Batch
from mlpot.core.local import LocalPotential, has_kernels
from mlpot.core.potential import Potential, device_of
from mlpot.core.results import Results
from mlpot.core.staged import StagedPotential
from mlpot.errors import CompileError
from mlpot.kernels.training_step import COUNTS, Recorded, TrainingStep

_BAD_INDEX, _OUT_OF_MEMORY = -1, -2


def trains_on_kernels(term: Potential) -> bool:
    """True of mlpot's own networks on a CPU. A subclass may do work that is not linear in the neighbors."""
    is_own = type(term).__module__.startswith("mlpot.") and device_of(term).type == "cpu"
    return is_own and has_kernels(term) and term.takes_padding


class BatchKernels:
    """Built at once, or it raises CompileError. All of the term but its trained weights must stay as it is.

    Args:
        term: One that `trains_on_kernels`.
        threads: The most that work on a batch, and the most compilers that run at once.

    Attributes:
        names: Those of the term's `Weights` that the kernels read.
    """

    def __init__(self, term: LocalPotential, threads: int) -> None:
        self._term, step = term, TrainingStep(term)
        self._real = step.real
        sources = [[each.source for each in part] for part in step.parts]
        self._sizes = [Sizes(both, COUNTS) for both in sources]
        loop = Path(__file__).with_name("batches.cpp").read_text("utf-8")
        *kernels, self._library = _built(
            [both[0].text(both) for both in sources] + [loop], self._real, threads
        )
        for name in ("create", "forward", "backward"):
            getattr(self._library, name).restype = c_long

        # Equal tables are made once, and only of the tensors that are read, whose entries are numbered anew.
        tables = {x.tobytes(): x for part, _ in step.parts for x in part.places if x is not None}
        starts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
        places = np.concatenate(list(tables.values()))
        owners = np.repeat(np.arange(len(step.sizes)), list(step.sizes.values()))
        is_read = np.bincount(owners[places], minlength=len(step.sizes)) > 0
        self.names = [name for name, read in zip(step.sizes, is_read, strict=True) if read]
        numbers = np.append(0, is_read[owners].cumsum() * is_read[owners])
        self._weight_count = int(numbers.max())
        layout = len(places), numbers[places + 1] - 1, len(step.summed), numbers[step.summed]
        width = term.sizes[1] if isinstance(term, StagedPotential) else 0
        self._handle = _call(
            self._library.create,
            threads,
            step.half,
            width,
            *_spans(step.parts[0])[-1],
            self._weight_count,
            *layout,
        )
        weakref.finalize(self, _call, self._library.destroy, self._handle)
        # C++ has pointers into these.
        self._held: list[Any] = [kernels]
        for kernel, part in zip(kernels, step.parts, strict=True):
            self._add_part(kernel, part, starts)

    def _add_part(self, library: CDLL, part: Sequence[Recorded], starts: dict[bytes, int]) -> None:
        arrays, spans = [table_values(table, self._real) for table in part[0].source.tables], _spans(part)
        both = zip(arrays, part[0].places, strict=True)
        rows = [(array.ctypes.data, 0) if own is None else (0, starts[own.tobytes()]) for array, own in both]
        function, columns = (
            cast(library.kernel, c_void_p).value,
            np.array(rows, np.int64).reshape(-1, 2).T.copy(),
        )
        _call(self._library.add_part, self._handle, function, len(rows), *columns, spans.size, spans)
        self._held.append(arrays)

    def forward(self, batch: Batch, weights: Sequence[Tensor]) -> Results[np.ndarray]:
        """`weights` are the tensors of `names`."""
        table, library, atoms = batch.table(self._term.cutoff), self._library, len(batch.numbers)
        weights = [tensor.contiguous() for tensor in weights]
        _call(
            library.set_weights,
            self._handle,
            len(weights),
            np.array([(x.data_ptr(), x.numel()) for x in weights]),
        )
        offsets = self._term.offsets_beside_kernel(batch.numbers.numpy())
        energies = np.zeros(atoms) if offsets is None else offsets
        found = Results(energies, np.zeros((atoms, 3)), np.zeros((len(batch.structures), 6)))
        self._given = [
            x.contiguous()
            for x in (batch.positions, batch.cells, batch.numbers, batch.structure_index, *table)
        ]
        arguments = *table.filled.shape, *(tensor.data_ptr() for tensor in self._given), *found
        while slots := _checked(_call(library.forward, self._handle, *arguments)):
            for index, sizes in enumerate(self._sizes):
                numbers, work = sizes.at(slots)
                _call(library.set_numbers, self._handle, index, slots, numbers, work)
                self._held.append(numbers)
        return found

    def backward(self, gradients: Results[np.ndarray]) -> np.ndarray:
        """From a loss's gradients by the last results, to those by the weights, end to end."""
        found = np.empty(1 + self._weight_count, self._real)
        _checked(_call(self._library.backward, self._handle, *map(np.ascontiguousarray, gradients), found))
        return found[1:]


def _call(function: Callable[..., int], *arguments: Any) -> int:
    """With integers and arrays."""
    return function(*[c_long(x.ctypes.data if isinstance(x, np.ndarray) else x) for x in arguments])


def _checked(status: int) -> int:
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the batch is too large for the memory: give a smaller batch_size")
    if status == _BAD_INDEX:
        raise CompileError("an index is out of range in a kernel")
    return status


def _spans(part: Sequence[Recorded]) -> np.ndarray:
    """Its `starts` as rows of that with no neighbors, and the growth for each neighbor."""
    growths = np.subtract(part[1].starts, part[0].starts) // (COUNTS[1] - COUNTS[0])
    return np.column_stack([part[0].starts - COUNTS[0] * growths, growths])


def _built(texts: Sequence[str], real: Any, threads: int) -> list[CDLL]:
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(load_library, [header(real) + text for text in texts]))
    finally:
        # A signal need not wait for the compiler.
        pool.shutdown(wait=False, cancel_futures=True)
