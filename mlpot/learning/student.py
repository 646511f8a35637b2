"""Training on from the last weights, with all labels so far."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.core.potential import Potential
from mlpot.core.store import potential_from
from mlpot.data.labelled import Frames
from mlpot.data.reading import read
from mlpot.data.sources import paths_or_atoms, source_files
from mlpot.errors import InputError
from mlpot.learning.exploring import FILM
from mlpot.learning.seeds import Start
from mlpot.learning.settings import Settings
from mlpot.networks.base import featured_term
from mlpot.simulation.inputs import Inputs
from mlpot.training.configured import ConfiguredModule
from mlpot.training.data import StructureDataModule
from mlpot.training.network_data import last_network
from mlpot.training.presets import recipe_for
from mlpot.training.workflow import fit
from mlpot.uncertainty.calibration import calibrate
from mlpot.uncertainty.evaluation import Errors, evaluate

# Steps of a round, and of the last training, for up to so many frames.
_STEPS, _FINAL_STEPS, _FRAMES = 2000, 30_000, 400
# Elastic constants are wanted of a model that has seen few strains.
_STRESS_WEIGHT = 3.0
# Ranks by the largest force. The strongest lie beyond the rest, and would inflate the uncertainty.
_SEEDS_TO_HOLD = (0.4, 0.6, 0.2)
# These only keep a model sound far from its conditions. Taken for usual, they would blind its grade.
_FAR = ("free atom", "dimer", "scaled")
_FAR_ATOMS = 8
_STRONG_FORCE = 3.0  # eV/Å


class Student:
    """`first` has the keywords of `mlpot.fit` for the first training. `data` are the user's own frames."""

    def __init__(
        self, potential: Potential | None, first: dict[str, Any], data: Sequence[Atoms], seed: int
    ) -> None:
        self.potential, self._first, self._data, self._seed = potential, first, list(data), seed

    def train(self, labelled: Sequence[Atoms], seconds: float, *, is_final: bool) -> None:
        held = held_out(labelled)
        usual_size = np.quantile([len(atoms) for atoms in labelled], 0.75)
        frames = [_weighted(a, usual_size) for a in labelled if not any(a is other for other in held)]
        # A film's loosest atoms would hide a gas from the grade, but in exploring it must not count as lost.
        far = (*_FAR, FILM) if is_final else _FAR
        near = [atoms for atoms in frames if atoms.info["config_type"] not in far] or frames
        options: dict[str, Any] = (
            dict(self._first) if self.potential is None else {"start_from": self.potential}
        )
        is_fine_tuning = (given := self._first.get("start_from")) is not None and last_network(
            given
        ) is not None
        if self.potential is not None and not is_fine_tuning:
            # Fine-tuning's gentle rate is for a model with something to lose.
            options["learning_rate"] = recipe_for(self.potential.terms).learning_rate
        own, replay = ([], self._data or None) if is_fine_tuning else (self._data, None)
        steps = (_FINAL_STEPS if is_final else _STEPS) * max(1, (len(frames) + len(own)) / _FRAMES) ** 0.5
        with _quietly():
            trained = fit(
                frames + own,
                validation=held or None,
                replay=replay,
                max_steps=round(steps),
                max_time=None if seconds == math.inf else max(seconds, 1.0),
                stress_weight=_STRESS_WEIGHT,
                seed=self._seed % 2**32,
                enable_progress_bar=False,
                **options,
            )
            self.potential = calibrate(trained, StructureDataModule(near + self._data, held or None))

    def errors(self, frames: Sequence[Atoms]) -> Errors | None:
        """None with no frames, or with some that it cannot take, as of an element that is new to it."""
        if self.potential is None or not frames:
            return None
        known = self.potential.elements
        if known is not None and any(set(atoms.numbers) - set(known) for atoms in frames):
            return None
        return evaluate(self.potential, list(frames))


def held_out(labelled: Sequence[Atoms]) -> list[Atoms]:
    """The frames that are not trained on. Until MD has given some, a few shaken ones."""
    from_md = [atoms for atoms in labelled if atoms.info.get("held_out")]
    shaken = [atoms for atoms in labelled if atoms.info["config_type"] == "shaken"]
    shaken.sort(key=lambda atoms: np.abs(atoms.get_forces()).max())
    count = (len(shaken) + 4) // 6
    return from_md or [shaken[int(rank * len(shaken))] for rank in _SEEDS_TO_HOLD[:count]]


def given_frames(data: Any, inputs: Inputs) -> tuple[list[Atoms], list[Path]]:
    """The user's own labelled frames, and their files."""
    items = [] if data is None else paths_or_atoms(data, "data")
    if not items or isinstance(items[0], Atoms):
        # Now, and not once labels have been paid for.
        return items if not items or Frames.numbered(items, "data") else [], []
    return read(items, units=inputs.data_units, elements=inputs.elements), source_files(items)


def first_training(
    starts: Sequence[Start], settings: Settings, terms: Any, start_from: Any, trust_code: bool
) -> dict[str, Any]:
    """Keywords of `mlpot.fit`, which are checked."""
    listed = terms if isinstance(terms, list | tuple) else [] if terms is None else [terms]
    first: dict[str, Any] = {
        "terms": [Inputs(term, [], trust_code).only_potential() for term in listed],
        "start_from": None if start_from is None else potential_from(start_from, trust_code),
        "preset": settings.preset,
        "cutoff": settings.cutoff,
    }
    if first["start_from"] is None or last_network(first["start_from"]) is None:
        are_molecules = all(start.phase == "molecule" and start.is_molecular for start in starts)
        first["preset"] = settings.preset or ("accurate" if are_molecules else "fast")
    elif featured_term(first["start_from"]) is None:
        raise InputError(
            "the network to start from is on a subset, and so has no uncertainty to explore with"
        )
    ConfiguredModule(**first)
    return first


def _weighted(atoms: Atoms, usual_size: float) -> Atoms:
    """The loss counts each frame's energy per atom alike, so dimers would outweigh all else."""
    copy = atoms.copy()
    copy.calc = SinglePointCalculator(copy, **atoms.calc.results)
    # A scaled cell says no more in many atoms than in a few.
    size = min(len(atoms), _FAR_ATOMS) if atoms.info["config_type"] in _FAR else len(atoms)
    copy.info |= dict.fromkeys(["energy_weight", "stress_weight"], min(1.0, size / usual_size))
    copy.info["forces_weight"] = size / len(atoms)
    # A crushed seed's gradient is as much larger as its forces are. Not so for a frame from MD, which may
    # be all that there is to fill a hole with.
    if atoms.info["config_type"] == "scaled":
        strength = np.sqrt(np.mean(atoms.get_forces() ** 2))
        copy.info["config_weight"] = _STRONG_FORCE / max(strength, _STRONG_FORCE)
    return copy


@contextmanager
def _quietly() -> Iterator[None]:
    """What `fit` says of its data would come in every round, and of frames that mlpot has made."""
    logger = logging.getLogger("mlpot.training")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
