"""Recording a function of tensors as one graph whose sizes are symbols."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mlpot.errors import MLPotError, NotOneGraphError

AxisNames = Sequence[Sequence[str | None]]

# Inductor takes minutes on larger graphs. Unrolled Python loops are what make them.
MAXIMUM_OPERATIONS = 3000


def named_sizes(inputs: Sequence[Tensor], axis_names: AxisNames) -> dict[str, int]:
    return {
        name: size
        for tensor, names in zip(inputs, axis_names, strict=True)
        for name, size in zip(names, tensor.shape, strict=False)
        if name is not None
    }


class Trace:
    """A graph that takes each named size, then the tensors.

    Tracing runs on tensors without values, so code that branches on one cannot leave a stale path in
    the graph: it raises `NotOneGraphError`.
    """

    # Whether the code may pin a named size to its present value, so that the graph holds for that alone.
    _may_pin_sizes = False

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        axis_names: AxisNames,
        most_operations: int = MAXIMUM_OPERATIONS,
    ) -> None:
        from torch._dynamo.source import LocalSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        # Duck shaping would merge two sizes that only happen to be equal in the example.
        self._shapes = ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.fake_mode = FakeTensorMode(
            shape_env=self._shapes, allow_non_fake_inputs=True, static_shapes=True
        )
        self._symbols = []
        sizes: dict[str | None, Any] = {}
        for name, size in named_sizes(inputs, axis_names).items():
            source = LocalSource(name)
            self._symbols.append(self._shapes.create_symbol(size, source, DimDynamic.DYNAMIC))
            sizes[name] = self._shapes.create_symintnode(self._symbols[-1], hint=size, source=source)
        self.inputs = list(sizes.values())
        with self.fake_mode:
            for tensor, names in zip(inputs, axis_names, strict=True):
                shape = [sizes.get(name, size) for name, size in zip(names, tensor.shape, strict=False)]
                shape += tensor.shape[len(names) :]
                self.inputs.append(torch.empty(shape, dtype=tensor.dtype, device=tensor.device))

        def flat(*arguments: Any) -> list[Tensor]:
            return list(function(*arguments[len(sizes) :]))

        try:
            with torch.no_grad():
                self.graph = make_fx(flat, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*self.inputs)
        except Exception as error:
            raise NotOneGraphError(_explain(error)) from error
        _transpose_before_multiplying(self.graph.graph)
        self.graph.graph.eliminate_dead_code()
        self.graph.recompile()
        if (operations := len(self.graph.graph.nodes)) > most_operations:
            raise NotOneGraphError(
                f"its graph has {operations:,} operations, and the limit is {most_operations:,}"
            )
        # Such a graph would need building again whenever a neighbor came or went.
        pinned = any(guard.expr.is_Equality and guard.expr.rhs.is_number for guard in self._shapes.guards)
        if pinned and not self._may_pin_sizes:
            raise NotOneGraphError(
                "it uses the size of an array as a Python integer, as len() and range() do"
            )
        self.holds_at = lru_cache(maxsize=256)(self._holds_at)

    def _holds_at(self, sizes: tuple[int, ...]) -> bool:
        """Whether these sizes meet all that tracing and Inductor assumed of the symbols."""
        from sympy import Integer

        values = {symbol: Integer(size) for symbol, size in zip(self._symbols, sizes, strict=True)}
        return all(size > 1 for size in sizes) and all(
            bool(guard.expr.xreplace(values)) for guard in self._shapes.guards
        )


def _transpose_before_multiplying(graph: torch.fx.Graph) -> None:
    """Rewrite (A B)ᵀ as Bᵀ Aᵀ, which gradients of batched products are full of.

    BLAS transposes its inputs for free, while a loop that reads a transposed result does not vectorize.
    """
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        product, *axes = node.args
        if product.target is aten.bmm.default and len(product.users) == 1 and {a % 3 for a in axes} == {1, 2}:
            with graph.inserting_before(node):
                left, right = (graph.call_function(aten.transpose.int, (side, 1, 2)) for side in product.args)
                node.replace_all_uses_with(graph.call_function(aten.bmm.default, (right, left)))
    # The result is laid out differently now, so what was a view of it may need a copy.
    for view in (aten.view.default, aten._unsafe_view.default):
        for node in graph.find_nodes(op="call_function", target=view):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(aten.reshape.default, node.args))


def _explain(error: BaseException) -> str:
    if isinstance(error, MLPotError):
        return str(error)
    if any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape")):
        return "its path or an array's size depends on the values"
    return f"tracing failed with {type(error).__name__}: " + str(error).strip().partition("\n")[0]
