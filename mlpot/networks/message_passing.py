"""The equivariant message-passing network of the `accurate` preset."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from mlpot.core.staged import Handed, StagedPotential
from mlpot.networks.base import Network, Pairs, Sites, random_weights
from mlpot.networks.basis import PRODUCT_DEGREE, radial_basis
from mlpot.networks.correlation import Angular, Correlated, Correlation
from mlpot.networks.sharing import sharing


class _Geometry(NamedTuple):
    """The last axis is the features', so that compiled loops are vectorized along it."""

    angular: Angular  # (atoms, slots, 16)
    radial: Tensor  # (atoms, slots, radial)
    fading: Tensor  # the same, but zero at the cutoff


class MessagePassingNetwork(Network, StagedPotential):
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
        cohesion: As for `Network`.
        shares: Likewise.
    """

    cutoff: float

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
        cohesion: bool = False,
        shares: bool = False,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        super().__init__(elements, cutoff, layers * hidden, generator, cohesion, shares)
        count, numbers = len(self.offsets), self.elements or ()
        self.center_embedding = random_weights(generator, count, width, fan_in=2)
        self.neighbor_embedding = random_weights(generator, count, width, fan_in=2)
        self.center_embedding_sharing = sharing(numbers, self.center_embedding, generator, shares)
        self.neighbor_embedding_sharing = sharing(numbers, self.neighbor_embedding, generator, shares)
        self.radial_weights = random_weights(generator, radial, width, fan_in=radial / 2)
        self.filter_weights = random_weights(generator, layers, radial, width, fan_in=radial / 2)
        self.pair_weights = random_weights(generator, layers, width, width, fan_in=width)
        self.correlations = nn.ModuleList(
            Correlation(numbers, width, PRODUCT_DEGREE, channels, hidden, generator, shares)
            for _ in range(layers)
        )
        self.messages = nn.ModuleList(
            _Messages(width, channels, hidden, generator) for _ in range(layers - 1)
        )
        self.float()

    @property
    def reach(self) -> float:
        return len(self.correlations) * self.radius

    @property
    def sizes(self) -> tuple[int, int, int]:
        """A site's state is its gated tensors, and the scalars of each layer but the last."""
        layers, first = len(self.correlations), self._correlation(0)
        tensors = len(first.from_lobes) * first.product_weights.shape[-1]
        return layers, self.pair_weights.shape[-1], tensors + (layers - 1) * len(first.hidden_weights)

    def derived(self) -> dict[str, Tensor]:
        centers = self.center_embedding_sharing(self.center_embedding)
        return super().derived() | {
            "centers": centers,
            "neighbors": self.neighbor_embedding_sharing(self.neighbor_embedding),
        }

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        geometry, last = self._geometry(pairs), len(self.correlations) - 1
        # As a message, since an index's gradient is a scatter.
        sent = self.derived()["neighbors"][sites.species][:, None].expand(-1, geometry.radial.shape[1], -1)
        state = self._first_state(sites, geometry, _Mirror.apply(sent, sites.mirrors))
        state, atoms = self._layer(0, sites, geometry, state)
        scalars = [atoms.scalars]
        for layer in range(last):
            atoms, sent = self._sent(layer, geometry, atoms)
            state, atoms = self._layer(
                layer + 1, sites, geometry, state, atoms, _Mirror.apply(sent, sites.mirrors)
            )
            scalars.append(atoms.scalars)
        return torch.cat(scalars, dim=-1)

    def site_stage(
        self, stage: int, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor, given: Handed | None
    ) -> Handed | Tensor:
        """One layer. The energy is less its element's offset, which `offsets_beside_kernel` has."""
        sites, layers = self._one_site(vectors, number, neighbor_numbers), len(self.correlations)
        pairs = self.pairs(sites)
        geometry, hidden = self._geometry(pairs), self.readout.shape[1] // layers
        scalars: list[Tensor] = []
        if given is None:
            table = self.derived()["neighbors"]
            state = self._first_state(
                sites, geometry, table[sites.neighbor_species] if len(table) > 1 else table
            )
            state, atoms = self._layer(0, sites, geometry, state)
        else:
            rest = self.sizes[2] - (layers - 1) * hidden
            *scalars, tensors = given.site_state[None].split([hidden] * (layers - 1) + [rest], 1)
            scalars = scalars[:stage]
            before = Correlated(scalars[-1], tensors.reshape(geometry.angular.values.shape[-1], 1, -1))
            state, atoms = self._layer(
                stage, sites, geometry, given.pair_state[None], before, given.messages[None]
            )
        scalars.append(atoms.scalars)
        if stage == layers - 1:
            return self._above_offsets(sites, pairs, torch.cat(scalars, dim=-1))[0]
        atoms, sent = self._sent(stage, geometry, atoms)
        unused = vectors.new_zeros(1, hidden * (layers - 2 - stage))
        kept = torch.cat([*scalars, unused, atoms.tensors.reshape(1, -1)], 1)
        return Handed(*(each.squeeze(0) for each in (sent, state, kept)))

    def _correlation(self, layer: int) -> Correlation:
        return cast(Correlation, self.correlations[layer])

    def _messages_into(self, layer: int) -> "_Messages":
        return cast(_Messages, self.messages[layer - 1])

    def _geometry(self, pairs: Pairs) -> _Geometry:
        radial = radial_basis(pairs.fractions, len(self.radial_weights), 2, pairs.unrolled)
        return _Geometry(self._correlation(0).angular(pairs, 2), radial, radial * pairs.weights[..., None])

    def _first_state(self, sites: Sites, geometry: _Geometry, neighbors: Tensor) -> Tensor:
        """(atoms, slots, width), as is the embedding of the `neighbors`."""
        center = self.derived()["centers"][sites.species][:, None]
        return silu(geometry.radial @ self.radial_weights + center + neighbors)

    def _layer(
        self,
        layer: int,
        sites: Sites,
        geometry: _Geometry,
        state: Tensor,
        before: Correlated | None = None,
        received: Tensor | None = None,
    ) -> tuple[Tensor, Correlated]:
        """The pairs' next state, and the atoms' features. The last two arguments are from `_sent`."""
        correlation, update = self._correlation(layer), state @ self.pair_weights[layer]
        if before is not None and received is not None:
            messages = self._messages_into(layer)
            update = update + messages.along_pairs(before, correlation, geometry.angular, 0) + received
        state = state + silu(update)
        filtered = state * (geometry.fading @ self.filter_weights[layer])
        density = geometry.angular.to_harmonics(torch.bmm(geometry.angular.values.mT, filtered))
        if before is not None:
            weights = correlation.by_harmonic(self._messages_into(layer).kept_weights)
            density = density + torch.bmm(before.tensors, weights)
        return state, correlation(density, sites.species)

    def _sent(self, layer: int, geometry: _Geometry, atoms: Correlated) -> tuple[Correlated, Tensor]:
        """What the atoms keep for the next layer, and what they send along each pair."""
        correlation, messages = self._correlation(layer + 1), self._messages_into(layer + 1)
        gated = atoms._replace(tensors=atoms.tensors * (1 + atoms.scalars @ messages.gate_weights))
        return gated, messages.along_pairs(gated, correlation, geometry.angular, 1)


class _Messages(nn.Module):
    """What one layer's atoms hand to the next layer."""

    def __init__(self, width: int, channels: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        degrees = PRODUCT_DEGREE + 1
        self.gate_weights = random_weights(generator, hidden, channels, fan_in=4 * hidden)
        self.scalar_weights = random_weights(generator, hidden, 2 * width, fan_in=4 * hidden)
        self.tensor_weights = random_weights(generator, degrees, channels, 2 * width, fan_in=32 * channels)
        self.kept_weights = random_weights(generator, degrees, channels, width, fan_in=channels)

    def along_pairs(self, atoms: Correlated, sphere: Correlation, angular: Angular, half: int) -> Tensor:
        """(atoms, slots, width) values of functions on the sphere. Half 0 is kept, and half 1 is sent."""
        scalar, tensor = (each.chunk(2, dim=-1)[half] for each in (self.scalar_weights, self.tensor_weights))
        mean, rest = torch.bmm(atoms.tensors, sphere.by_harmonic(tensor)).split([1, len(atoms.tensors) - 1])
        functions = torch.cat([mean + atoms.scalars @ scalar, rest])
        return torch.bmm(angular.values, angular.from_harmonics(functions))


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
