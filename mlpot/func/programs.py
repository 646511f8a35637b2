"""One call of a compiled function: eagerly, or as a program that holds for calls like it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import is_
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.inductor import ONE_AT_A_TIME, compare
from mlpot.compiler.modes import with_autograd, write_counts
from mlpot.compiler.orders import Axes, Order, Policies, tolerance_for
from mlpot.errors import NotOneGraphError
from mlpot.func.reads import Reads
from mlpot.func.trees import kinds_in, split

# A compiled function that another one calls is part of that one's graph.
IS_INSIDE: ContextVar[bool] = ContextVar("inside a compiled function", default=False)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within it, autograd is on, and compiled functions run as they were written."""
    token = IS_INSIDE.set(True)
    try:
        with with_autograd():
            yield
    finally:
        IS_INSIDE.reset(token)


class Arguments:
    """The arguments of one call."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.arguments = function, (args, kwargs)
        self.tensors, self.template = split(self.arguments)
        self.roots = [function, *self.template.objects(), *kinds_in(self.template.structure)]

    def eagerly(self) -> tuple[Any, str]:
        """The function's result, and what it did to its arguments, if anything."""
        wants_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with uncompiled():
            copies = {id(x): x.detach().clone() for x in self.tensors if x.is_inference()}
            tensors = [copies.get(id(tensor), tensor) for tensor in self.tensors]
            args, kwargs = arguments = self.template.filled(tensors) if copies else self.arguments
            counts = write_counts(tensors)
            result = self.function(*args, **kwargs)
        after, template = split(arguments)
        same = all(map(is_, template.leaves + after, self.template.leaves + tensors))
        effect = "" if same and template.structure == self.template.structure else "changes an argument"
        if write_counts(tensors) != counts:
            effect = "writes to an argument"
            with torch.inference_mode():
                for original in (tensor for tensor in self.tensors if id(tensor) in copies):
                    original.copy_(copies[id(original)])
        outputs, template = split(result)
        if not wants_graph and any(output.grad_fn is not None for output in outputs):
            result = template.filled(output.detach() for output in outputs)
        return result, effect


class Program:
    """One path through the function, from each distinct tensor that it reads to those that it returns.

    Making one builds its graph, or raises CompileError. `result` is what the call gave eagerly.
    """

    def __init__(
        self,
        call: Arguments,
        reads: Reads,
        tensors: Sequence[Tensor],
        result: Any,
        varying: Axes,
        policies: Policies,
    ) -> None:
        self._reads, self._template = reads, call.template
        position = {id(tensor): k for k, tensor in enumerate(tensors)}
        self._arguments = [position[id(tensor)] for tensor in call.tensors]
        self._captured = {id(tensor): position[id(tensor)] for tensor in reads.tensors}
        # After the eager call, so with those that the function itself has made to require a gradient.
        self._variables = [k for k, tensor in enumerate(tensors) if tensor.requires_grad]
        expected, self._result = split(result)
        for output in self._result.objects():
            raise NotOneGraphError(f"it returns a {type(output).__name__}, which a graph cannot make")
        try:
            with with_autograd():
                outputs = self._run(*(tensor.detach().clone() for tensor in tensors))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise NotOneGraphError(
                f"it fails on tensors that are cut off from their history: {cause}"
            ) from error
        self.order = Order(self._run, varying, policies, tuple(output.requires_grad for output in outputs))
        self.order.build(tensors)
        # Only the real call shows what the function's own derivatives owe to the history of its arguments.
        with torch.no_grad():
            compare(self.order(tensors), expected, tolerance_for(expected, {x.dtype for x in tensors}))

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            tensors = [x.clone() if x.is_inference() else x for x in tensors]
            for index in self._variables:
                tensors[index].requires_grad_()
        return self._result.filled(self.order(tensors))

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        """The function as it was, even if a global has changed between a call and its backward pass."""
        for index in self._variables:
            if not tensors[index].requires_grad:
                tensors[index].requires_grad_()
        stand_ins = {key: tensors[index] for key, index in self._captured.items()}
        with ONE_AT_A_TIME, self._reads.places.restored(stand_ins), uncompiled():
            # Read in here, where a partial function that holds a tensor has been made anew.
            function, *objects = self._reads.roots
            args, kwargs = self._template.filled((tensors[index] for index in self._arguments), objects)
            outputs, template = split(function(*args, **kwargs))
        if template.key() != self._result.key():
            raise NotOneGraphError("it returns Python values that change from call to call")
        return outputs
