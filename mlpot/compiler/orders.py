"""A compiled function whose backward pass is another such function, built when it is first needed."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.inductor import InductorGraph, Tolerance, compare, largest_entry, require_compiler
from mlpot.compiler.modes import for_autograd, is_batched_gradient, is_transformed, with_autograd
from mlpot.compiler.policy import GRAPH_SECONDS, CompilePolicy, Cost
from mlpot.compiler.tracing import Trace
from mlpot.errors import CompileError, NotOneGraphError

Function = Callable[..., Sequence[Tensor]]
# Each is the index of an input and one of its axes.
Axes = Collection[tuple[int, int]]
Flags = tuple[bool, ...]
# Makes a policy for a derivative of the given order, or with 0 for the function itself.
Policies = Callable[[int], CompilePolicy]

# Each order has about three times the operations of the last.
_MOST_OPERATIONS = 15_000
# Inductor picks some loops by size, so one graph of a derivative may not serve wherever its parent does.
MOST_GRAPHS = 8
# Each set of outputs that gets a gradient has its own graph. A loss with derivatives in it needs a few, which
# are built on first use. `gradcheck` tries many, a few times each, so the rest wait until building pays.
_PROMPT_SETS = 3
_CALLS_PER_COMPARISON = 1024
_RELATIVE_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


class _PinnableTrace(Trace):
    _may_pin_sizes = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A tensor that the code itself makes from numbers is lifted. Any other would be frozen in the graph.
        lifts = torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.lift_fresh.default
        for node in self.graph.graph.find_nodes(op="get_attr"):
            if any(user.target not in lifts for user in node.users):
                raise NotOneGraphError(
                    "it reads a tensor from a place that cannot be watched: pass that as an argument"
                )
        inputs = {_memory_of(node) for node in self.graph.graph.find_nodes(op="placeholder")} - {None}
        for node in self.graph.graph.nodes:
            schema = getattr(node.target, "_schema", None)
            if schema and schema.is_mutable and _memory_of(node) in inputs:
                raise NotOneGraphError("it updates a tensor in place")


def _memory_of(node: torch.fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else None


class _Graph(InductorGraph):
    _tracer = _PinnableTrace

    def __init__(self, function: Function, inputs: Sequence[Tensor], varying: Axes) -> None:
        self._shapes, self._calls = [tensor.shape for tensor in inputs], 0
        self._last_accepted = self._shapes
        names = [
            [f"size_{k}_{axis}" if (k, axis) in varying and size > 1 else None for axis, size in enumerate(s)]
            for k, s in enumerate(self._shapes)
        ]
        super().__init__(function, inputs, names, Tolerance(0), _MOST_OPERATIONS)

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self._last_accepted:
            for names, shape, first in zip(self._axis_names, shapes, self._shapes, strict=True):
                if any(name is None and a != b for name, a, b in zip(names, shape, first, strict=True)):
                    return False
            if not super().accepts(inputs):
                return False
            self._last_accepted = shapes
        return True

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._calls += 1
        self._dtypes = {tensor.dtype for tensor in inputs}
        return super().__call__(inputs)

    def _will_compare(self, sizes: tuple[int, ...]) -> bool:
        # Ever more rarely, for code that reads something which no one can watch, such as a file.
        is_due = self._calls.bit_count() == 1 or self._calls % _CALLS_PER_COMPARISON == 0
        return is_due or super()._will_compare(sizes)

    def _compare(self, compiled: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
        compare(compiled, eager, tolerance_for(eager, self._dtypes))


def tolerance_for(outputs: Sequence[Tensor], input_dtypes: Collection[torch.dtype]) -> Tolerance:
    """What rounding explains. An output that cancels to nothing is as noisy as its largest neighbor."""
    dtypes = {*input_dtypes, *(tensor.dtype.to_real() for tensor in outputs)}
    relative = max((_RELATIVE_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    sizes = [largest_entry(tensor) for tensor in outputs if tensor.is_floating_point()]
    return Tolerance(relative, floor=1e-2 * max([1.0, *sizes]))


class Order:
    """A function of tensors, or one of its vector-Jacobian products, for ordinary autograd to call.

    Args:
        function: Pure, and itself differentiable by ordinary autograd.
        varying: The axes whose sizes are to be symbols.
        policies: Gives it, and each of its derivatives, a policy.
        differentiable: Which outputs have gradients. Left out, all have.
        order: Of derivative.

    Attributes:
        cost: What a build must repay. At first nothing, so that it builds on first use.
        unused: In a derivative, the inputs that the original function does not use.
    """

    def __init__(
        self,
        function: Function,
        varying: Axes,
        policies: Policies,
        differentiable: Flags = (),
        order: int = 0,
    ) -> None:
        self._function, self._varying, self._policies, self._order = function, varying, policies, order
        self.differentiable, self.policy, self.cost = differentiable, policies(order), Cost(0.0)
        self.unused: set[int] = set()
        self._graphs: list[_Graph] = []
        self._derivatives: dict[tuple[Flags, Flags], Order] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            return _Apply.apply(self, *inputs)
        return self.values(inputs)

    def build(self, inputs: Sequence[Tensor]) -> None:
        """Add a graph that holds at these sizes, or raise CompileError."""
        require_compiler(inputs[0].device)
        with torch.inference_mode(False), torch.no_grad():
            inputs = [for_autograd(tensor) for tensor in inputs]
            try:
                graph = _Graph(self._eagerly, inputs, self._varying)
            except CompileError:
                # Some code takes only true integers for sizes.
                if not self._varying:
                    raise
                graph = _Graph(self._eagerly, inputs, ())
        self._graphs.append(graph)

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        return any(graph.accepts(inputs) for graph in self._graphs)

    def values(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, with no gradients."""
        try:
            if graph := self._graph_for(inputs):
                return graph(inputs)
        except NotOneGraphError:
            pass  # Such as an index out of range, for which the function has the better message.
        except CompileError as error:
            advice = "If it reads something that has changed, earlier results may be stale"
            self._give_up(CompileError(f"{error}. {advice}"))
        start = perf_counter()
        outputs = self._eagerly(*inputs)
        self.cost.add(perf_counter() - start)
        return outputs

    def _graph_for(self, inputs: Sequence[Tensor]) -> _Graph | None:
        graph = next((graph for graph in self._graphs if graph.accepts(inputs)), None)
        if graph is not None or not self.policy.should_build(self.cost):
            return graph
        if len(self._graphs) == MOST_GRAPHS:
            self.policy.failed(NotOneGraphError(f"it has needed graphs for {MOST_GRAPHS} sets of sizes"))
            return None
        try:
            self.build(inputs)
        except CompileError as error:
            self._give_up(error)
            return None
        return self._graphs[-1]

    def gradients(
        self, inputs: Sequence[Tensor], wanted: Flags, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """One for each input: None where it is not wanted, or the original function does not use it."""
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if not given:
            return [None] * len(inputs)
        key = wanted, tuple(cotangent is not None for cotangent in cotangents)
        if key not in self._derivatives:
            self._derivatives[key] = self._derivative(*key, given)
        derivative = self._derivatives[key]
        run = (
            derivative.uncompiled if is_transformed() or any(map(is_batched_gradient, given)) else derivative
        )
        found = iter(run([*inputs, *given]))
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        return [None if k in derivative.unused else gradient for k, gradient in enumerate(gradients)]

    def _derivative(self, wanted: Flags, present: Flags, cotangents: Sequence[Tensor]) -> "Order":
        # The sizes of the cotangents get tied to those of the outputs as the graph is recorded.
        axes = {(len(wanted) + k, axis) for k, x in enumerate(cotangents) for axis in range(x.ndim)}
        varying = {*self._varying, *axes} if self._varying else ()
        unused: set[int] = set()
        product = partial(_product, self._function, wanted, present, unused)
        derivative = Order(product, varying, self._policies, order=self._order + 1)
        # As in eager mode, what the function never uses gets no gradient. Higher derivatives that vanish
        # are zeros, where eager mode would raise.
        derivative.unused = self.unused if self._order else unused
        if len(self._derivatives) >= _PROMPT_SETS:
            derivative.cost = Cost(GRAPH_SECONDS)
        return derivative

    def uncompiled(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A derivative by torch's own operations, for a transform that must see them."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that no gradient counts the paths by which one input was made from another.
            return self._function(*(x.view_as(x) if x.requires_grad else x for x in inputs), keep=keeps_graph)

    def _eagerly(self, *inputs: Tensor) -> list[Tensor]:
        with with_autograd():
            outputs = self._function(*map(for_autograd, inputs))
        # Each in memory of its own, since autograd and the user may write to them.
        return [output.detach().clone(memory_format=torch.contiguous_format) for output in outputs]

    def _give_up(self, error: CompileError) -> None:
        self._graphs = []
        self.policy.failed(error)


def _product(
    function: Function, wanted: Flags, present: Flags, unused: set[int], *tensors: Tensor, keep: bool = True
) -> list[Tensor]:
    """From the function's inputs and the cotangents that are `present`, the gradients that are `wanted`.

    It repeats the function's work, so that it depends on nothing but these, and can be differentiated in
    turn. An input that has no gradient gets zeros, and is added to `unused`.
    """
    inputs, cotangents = tensors[: len(wanted)], tensors[len(wanted) :]
    chosen = [k for k, is_wanted in enumerate(wanted) if is_wanted]
    variables = [inputs[k] if inputs[k].requires_grad else inputs[k].requires_grad_() for k in chosen]
    outputs = [output for output, is_present in zip(function(*inputs), present, strict=True) if is_present]
    if [output.shape for output in outputs] != [cotangent.shape for cotangent in cotangents]:
        raise CompileError("the shapes of its results have changed since the forward pass")
    live = [k for k, output in enumerate(outputs) if output.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(variables)
    if live:
        outputs, weights = [outputs[k] for k in live], [cotangents[k] for k in live]
        found = torch.autograd.grad(outputs, variables, weights, create_graph=keep, allow_unused=True)
    unused.update(k for k, gradient in zip(chosen, found, strict=True) if gradient is None)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(variables, found, strict=True)]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Order, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Autograd would refuse to let the user write to an output that is a view of some buffer.
        outputs = tuple(output.detach() for output in order.values(inputs))
        context.order = order
        context.save_for_backward(*inputs)
        # A zero in place of a missing cotangent could meet an infinite derivative.
        context.set_materialize_grads(False)
        pairs = zip(outputs, order.differentiable, strict=False)
        context.mark_non_differentiable(*(output for output, has_gradient in pairs if not has_gradient))
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.order.gradients(context.saved_tensors, context.needs_input_grad[1:], cotangents)
