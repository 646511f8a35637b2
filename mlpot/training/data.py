"""The Lightning data module."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from ase import Atoms

from mlpot.core.geometry import Structure
from mlpot.core.potential import Potential, cutoffs_of
from mlpot.data.cache import Findings
from mlpot.data.coverage import NO_PRESSURE
from mlpot.data.labelled import Frames
from mlpot.data.loading import load_atoms, load_files
from mlpot.data.reading import ReadOptions, source_files
from mlpot.data.sources import paths_or_atoms
from mlpot.errors import InputError
from mlpot.serving.samples import (
    LazySamples,
    Sample,
    constant_terms,
    frozen_terms,
    naming,
    spread,
    with_results_of,
)
from mlpot.training.loaders import OrderedLoader, TrainingLoader, without_labels
from mlpot.training.sampler import Share, ShuffledBatches, epoch_sizes, ordered_batches

# Small batches learn most per second on a CPU; below about this many atoms the step's overhead dominates.
_ATOMS_PER_BATCH = 250
_ATOMS_PER_EVALUATION_BATCH = 1000
_ATOMS_TO_REPRESENT, _FRAMES_PER_ELEMENT = 30_000, 20
# More validation frames than these would take time from training, and tell little more.
_VALIDATION_FRACTION, _MOST_VALIDATION_FRAMES = 0.05, 2000
# However few the new validation frames are, replayed data may add so many for each of their elements.
_WATCHED_FRAMES_PER_ELEMENT = 5

Data = str | Path | list[str] | list[Path] | list[Atoms]


class StructureDataModule(pl.LightningDataModule):
    """Labelled structures for a `PotentialModule`: in memory with their neighbors, or in a cache on disk.

    Args:
        train: A file, folder or glob that `mlpot.read` takes, or a list of them; from Python, also a list
            of labelled `Atoms` in eV and Å.
        validation: The same, for validation. Left out, it is split from the training frames.
        test: The same, for the final error table, `Trainer.test` and `Trainer.predict`.
        replay: The same, for fine-tuning: what the model was trained on before, with the same zeros of
            energy. Each epoch takes a fresh random share with about as many atoms as `train` has, and a few
            frames join the validation frames.
        validation_fraction: The share of the training frames to split off. By default 0.05, but no more
            than 2,000 frames.
        batch_size: Frames per step and rank. By default, batches are filled by their number of atoms.
        energy_key: The name of the energy, where a file has several candidates.
        forces_key: The name of the forces, likewise.
        stress_key: The name of the stress or virial, likewise.
        units: The files' unit of energy, such as kcal/mol, or of energy and length, as in Hartree,Bohr.
        stress_unit: The files' unit of stress, such as GPa.
        elements: The elements, in the order of the atom types of a file that does not name them.
        format: The files' format, where their names and contents do not tell.
        cache: A folder to keep the frames in, in place of memory. Left out, only large sources are
            cached, in the user's cache folder.
        num_workers: Processes that read cached frames and find their neighbors while the model trains.
        split_seed: Decides which frames are split off.
        shuffle_seed: Decides the batches of each epoch.
    """

    def __init__(
        self,
        train: Data,
        validation: Data | None = None,
        test: Data | None = None,
        *,
        replay: Data | None = None,
        validation_fraction: float | None = None,
        batch_size: int | None = None,
        energy_key: str | None = None,
        forces_key: str | None = None,
        stress_key: str | None = None,
        units: str | list[str | float] | None = None,
        stress_unit: str | None = None,
        elements: str | list[str] | None = None,
        format: str | None = None,
        cache: str | Path | None = None,
        num_workers: int = 0,
        split_seed: int = 0,
        shuffle_seed: int = 0,
    ) -> None:
        super().__init__()
        if validation_fraction is not None and not 0 <= validation_fraction < 1:
            raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        counts = {"num_workers": num_workers, "split_seed": split_seed, "shuffle_seed": shuffle_seed}
        for name, count in counts.items():
            if count < 0:
                raise InputError(f"{name} must be at least 0, not {count}")
        self._options = ReadOptions(energy_key, forces_key, stress_key, units, stress_unit, elements, format)
        given = {"train": train, "replay": replay, "validation": validation, "test": test}
        self._items = {
            name: paths_or_atoms(source, name, self._options)
            for name, source in given.items()
            if source is not None or name == "train"
        }
        for name in (name for name, items in self._items.items() if not items):
            raise InputError(f"the {name} list is empty")
        self._cache = None if cache is None else Path(cache)
        self._validation_fraction, self._split_seed = validation_fraction, split_seed
        self.batch_size, self._workers, self._shuffle_seed = batch_size, num_workers, shuffle_seed
        self.atoms_per_batch, self.prints_survey = _ATOMS_PER_BATCH, True
        self._frames: dict[str, Frames] = {}
        # How many frames at the end of a split are replayed ones.
        self._replayed: Counter[str] = Counter()
        self._unreported: dict[str, Findings] = {}
        self._samples: dict[Hashable, list[Sample]] = {}
        # Only in `predict`, where no rank waits for another.
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def setup(self, stage: str | None = None) -> None:
        # Not in `prepare_data`: ranks would wait for a long first reading at a barrier, which times out.
        self.splits()
        if stage is None or not (self.trainer is None or self.trainer.is_global_zero):
            return
        for name, findings in self._unreported.items():
            if stage == "fit" and self.prints_survey:
                print(f"{name.capitalize()} data\n{findings.report}\n", flush=True)
            for warning in findings.warnings:
                if name == "train" or not warning.endswith(NO_PRESSURE):
                    warnings.warn(warning, stacklevel=2)
        self._unreported = {}

    def splits(self) -> dict[str, Frames]:
        """Whichever of "train", "validation" and "test" have frames. The first call reads them.

        Replayed frames are at the end of the first two.
        """
        if self._frames:
            return self._frames
        frames = {}
        for name, source in self._items.items():
            frames[name], self._unreported[name] = (
                load_atoms(source, f"the {name} list")
                if isinstance(source[0], Atoms)
                else load_files(source, self._options, self._cache)
            )
        if "validation" not in frames:
            count = self._validation_count(frames["train"])
            frames["train"], frames["validation"] = frames["train"].split(count, self._split_seed)
        if (old := frames.get("replay")) is not None:
            # As in training, a large old set must not drown the new frames.
            as_many = round(frames["validation"].sizes.sum() / old.sizes.mean())
            most = max(as_many, _WATCHED_FRAMES_PER_ELEMENT * len(old.elements))
            parts = old.split(min(self._validation_count(old), most), self._split_seed)
            for name, part in zip(("train", "validation"), parts, strict=True):
                frames[name], self._replayed[name] = frames[name].followed_by(part), len(part)
        self._frames = {name: frames[name] for name in ("train", "validation", "test") if frames.get(name)}
        return self._frames

    def _validation_count(self, frames: Frames) -> int:
        if self._validation_fraction is not None:
            return math.ceil(self._validation_fraction * len(frames))
        return min(math.ceil(_VALIDATION_FRACTION * len(frames)), _MOST_VALIDATION_FRAMES)

    def parts_of(self, name: str) -> dict[str, slice]:
        """Where in a split its own frames are, and its replayed ones, by their titles. None is empty."""
        count = len(self.splits()[name])
        own = count - self._replayed[name]
        parts = {name: slice(0, own), f"{name} (replay)": slice(own, count)}
        return {title: part for title, part in parts.items() if part.stop > part.start}

    def epoch_sizes(self) -> np.ndarray:
        """(frames,) atoms in each frame of an average epoch."""
        return epoch_sizes(self.splits()["train"].sizes, self._replayed["train"])

    def elements(self, members: Callable[[Structure], np.ndarray] | None = None) -> list[int]:
        """The atomic numbers in the training frames, in order: of all atoms, or of those that are members."""
        frames = self.splits()["train"]
        if members is None:
            return list(frames.elements)
        found: set[int] = set()
        for frame in frames:
            with naming([frame.place]):
                found.update(frame.structure.numbers[members(frame.structure)].tolist())
        return sorted(found)

    def representatives(self) -> list[int]:
        """Indices of training frames that stand for all: some evenly spread, and some with each element."""
        frames = self.splits()["train"]
        sizes, parts = frames.sizes, self.parts_of("train").values()
        chosen: set[int] = set()
        # Part by part, or a few new frames would be lost among many replayed ones.
        for part in parts:
            most = max(100, round(_ATOMS_TO_REPRESENT / len(parts) / sizes[part].mean()))
            chosen.update(part.start + index for index in spread(len(sizes[part]), most))
        seen = Counter(number for index in chosen for number in frames[index].structure.elements)
        rare = {number for number in frames.elements if seen[number] < _FRAMES_PER_ELEMENT}
        for index in range(len(sizes)):
            if not rare:
                break
            if index not in chosen and (found := rare.intersection(frames[index].structure.elements)):
                chosen.add(index)
                seen.update(found)
                rare -= {number for number in found if seen[number] >= _FRAMES_PER_ELEMENT}
        # Isolated atoms set the zeros of energy.
        return sorted(chosen.union(np.flatnonzero(sizes == 1)[:1000].tolist()))

    def representative_samples(self, potential: Potential) -> list[Sample]:
        samples = self.samples_of("train", potential)
        return [samples[index] for index in self.representatives()]

    def input_files(self) -> list[Path]:
        sources = [source for source in self._items.values() if not isinstance(source[0], Atoms)]
        return [file for source in sources for file in source_files(source)]

    def samples_of(self, name: str, potential: Potential) -> Sequence[Sample]:
        """A list where the frames are in memory. Of cached frames, each sample is made when asked for."""
        if name not in self.splits():
            return []
        samples = LazySamples(self._frames[name], potential)
        if not samples.frames.in_memory:
            return samples
        key = name, tuple(cutoffs_of(potential)), constant_terms(potential)
        if key not in self._samples:
            self._samples[key] = list(samples)
        return self._samples[key]

    def _prepare(self, name: str, atoms: int) -> tuple[pl.Trainer, Sequence[Sample], Share]:
        potential = getattr(self.trainer.lightning_module, "potential", None) if self.trainer else None
        if self.trainer is None or not isinstance(potential, Potential):
            raise InputError(
                "neighbors depend on the model: give this data module to a Trainer with a PotentialModule"
            )
        if name not in self.splits():
            raise InputError(f"there are no {name} frames: give `{name}` to the StructureDataModule")
        share = Share(atoms, self.batch_size, self.trainer.global_rank, self.trainer.world_size)
        samples = self.samples_of(name, potential)
        if isinstance(samples, list) and self.trainer.state.fn == "fit":
            # Only now is all frozen, calibrated and restored. These results last as long as the loader.
            frozen = frozen_terms(potential)
            samples = [with_results_of(frozen, sample) for sample in samples]
        return self.trainer, samples, share

    def train_dataloader(self) -> TrainingLoader:
        trainer, samples, share = self._prepare("train", self.atoms_per_batch)
        widths = np.array([sample.width for sample in samples]) if isinstance(samples, list) else None
        sizes, replayed = self._frames["train"].sizes, self._replayed["train"]
        plan = ShuffledBatches(sizes, share, self._shuffle_seed, widths, replayed)
        return TrainingLoader(samples, plan, self._workers, trainer)

    def val_dataloader(self) -> Iterable[Sample]:
        return self._scoring_loader("validation") if "validation" in self.splits() else []

    def test_dataloader(self) -> Iterable[Sample]:
        return self._scoring_loader("test")

    def predict_dataloader(self) -> OrderedLoader:
        return self._ordered_loader("test")

    def _ordered_loader(self, name: str) -> OrderedLoader:
        _, samples, share = self._prepare(name, max(self.atoms_per_batch, _ATOMS_PER_EVALUATION_BATCH))
        return OrderedLoader(samples, ordered_batches(self._frames[name].sizes, share), self._workers)

    def _scoring_loader(self, name: str) -> OrderedLoader:
        if loader := self._ordered_loader(name):
            return loader
        # A rank with no batch would skip the loop, and with it the exchanges that the others wait in.
        _, samples, _ = self._prepare(name, self.atoms_per_batch)
        return OrderedLoader([without_labels(samples[0])], [range(1)], 0)
