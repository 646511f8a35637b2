"""Running a function on real tensors, and noting each operation that depends on its inputs.

Views need no code of their own, since the real tensors carry their strides. Whatever does not depend on
the inputs is simply computed, and enters the program as a table.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from mlpot.compiler.lanes.choices import CHOICES
from mlpot.compiler.lanes.lowering import DECOMPOSITIONS, LOWERINGS, SHAPE_ONLY
from mlpot.compiler.lanes.memory import Memory
from mlpot.compiler.lanes.preparation import Preparation, tensors_in
from mlpot.compiler.lanes.program import Buffer, Literal, Program, leaves
from mlpot.errors import NotOneGraphError

_DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool)


class Recorder(TorchDispatchMode):
    """Within it, `mlpot.compiler.values` hides the values of all that depends on `inputs`.

    Attributes:
        wants_guards: False asks the code to leave out its provisions for masked infinities, for speed.
        float32_sources: The types of the inputs of float32 results. torch makes one of `0.5 * numbers`.
    """

    maximum_statements = 5000

    def __init__(self, inputs: Sequence[Tensor], wants_guards: bool, preparation: Preparation) -> None:
        super().__init__()
        self.wants_guards = wants_guards
        self.float32_sources: set[torch.dtype] = set()
        self._memory, self._preparation = Memory(preparation), preparation
        self._real = inputs[0].detach().numpy().dtype
        self._memory.program.arguments += [self._memory.new(tensor).buffer for tensor in inputs]
        self.varies = self._memory.varies

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it would import it, which takes as long as importing torch.
        return False

    def finish(self, outputs: Sequence[Tensor]) -> Program:
        memory = self._memory
        memory.program.arguments += map(self._output, outputs)
        for leaf in (leaf for statement in memory.program.statements for leaf in leaves(statement.value)):
            if isinstance(leaf, Literal):
                if leaf.kind == "i" and math.isfinite(leaf.value):
                    require_fitting(leaf.value, self._real)
            elif leaf.buffer.kind == "i" and leaf.buffer.values is not None:
                require_fitting(leaf.buffer.values, self._real)
        return memory.program

    def _output(self, tensor: Tensor) -> Buffer:
        target = self._memory.new(torch.empty(tensor.shape, dtype=tensor.dtype))
        self._memory.program.add(tuple(tensor.shape), target, self._memory.read(tensor, tensor.shape))
        return target.buffer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = tensors_in((*args, *kwargs.values()))
        if (
            isinstance(torch._C._current_autograd_node(), BackwardCFunction)
            and not self._preparation.are_random
        ):
            # A custom gradient is Python code in which `ValueReads` is off.
            self._preparation.bake()
        if name in SHAPE_ONLY:
            return func(*args, **kwargs)
        if not any(map(self.varies, tensors)):
            if any(map(self._preparation.follows, tensors)):
                return self._preparation.call(func, args, kwargs, tensors)
            return func(*args, **kwargs)
        if func.is_view:
            # `to`, `reshape` and `contiguous` count as views, but may copy, and a copy must be recorded.
            views = func(*args, **kwargs)
            if all(self.varies(x) or not x.numel() for x in tensors_in([views])):
                return views
        if len(self._memory.program.statements) > self.maximum_statements:
            raise NotOneGraphError(f"it has more than the limit of {self.maximum_statements:,} operations")
        if any(tensor.is_complex() for tensor in tensors):
            raise NotOneGraphError("it uses complex numbers")
        if name.endswith("_") and not name.startswith("__"):
            with self:
                values = args[1] if name == "copy_" else getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            self._memory.overwrite(args[0], values)
            return args[0]
        if func.namespace == "prims":
            # Namesakes of those that are lowered, with other arguments.
            raise NotOneGraphError(f"the operation {func} has no vectorized form")
        if name in CHOICES:
            with self:
                result = CHOICES[name](self.varies, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if name in LOWERINGS:
            result = func(*args, **kwargs)
            if result.is_complex():
                raise NotOneGraphError("it uses complex numbers")
            if result.dtype not in _DTYPES:
                raise NotOneGraphError(f"it uses {result.dtype}, which has no vectorized form")
            if result.dtype == torch.float32:
                self.float32_sources.update(x.dtype for x in tensors if self.varies(x))
            if result.numel():
                LOWERINGS[name](self._memory, func, result, *args, **kwargs)
            return result
        with self:
            result = DECOMPOSITIONS.get(name, func.decompose)(*args, **kwargs)
            if result is NotImplemented:
                # Imported only here, since it takes a second.
                from torch._decomp import decomposition_table

                result = decomposition_table.get(func, lambda *_, **__: result)(*args, **kwargs)
        if result is NotImplemented:
            raise NotOneGraphError(f"the operation {name} has no vectorized form")
        return result


def require_fitting(integers: ArrayLike, real: DTypeLike) -> None:
    """Integers are as wide as the floats, and those that are read at run time pass through a double."""
    limit = 2**53 if np.dtype(real) == np.float64 else 2**31
    if np.abs(np.asarray(integers, float)).max(initial=0) >= limit:
        raise NotOneGraphError("it uses integers that are too large for a kernel of this precision")
