"""Recording the kernels that train a site potential, whose weights they read from one array.

With the loss's gradients `a` by a site's energy E and `u` by the pair gradients ∂E/∂r, that by the weights is
the gradient of a E + u·∂E/∂r. So a step has two sweeps. The first gives energies and pair gradients, and the
second that gradient. Each goes forward through all stages but the last, and then backward through all.
"""

import copy
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlpot.compiler.lanes.cpp import render
from mlpot.compiler.lanes.preparation import Preparation
from mlpot.compiler.lanes.schedule import schedule
from mlpot.compiler.lanes.source import Source
from mlpot.compiler.lanes.weight_gradients import SummingRecorder, Sums
from mlpot.core.local import LocalPotential
from mlpot.core.staged import Handed, StagedPotential
from mlpot.errors import NotOneGraphError
from mlpot.kernels.samples import made_up_site

# Counts of neighbors that equal no other size.
COUNTS = 11, 13


class Rows(IntEnum):
    """What an array has a row for. A message is written in its pair's row, and read from the mirror's."""

    ATOM, PAIR, MIRROR = range(3)


class Layout(NamedTuple):
    rows: Rows
    shape: tuple[int, ...] = ()


class Pass(NamedTuple):
    sources: list[Source]  # for each of `COUNTS`
    inputs: list[Layout]
    outputs: list[Layout]
    # For each table, the places of its entries among the flattened weights, or None if it is constant.
    places: list[np.ndarray | None]


def trained_tensors(term: LocalPotential) -> dict[str, Tensor]:
    """Its parameters and what its modules have `derived` from those, where they need a gradient."""
    found: dict[str, Tensor] = dict(term.named_parameters())
    for prefix, module in term.named_modules():
        if (derive := getattr(module, "derived", None)) is not None:
            found |= {f"{prefix}:{name}": tensor for name, tensor in derive().items()}
    return {name: tensor for name, tensor in found.items() if tensor.requires_grad}


class Passes:
    """Records them, each when it is asked for.

    Attributes:
        sizes: Of the `trained_tensors`, in the order in which they are flattened.
        sums: Where the kernels add up the gradients by those. It is complete after the last recording.
    """

    def __init__(self, term: LocalPotential) -> None:
        self.stages, pair_width, site_width = term.sizes if isinstance(term, StagedPotential) else (1, 0, 0)
        self._given = [Layout(Rows.MIRROR, (pair_width,)), Layout(Rows.PAIR, (pair_width,))]
        self._given.append(Layout(Rows.ATOM, (site_width,)))
        self._models = [_with_random_weights(term, scale) for scale in (1.0, 1.01)]
        self.sizes = {name: tensor.numel() for name, tensor in self._models[0][1].items()}
        self.sums = Sums()
        numbers = torch.arange(1, 1 + sum(self.sizes.values())).split(list(self.sizes.values()))
        shapes = zip(self._models[0][1].items(), numbers, strict=True)
        self._numbers = {name: own.view_as(tensor) for (name, tensor), own in shapes}

    def record(self, stage: int, sweep: int, is_backward: bool) -> Pass:
        """Its inputs are a site and what the stage is handed, and in sweep 1 the tangents of the vectors and
        of that. Going backward, there follow the energy's gradients by what the stage hands on, and in sweep
        1 the loss's gradients by the same, or by the energy.

        Going forward, the outputs are what it hands on, or in sweep 1 the tangents of that. Going backward
        they are the energy and the gradients by the vectors, in sweep 0 alone, and by what it was handed.
        """
        given, is_last = self._given * (stage > 0), stage == self.stages - 1
        handed = [Layout(min(rows, Rows.PAIR), shape) for rows, shape in self._given]
        vectors, energy = Layout(Rows.PAIR, (3,)), Layout(Rows.ATOM)
        inputs, outputs = [vectors, energy, Layout(Rows.PAIR), *given, *[vectors, *given] * sweep], handed
        if is_backward:
            inputs += [energy] * sweep if is_last else self._given * (1 + sweep)
            outputs = [energy, vectors] * (1 - sweep) + handed * (stage > 0)
        function = partial(_outputs, stage, sweep, is_backward)
        (source, places), (other, _) = map(partial(self._recorded, function, inputs), self._models, COUNTS)
        if source.template != other.template or [x.size for x in source.tables] != [
            x.size for x in other.tables
        ]:
            raise NotOneGraphError("its kernels have another form for each count of neighbors")
        return Pass([source, other], inputs, outputs, places)

    def _recorded(
        self, function: Callable[..., Any], layouts: Sequence[Layout], model: Any, count: int
    ) -> tuple[Source, list[np.ndarray | None]]:
        term, weights = model
        site, random = made_up_site(count, term.elements, term.cutoff), np.random.default_rng(0)
        rest = [random.normal(0, 0.1, (count,) * (rows != Rows.ATOM) + shape) for rows, shape in layouts[3:]]
        inputs = [torch.tensor(array, dtype=term.dtype) for array in (*site[:3], *rest)]
        preparation = Preparation(weights, are_random=True)
        with SummingRecorder(inputs, preparation, self.sums) as recorder, _JoiningBySplits():
            outputs, gradients = function(term, weights, *inputs)
        with torch.no_grad():
            for name, gradient in gradients.items():
                recorder.add(gradient.detach(), self._numbers[name])
            source = render(schedule(recorder.finish([output.detach() for output in outputs])))
        # Run on the weights' numbers, the steps that fill the tables show where each entry is from.
        tables = preparation.run({name: numbers.to(term.dtype) for name, numbers in self._numbers.items()})
        flat = torch.cat([tensor.detach().flatten() for tensor in weights.values()]).numpy()
        places = [tables[x].long().numpy().ravel() - 1 if x.from_weights else None for x in source.tables]
        for table, own in zip(source.tables, places, strict=True):
            if own is not None and not np.array_equal(flat.take(own, mode="clip"), np.asarray(table.values)):
                raise NotOneGraphError("it computes with its weights alone, outside of `derived`")
        return source, places


