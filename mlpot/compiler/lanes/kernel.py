"""A recorded function, built and checked against the run that recorded it."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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
from mlpot.compiler.pairs.simplification import simplified
from mlpot.errors import CompileError, MLPotError, NotOneGraphError

# Counts of neighbors that equal no other size in most code. What differs between them depends on the count.
REFERENCE_COUNTS = (7, 11)
# The widest vector, in bytes.
_ALIGNMENT = 64
_WINDOW = 4
_LANE_COUNT = 'extern "C" int lanes() { return LANES; }\n'


def header(real: DTypeLike) -> str:
    name = "double" if np.dtype(real) == np.float64 else "float"
    return (
        f"#define MLPOT_REAL {name}\n#define MLPOT_REAL_BYTES {np.dtype(real).itemsize}\n"
        + Path(__file__).with_name("lanes.h").read_text()
    )


class Recording(NamedTuple):
    source: Source
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    preparation: Preparation
    # How far, relatively, the function may be off by rounding to float32 where the kernel does not.
    rounding: float


def record(
    function: Callable[..., Tensor | tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    wants_guards: bool,
    weights: Mapping[str, Tensor] | None = None,
    span: tuple[float, float] | None = None,
) -> Recording:
    """`function(*inputs)` gives one number, or that and an auxiliary one, which is not differentiated.

    The outputs are that number, its gradient by the first input, and the auxiliary one if there is one.
    All inputs are floats of one dtype. `weights` are tensors that the function reads, and that `Kernel.bind`
    may replace. What was made of them before this call, a NumPy view too, counts as a constant.
    With a `span`, the first input is a pair's r², and the kernel need only be right between those ends.
    """

    def with_gradient(first: Tensor, *others: Tensor) -> list[Tensor]:
        result = function(first.requires_grad_(), *others)
        value, *auxiliary = (x.sum() for x in (result if isinstance(result, tuple) else [result]))
        if not value.requires_grad:
            return [value, torch.zeros_like(first), *auxiliary]
        return [value, torch.autograd.grad(value, first, materialize_grads=True)[0], *auxiliary]

    return record_outputs(with_gradient, inputs, wants_guards, weights, span)


def record_outputs(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    wants_guards: bool,
    weights: Mapping[str, Tensor] | None = None,
    span: tuple[float, float] | None = None,
) -> Recording:
    """As `record`, for a function that gives any arrays, and takes its gradients itself."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves, preparation = [tensor.clone() for tensor in inputs], Preparation(weights or {})
        reads = ValueReads(preparation) if weights else nullcontext()
        try:
            with Recorder(leaves, wants_guards, preparation) as recorder, reads:
                results = function(*leaves)
        except NotOneGraphError:
            raise
        except (MLPotError, RuntimeError, IndexError) as error:
            raise NotOneGraphError(str(error).partition("\n")[0]) from error
        outputs = [output.detach() for output in results]
        program = recorder.finish(outputs)
        if span is not None:
            program = simplified(program, len(inputs), span, inputs[0].numpy().dtype.type)
        source = render(schedule(program))
    # Code that rounds its own float64 values means to, and must be matched.
    sources = recorder.float32_sources
    rounding = 1e-5 * (bool(sources - {torch.float32}) and torch.float64 not in sources)
    return Recording(source, [x.numpy() for x in inputs], [x.numpy() for x in outputs], preparation, rounding)


