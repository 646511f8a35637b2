"""A module's weights as the inputs of a function, which is how compiled graphs get them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, each under one name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def call_with(module: nn.Module, weights: Mapping[str, Tensor], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `module` with `weights` in place of its own of those names."""
    # Tying weights itself, torch visits a layer with two names twice, and leaves the stand-ins in it.
    places = {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, part in module.named_modules()
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
    }
    stand_ins = {id(places[name]): tensor for name, tensor in weights.items()}
    replaced = {name: stand_ins[id(tensor)] for name, tensor in places.items() if id(tensor) in stand_ins}
    return torch.func.functional_call(module, replaced, arguments, keywords, tie_weights=False)
