"""The frames of one source: in memory if they are few, and otherwise through the cache."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path

from ase import Atoms

from mlpot.data.cache import CacheEntry, Findings
from mlpot.data.formats.common import errors_at, open_text
from mlpot.data.formats.custom import find_reader, is_custom
from mlpot.data.formats.detection import format_of, traits_of
from mlpot.data.labelled import Frame, Frames, labelled, numbered
from mlpot.data.options import ReadOptions
from mlpot.data.reading import iterate
from mlpot.data.sources import Paths, paths_of, source_files
from mlpot.data.survey import Survey
from mlpot.files import cache_root

# With neighbor tables, a frame takes some 8 kB and an atom 2 kB, so this is about a gigabyte at most.
FRAMES_IN_MEMORY, ATOMS_IN_MEMORY = 20_000, 500_000
# Part of the name of a cache entry for files that earlier readers got wrong, so that theirs are passed over.
_READERS_VERSION = 2
_MISREAD_COMMENT = re.compile(
    r"""[-_]units?\s*= | \bcell\s*= | \# | stress.*virial | virial.*stress | \benergy\s*=.*\benergy\s*=
    | (energy|stress|pbc)\s*=\s*[^\s"]+\s+[^\s=]+(\s|$) | ^[^"\n]*("[^"\n]*"[^"\n]*)*"[^"\n]*$""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


def load_atoms(atoms: Sequence[Atoms], title: str) -> tuple[Frames, Findings]:
    frames, survey = Frames.numbered(atoms, title), Survey()
    for each, place in numbered(atoms, title):
        survey.add(each, place)
    return frames, _findings(survey)


def load_files(source: Paths, options: ReadOptions, cache: Path | None) -> tuple[Frames, Findings]:
    """With a `cache` folder, the frames go there however few they are."""
    names = [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]
    identity: list[object] = [[os.path.abspath(name) for name in names], asdict(options)]
    if any(_was_misread(path, options) for path in paths_of(source)):
        identity.append(_READERS_VERSION)
    code = find_reader(options.format)[1] if options.format and is_custom(options.format) else []
    entry = CacheEntry(cache or cache_root() / "data", identity, source_files(source) + code)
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


def _was_misread(path: Path, options: ReadOptions) -> bool:
    """Whether an entry that mlpot's first readers made of it could hold wrong labels, or lack frames."""
    with errors_at(path):
        name = format_of(path, options.format)
        if name != "extxyz":
            return traits_of(name).fixed_units
        with open_text(path) as stream:
            return bool(_MISREAD_COMMENT.search("".join(islice(filter(str.strip, stream), 2))))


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
    return Findings(survey.report(), survey.warnings(for_training=True))
