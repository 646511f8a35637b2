"""Recording a site's share of a training step, as kernels that read the weights from tables.

The step is one program: the site's energy and pair gradients, and then, from the loss's gradients by those,
its gradients by the weights. It is cut into parts wherever it needs something from other sites, which is at
the loss and at each exchange of messages.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlpot.compiler.lanes.parts import rendered_parts
from mlpot.compiler.lanes.preparation import Preparation
from mlpot.compiler.lanes.program import Buffer
from mlpot.compiler.lanes.source import Source
from mlpot.compiler.lanes.weight_gradients import SummingRecorder, Sums
from mlpot.core.local import LocalPotential
from mlpot.core.staged import StagedPotential
from mlpot.errors import NotOneGraphError
from mlpot.kernels.samples import made_up_site

# Counts of neighbors that equal no other size.
COUNTS = 37, 41


class Recorded(NamedTuple):
    """One part, for one count of neighbors."""

    source: Source
    # For each table, the places of its entries among the flattened weights, or None if it is constant.
    places: list[np.ndarray | None]
    starts: list[int]  # in the kept array: of its inputs, then of its outputs, then the end of that array


class Weights:
    """A call gives its parameters and what its modules have `derived` from those."""

    def __init__(self, term: LocalPotential) -> None:
        self._parameters: dict[str, Tensor] = dict(term.named_parameters())
        self._modules: dict[str, Any] = {name: x for name, x in term.named_modules() if hasattr(x, "derived")}

    def __call__(self) -> dict[str, Tensor]:
        derived = {
            f"{prefix}:{name}": x
            for prefix, part in self._modules.items()
            for name, x in part.derived().items()
        }
        return self._parameters | derived


class TrainingStep:
    """The first part takes a site. The first half ends with the energy and the pair gradients, and the
    second begins with the loss's gradients by them. Between any other two, messages are swapped.

    Attributes:
        parts: Each for both `COUNTS`.
        half: How many are in the first half. The second has fewer if the early stages are frozen.
        sizes: Of the trained `Weights`, in the order in which they are flattened.
        summed: For each entry of the array that the kernels add into, its weight's place plus one, or zero.
    """

    def __init__(self, term: LocalPotential) -> None:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            models, sums = [_with_random_weights(term, scale) for scale in (1.0, 1.01)], Sums()
            both = [_recorded(*model, count, sums) for model, count in zip(models, COUNTS, strict=True)]
        # Each swap is made once for the energy, and once for its gradient.
        self.half = 2 * term.sizes[0] - 1 if isinstance(term, StagedPotential) else 1
        self.parts = list(zip(*both, strict=True))
        self.real, self.summed = np.float64 if term.dtype == torch.float64 else np.float32, sums.weights()
        self.sizes = {name: tensor.numel() for name, tensor in models[0][1].items()}
        for part in self.parts:
            if len({(each.source.template, *(x.size for x in each.source.tables)) for each in part}) > 1:
                raise NotOneGraphError("its kernels have another form for each count of neighbors")


def _recorded(term: Any, weights: dict[str, Tensor], count: int, sums: Sums) -> list[Recorded]:
    site = [torch.tensor(x, dtype=term.dtype) for x in made_up_site(count, term.elements, term.cutoff)[:3]]
    flat = torch.cat([tensor.detach().flatten() for tensor in weights.values()])
    pieces = torch.arange(1, 1 + len(flat)).split([tensor.numel() for tensor in weights.values()])
    numbers = {name: piece.view_as(weights[name]) for name, piece in zip(weights, pieces, strict=True)}
    preparation = Preparation(weights, are_random=True)
    with SummingRecorder(site, preparation, sums) as recorder, _JoiningBySplits():
        gradients = _step(term, recorder, list(weights.values()), *site)
    with torch.no_grad():
        for gradient, own in zip(gradients, numbers.values(), strict=True):
            if gradient is not None:
                recorder.add(gradient.detach(), own)
    # Run on the weights' numbers, the steps that fill the tables show where each entry is from.
    tables = preparation.run({name: own.to(term.dtype) for name, own in numbers.items()})

    def places_of(table: Buffer) -> np.ndarray:
        places = tables[table].long().numpy().ravel() - 1
        if not np.array_equal(flat.numpy().take(places, mode="clip"), np.asarray(table.values)):
            raise NotOneGraphError("it computes with its weights alone, outside of `derived`")
        return places

    return [
        Recorded(source, [places_of(x) if x.from_weights else None for x in source.tables], starts)
        for source, starts in rendered_parts(recorder.parts(), recorder.target)
    ]


def _with_random_weights(term: LocalPotential, scale: float) -> tuple[LocalPotential, dict[str, Tensor]]:
    """A copy whose trained `Weights` are independent of each other, and those.

    Its stored buffers are multiplied by `scale`. What differs between two recordings is read at run time, so
    one compiled kernel serves other data of the same elements and cutoff.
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
    weights = {name: tensor for name, tensor in Weights(copied)().items() if tensor.requires_grad}
    for tensor in weights.values():
        tensor.detach().uniform_(0.05, 0.1, generator=generator)
    return copied, weights


def _step(
    term: Any,
    recorder: SummingRecorder,
    weights: list[Tensor],
    vectors: Tensor,
    number: Tensor,
    numbers: Tensor,
) -> Sequence[Tensor | None]:
    # One element's number is built in, which spares looking anything up.
    only = term.elements[0] if len(term.elements) == 1 else None
    site = (
        vectors.requires_grad_(),
        *(x.long() if only is None else torch.full(x.shape, only) for x in (number, numbers)),
    )
    energy = term.site_stage(0, *site, None) if term.has_stages else term.site_energy(*site)
    for stage in range(1, term.sizes[0] if term.has_stages else 1):
        energy = term.site_stage(
            stage, *site, energy._replace(messages=_Swap.apply(energy.messages, recorder))
        )
    # Times a constant one, the weights would make products of their own.
    (gradient,) = torch.autograd.grad(energy, vectors, 0 * number + 1, create_graph=True)
    return torch.autograd.grad(
        [energy, gradient], weights, recorder.cut([energy, gradient]), allow_unused=True
    )


class _Swap(torch.autograd.Function):
    """Of each pair's two messages, which is its own transpose."""

    @staticmethod
    def forward(context: Any, messages: Tensor, recorder: SummingRecorder) -> Tensor:
        context.recorder = recorder
        return recorder.cut([messages])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Swap.apply(gradient, context.recorder), None


class _JoiningBySplits(TorchFunctionMode):
    """torch's second derivative of `stack` or `cat` adds up a whole array for each part."""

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
