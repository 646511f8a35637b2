"""One recipe for each network, and what it takes from the data and the time given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlpot.core.batch import search_batch
from mlpot.core.geometry import Structure
from mlpot.data.labelled import Frame
from mlpot.errors import InputError
from mlpot.kernels.batches import trains_on_kernels
from mlpot.networks.base import Network
from mlpot.networks.local import LocalNetwork
from mlpot.networks.message_passing import MessagePassingNetwork
from mlpot.networks.periodic_table import electronegativities
from mlpot.serving.samples import naming, spread
from mlpot.terms.subset import innermost

_LONGEST_CUTOFF = 8.0  # Å
# Where the electronegativities of a crystal's atoms have a larger standard deviation, its bonds are ionic.
_IONIC = 0.7
# With less data than this, a still stronger penalty would leave a network that predicts nothing.
_FEWEST_ATOMS = 8000
# With less, a wider network only overfits.
_MANY_ATOMS = 50_000
# A compiled step takes a third of the time or less, so it breaks even at one and a half times the compiling.
RUN_OVER_COMPILING = 2.0
_MOST_THREADS = 8
# A GPU spends a small step on launching its operations, so a batch so many times as large costs little more.
_ACCELERATOR_BATCHES = 4


class Recipe(NamedTuple):
    learning_rate: float = 0.01
    penalty: float = 0.0  # on a squared weight, in units of one training atom's loss
    # Directions of the densities' covariance below this share of the largest are amplified no further. Full
    # whitening would make rapid radial wiggles as cheap as smooth trends, and the network would overfit.
    whitening_floor: float = 1.0
    # For a run of `seconds_for_batch` or less. A longer one takes larger batches, which waste less.
    atoms_per_batch: int = 250
    seconds_for_batch: float = 900.0
    # About what compiling a training step takes: for Inductor, and for kernels.
    compile_seconds: float = 40.0
    kernel_seconds: float = 6.0
    has_kernels: bool = False

    @property
    def build_seconds(self) -> float:
        return self.kernel_seconds if self.has_kernels else self.compile_seconds

    def penalty_for(self, atoms: int) -> float:
        """In units of the mean loss, for so many training atoms."""
        return self.penalty / max(atoms, _FEWEST_ATOMS)

    def batch_for(self, seconds: float, threads: int | None, frame_size: float) -> int:
        """In atoms, for a run of so many `seconds`, or 0 if the clock does not limit it.

        `threads` is None on an accelerator.
        """
        atoms = self.atoms_per_batch * np.clip(seconds / self.seconds_for_batch, 1, 16) ** 0.5
        if threads is None:
            return round(atoms * (_ACCELERATOR_BATCHES if seconds else 1))
        if seconds < RUN_OVER_COMPILING * self.build_seconds:
            return round(atoms)
        # Inductor's step gives each thread frames of its own.
        threads = min(threads, _MOST_THREADS)
        return round(max(atoms * threads**0.5, 0 if self.has_kernels else threads * frame_size))


class Preset(NamedTuple):
    network: type[Network]
    # Every size is spelled out, because these go into model files, which must outlive a change of defaults.
    sizes: dict[str, Any]
    recipe: Recipe
    cutoff: float  # Å, at least
    bonds_in_cutoff: float = 2.1  # where bonds are long, it is this multiple of their length instead
    ionic_cutoff: float = 0.0  # Å, at least, where forces fall off slowly
    # Other sizes for more than four elements, and for large data of more than two.
    for_many_elements: Mapping[str, int] = {}
    for_large_data: Mapping[str, int] = {}

    def settings(self, elements: Sequence[int], atoms: int) -> dict[str, Any]:
        """The network's arguments that follow from the training data's elements and size."""
        found = self.sizes | {"elements": elements, "cohesion": True, "shares": len(elements) > 1}
        found |= self.for_many_elements if len(elements) > 4 else {}
        return found | dict(self.for_large_data if len(elements) > 2 and atoms >= _MANY_ATOMS else {})


# A model file does not say which preset made it, so those of one network share a recipe.
_LOCAL_RECIPE = Recipe(0.01, penalty=8, whitening_floor=0.4, compile_seconds=70)

PRESETS = {
    "tiny": Preset(
        LocalNetwork,
        {"radial": 6, "degree": 4, "channels": 4, "hidden": 16},
        _LOCAL_RECIPE,
        cutoff=4.0,
        bonds_in_cutoff=1.8,
    ),
    "fast": Preset(
        LocalNetwork,
        {"radial": 8, "degree": 4, "channels": 16, "hidden": 64},
        _LOCAL_RECIPE,
        cutoff=5.0,
        ionic_cutoff=6.0,
        for_many_elements={"species_channels": 8},
        for_large_data={"channels": 24, "hidden": 96},
    ),
    "accurate": Preset(
        MessagePassingNetwork,
        {"radial": 6, "width": 48, "channels": 32, "hidden": 96, "layers": 2},
        Recipe(0.01, penalty=0.2, atoms_per_batch=80, compile_seconds=130, kernel_seconds=16),
        cutoff=5.0,
    ),
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def is_of_preset(network: Network, name: str) -> bool:
    """Networks of any other size count as `fast` or `accurate`."""
    preset = preset_named(name)
    if name != "tiny" or not isinstance(network, LocalNetwork):
        return isinstance(network, preset.network)
    own, new = dict(network.named_parameters()), LocalNetwork(network.elements or (), 1.0, **preset.sizes)
    return all(key in own and own[key].shape == weight.shape for key, weight in new.named_parameters())


def recipe_for(terms: Sequence[Any]) -> Recipe:
    """That of the last network among `terms`, whether it is new or is being fine-tuned."""
    for term in reversed(terms):
        for preset in PRESETS.values():
            if isinstance(innermost(term), preset.network):
                return preset.recipe._replace(has_kernels=trains_on_kernels(term))
    return Recipe()


def choose_cutoff(
    preset: Preset, frames: Sequence[Frame], members: Callable[[Structure], np.ndarray] | None = None
) -> float:
    """In Å, from the distances in some of `frames`: between all atoms, or between those that are members."""
    # Far enough to find any bond.
    radius, nearest, contrasts = 6.0, [], []
    for index in spread(len(frames), 30):
        structure, _, _, place = frames[index]
        with naming([place]):
            structure = structure if members is None else structure.part(members(structure))
            neighbors = search_batch(structure, [radius]).neighborhood(radius)
        # Once for each atom, so that a few dimers or free atoms do not outvote the crystals.
        if count := len(structure.numbers):
            contrasts += [electronegativities(structure.numbers).std() * structure.pbc.all()] * count
        nearest += list(np.where(neighbors.mask.numpy(), neighbors.distances.numpy(), np.inf).min(1))
    bonds = [distance for distance in nearest if distance < np.inf] or [0.0]
    by_bonds = round(preset.bonds_in_cutoff * np.median(bonds), 1)
    by_charges = preset.ionic_cutoff * (np.median(contrasts or [0.0]) > _IONIC)
    return float(min(max(preset.cutoff, by_bonds, by_charges), _LONGEST_CUTOFF))
