"""The local equivariant network of the `fast` preset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols, covalent_radii
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from mlpot.batch import Batch, Components
from mlpot.networks.basis import (
    DEGREES,
    MAXIMUM_DEGREE,
    envelope,
    lobe_basis,
    lobes,
    radial_basis,
    sphere_grid,
)
from mlpot.potential import Potential
from mlpot.terms.zbl import zbl_constants, zbl_energy

# Up to this many elements each get their own density. More share them, so the cost stops growing.
_SPECIES_CHANNELS = 4
# Below a pair's core distance repulsion sets in, and over this share of it the network levels off.
_LEVELING_WIDTH = 0.4


class Sites(NamedTuple):
    """Atoms with their neighbors in rows, each (atoms, slots) but for `species`."""

    components: Components
    distances: Tensor
    mask: Tensor | None  # None where there is no padding
    species: Tensor
    neighbor_species: Tensor  # read only if there are several

    def masked(self, values: Tensor) -> Tensor:
        return values if self.mask is None else torch.where(self.mask, values, 0)


class LocalNetwork(Potential):
    """An atom's energy from its own neighbors alone, with correlations of up to five bodies.

    The neighbor density is expanded in radial functions and spherical harmonics. Channels are mixed
    within each degree and multiplied on a grid, and rotation invariants of the result feed a small MLP.
    Per-element offsets and ZBL repulsion are added.

    Args:
        elements: Atomic numbers.
        cutoff: In Å.
        radial: Radial functions per species channel.
        channels: Equivariant channels.
        hidden: Width of the MLP.
        seed: For the initial weights; the global generator is left alone.
    """

    _local_form, _local_facts = "sites", ("numbers",)
    # Constants rounded to float32 would spoil rotation invariance after a later cast to float64.
    _float64_buffers = (
        "offsets",
        "isolated_shifts",
        "to_grid",
        "from_grid",
        "lobe_axes",
        "from_lobes",
        "degree_sums",
        "zbl_strengths",
        "zbl_inverse_lengths",
    )
    lobe_axes: Tensor
    from_lobes: Tensor
    zbl_strengths: Tensor
    zbl_inverse_lengths: Tensor
    offsets: Tensor
    isolated_shifts: Tensor
    core_distances: Tensor
    energy_scale: Tensor
    radial_transform: Tensor
    species_of: Tensor
    degrees: Tensor
    to_grid: Tensor
    from_grid: Tensor
    degree_sums: Tensor

    def __init__(
        self,
        elements: Sequence[int],
        cutoff: float,
        radial: int,
        channels: int,
        hidden: int,
        seed: int = 0,
    ) -> None:
        super().__init__(cutoff, elements)
        self.radius, self.radial, self.channels = float(cutoff), radial, channels
        numbers = list(self.elements or ())
        count, species_channels = len(numbers), min(len(numbers), _SPECIES_CHANNELS)
        degree_count = MAXIMUM_DEGREE + 1
        generator = torch.Generator().manual_seed(seed)

        def random(*shape: int, fan_in: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32) / fan_in**0.5)

        densities, invariants = radial * species_channels, degree_count * channels
        self.neighbor_embedding = random(count, species_channels, fan_in=species_channels)
        if count == species_channels:
            self.neighbor_embedding.data = torch.eye(count, dtype=torch.float32)
        self.center_gains = nn.Parameter(torch.ones(2, count, channels))
        # With one element, `forward` skips both.
        self.neighbor_embedding.requires_grad = self.center_gains.requires_grad = count > 1
        self.center_biases = nn.Parameter(torch.zeros(count, hidden))
        self.density_weights = random(3, degree_count, densities, channels, fan_in=densities)
        self.product_weights = random(degree_count, channels, channels, fan_in=channels)
        self.radial_weights = random(hidden, densities, fan_in=4 * densities)
        self.input_weights = random(2, hidden, invariants, fan_in=2 * invariants)
        self.hidden_weights = random(hidden, hidden, fan_in=hidden)
        self.readout = random(count, hidden, fan_in=100 * hidden)

        # Set from the training data, and stored with the weights.
        radii = torch.from_numpy(covalent_radii[numbers])
        self.register_buffer("offsets", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("isolated_shifts", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("core_distances", 0.8 * (radii[:, None] + radii))
        self.register_buffer("energy_scale", torch.ones(()))
        self.register_buffer("radial_transform", torch.eye(densities).repeat(degree_count, 1, 1) / 4)

        species_of = torch.zeros(len(chemical_symbols), dtype=torch.int64)
        species_of[numbers] = torch.arange(count)
        degrees = torch.tensor(DEGREES)
        members = (torch.arange(degree_count)[:, None] == degrees).double()
        constants = {
            "species_of": species_of,
            "degrees": degrees,
            "degree_sums": members / members.sum(1, keepdim=True),
        }
        constants["to_grid"], constants["from_grid"] = sphere_grid()
        constants["lobe_axes"], constants["from_lobes"] = lobe_basis()
        constants["zbl_strengths"], constants["zbl_inverse_lengths"] = zbl_constants(torch.tensor(numbers))
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)
        self.float()

    def forward(self, batch: Batch) -> Tensor:
        sites = self.sites(batch)
        return self.offsets[sites.species] + self._above_offsets(sites).double()

    def sites(self, batch: Batch) -> Sites:
        neighbors, species = batch.neighborhood(self.radius, self.dtype), self.species_of[batch.numbers]
        others = species[neighbors.indices] if len(self.offsets) > 1 else neighbors.indices
        return Sites(neighbors._components, neighbors.distances, neighbors.mask, species, others)

    def _local_energy(self, first: Tensor, *others: Tensor) -> Tensor:
        components = first[None].unbind(-1)
        distances = sum((x * x for x in components[1:]), components[0] * components[0]).sqrt()
        species, neighbor_species = (self.species_of[numbers[None]] for numbers in others)
        return self._above_offsets(Sites(components, distances, None, species, neighbor_species))

    def _energy_offsets(self, numbers: np.ndarray) -> np.ndarray:
        return self.offsets[self.species_of].numpy()[numbers]

    def _above_offsets(self, sites: Sites) -> Tensor:
        density, repulsion, crowding = self.expand(sites)
        learned = self._read_out(self._correlate(density, sites.species), sites.species)
        # An atom with no neighbors has exactly its isolated energy; the shift is gone once it has a bond.
        shift = self.isolated_shifts[sites.species] * torch.exp(-16 * crowding)
        return shift + (self.energy_scale * learned + repulsion)

    def expand(self, sites: Sites) -> tuple[Tensor, Tensor, Tensor]:
        """All the work on pairs.

        Returns:
            The density (16, atoms, densities), the repulsion (atoms,) in eV, and a smooth count of
            neighbors (atoms,).
        """
        distances, species, neighbor_species = sites.distances, sites.species, sites.neighbor_species
        tables = self.core_distances, self.zbl_strengths, self.zbl_inverse_lengths
        if len(self.offsets) > 1:
            core, *zbl = (table.to(self.dtype)[species[:, None], neighbor_species] for table in tables)
        else:
            core, *zbl = (table.to(self.dtype) for table in tables)
        switch = envelope((distances / core.clamp(max=self.radius)) ** 3)
        repulsion = sites.masked(switch * zbl_energy(distances, *zbl)).sum(1) / 2

        # Below the shortest distances of the training data the network's input levels off, so whatever
        # it would extrapolate there cannot dig a hole under the repulsion.
        depth = ((core - distances) / (_LEVELING_WIDTH * core)).clamp(0, 1)
        leveled = torch.maximum(distances, (1 - _LEVELING_WIDTH) * core)
        fraction = (leveled + _LEVELING_WIDTH * core * depth**3 * (1 - depth / 2)) / self.radius
        weight = sites.masked(envelope(fraction))
        radial = weight[:, None] * radial_basis(fraction, self.radial)
        if len(self.offsets) > 1:
            embedding = self.neighbor_embedding.T[:, neighbor_species].transpose(0, 1)
            radial = (embedding[:, :, None] * radial[:, None]).flatten(1, 2)
        x, y, z = (component / distances for component in sites.components)
        sums = torch.bmm(lobes(x, y, z, self.lobe_axes.to(self.dtype)), radial.mT).transpose(0, 1)
        return _transform(self.from_lobes, sums), repulsion, weight.sum(1)

    def _correlate(self, density: Tensor, species: Tensor) -> Tensor:
        """(16, atoms, densities) to the input of the MLP, (atoms, hidden), which is zero where they are."""
        weights = (self.radial_transform @ self.density_weights)[:, self.degrees]
        left, right, probe = (torch.bmm(density, each) for each in weights)  # (16, atoms, channels)
        if len(self.offsets) > 1:
            left, probe = left * self.center_gains[0, species], probe * self.center_gains[1, species]
        on_grid = _transform(self.to_grid, left) * _transform(self.to_grid, right)
        product = _transform(self.from_grid / 4, on_grid)
        remixed = torch.bmm(product, self.product_weights[self.degrees])
        inputs = density[0] @ (self.radial_transform[0] @ self.radial_weights.T)
        # Three- and four-body invariants, then four- and five-body ones.
        for squares, each in zip(
            (probe * (right + remixed), product * (left + remixed)), self.input_weights, strict=True
        ):
            inputs = inputs + linear(_transform(self.degree_sums, squares).transpose(0, 1).flatten(1), each)
        return inputs

    def _read_out(self, inputs: Tensor, species: Tensor) -> Tensor:
        """(atoms, hidden) to (atoms,), and zero where the inputs are."""

        def last_layer(values: Tensor) -> Tensor:
            first = silu(values)
            return first + silu(linear(first, self.hidden_weights))

        features = last_layer(inputs + self.center_biases[species]) - last_layer(self.center_biases)[species]
        return (features * self.readout[species]).sum(-1)


def _transform(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply `matrix` to the first of three axes."""
    return (matrix.to(values.dtype) @ values.flatten(1)).unflatten(1, values.shape[1:])
