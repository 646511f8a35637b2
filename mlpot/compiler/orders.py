"""A compiled function whose backward pass is another such function, built when it is first needed."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.inductor import InductorGraph, Tolerance, compare, largest_entry, require_compiler
from mlpot.compiler.modes import for_autograd, is_batched_gradient, is_transformed, with_autograd
from mlpot.compiler.tracing import Trace
from mlpot.errors import CompileError, NotOneGraphError

Function = Callable[..., Sequence[Tensor]]
# Each is the index of an input and one of its axes.
Axes = Collection[tuple[int, int]]
Flags = tuple[bool, ...]

# Each order has about three times the operations of the last.
_MOST_OPERATIONS = 15_000
# Inductor picks some loops by size, so one graph of a derivative may not serve wherever its parent does.
_MOST_GRAPHS = 6
# Each set of outputs that gets a gradient has its own graph. `gradcheck` tries many sets, a few times each,
# so all but the first few must show that they will repay the build.
_PROMPT_SETS, _CALLS_TO_REPAY = 3, 200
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
        warn: Is told why the function will run eagerly.
        differentiable: Which outputs have gradients. Left out, all have.
    """

    def __init__(
        self, function: Function, varying: Axes, warn: Callable[[str], None], differentiable: Flags = ()
    ) -> None:
        self._function, self._varying, self._warn = function, varying, warn
        self.differentiable = differentiable
        self._graphs: list[_Graph] = []
        self._builds_left, self._eager_calls_left = _MOST_GRAPHS, 0
        self._derivatives: dict[tuple[Flags, Flags], _Derivative] = {}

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

    @property
    def has_failed(self) -> bool:
        return not (self._graphs or self._builds_left)

    def values(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, with no gradients."""
        graph = next((graph for graph in self._graphs if graph.accepts(inputs)), None)
        try:
            if graph is None and self._eager_calls_left:
                self._eager_calls_left -= 1
            elif graph is None and self._builds_left:
                self._builds_left -= 1
                self.build(inputs)
                graph = self._graphs[-1]
            elif graph is None and self._graphs:
                self._warn(f"it has needed graphs for {_MOST_GRAPHS} sets of sizes")
        except CompileError as error:
            self._give_up(str(error))
        try:
            if graph is not None:
                return graph(inputs)
        except NotOneGraphError:
            pass  # Such as an index out of range, for which the function has the better message.
        except CompileError as error:
            self._give_up(f"{error}. If it reads something that has changed, earlier results may be stale")
        return self._eagerly(*inputs)

    def gradients(
        self, inputs: Sequence[Tensor], wanted: Flags, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """One for each input: None where it is not wanted, or the original function does not use it."""
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if not given:
            return [None] * len(inputs)
        key = wanted, tuple(cotangent is not None for cotangent in cotangents)
        if key not in self._derivatives:
            # The sizes of the cotangents get tied to those of the outputs as the graph is recorded.
            axes = {(len(inputs) + k, axis) for k, x in enumerate(given) for axis in range(x.ndim)}
            self._derivatives[key] = _Derivative(self, *key, {*self._varying, *axes} if self._varying else ())
            self._derivatives[key]._eager_calls_left = _CALLS_TO_REPAY * (
                len(self._derivatives) > _PROMPT_SETS
            )
        derivative = self._derivatives[key]
        run = (
            derivative.uncompiled if is_transformed() or any(map(is_batched_gradient, given)) else derivative
        )
        found = iter(run([*inputs, *given]))
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        return [None if k in derivative.unused else gradient for k, gradient in enumerate(gradients)]

    def _eagerly(self, *inputs: Tensor) -> list[Tensor]:
        with with_autograd():
            outputs = self._function(*map(for_autograd, inputs))
        # Each in memory of its own, since autograd and the user may write to them.
        return [output.detach().clone(memory_format=torch.contiguous_format) for output in outputs]

    def _give_up(self, reason: str) -> None:
        self._graphs, self._builds_left = [], 0
        self._warn(reason)


class _Derivative(Order):
    """From its parent's inputs and the cotangents that are `present`, to the gradients that are `wanted`.

    It repeats the parent's work, so that it depends on nothing but these, and can be differentiated in turn.
    """

    def __init__(self, parent: Order, wanted: Flags, present: Flags, varying: Axes) -> None:
        self._is_first = not isinstance(parent, _Derivative)
        self._order: int = parent._order + 1 if isinstance(parent, _Derivative) else 1
        self._tell: Callable[[str], None] = parent._tell if isinstance(parent, _Derivative) else parent._warn
        # As in eager mode, what the function never uses gets no gradient. Higher derivatives that vanish
        # are zeros, where eager mode would raise.
        self.unused: set[int] = parent.unused if isinstance(parent, _Derivative) else set()
        super().__init__(
            partial(self._product, parent._function, wanted, present),
            varying,
            lambda reason: self._tell(f"in a derivative of order {self._order}, {reason}"),
        )

    def uncompiled(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """By torch's own operations, for a transform that must see them."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that no gradient counts the paths by which one input was made from another.
            outputs = self._function(
                *(x.view_as(x) if x.requires_grad else x for x in inputs), keep=keeps_graph
            )
        return outputs

    def _product(
        self, function: Function, wanted: Flags, present: Flags, *tensors: Tensor, keep: bool = True
    ) -> list[Tensor]:
        inputs, cotangents = tensors[: len(wanted)], tensors[len(wanted) :]
        chosen = [k for k, is_wanted in enumerate(wanted) if is_wanted]
        variables = [inputs[k] if inputs[k].requires_grad else inputs[k].requires_grad_() for k in chosen]
        outputs = [
            output for output, is_present in zip(function(*inputs), present, strict=True) if is_present
        ]
        if any(
            output.shape != cotangent.shape for output, cotangent in zip(outputs, cotangents, strict=True)
        ):
            raise CompileError("the shapes of its results have changed since the forward pass")
        live = [k for k, output in enumerate(outputs) if output.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(variables)
        if live:
            found = torch.autograd.grad(
                [outputs[k] for k in live],
                variables,
                [cotangents[k] for k in live],
                create_graph=keep,
                allow_unused=True,
            )
        if self._is_first:
            self.unused.update(k for k, gradient in zip(chosen, found, strict=True) if gradient is None)
        return [torch.zeros_like(x) if g is None else g for x, g in zip(variables, found, strict=True)]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Order, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Autograd would refuse to let the user write to an output that is a view of some buffer.
        outputs = tuple(output.detach() for output in order.values(inputs))
        context.order = order
        context.save_for_backward(*inputs)
        # A zero in place of a missing cotangent could meet an infinite slope.
        context.set_materialize_grads(False)
        pairs = zip(outputs, order.differentiable, strict=False)
        context.mark_non_differentiable(*(output for output, has_gradient in pairs if not has_gradient))
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.order.gradients(context.saved_tensors, context.needs_input_grad[1:], cotangents)
