"""A recorded function, built and checked against the run that recorded it."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike
from torch import Tensor

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.cpp import render, table_values
from mlpot.compiler.lanes.preparation import Preparation, ValueReads
from mlpot.compiler.lanes.recorder import Recorder, require_fitting
from mlpot.compiler.lanes.schedule import schedule
from mlpot.compiler.lanes.source import Source
from mlpot.errors import CompileError, MLPotError, NotOneGraphError

# Counts of neighbors that equal no other size in most code. What differs between them depends on the count.
REFERENCE_COUNTS = (7, 11)
# The widest vector, in bytes.
_ALIGNMENT = 64
_WINDOW = 4


def header(real: DTypeLike) -> str:
    name = "double" if np.dtype(real) == np.float64 else "float"
    return (
        f"#define MLPOT_REAL {name}\n#define MLPOT_REAL_BYTES {np.dtype(real).itemsize}\n"
        + Path(__file__).with_name("lanes.h").read_text()
    )


class KernelData(NamedTuple):
    """All that a call of a kernel needs, as text, numbers and arrays. `lanes.h` has the call's signature."""

    code: str  # defines `kernel`, after `header(real)`
    real: str  # "float64" or "float32"
    numbers: np.ndarray  # float64
    tables: tuple[np.ndarray, ...]  # flat, of `real` or of integers as wide
    work: int  # vectors of scratch memory
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]


class Recording(NamedTuple):
    source: Source
    inputs: list[np.ndarray]
    # The value, its gradient by the first input, and the auxiliary output if there is one.
    outputs: list[np.ndarray]
    preparation: Preparation

    def data(self, like: Sequence[Source]) -> KernelData:
        """With the recorded weights. `like` is as for `Kernel`."""
        source, real = self.source, self.inputs[0].dtype.name
        return KernelData(
            source.text(_variable_numbers(source, like)),
            real,
            np.array(source.numbers, float),
            tuple(table_values(table, real) for table in source.tables),
            source.work,
            tuple(x.shape for x in self.inputs),
            tuple(x.shape for x in self.outputs),
        )


def record(
    function: Callable[..., Tensor | tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    wants_guards: bool,
    weights: Mapping[str, Tensor] | None = None,
) -> Recording:
    """`function(*inputs)` gives one number, or that and an auxiliary one, which is not differentiated.

    All inputs are floats of one dtype. `weights` are tensors that the function reads, and that `Kernel.bind`
    may replace. What was made of them before this call, a NumPy view too, counts as a constant.
    """
    with torch.inference_mode(False), torch.enable_grad():
        first, *others = leaves = [tensor.clone() for tensor in inputs]
        first.requires_grad_()
        preparation = Preparation(weights or {})
        reads = ValueReads(preparation) if weights else nullcontext()
        try:
            with Recorder(leaves, wants_guards, preparation) as recorder, reads:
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
    return Recording(source, [x.numpy() for x in inputs], [x.numpy() for x in outputs], preparation)


class Kernel:
    """Holds what a call of the built function takes besides its inputs and outputs.

    Args:
        recording: What to build. Plain data has no weights to bind, and is not compared with anything.
        like: Two recordings of the same function at other sizes. Where all three have one form, the
            numbers that differ are read at run time, so that one library serves every size.
        may_build: Whether the compiler may run, if the cache lacks the library.
    """

    def __init__(self, recording: Recording | KernelData, like: Sequence[Source], may_build: bool) -> None:
        self._recording = recording if isinstance(recording, Recording) else None
        self.data = data = recording.data(like) if isinstance(recording, Recording) else recording
        self._library = load_library(header(data.real) + data.code + _LANE_COUNT, may_build)
        self.address = ctypes.cast(self._library.kernel, ctypes.c_void_p).value
        self.code, self.numbers, self.work = data.code, data.numbers, data.work
        self.tables = np.array([table.ctypes.data for table in data.tables], np.uintp)
        self.has_auxiliary = len(data.output_shapes) > 2
        if isinstance(recording, Recording):
            self.require_same([x[None] for x in recording.inputs], [x[None] for x in recording.outputs])

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Take new values of all the recorded weights, into the arrays of `data.tables`.

        Raises `BakedWeightError` if that needs a new recording. After any error, the kernel is as it was.
        """
        if self._recording is None:
            raise CompileError("a kernel that was made from plain data has no weights to bind")
        prepared, changes = self._recording.preparation.run(weights), []
        for table, array in zip(self._recording.source.tables, self.data.tables, strict=True):
            if table.from_weights:
                values = prepared[table].numpy().ravel()
                if table.kind == "i":
                    require_fitting(values, self.data.real)
                changes.append((array, table_values(replace(table, values=values), self.data.real)))
        for array, values in changes:
            array[...] = values

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each input and output has a leading axis over independent calls."""
        count, lanes = len(inputs[0]), self._library.lanes()
        blocks = -(-count // lanes)
        rows = np.minimum(np.arange(blocks * lanes), count - 1)
        sizes = map(math.prod, self.data.input_shapes + self.data.output_shapes)
        arrays = [self._aligned(blocks * size * lanes).reshape(blocks, size, lanes) for size in sizes]
        for array, values in zip(arrays[: len(self.data.input_shapes)], inputs, strict=True):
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
            for array, shape in zip(arrays[len(inputs) :], self.data.output_shapes, strict=True)
        ]

    def require_same(self, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        """For inputs in order. Entries that are not finite are left to whoever calls the kernel."""
        tolerance = 1e-9 if self.data.real == "float64" else 5e-4
        for found, wanted in zip(self(inputs), expected, strict=True):
            both = np.isfinite(found) & np.isfinite(wanted)
            sizes = np.abs(np.where(both, wanted, 0)).reshape(len(wanted), -1).max(axis=1, initial=1e-3)
            # Where large terms cancel, the inputs on either side show how large they are.
            sizes = sliding_window_view(np.pad(sizes, _WINDOW), 2 * _WINDOW + 1).max(axis=1)
            differences = np.abs(np.where(both, found - wanted, 0)).reshape(len(wanted), -1)
            if (differences > tolerance * sizes[:, None]).any():
                raise CompileError(f"the compiled kernel differs from eager by {differences.max():.3g}")

    def _aligned(self, size: int) -> np.ndarray:
        raw = np.zeros(size + _ALIGNMENT, self.data.real)
        start = -raw.ctypes.data % _ALIGNMENT // raw.itemsize
        return raw[start : start + size]


_LANE_COUNT = 'extern "C" int lanes() { return LANES; }\n'


def _variable_numbers(source: Source, like: Sequence[Source]) -> frozenset[int]:
    if not like or any(other.template != source.template for other in like):
        return frozenset()
    rows = zip(source.numbers, *(other.numbers for other in like), strict=True)
    return frozenset(index for index, row in enumerate(rows) if len(set(row)) > 1)
