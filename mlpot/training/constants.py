"""The parameters of a potential's formulas by name, and their bounds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential
from mlpot.core.verifier import potentials_in
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.wrapping.base import WrappedFunction
from mlpot.wrapping.parameters import Bounds, Limits, limits_for, require_bounds

# With no more numbers than this, each is taken to have a meaning of its own.
_FEW = 64


class Constant(NamedTuple):
    """A parameter that is being fitted. `name` has its term's index in front if other terms share it."""

    name: str
    tensor: Tensor
    lower: np.ndarray
    upper: np.ndarray

    def entry_names(self) -> list[str]:
        return [self.name + (f"{list(index)}" if index else "") for index in np.ndindex(self.lower.shape)]

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite([self.lower, self.upper]).any())


def is_formula(term: Potential) -> bool:
    """Whether it is wrapped code or a pair or site energy, with so few parameters that each has a meaning."""
    return sum(parameter.numel() for parameter in term.parameters()) <= _FEW and has_constants(term)


def has_constants(term: Potential) -> bool:
    """Whether it is a formula or holds tables of them, and is no neural network."""
    if isinstance(term, Network) or not isinstance(term, WrappedFunction | LocalPotential):
        return False
    holders = (Potential, nn.ParameterList, nn.ParameterDict)
    layers = [module for module in term.modules() if not isinstance(module, holders)]
    return sum(x.numel() for layer in layers for x in layer.parameters(recurse=False)) <= _FEW


def bounded_constants(potential: Potential, bounds: Bounds | None) -> list[Constant]:
    """Those that are not frozen, each checked to be within its bounds. Wrapped functions keep `bounds`."""
    given: dict[Tensor, Limits] = {}
    for name, pair in require_bounds(bounds).items():
        if not [part for index, part in _parts(potential) if _restrict(part, index, name, pair, given)]:
            known = [each.name for each in _constants(potential, {})]
            listed = ", ".join(known[:20]) + ", ..." * (len(known) > 20)
            raise InputError(f"{name!r} has bounds but is not fitted: the parameters are {listed or 'none'}")
    constants = _constants(potential, given)
    for each in filter(lambda each: each.is_bounded, constants):
        columns = each.tensor.numpy(force=True), each.lower, each.upper
        for name, value, low, high in zip(each.entry_names(), *map(np.ravel, columns), strict=True):
            if not value.dtype.type(low) <= value <= value.dtype.type(high):
                raise InputError(
                    f"{name} starts at {value:g}, which is not within a range from {low:g} to {high:g}"
                )
    return constants


def _parts(potential: Potential) -> Iterator[tuple[int, Potential]]:
    for index, term in enumerate(potential.terms):
        yield from ((index, part) for part in potentials_in(term) if has_constants(part))


def _restrict(
    part: Potential, index: int, name: str, pair: Sequence[Any], given: dict[Tensor, Limits]
) -> bool:
    name = name.removeprefix(f"{index}.")
    if isinstance(part, WrappedFunction):
        return part.restrict(name, pair)
    tensor = dict(part.named_parameters()).get(name)
    if tensor is not None and tensor.requires_grad:
        given[tensor] = limits_for(name, pair, tuple(tensor.shape))
    return tensor in given


def _constants(potential: Potential, given: dict[Tensor, Limits]) -> list[Constant]:
    found: dict[Tensor, tuple[int, str, Limits]] = {}
    for index, part in _parts(potential):
        own = part.bounds if isinstance(part, WrappedFunction) else {}
        tensors = part.fitted() if isinstance(part, WrappedFunction) else dict(part.named_parameters())
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                free = limits_for(name, (None, None), tuple(tensor.shape))
                found[tensor] = index, name, own.get(name) or given.get(tensor, free)
    counts = Counter(name for _, name, _ in found.values())
    return [
        Constant(name if counts[name] == 1 else f"{index}.{name}", tensor, *limits)
        for tensor, (index, name, limits) in found.items()
    ]
