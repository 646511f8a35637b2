"""What the networks share: elements, offsets, the repulsive core, and a linear readout."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols, covalent_radii
from torch import Tensor, nn

from mlpot.core.batch import Batch, Components
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.networks.basis import envelope
from mlpot.networks.last_layer import Calibration, digest_of
from mlpot.networks.sharing import Sizes, sharing
from mlpot.networks.zbl import zbl_constants, zbl_energy

# Below a pair's core distance repulsion sets in, and over this share of it the network levels off.
LEVELING_WIDTH = 0.4
# Binding saturates with coordination. With this, a metal's dimer has a third of the crystal's for each atom.
_HALF_SATURATION = 0.3
# Volumes or densities that differ by a smaller share than this say nothing of the pressure.
_SAME_VOLUME = 1e-3


@dataclass(frozen=True)
class TrainingRange:
    """What a network's training data covered, isolated atoms aside. The names go into model files."""

    density: tuple[float, float] | None  # atoms/Å³, least and most of the fully periodic frames, if any
    neighbors: tuple[int, int]  # least and most of any atom
    cutoff: float  # Å, within which those are counted
    fixes_pressure: bool  # False unless periodic frames had stress labels, or more than one volume

    @classmethod
    def from_json(cls, record: dict[str, Any] | None) -> "TrainingRange | None":
        if record is None:
            return None
        density = record["density"] and tuple(record["density"])
        return cls(density, tuple(record["neighbors"]), record["cutoff"], record["fixes_pressure"])

    def joined(self, other: "TrainingRange") -> "TrainingRange":
        """The range of both sets of data."""
        densities = [*(self.density or ()), *(other.density or ())]
        neighbors = *self.neighbors, *other.neighbors
        # Each set may have one volume and several densities, as with vacancies in one cell.
        are_apart = bool(self.density and other.density) and not any(
            is_one_value(ends) for ends in (densities[::2], densities[1::2])
        )
        return TrainingRange(
            (min(densities), max(densities)) if densities else None,
            (min(neighbors), max(neighbors)),
            self.cutoff,
            self.fixes_pressure or other.fixes_pressure or are_apart,
        )


def is_one_value(values: Collection[float]) -> bool:
    """Of volumes or densities. True also of none."""
    return max(values, default=0.0) <= (1 + _SAME_VOLUME) * min(values, default=0.0)


class Sites(NamedTuple):
    """Atoms with their neighbors in rows, each (atoms, slots) but for `species`."""

    components: Components
    distances: Tensor
    mask: Tensor | None  # None where there is no padding
    species: Tensor
    neighbor_species: Tensor  # read only if there are several
    mirrors: Tensor | None = None  # where the same pair stands in its neighbor's row, in the flattened rows

    def masked(self, values: Tensor) -> Tensor:
        return values if self.mask is None else torch.where(self.mask, values, 0)


class Pairs(NamedTuple):
    """The geometry that a network may read, each (atoms, slots)."""

    fractions: Tensor  # distances over the cutoff, as the network sees them
    weights: Tensor  # smoothly zero at the cutoff, and in padding
    directions: Components
    repulsion: Tensor | None  # eV, by the elements' learned sizes
    unrolled: bool  # for one site, whose kernel runs many small steps on each pair best


def random_weights(generator: torch.Generator, *shape: int, fan_in: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32) / fan_in**0.5)


def species_table(elements: Sequence[int]) -> Tensor:
    """For each atomic number, its index in `elements`, or 0."""
    table = torch.zeros(len(chemical_symbols), dtype=torch.int64)
    table[list(elements)] = torch.arange(len(elements))
    return table