def _with_random_weights(term: LocalPotential, scale: float) -> tuple[LocalPotential, dict[str, Tensor]]:
    """A copy whose `trained_tensors` are independent of each other, and those.

    Its stored buffers are multiplied by `scale`. What differs between two recordings is read at run time, so
    one compiled kernel serves all data.
    """
    copied, generator = copy.deepcopy(term), torch.Generator().manual_seed(0)
    stored = copied.state_dict(keep_vars=True)
    for name, buffer in copied.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.mul_(scale)
    for module in copied.modules():
        if (derive := getattr(module, "derived", None)) is not None:
            leaves = {
                name: x.detach().contiguous().clone().requires_grad_(x.requires_grad)
                for name, x in derive().items()
            }
            vars(module)["derived"] = leaves.copy
    weights = trained_tensors(copied)
    for tensor in weights.values():
        tensor.detach().uniform_(0.05, 0.1, generator=generator)
    return copied, weights


def _outputs(
    stage: int, sweep: int, is_backward: bool, term: Any, weights: dict[str, Tensor], *inputs: Tensor
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """Those of a pass, and its gradients by the weights."""
    (vectors, number, numbers), count = inputs[:3], 3 * (stage > 0)
    given, rest = inputs[3 : 3 + count], inputs[3 + count :]
    by = [tensor.requires_grad_() for tensor in (vectors, *given)]
    tangents, rest = rest[: sweep * len(by)], rest[sweep * len(by) :]
    # One element's number is built in, which spares looking anything up.
    site = [vectors] + [
        x.long() if len(term.elements) > 1 else torch.full(x.shape, *term.elements) for x in (number, numbers)
    ]
    found = (
        term.site_stage(stage, *site, Handed(*given) if stage else None)
        if term.has_stages
        else term.site_energy(*site)
    )
    results = list(found) if isinstance(found, Handed) else [found]
    if not (sweep or is_backward):
        return results, {}
    gradient = partial(torch.autograd.grad, materialize_grads=True)
    if not is_backward:
        # A gradient is linear in its seeds, and its own gradient by those is the tangent.
        seeds = [result.detach().clone().requires_grad_() for result in results]
        return gradient(gradient(results, by, seeds, create_graph=True), seeds, tangents), {}
    is_last = len(results) == 1
    # Times a constant one, the weights would make products of their own.
    seeds = [0 * number + 1] if is_last else list(rest[:3])
    gradients = gradient(results, by, seeds, create_graph=bool(sweep))
    if not sweep:
        return [results[0] if is_last else vectors.new_zeros(()), *gradients], {}
    ends = [
        pair
        for pair in zip((*results, *gradients), (*rest[-len(results) :], *tangents), strict=True)
        if pair[0].requires_grad
    ]
    outputs, seeds = map(list, zip(*ends, strict=True))
    second = torch.autograd.grad(outputs, [*given, *weights.values()], seeds, allow_unused=True)
    by_weight = zip(weights, second[count:], strict=True)
    return second[:count], {name: each for name, each in by_weight if each is not None}


class _JoiningBySplits(TorchFunctionMode):
    """torch's gradient of `stack` or `cat` takes each part alone, and its own then adds up a whole array for each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.stack or func is torch.cat:
            return _Join.apply(func, [*args[1:], *(kwargs or {}).values(), 0][0], *args[0])
        return func(*args, **(kwargs or {}))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, join: Callable[..., Tensor], axis: int, *parts: Tensor) -> Tensor:
        context.axis, context.sizes = (
            axis,
            [part.shape[axis] for part in parts] if join is torch.cat else None,
        )
        return join(parts, axis)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        axis, sizes = context.axis, context.sizes
        return None, None, *(gradient.split(sizes, axis) if sizes else gradient.unbind(axis))
