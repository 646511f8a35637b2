"""How many atoms a run has, and how many go into a step."""

from typing import NamedTuple

import pytorch_lightning as pl
import torch

from mlpot.core.potential import Potential
from mlpot.serving.samples import naming, spread
from mlpot.terms.subset import members_of
from mlpot.training.data import StructureDataModule
from mlpot.training.fine_tuning import holder_of, last_network
from mlpot.training.presets import recipe_for
from mlpot.training.schedule import time_limit


class Workload(NamedTuple):
    frame_size: float  # the mean over the training frames
    batch_atoms: float  # for each rank
    learned_atoms: int  # those of all training frames that the network sees

    @classmethod
    def planned(cls, potential: Potential, data: StructureDataModule, trainer: pl.Trainer) -> "Workload":
        """This also tells `data` how large to make its batches. The recipe counts a region's atoms alone."""
        sizes, share, limit = data._sizes("train"), _network_share(potential, data), time_limit(trainer)
        size = float(sizes.mean())
        atoms = recipe_for(potential.terms).batch_for(
            limit[1] if limit else 0, torch.get_num_threads(), share * size
        )
        # Machines may differ in their threads, but every rank must cut an epoch alike.
        data._atoms_per_batch = trainer.strategy.broadcast(round(atoms / share))
        batch_atoms = data._batch_size * size if data._batch_size else data._atoms_per_batch
        return cls(size, batch_atoms, round(share * sizes.sum().item()))


def _network_share(potential: Potential, data: StructureDataModule) -> float:
    """Of the training atoms."""
    network, frames = last_network(potential), data._splits()["train"]
    if network is None or network in potential.terms:
        return 1.0
    chosen, members = spread(len(frames), 100), 0
    for frame in (frames[index] for index in chosen):
        with naming([frame.place]):
            members += len(members_of(holder_of(network, potential), frame.structure))
    return max(1, members) / frames.sizes[chosen].sum().item()