class Network(Potential):
    """An atom's energy is its element's offset, cohesion, repulsion, and a linear readout of `features`.

    Args:
        elements: Atomic numbers.
        cutoff: In Å.
        width: How many features there are.
        generator: For the initial weights; the global one is left alone.
        cohesion: Whether binding fades with an atom's coordination. If not, it is whole with the first bond.
        shares: Whether like elements learn together, and each has a learned size.
    """

    has_stress = has_atom_energies = is_smooth = takes_padding = True
    why_eager: str | None = None
    _kept_in_float64 = ("offsets", "isolated_shifts", "zbl_strengths", "zbl_inverse_lengths")
    # A `TrainingRange` as plain data, for the model file's header. It is no weight, so no digest covers it.
    training_record: dict[str, Any] | None = None
    offsets: Tensor
    isolated_shifts: Tensor
    core_distances: Tensor
    core_heights: Tensor | None
    energy_scale: Tensor
    coordinations: Tensor
    learns_free_atom: Tensor
    species_of: Tensor
    zbl_strengths: Tensor
    zbl_inverse_lengths: Tensor

    def __init__(
        self,
        elements: Sequence[int],
        cutoff: float,
        width: int,
        generator: torch.Generator,
        cohesion: bool = False,
        shares: bool = False,
    ) -> None:
        super().__init__(cutoff, elements)
        self.radius = float(cutoff)
        numbers = list(self.elements or ())
        count = len(numbers)
        if shares and count < 2:
            raise InputError("a network of one element has nothing to share")
        self.readout = random_weights(generator, count, width, fan_in=100 * width)
        self.readout_sharing = sharing(numbers, self.readout, generator, shares)
        self.has_cohesion, self.shares = cohesion, shares
        self._readout_input = nn.Identity()
        self._calibration: Calibration | None = None

        # Set from the training data, and stored with the weights.
        radii = torch.from_numpy(covalent_radii[numbers]).float()
        self.register_buffer("offsets", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("isolated_shifts", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("core_distances", 0.8 * (radii[:, None] + radii))
        self.register_buffer("energy_scale", torch.ones(()))
        self.register_buffer("core_heights", None)
        if cohesion:
            self.register_buffer("coordinations", torch.ones(count))
            self.register_buffer("learns_free_atom", torch.zeros(count))
            self.free_atom_changes = nn.Parameter(torch.zeros(count))
        self.element_sizes = Sizes(numbers, self.radius, generator) if shares else None

        strengths, inverse_lengths = zbl_constants(torch.tensor(numbers))
        self.register_buffer("species_of", species_table(numbers), persistent=False)
        self.register_buffer("zbl_strengths", strengths, persistent=False)
        self.register_buffer("zbl_inverse_lengths", inverse_lengths, persistent=False)

    @property
    def format_version(self) -> int:
        if self.core_heights is not None:
            return 5
        has_domain = (calibration := self.calibration()) is not None and calibration.domain is not None
        return 4 if self.has_cohesion or self.shares or has_domain else 1

    def derived(self) -> dict[str, Tensor]:
        """All that is computed from the weights alone, which kernels for training take as it is."""
        return {"readout": self.readout_sharing(self.readout)}

    def features(self, sites: Sites, pairs: Pairs) -> Tensor:
        """(atoms, width), and zero for an atom with no neighbors."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        self._check_if_eager(batch)
        sites = self.sites(batch)
        pairs = self.pairs(sites)
        energies = self._above_offsets(sites, pairs, self.features(sites, pairs))
        return self.offsets[sites.species] + energies.double()

    def sites(self, batch: Batch) -> Sites:
        neighbors, species = batch.neighborhood(self.radius, self.dtype), self.species_of[batch.numbers]
        others = species[neighbors.indices] if len(self.offsets) > 1 else neighbors.indices
        mirrors = neighbors.indices * neighbors.indices.shape[1] + batch.table(self.radius).mirrors
        return Sites(neighbors.components, neighbors.distances, neighbors.mask, species, others, mirrors)

    def pairs(self, sites: Sites) -> Pairs:
        # Below the shortest distances of the training data the network's input levels off, so whatever
        # it would extrapolate there cannot dig a hole under the repulsion.
        distances, core = sites.distances, self._of_pairs(self.core_distances, sites)
        depth = ((core - distances) / (LEVELING_WIDTH * core)).clamp(0, 1)
        leveled = torch.maximum(distances, (1 - LEVELING_WIDTH) * core)
        fractions = (leveled + LEVELING_WIDTH * core * depth**3 * (1 - depth / 2)) / self.radius
        directions = tuple(component / distances for component in sites.components)
        weights, repulsion = sites.masked(envelope(fractions)), None
        if self.element_sizes is not None:
            shift, radius, decay, strength = self.element_sizes(sites.species, sites.neighbor_species)
            fractions = fractions.clamp(max=1)
            repulsion = weights * torch.exp(strength + decay * (radius - fractions * self.radius))
            fractions = fractions - shift
        return Pairs(fractions, weights, directions, repulsion, sites.mask is None)

    def _of_pairs(self, table: Tensor, sites: Sites) -> Tensor:
        """From (elements, elements), what broadcasts against (atoms, slots)."""
        table = table.to(self.dtype)
        return table[sites.species[:, None], sites.neighbor_species] if len(table) > 1 else table

    def offsets_beside_kernel(self, numbers: np.ndarray) -> np.ndarray:
        return self.offsets[self.species_of].numpy()[numbers]

    def _one_site(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Sites:
        """From the arguments of `site_energy`."""
        components = vectors[None].unbind(-1)
        distances = sum((x * x for x in components[1:]), components[0] * components[0]).sqrt()
        species, neighbor_species = (self.species_of[each[None]] for each in (number, neighbor_numbers))
        return Sites(components, distances, None, species, neighbor_species)

    def _above_offsets(self, sites: Sites, pairs: Pairs, features: Tensor) -> Tensor:
        tables = self.core_distances, self.zbl_strengths, self.zbl_inverse_lengths
        core, *zbl = (self._of_pairs(table, sites) for table in tables)
        switch = core_switch(sites.distances / core.clamp(max=self.radius))
        wall = zbl_energy(sites.distances, *zbl)
        if self.core_heights is not None:
            wall = wall + self._of_pairs(self.core_heights, sites)
        energies = sites.masked(switch * wall).sum(1) / 2
        if pairs.repulsion is not None:
            energies = energies + pairs.repulsion.sum(1)
        learned = (self._readout_input(features) * self.derived()["readout"][sites.species]).sum(-1)
        energies, freedom = self.energy_scale * learned + energies, self.freedom(sites, pairs)
        if self.has_cohesion:
            learning = freedom * self.learns_free_atom[sites.species]
            energies = energies + learning * self.free_atom_changes[sites.species]
        return self.isolated_shifts[sites.species] * freedom + energies

    def freedom(self, sites: Sites, pairs: Pairs) -> Tensor:
        """(atoms,) the share of its cohesive energy that each lacks: 1 if alone, and 0 as in the data."""
        if not self.has_cohesion:
            return torch.exp(-16 * pairs.weights.sum(1))
        share = pairs.weights.sum(1) / self.coordinations[sites.species]
        return (1 - share) / (1 + share / _HALF_SATURATION)

    @contextmanager
    def watching_features(self) -> Iterator[list[Tensor]]:
        """A list that gets the `features` of each evaluation inside, so that they need none of their own."""
        seen: list[Tensor] = []
        with self._readout_input.register_forward_hook(lambda _, __, values: seen.append(values.detach())):
            yield seen

    @torch.no_grad()
    def descriptors(self, batch: Batch) -> np.ndarray:
        """`features` as (atoms, width) float64, without the energy."""
        sites = self.sites(batch)
        return self.features(sites, self.pairs(sites)).double().cpu().numpy()

    def species_in(self, numbers: np.ndarray) -> np.ndarray:
        """(atoms,) indices into `elements`."""
        return self.species_of.cpu().numpy()[numbers]

    def calibration(self) -> Calibration | None:
        """Of the uncertainty. None also once any weight has changed, so that none is ever out of date."""
        stored = self._calibration
        return stored if stored and torch.equal(stored.weights_digest, self.weights_digest()) else None

    def set_calibration(self, calibration: Calibration) -> None:
        self._calibration = calibration

    def training_range(self) -> TrainingRange | None:
        return TrainingRange.from_json(self.training_record)

    def widen_range(self, seen: TrainingRange | None) -> None:
        if seen is not None:
            known = self.training_range()
            self.training_record = asdict(seen if known is None else known.joined(seen))

    def weights_digest(self) -> Tensor:
        return digest_of(self.state_dict(prefix="weights."))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A model file holds each term's own state. A checkpoint holds it as part of a larger one, whose
        # keys must not come and go as the weights are trained.
        if not prefix and (calibration := self.calibration()):
            destination.update(calibration.tensors())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        has_heights = f"{prefix}core_heights" in state_dict
        if has_heights != (self.core_heights is not None):
            self.core_heights = torch.zeros_like(self.core_distances) if has_heights else None
        # One that does not fit is left for torch to report.
        if (stored := Calibration.among(state_dict, prefix)) and stored.fits(*self.readout.shape):
            self._calibration, keys = stored, {prefix + key for key in stored.tensors()}
            state_dict = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def core_switch(fractions: Tensor) -> Tensor:
    """From 1 at zero to 0 at the core distance, of which these are the `fractions`."""
    return envelope(fractions**3)


def featured_term(potential: Potential) -> Network | None:
    """The network whose features describe the atoms of `potential`: the last, if it is a term itself.

    One within a subset sees only some atoms, and an earlier one knows nothing of its errors.
    """
    networks = [module for module in potential.modules() if isinstance(module, Network)]
    return networks[-1] if networks and networks[-1] in potential.terms else None


def training_range(potential: Potential) -> TrainingRange | None:
    """That of its `featured_term`. None without one, or if that has no record of its training data."""
    network = featured_term(potential)
    return None if network is None else network.training_range()
