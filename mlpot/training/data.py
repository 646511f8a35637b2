"""The Lightning data module."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from ase import Atoms
from torch.utils.data import DataLoader

from mlpot.datasets.extxyz import read
from mlpot.datasets.samples import Frames, Sample, fixed_terms, join_samples
from mlpot.errors import InputError
from mlpot.potential import Potential, cutoffs_of

# Small batches learn most per second on a CPU; below about this many atoms the step's overhead dominates.
_ATOMS_PER_BATCH = 250


class StructureDataModule(pl.LightningDataModule):
    """Labelled structures for a `PotentialModule`, held in memory with their neighbors.

    Args:
        train: An extended XYZ file in eV and Å; from Python, also a list of labelled `Atoms`.
        validation: The same, for validation. Left out, it is split from the training frames.
        test: The same, for the final error table, `Trainer.test` and `Trainer.predict`.
        validation_fraction: The share of the training frames to split off.
        batch_size: Frames per step. By default, as many as hold about 250 atoms.
        energy_key: The name of the energy, where a file has several candidates.
        forces_key: The name of the forces, likewise.
        stress_key: The name of the stress or virial, likewise.
        split_seed: Decides which frames are split off.
    """

    def __init__(
        self,
        train: str | Path | list[Atoms],
        validation: str | Path | list[Atoms] | None = None,
        test: str | Path | list[Atoms] | None = None,
        *,
        validation_fraction: float = 0.05,
        batch_size: int | None = None,
        energy_key: str | None = None,
        forces_key: str | None = None,
        stress_key: str | None = None,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        if not 0 <= validation_fraction < 1:
            raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        self._sources = {"train": train, "validation": validation, "test": test}
        self._keys = {"energy_key": energy_key, "forces_key": forces_key, "stress_key": stress_key}
        self._validation_fraction, self._split_seed = validation_fraction, split_seed
        self._batch_size = batch_size
        self._atoms_per_batch = _ATOMS_PER_BATCH
        self._frames: dict[str, Frames] = {}
        self._samples: dict[Hashable, list[Sample]] = {}

    def setup(self, stage: str | None = None) -> None:
        if self._frames:
            return
        frames = {
            name: self._read(source, name) for name, source in self._sources.items() if source is not None
        }
        if "validation" not in frames:
            frames["train"], frames["validation"] = self._split(frames["train"])
        self._frames = {name: frames[name] for name in self._sources if name in frames and frames[name].atoms}

    def _read(self, source: str | Path | Sequence[Atoms], name: str) -> Frames:
        if isinstance(source, str | os.PathLike):
            return Frames.numbered(read(source, **self._keys), str(source))
        return Frames.numbered(source, f"the {name} list")

    def _split(self, frames: Frames) -> tuple[Frames, Frames]:
        order = np.random.default_rng(self._split_seed).permutation(len(frames.atoms)).tolist()
        # Training keeps isolated atoms and one frame of every element, or the model could not know them.
        seen: set[int] = set()
        spare = []
        for index in order:
            elements = set(frames.atoms[index].numbers.tolist())
            if elements <= seen and len(frames.atoms[index]) > 1:
                spare.append(index)
            seen |= elements
        held_out = set(spare[: int(np.ceil(self._validation_fraction * len(order)))])
        return frames.subset(sorted(set(order) - held_out)), frames.subset(sorted(held_out))

    def _names(self) -> list[str]:
        """The splits that have frames."""
        return list(self._frames)

    def _sizes(self, name: str) -> np.ndarray:
        """(frames,) atoms in each."""
        return np.array([len(atoms) for atoms in self._frames[name].atoms])

    def _elements(self) -> list[int]:
        """The atomic numbers in the training frames, in order."""
        return sorted({number for atoms in self._frames["train"].atoms for number in atoms.numbers.tolist()})

    def _isolated(self) -> np.ndarray:
        """The indices of the training frames of one atom."""
        return np.flatnonzero(self._sizes("train") == 1)

    def _input_files(self) -> list[Path]:
        return [Path(source) for source in self._sources.values() if isinstance(source, str | Path)]

    def _samples_of(self, name: str, potential: Potential) -> Sequence[Sample]:
        key = name, tuple(cutoffs_of(potential)), fixed_terms(potential)
        if key not in self._samples:
            frames = self._frames.get(name, Frames([], []))
            self._samples[key] = list(frames.samples(potential))
        return self._samples[key]

    def _loader(self, name: str) -> DataLoader[Sample]:
        potential = getattr(self.trainer.lightning_module, "potential", None) if self.trainer else None
        if not isinstance(potential, Potential):
            raise InputError(
                "neighbors depend on the model: give this data module to a Trainer with a PotentialModule"
            )
        if name == "test" and name not in self._frames:
            raise InputError("there are no test frames: give `test` to the StructureDataModule")
        samples = self._samples_of(name, potential)
        sizes = [len(atoms) for atoms in self._frames["train"].atoms]
        batch_size = self._batch_size or max(1, round(self._atoms_per_batch / np.mean(sizes)))
        return DataLoader(samples, batch_size=batch_size, shuffle=name == "train", collate_fn=join_samples)  # type: ignore[arg-type]

    def train_dataloader(self) -> DataLoader[Sample]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Sample] | list[DataLoader[Sample]]:
        return self._loader("validation") if "validation" in self._frames else []

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Sample]:
        return self._loader("test")
