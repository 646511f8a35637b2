"""A recorded function, built and checked against the run that recorded it."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.cpp import render, table_values
from mlpot.compiler.lanes.recorder import Recorder
from mlpot.compiler.lanes.schedule import schedule
from mlpot.compiler.lanes.source import Source
from mlpot.errors import CompileError, MLPotError, NotOneGraphError

# Counts of neighbors that equal no other size in most code. What differs between them depends on the count.
REFERENCE_COUNTS = (7, 11)
# The widest vector, in bytes.
_ALIGNMENT = 64
_WINDOW = 4


def header(real: type) -> str:
    name = "double" if real is np.float64 else "float"
    return (
        f"#define MLPOT_REAL {name}\n#define MLPOT_REAL_BYTES {np.dtype(real).itemsize}\n"
        + Path(__file__).with_name("lanes.h").read_text()
    )


class Recording(NamedTuple):
    source: Source
    inputs: list[np.ndarray]
    outputs: list[
        np.ndarray
    ]  # the value, its gradient by the first input, and the auxiliary output if there is one


def record(
    function: Callable[..., Tensor | tuple[Tensor, Tensor]], inputs: Sequence[Tensor], wants_guards: bool
) -> Recording:
    """`function(*inputs)` gives one number, or that and an auxiliary one, which is not differentiated.

    All inputs are floats of one dtype.
    """
    with torch.inference_mode(False), torch.enable_grad():
        first, *others = leaves = [tensor.clone() for tensor in inputs]
        first.requires_grad_()
        try:
            with Recorder(leaves, wants_guards) as recorder:
                result = function(first, *others)
                value, *auxiliary = (x.sum() for x in (result if isinstance(result, tuple) else [result]))
                gradient = (
                    torch.autograd.grad(value, first, materialize_grads=True)[0]
                    if value.requires_grad
                    else torch.zeros_like(first)
                )
        except NotOneGraphError:
            raise
        except (MLPotError, RuntimeError, IndexError) as error:
            raise NotOneGraphError(str(error).partition("\n")[0]) from error
        outputs = [output.detach() for output in (value, gradient, *auxiliary)]
        source = render(schedule(recorder.finish(outputs)))
    return Recording(source, [x.numpy() for x in inputs], [x.numpy() for x in outputs])


class Kernel:
    """Holds what a call of the built function takes besides its inputs and outputs.

    Args:
        recording: What to build.
        like: Two recordings of the same function at other sizes. Where all three have one form, the
            numbers that differ are read at run time, so that one library serves every size.
        may_build: Whether the compiler may run, if the cache lacks the library.
    """

    def __init__(self, recording: Recording, like: Sequence[Source], may_build: bool) -> None:
        source, real = recording.source, recording.inputs[0].dtype.type
        self.code = source.text(_variable_numbers(source, like))
        self._library = load_library(header(real) + self.code + _LANE_COUNT, may_build)
        self.numbers, self.work = np.array([*source.numbers, 0], float), source.work
        self._tables = [table_values(table, real) for table in source.tables]
        self.tables = np.array([*(table.ctypes.data for table in self._tables), 0], np.uintp)
        self.address = ctypes.cast(self._library.kernel, ctypes.c_void_p).value
        self._real, self._shapes = real, [output.shape for output in recording.outputs]
        self.has_auxiliary = len(recording.outputs) > 2
        self.require_same([x[None] for x in recording.inputs], [x[None] for x in recording.outputs])

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each input and output has a leading axis over independent calls."""
        count, lanes = len(inputs[0]), self._library.lanes()
        blocks = -(-count // lanes)
        rows = np.minimum(np.arange(blocks * lanes), count - 1)
        sizes = [x[0].size for x in inputs] + [int(np.prod(shape)) for shape in self._shapes]
        arrays = [self._aligned(blocks * size * lanes).reshape(blocks, size, lanes) for size in sizes]
        for array, values in zip(arrays, inputs, strict=False):
            array[...] = values[rows].reshape(blocks, lanes, array.shape[1]).transpose(0, 2, 1)
        io, work = (
            np.array([array.ctypes.data for array in arrays], np.uintp),
            self._aligned(self.work * lanes),
        )
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (self.numbers, self.tables, work, io))
        if self._library.kernel(ctypes.c_long(blocks), *pointers):
            raise NotOneGraphError("an index is out of range on a path that is not always taken")
        return [
            array.transpose(0, 2, 1).reshape(blocks * lanes, *shape)[:count]
            for array, shape in zip(arrays[len(inputs) :], self._shapes, strict=True)
        ]

    def require_same(self, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        """For inputs in order. Entries that are not finite are left to whoever calls the kernel."""
        tolerance = 1e-9 if self._real is np.float64 else 5e-4
        for found, wanted in zip(self(inputs), expected, strict=True):
            both = np.isfinite(found) & np.isfinite(wanted)
            sizes = np.abs(np.where(both, wanted, 0)).reshape(len(wanted), -1).max(axis=1, initial=1e-3)
            # Where large terms cancel, the inputs on either side show how large they are.
            sizes = sliding_window_view(np.pad(sizes, _WINDOW), 2 * _WINDOW + 1).max(axis=1)
            differences = np.abs(np.where(both, found - wanted, 0)).reshape(len(wanted), -1)
            if (differences > tolerance * sizes[:, None]).any():
                raise CompileError(f"the compiled kernel differs from eager by {differences.max():.3g}")

    def _aligned(self, size: int) -> np.ndarray:
        raw = np.zeros(size + _ALIGNMENT, self._real)
        start = -raw.ctypes.data % _ALIGNMENT // raw.itemsize
        return raw[start : start + size]


_LANE_COUNT = 'extern "C" int lanes() { return LANES; }\n'


def _variable_numbers(source: Source, like: Sequence[Source]) -> frozenset[int]:
    if not like or any(other.template != source.template for other in like):
        return frozenset()
    rows = zip(source.numbers, *(other.numbers for other in like), strict=True)
    return frozenset(index for index, row in enumerate(rows) if len(set(row)) > 1)
