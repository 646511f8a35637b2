"""A trained network, copied into one with more elements."""

import inspect
from collections.abc import Iterable

import torch
from ase.data import covalent_radii
from torch import Tensor

from mlpot.errors import InputError
from mlpot.networks.base import Network

# With this many elements, a further one changes no size but that of the axes over elements.
_MANY_ELEMENTS = 20
# What a new element has from the periodic table, and not from a known one.
_BY_ELEMENT_ALONE = ("sharing.descriptors", "element_sizes.starts")


@torch.no_grad()
def with_elements(network: Network, elements: Iterable[int]) -> Network:
    """A copy that also knows `elements`, and gives the same energies wherever they are absent.

    Along an axis over elements, a new one starts as the known one of the nearest covalent radius. Any other
    axis that grows is one of species channels or of their densities, and gets zeros at its end.
    """
    known = list(network.elements or ())
    numbers = sorted({*known, *elements})
    new = [index for index, number in enumerate(numbers) if number not in known]
    sources = torch.tensor([known.index(_most_alike(number, known)) for number in numbers])
    extended = _rebuilt(network, numbers).to(network.offsets.device, network.dtype)
    fewer, more = (_rebuilt(network, range(1, _MANY_ELEMENTS + extra)).state_dict() for extra in (1, 2))
    default_cores, old = extended.core_distances.clone(), network.state_dict()
    for name, target in extended.state_dict().items():
        if name.endswith(_BY_ELEMENT_ALONE):
            if name in old:
                target[[numbers.index(number) for number in known]] = old[name]
            continue
        values = old.get(name, torch.zeros_like(target))
        for axis in range(values.ndim):
            if fewer[name].shape[axis] != more[name].shape[axis]:
                values = values.index_select(axis, sources.to(values.device))
        target.zero_()[tuple(slice(size) for size in values.shape)] = values
        if target.shape != values.shape:
            _open_channels(name, target, values.shape[-1], new)
    extended.widen_range(network.training_range())
    extended.isolated_shifts[new] = 0
    if extended.has_cohesion:
        extended.free_atom_changes[new] = 0
    extended.core_distances[new], extended.core_distances[:, new] = default_cores[new], default_cores[:, new]
    if network.core_heights is not None:
        extended.core_heights = network.core_heights[sources][:, sources]
    # What the user froze stays so, but not what the constructor froze as useless with one element.
    for name, parameter in _rebuilt(network, known).named_parameters():
        if parameter.requires_grad and not network.get_parameter(name).requires_grad:
            extended.get_parameter(name).requires_grad_(False)
    return extended


def _most_alike(number: int, known: list[int]) -> int:
    return min(
        known, key=lambda other: (abs(covalent_radii[other] - covalent_radii[number]), abs(other - number))
    )


def _rebuilt(network: Network, elements: Iterable[int]) -> Network:
    arguments, keywords = network.constructor_call
    call = inspect.signature(type(network).__init__).bind(network, *arguments, **keywords)
    if "elements" not in call.arguments:
        raise InputError(f"{network.name} cannot learn new elements: its constructor takes no `elements`")
    call.arguments["elements"] = list(elements)
    return type(network)(*call.args[1:], **call.kwargs)


def _open_channels(name: str, tensor: Tensor, width: int, new: list[int]) -> None:
    """Lead new elements into the channels past `width`, which would get no gradient if all were zero."""
    if name.endswith("neighbor_embedding"):
        for channel, element in zip(range(width, tensor.shape[1]), new, strict=False):
            tensor[element, channel] = 1
    elif name.endswith("whitening"):
        diagonal = tensor.diagonal(dim1=-2, dim2=-1)
        diagonal[..., width:] = diagonal[..., :width].mean(-1, keepdim=True)
