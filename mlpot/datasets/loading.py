"""The frames of one source: in memory if they are few, and otherwise through the cache."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from ase import Atoms

from mlpot.datasets.cache import CacheEntry, Findings, default_folder
from mlpot.datasets.labelled import Frame, Frames, labelled, numbered
from mlpot.datasets.reading import ReadOptions, Source, iterate, source_files
from mlpot.datasets.survey import Survey

# With neighbor tables, a frame takes some 8 kB and an atom 2 kB, so this is about a gigabyte at most.
FRAMES_IN_MEMORY, ATOMS_IN_MEMORY = 20_000, 500_000


def load_atoms(atoms: Sequence[Atoms], title: str) -> tuple[Frames, Findings]:
    frames, survey = Frames.numbered(atoms, title), Survey()
    for each, place in numbered(atoms, title):
        survey.add(each, place)
    return frames, _findings(survey)


def load_files(source: Source, options: ReadOptions, cache: Path | None) -> tuple[Frames, Findings]:
    """With a `cache` folder, the frames go there however few they are."""
    names = [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]
    identity = [os.path.abspath(name) for name in names], asdict(options)
    entry = CacheEntry(cache or default_folder(), identity, source_files(source))
    if (found := entry.read()) is not None:
        return found
    survey = Survey()
    frames = labelled(iterate(source, options, survey), ", ".join(names))
    if cache is None:
        # The size of a file says little: it may be compressed, or a long log with three frames in it.
        first, finished = _as_many_as_fit(frames)
        if finished:
            return Frames.held(first), _findings(survey)
        frames = chain(first, frames)
    return entry.fill(frames, lambda: _findings(survey))


def _as_many_as_fit(frames: Iterator[Frame]) -> tuple[list[Frame], bool]:
    """The first frames, and whether they are all."""
    first, atoms = [], 0
    for frame in frames:
        first.append(frame)
        atoms += len(frame.structure.numbers)
        if len(first) > FRAMES_IN_MEMORY or atoms > ATOMS_IN_MEMORY:
            return first, False
    return first, True


def _findings(survey: Survey) -> Findings:
    return Findings(survey.report(), survey.warnings())
