"""The reader of LAMMPS's .sw and .tersoff files, which hold one entry for each triplet of elements."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mlpot.calculators.elements import ATOMIC_NUMBERS
from mlpot.calculators.potential_file import NUMBER, PotentialFile

Triplet = tuple[str, ...]
Entry = dict[str, float]


def read_triplets(
    path: str | Path,
    names: Sequence[str],
    find_fault: Callable[[Triplet, Entry], str | None],
    labels: Mapping[str, str] | None = None,
) -> tuple[tuple[int, ...], dict[str, np.ndarray]]:
    """The atomic numbers, and for each of `names` an (elements, elements, elements) array, center first.

    An entry is three labels and then a number for each of `names`, on one line or several. `find_fault` says
    what is wrong with an entry, if anything. `labels` maps chemical symbols to the labels to use, as in
    {"Si": "Si(D)", "C": "C"}. Without it all entries are used, and their labels must be chemical symbols.
    """
    file = PotentialFile(path)
    entries: dict[Triplet, Entry] = {}
    while not entries or not file.finished:
        triplet, entry = _read_entry(file, names)
        fault = "it is listed twice" if triplet in entries else find_fault(triplet, entry)
        unknown = [label for label in triplet if label not in ATOMIC_NUMBERS]
        if unknown and not labels:
            fault = f"{unknown[0]!r} is not a chemical symbol; give labels={{symbol: label}} to use it"
        if fault:
            raise file.error(f"in the entry {' '.join(triplet)}, {fault}")
        entries[triplet] = entry

    labels = labels or {label: label for triplet in entries for label in triplet}
    for symbol in labels:
        if symbol not in ATOMIC_NUMBERS:
            raise ValueError(f"the keys of labels must be chemical symbols, found {symbol!r}")
    triplets = list(itertools.product(labels.values(), repeat=3))
    for triplet in triplets:
        if triplet not in entries:
            raise file.error(f"the file ends without an entry for {' '.join(triplet)}")
    shape = (len(labels),) * 3
    tables = {name: np.reshape([entries[triplet][name] for triplet in triplets], shape) for name in names}
    return tuple(ATOMIC_NUMBERS[symbol] for symbol in labels), tables


def _read_entry(file: PotentialFile, names: Sequence[str]) -> tuple[Triplet, Entry]:
    triplet: list[str] = []
    entry: Entry = {}
    while len(entry) < len(names):
        what = f"{names[len(entry)]} of {' '.join(triplet)}" if len(triplet) == 3 else "an entry's elements"
        for word in file.words(what):
            if len(triplet) < 3:
                if NUMBER.fullmatch(word):
                    raise file.error(f"expected an element, found {word!r}")
                triplet.append(word)
            elif len(entry) < len(names):
                name = names[len(entry)]
                entry[name] = file.number(word, f"{name} of {' '.join(triplet)}")
            else:
                raise file.error(f"the entry {' '.join(triplet)} has more than {len(names)} numbers")
    return tuple(triplet), entry
