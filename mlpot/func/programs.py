"""One call of a compiled function: eagerly, or as a program that holds for calls like it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import is_
from typing import Any

import torch
from torch import Tensor

from mlpot.compiler.inductor import ONE_AT_A_TIME, compare
from mlpot.compiler.modes import (
    with_autograd,
    write_counts,
)
from mlpot.compiler.orders import Axes, Order, tolerance_for
from mlpot.errors import NotOneGraphError
from mlpot.func.reads import Reads
from mlpot.func.trees import flatten, is_plain, kinds_in, plain_key, rebuild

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
        self.leaves, self.structure = flatten(self.arguments)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        objects = [leaf for leaf in self.leaves if _is_object(leaf)]
        self.roots = [function, *objects, *kinds_in(self.structure)]
        self.key = self.structure, _leaves_key(self.leaves)

    def eagerly(self) -> tuple[Any, str]:
        """The function's result, and what it did to its arguments, if anything."""
        wants_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with uncompiled():
            copies = {id(x): x.detach().clone() for x in self.tensors if x.is_inference()}
            leaves = [copies.get(id(leaf), leaf) for leaf in self.leaves]
            args, kwargs = arguments = rebuild(self.structure, leaves) if copies else self.arguments
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            counts = write_counts(tensors)
            result = self.function(*args, **kwargs)
        after, structure = flatten(arguments)
        effect = "" if structure == self.structure and all(map(is_, after, leaves)) else "changes an argument"
        if write_counts(tensors) != counts:
            effect = "writes to an argument"
            with torch.inference_mode():
                for original in (tensor for tensor in self.tensors if id(tensor) in copies):
                    original.copy_(copies[id(original)])
        outputs, structure = flatten(result)
        if not wants_graph and any(isinstance(x, Tensor) and x.grad_fn is not None for x in outputs):
            result = rebuild(structure, [x.detach() if isinstance(x, Tensor) else x for x in outputs])
        return result, effect


def _is_object(leaf: Any) -> bool:
    return not (isinstance(leaf, Tensor) or is_plain(leaf))


def _leaves_key(leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    return tuple([Tensor if isinstance(x, Tensor) else plain_key(x) if is_plain(x) else None for x in leaves])


class Program:
    """One path through the function, from each distinct tensor that it reads to those that it returns."""

    def __init__(self, call: Arguments, reads: Reads, tensors: Sequence[Tensor], result: Any) -> None:
        self._reads, self._structure = reads, call.structure
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        position = {id(tensor): k for k, tensor in enumerate(tensors)}
        self._arguments = [position[id(tensor)] for tensor in call.tensors]
        self._captured = {id(tensor): position[id(tensor)] for tensor in reads.tensors}
        # After the eager call, so with those that the function itself has made to require a gradient.
        self._variables = [k for k, tensor in enumerate(tensors) if tensor.requires_grad]
        outputs, self._result_structure = flatten(result)
        for output in filter(_is_object, outputs):
            raise NotOneGraphError(f"it returns a {type(output).__name__}, which a graph cannot make")
        self._results = [Tensor if isinstance(output, Tensor) else output for output in outputs]

    def build(
        self, tensors: Sequence[Tensor], result: Any, varying: Axes, warn: Callable[[str], None]
    ) -> None:
        try:
            with with_autograd():
                outputs = self._run(*(tensor.detach().clone() for tensor in tensors))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise NotOneGraphError(
                f"it fails on tensors that are cut off from their history: {cause}"
            ) from error
        self.order = Order(self._run, varying, warn, tuple(output.requires_grad for output in outputs))
        self.order.build(tensors)
        # Only the real call shows what the function's own derivatives owe to the history of its arguments.
        expected = [leaf.detach() for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
        with torch.no_grad():
            compare(self.order(tensors), expected, tolerance_for(expected, {x.dtype for x in tensors}))

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            tensors = [x.clone() if x.is_inference() else x for x in tensors]
            for index in self._variables:
                tensors[index].requires_grad_()
        outputs = iter(self.order(tensors))
        return rebuild(self._result_structure, [next(outputs) if x is Tensor else x for x in self._results])

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        """The function as it was, even if a global has changed between a call and its backward pass."""
        for index in self._variables:
            if not tensors[index].requires_grad:
                tensors[index].requires_grad_()
        given = (tensors[index] for index in self._arguments)
        stand_ins = {key: tensors[index] for key, index in self._captured.items()}
        with ONE_AT_A_TIME, self._reads.places.restored(stand_ins), uncompiled():
            function, *rest = self._reads.roots
            objects = iter(rest)
            leaves = [
                next(given) if x is Tensor else x if is_plain(x) else next(objects) for x in self._leaves
            ]
            args, kwargs = rebuild(self._structure, leaves)
            outputs, structure = flatten(function(*args, **kwargs))
        results = [Tensor if isinstance(output, Tensor) else output for output in outputs]
        if structure != self._result_structure or _leaves_key(results) != _leaves_key(self._results):
            raise NotOneGraphError("it returns Python values that change from call to call")
        return [output for output in outputs if isinstance(output, Tensor)]