class Kernel:
    """Holds what a call takes besides its inputs and outputs. `lanes.h` has the call's signature.

    Args:
        recording: What to build.
        like: As for `Source.text`.
        may_build: Whether the compiler may run, if the cache lacks the library.
        shared: A store of constant tables, which it adds to. Kernels that take turns then fit in the cache.

    Attributes:
        code: Defines `kernel`, after `header(real)`.
        numbers: Those that it reads at run time, in float64.
        tables: Flat arrays of `real`, or of integers as wide.
        work: Vectors of scratch memory.
        addresses: Of the function, of its numbers, and of the addresses of its tables.
    """

    def __init__(
        self,
        recording: Recording,
        like: Sequence[Source],
        may_build: bool,
        shared: dict[Any, np.ndarray] | None = None,
    ) -> None:
        source, self._recording, self.real = recording.source, recording, recording.inputs[0].dtype
        self.code, self.numbers, self.work = source.text(like), np.array(source.numbers, float), source.work
        self.tables = [table_values(table, self.real) for table in source.tables]
        for k, (table, array) in enumerate(zip(source.tables, self.tables, strict=True)):
            if shared is not None and not table.from_weights:
                self.tables[k] = shared.setdefault((array.dtype, array.tobytes()), array)
        self.input_shapes = [x.shape for x in recording.inputs]
        self.output_shapes, self.rounding = [x.shape for x in recording.outputs], recording.rounding
        self._library = load_library(header(self.real) + self.code + _LANE_COUNT, may_build)
        self._table_addresses = np.array([table.ctypes.data for table in self.tables], np.uintp)
        function = ctypes.cast(self._library.kernel, ctypes.c_void_p).value
        self.addresses = function, self.numbers.ctypes.data, self._table_addresses.ctypes.data
        self.require_same([x[None] for x in recording.inputs], [x[None] for x in recording.outputs])

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Take new values of all the recorded weights, into the arrays of `tables`.

        Raises `BakedWeightError` if that needs a new recording. After any error, the kernel is as it was.
        """
        prepared, changes = self._recording.preparation.run(weights), []
        for table, array in zip(self._recording.source.tables, self.tables, strict=True):
            if table.from_weights:
                values = prepared[table].numpy().ravel()
                if table.kind == "i":
                    require_fitting(values, self.real)
                changes.append((array, table_values(replace(table, values=values), self.real)))
        for array, values in changes:
            array[...] = values

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each input and output has a leading axis over independent calls."""
        count, lanes = len(inputs[0]), self._library.lanes()
        blocks = -(-count // lanes)
        rows = np.minimum(np.arange(blocks * lanes), count - 1)
        examples = *self._recording.inputs, *self._recording.outputs
        arrays = [self._aligned(blocks * x.size * lanes).reshape(blocks, x.size, lanes) for x in examples]
        for array, values in zip(arrays[: len(self._recording.inputs)], inputs, strict=True):
            array[...] = values[rows].reshape(blocks, lanes, array.shape[1]).transpose(0, 2, 1)
        io = np.array([array.ctypes.data for array in arrays], np.uintp)
        work = self._aligned(self.work * lanes)
        pointers = map(ctypes.c_void_p, (*self.addresses[1:], work.ctypes.data, io.ctypes.data))
        if self._library.kernel(ctypes.c_long(blocks), *pointers):
            raise NotOneGraphError("an index is out of range on a path that is not always taken")
        return [
            array.transpose(0, 2, 1).reshape(blocks * lanes, *example.shape)[:count]
            for array, example in zip(arrays[len(inputs) :], self._recording.outputs, strict=True)
        ]

    def require_same(self, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        """For inputs in order. Entries that are not finite are left to whoever calls the kernel."""
        tolerance = 1e-9 + self.rounding if self.real == np.float64 else 5e-4
        for found, wanted in zip(self(inputs), expected, strict=True):
            both = np.isfinite(found) & np.isfinite(wanted)
            sizes = np.abs(np.where(both, wanted, 0)).reshape(len(wanted), -1).max(axis=1, initial=1e-3)
            # Where large terms cancel, the inputs on either side show how large they are.
            sizes = sliding_window_view(np.pad(sizes, _WINDOW), 2 * _WINDOW + 1).max(axis=1)
            differences = np.abs(np.where(both, found - wanted, 0)).reshape(len(wanted), -1)
            if (differences > tolerance * sizes[:, None]).any():
                raise CompileError(f"the compiled kernel differs from eager by {differences.max():.3g}")

    def _aligned(self, size: int) -> np.ndarray:
        raw = np.zeros(size + _ALIGNMENT, self.real)
        start = -raw.ctypes.data % _ALIGNMENT // raw.itemsize
        return raw[start : start + size]
