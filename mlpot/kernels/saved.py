"""All the kernels that a sum of terms may need, as one C++ source and its tables, which need no Python."""

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols, covalent_radii
from tqdm import tqdm

from mlpot.core.local import has_kernels
from mlpot.core.potential import Potential
from mlpot.errors import InputError
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.loop import source_of
from mlpot.kernels.samples import made_up_cluster, made_up_site
from mlpot.kernels.staged import kernels_of
from mlpot.terms.offsets import Offsets

_INCLUDE = re.compile(r"^#include <(.*)>\n", re.MULTILINE)
_HEAD = """// Written by mlpot. Build it with -fno-strict-aliasing, and MLPOT_TARGET as its namespace.
#include <stdint.h>
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif
#include "particles.h"

namespace MLPOT_TARGET {
"""
# Atoms/Å³. Diamond has 0.18, and water 0.10.
_DENSEST = 0.25
# More texts for a term's kernels than array code needs for all counts of neighbors.
_MANY_TEXTS = 12


class SavedModel(NamedTuple):
    # Includes particles.h, and defines `Model *MLPOT_TARGET::create(const char *tables)`.
    source: str
    tables: bytes  # to be given at a multiple of 64 bytes, for as long as the model lives
    cutoff: float  # Å, of the neighbor list
    reach: float  # Å
    max_neighbors: int | None  # within any term's cutoff. Pairs have no limit


def saved_model(
    terms: Sequence[Potential], elements: Sequence[int], max_neighbors: int | None = None
) -> SavedModel:
    """Of terms that have kernels, and any `Offsets`. The default limit allows for strong compression."""
    numbers = np.unique(elements)
    energies, sets, limits = np.zeros(len(numbers)), [], []
    for term in terms:
        if isinstance(term, Offsets):
            energies += term.offsets[term.species_of].detach().numpy()[numbers]
            continue
        if not has_kernels(term):
            raise InputError(f"{term.name} is no sum over pairs or sites")
        sets.append(kernels := kernels_of(term))
        # There is no eager step to fall back on. A network has no masks to guard.
        kernels.is_guarded = not term.is_smooth
        # This refuses a term that reads charges, since the cluster has none.
        kernels.prepare(made_up_cluster(numbers.tolist(), 0.55 * term.cutoff))
        if not kernels.is_pair:
            limits.append(_most_neighbors(numbers, term.cutoff) if max_neighbors is None else max_neighbors)
        _build_all(kernels, numbers.tolist(), 0 if kernels.is_pair else limits[-1])
        if (offsets := term.offsets_beside_kernel(numbers)) is not None:
            energies += offsets
    if not sets:
        raise InputError("it has no term that depends on the positions")
    source, tables = _rendered(sets, dict(zip(numbers.tolist(), energies.tolist(), strict=True)))
    cutoff, reach = (max(each.term.cutoff * each.sizes[0] ** power for each in sets) for power in (0, 1))
    return SavedModel(source, tables, cutoff, reach, max(limits, default=None))


def _build_all(kernels: KernelSet, elements: list[int], limit: int) -> None:
    term, has_warned = kernels.term, False
    for count in tqdm(range(limit + 1), term.name, unit="kernel", disable=None, leave=False):
        if len(kernels.codes) > _MANY_TEXTS and not has_warned:
            has_warned = True
            warnings.warn(
                f"{term.name} takes a kernel of its own for each count of neighbors, as a Python loop over "
                f"them does, and has reached {count} of {limit}. A smaller --max-neighbors would be quicker",
                stacklevel=2,
            )
        kernels.kernel_for(made_up_site(count, elements, term.cutoff))


def _most_neighbors(numbers: np.ndarray, cutoff: float) -> int:
    """In a close packing of the smallest element, squeezed to two thirds of its volume."""
    density = min(_DENSEST, 1.5 * math.sqrt(2) / (2 * covalent_radii[numbers].min()) ** 3)
    return 12 + math.ceil(density * 4 / 3 * math.pi * cutoff**3)


def _rendered(sets: Sequence[KernelSet], energies: dict[int, float]) -> tuple[str, bytes]:
    """Counts of neighbors share most of their code and tables, and each is written once."""
    tables, parts, terms = bytearray(), [_HEAD, Path(__file__).with_name("model.cpp").read_text("utf-8")], []
    offsets: dict[bytes, int] = {}
    for real in dict.fromkeys(kernels.real for kernels in sets):
        own, space = [kernels for kernels in sets if kernels.real == real], np.dtype(real).name
        codes = list(dict.fromkeys(each.code for kernels in own for each in kernels.by_count.values()))
        parts += [
            f"namespace {space} {{\n",
            _INCLUDE.sub("", source_of(real, "sums.h", "stages.h", "saved.cpp")),
            *(
                code.replace('extern "C" int kernel', f"static int kernel_{k}")
                for k, code in enumerate(codes)
            ),
            "#undef MLPOT_REAL\n#undef MLPOT_REAL_BYTES\n}\n",
        ]
        for kernels in own:
            entries = []
            for _, kernel in sorted(kernels.by_count.items()):
                contents = [array.tobytes() for array in (kernel.numbers, *kernel.tables)]
                for content in contents:
                    if content not in offsets:
                        offsets[content] = len(tables)
                        tables += content + bytes(-len(content) % 64)
                places = [len(contents), *(offsets[content] for content in contents)]
                name = f"{space}::kernel_{codes.index(kernel.code)}"
                entries.append(
                    f"        {{{name}, {kernel.work}, {len(tables)}, {kernels.slots(kernel)}}},\n"
                )
                tables += (row := np.array(places, np.int64).tobytes()) + bytes(-len(row) % 64)
            flags = f"{int(kernels.is_pair)}, {int(kernels.needs_numbers)}"
            sizes = ", ".join(map(str, kernels.sizes))
            terms.append(
                f"    sum->terms.emplace_back(new {space}::SavedTerm({kernels.term.cutoff!r}, {flags}, "
                f"{{{sizes}}}, tables, {{\n{''.join(entries)}    }}));\n"
            )
    elements = ", ".join(
        f'{{"{symbol}", {energies.get(z, "NAN")}}}' for z, symbol in enumerate(chemical_symbols)
    )
    parts += [
        "\nModel *create(const char *tables) {\n    std::unique_ptr<Sum> sum(new Sum);\n",
        f"    sum->elements = {{{elements}}};\n",
        *terms,
        "    return sum.release();\n}\n}\n",
    ]
    return "".join(parts), bytes(tables)
