"""A function of tensors as one Inductor graph with symbolic sizes, checked against the function itself."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpot.compiler.cache import NO_COMPILER, find_compiler, require_standard
from mlpot.compiler.tracing import MAXIMUM_OPERATIONS, AxisNames, Trace, named_sizes
from mlpot.errors import CompileError, NotOneGraphError

_logger = logging.getLogger("mlpot.compiler")

# torch patches its own classes while it traces, and `func.compile` puts stand-ins in the user's modules.
ONE_AT_A_TIME = threading.RLock()
# The first sizes that a kernel meets are compared with eager; more than one, to catch a size built in.
_SIZES_TO_CHECK = 3


class Tolerance(NamedTuple):
    """The allowed difference from eager."""

    relative: float  # to each output's largest entry
    floor: float = 1.0  # which counts as no smaller than this


def require_compiler(device: torch.device) -> None:
    """Raise unless Inductor has what it needs to build for `device`."""
    from torch._inductor import config
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import has_triton

    try:
        with config.patch(_compiler_option()):
            get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        raise CompileError(NO_COMPILER) from error
    if device.type == "cuda" and not has_triton():
        raise CompileError("compiling for CUDA needs Triton: pip install triton")


def _compiler_option() -> dict[str, Any]:
    """Inductor takes CXX for one program, so of "ccache g++ -m64" it is given g++."""
    if " " not in os.environ.get("CXX", "").strip():
        return {}
    return {"cpp.cxx": (list(takewhile(lambda word: not word.startswith("-"), find_compiler()))[-1],)}


class InductorGraph:
    """`function(*tensors) -> tensors`, compiled.

    Args:
        function: Pure, in that everything that may change is among its inputs.
        inputs: An example, which should give no output that is zero by symmetry.
        axis_names: For each input, names for the leading axes whose size may vary.
        tolerance: How far the graph may differ from the function.
        most_operations: A larger graph is refused.
    """

    _tracer: Callable[..., Trace] = Trace

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        axis_names: AxisNames,
        tolerance: Tolerance,
        most_operations: int = MAXIMUM_OPERATIONS,
    ) -> None:
        self._function, self._axis_names, self._tolerance = function, axis_names, tolerance
        with ONE_AT_A_TIME:
            self._trace = self._tracer(function, inputs, axis_names, most_operations)
            _logger.info("compiling a graph of %d operations", len(self._trace.graph.graph.nodes))
            self._compiled = self._build()
        self._checked: set[tuple[int, ...]] = set()
        self(inputs)

    def _build(self) -> Callable[..., Any]:
        return _build(self._trace)

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the graph holds at these sizes."""
        return self._trace.holds_at(tuple(named_sizes(inputs, self._axis_names).values()))

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        sizes = tuple(named_sizes(inputs, self._axis_names).values())
        try:
            outputs = self._compiled(*sizes, *(tensor.contiguous() for tensor in inputs))
        except (RuntimeError, IndexError) as error:
            # An index out of range, say. The code itself may catch that, or has a better message for it.
            raise NotOneGraphError("its graph failed: " + str(error).strip().partition("\n")[0]) from error
        if self._will_compare(sizes):
            self._compare(outputs, self._function(*inputs))
            self._checked.add(sizes)
        return outputs

    def _will_compare(self, sizes: tuple[int, ...]) -> bool:
        return len(self._checked) < _SIZES_TO_CHECK and sizes not in self._checked

    def _compare(self, compiled: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
        compare(compiled, eager, self._tolerance)


def largest_entry(tensor: Tensor) -> float:
    """In size, among those that are finite."""
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def compare(compiled: Sequence[Tensor], eager: Sequence[Tensor], tolerance: Tolerance) -> None:
    """Raise unless they agree. Integers and flags must be equal."""
    for index, (found, expected) in enumerate(zip(compiled, eager, strict=True)):
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise CompileError(f"output {index} of the compiled graph has the wrong shape or dtype")
        if not (expected.is_floating_point() or expected.is_complex()):
            if not torch.equal(found, expected):
                raise CompileError(f"output {index} of the compiled graph differs from eager")
            continue
        allowed = tolerance.relative * max(tolerance.floor, largest_entry(expected))
        if not torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True):
            difference = (found - expected).abs().max().item()
            raise CompileError(f"output {index} of the compiled graph differs from eager by {difference:.3g}")


class UnbuiltGraph(InductorGraph):
    """The traced graph as it is. It shows in seconds whether Inductor could take it, and is no faster."""

    def _build(self) -> Callable[..., Any]:
        return self._trace.graph


class ConcurrentGraph(InductorGraph):
    """For a CPU. Each call runs on one thread and frees Python's lock, so several can run side by side.

    On small tensors that scales with the cores, where threads inside each operation gain nothing.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pool = ThreadPoolExecutor(
            torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)
        )

    def _build(self) -> Callable[..., Any]:
        return _build(self._trace, concurrent=True)

    def map(self, calls: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
        # The eager function, with which a new size is compared, need not be safe for threads.
        unchecked = any(self._will_compare(tuple(named_sizes(x, self._axis_names).values())) for x in calls)
        if unchecked or len(calls) == 1:
            return [self(inputs) for inputs in calls]
        try:
            return list(self._pool.map(self, calls))
        finally:
            # A worker's setting is its own, but torch also keeps the latest for threads yet to start.
            torch.set_num_threads(torch.get_num_threads())


def _build(trace: Trace, concurrent: bool = False) -> Callable[..., Any]:
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    # With no worker pool there are no processes left behind, and none that import the user's script again.
    # Inputs are made contiguous and their sizes checked before every call, so Inductor need not repeat it.
    options = {"compile_threads": 1, "size_asserts": False} | ({"cpp.threads": 1} if concurrent else {})
    # The whole graph as one C++ function. Asked for in the options, it would lose the sizes among its inputs.
    inner = partial(compile_fx_inner, cpp_wrapper=True) if concurrent else compile_fx_inner
    try:
        with torch.no_grad(), tracing(TracingContext(trace.fake_mode)):
            compiled: Any = compile_fx(
                trace.graph, trace.inputs, inner, config_patches=options | _compiler_option()
            )
    except Exception as error:
        require_standard("c++20", "Inductor needs g++ 10 or clang++ 10")
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(f"Inductor failed with {type(error).__name__}: {reason}") from error
    return compiled
