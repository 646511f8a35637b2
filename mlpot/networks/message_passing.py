"""The equivariant message-passing network of the `accurate` preset."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from mlpot.networks.base import Network, Pairs, Sites, random_weights
from mlpot.networks.basis import PRODUCT_DEGREE
from mlpot.networks.correlation import Correlated, Correlation, transform


class MessagePassingNetwork(Network):
    """Layers of the local network's correlation, joined by features on the pairs.

    Each pair has invariant features, from which its atom's density is summed. Between layers, both of its
    atoms evaluate their equivariant features along it, as functions on the sphere, and update it with the
    values. There is thus no tensor product on any pair.

    Args:
        elements: Atomic numbers.
        cutoff: In Å. Interactions reach `layers` times as far.
        radial: Radial functions.
        width: Features of a pair.
        channels: Equivariant channels of an atom.
        hidden: Invariant features of an atom.
        layers: How many densities are summed, one after another.
        seed: For the initial weights; the global generator is left alone.
    """

    def __init__(
        self,
        elements: Sequence[int],
        cutoff: float,
        radial: int,
        width: int,
        channels: int,
        hidden: int,
        layers: int,
        seed: int = 0,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        super().__init__(elements, cutoff, layers * hidden, generator)
        count = len(self.offsets)
        self.center_embedding = random_weights(generator, count, width, fan_in=2)
        self.neighbor_embedding = random_weights(generator, count, width, fan_in=2)
        self.radial_weights = random_weights(generator, radial, width, fan_in=radial / 2)
        self.filter_weights = random_weights(generator, layers, radial, width, fan_in=radial / 2)
        self.pair_weights = random_weights(generator, layers, width, width, fan_in=width)
        self.correlations = nn.ModuleList(
            Correlation(count, width, PRODUCT_DEGREE, channels, hidden, generator) for _ in range(layers)
        )
        self.messages = nn.ModuleList(
            _Messages(width, channels, hidden, generator) for _ in range(layers - 1)
        )
        self.float()

    @property
    def reach(self) -> float:
        return len(self.correlations) * self.radius

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        # Here the last axis is the features', so that compiled loops are vectorized along it.
        correlation: Any = self.correlations[0]
        lobes = correlation.lobes(pairs.directions, axis=2)  # (atoms, slots, 16)
        orders = torch.arange(len(self.radial_weights), dtype=self.dtype, device=lobes.device)
        radial = torch.cos(pairs.fractions[..., None] * (math.pi * orders))
        sent = self.neighbor_embedding[sites.species][:, None].expand(-1, radial.shape[1], -1)
        species = self.center_embedding[sites.species][:, None] + _Mirror.apply(sent, sites.mirrors)
        state = silu(radial @ self.radial_weights + species)  # (atoms, slots, width)
        radial = radial * pairs.weights[..., None]

        found: list[Correlated] = []
        for layer, correlation in enumerate(self.correlations):
            update, kept = state @ self.pair_weights[layer], 0
            if layer:
                on_lobes, kept = self.messages[layer - 1](found[-1], correlation)
                own, sent = torch.bmm(lobes, on_lobes.transpose(0, 1)).chunk(2, dim=-1)
                update = update + own + _Mirror.apply(sent, sites.mirrors)
            state = state + silu(update)
            sums = torch.bmm(lobes.mT, state * (radial @ self.filter_weights[layer])).transpose(0, 1)
            found.append(correlation(transform(correlation.from_lobes, sums) + kept, sites.species))
        return torch.cat([each.scalars for each in found], dim=-1)


class _Messages(nn.Module):
    """What one layer's atoms hand to the next layer."""

    def __init__(self, width: int, channels: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        degrees = PRODUCT_DEGREE + 1
        self.gate_weights = random_weights(generator, hidden, channels, fan_in=4 * hidden)
        self.scalar_weights = random_weights(generator, hidden, 2 * width, fan_in=4 * hidden)
        self.tensor_weights = random_weights(generator, degrees, channels, 2 * width, fan_in=32 * channels)
        self.kept_weights = random_weights(generator, degrees, channels, width, fan_in=channels)

    def forward(self, atoms: Correlated, sphere: Correlation) -> tuple[Tensor, Tensor]:
        """Functions on the sphere by their lobes, (16, atoms, 2 width), and a part of the next density."""
        tensors = atoms.tensors * (1 + atoms.scalars @ self.gate_weights)
        functions = torch.bmm(tensors, sphere.by_harmonic(self.tensor_weights))
        functions = torch.cat([functions[:1] + atoms.scalars @ self.scalar_weights, functions[1:]])
        kept = torch.bmm(tensors, sphere.by_harmonic(self.kept_weights))
        return transform(sphere.from_lobes.T, functions), kept


class _Mirror(torch.autograd.Function):
    """Swaps the two entries of each pair. That is its own inverse, so its gradient needs no scatter."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, mirrors: Tensor) -> Tensor:
        return values.flatten(0, 1)[mirrors]

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(inputs[1])
        context.save_for_forward(inputs[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Mirror.apply(gradient, *context.saved_tensors), None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, _: None) -> Tensor:
        return _Mirror.apply(tangent, *context.saved_tensors)
