"""A complete set of kernels as a folder: `model.cpp`, which builds on its own, its tables, and a manifest."""

import json
import tempfile
import weakref
from collections.abc import Sequence
from ctypes import c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from mlpot.compiler.cache import load_library
from mlpot.core.local import AtomEnvironment, LocalPotential, is_local
from mlpot.errors import CompileError, InputError
from mlpot.files import naming_errors, write_atomically
from mlpot.kernels.external import ExternalNeighbors
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.loop import Status, source_of
from mlpot.kernels.samples import made_up_cluster, made_up_site

FORMAT_VERSION = 1
_REFERENCE_NEIGHBORS = 6


def save(term: LocalPotential, elements: Sequence[int], max_neighbors: int, folder: Path) -> None:
    """Build all the kernels that a run may need, and write them to a new folder. Pairs have no limit."""
    if not is_local(term) or folder.exists():
        reason = "it exists already" if is_local(term) else f"{term.name} is no pair or site potential"
        raise InputError(f"cannot save kernels as {folder}: {reason}")
    kernels, elements = KernelSet(term), sorted(set(map(int, elements)))
    kernels.is_guarded = True
    # This refuses a term that reads charges, since the cluster has none.
    kernels.prepare(made_up_cluster(elements, 0.55 * term.cutoff))
    for count in range(max_neighbors + 1):
        kernels.kernel_for(made_up_site(count, elements, term.cutoff))
    offsets = term.offsets_beside_kernel(np.array(elements))
    energies = {z: 0.0 if offsets is None else float(offsets[k]) for k, z in enumerate(elements)}
    count = _REFERENCE_NEIGHBORS if kernels.is_pair else min(max_neighbors, _REFERENCE_NEIGHBORS)
    site = made_up_site(count, elements, term.cutoff)
    rounding = max(kernel.rounding for kernel in kernels.by_count.values())
    manifest = {
        "format_version": FORMAT_VERSION,
        "units": {"energy": "eV", "length": "Angstrom"},
        "dtype": np.dtype(kernels.real).name,
        "cutoff": term.cutoff,
        "max_neighbors": None if kernels.is_pair else max_neighbors,
        "elements": elements,
        "element_energies": list(energies.values()),
        "tolerance": 1e-8 + rounding if kernels.real == np.float64 else 1e-3,
        "references": [_reference(kernels, site._replace(number=z), energies[z]) for z in elements],
    }
    source, tables = _rendered(kernels, energies)
    with naming_errors(folder), tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        written = Path(scratch, folder.name)
        write_atomically(written / "model.cpp", source.encode())
        write_atomically(written / "tables.bin", tables)
        write_atomically(written / "manifest.json", json.dumps(manifest, indent=1, allow_nan=False).encode())
        written.rename(folder)


def _reference(kernels: KernelSet, atom: AtomEnvironment, offset: float) -> dict[str, Any]:
    """One site, with the results of the term itself."""
    if kernels.is_pair:
        squares, numbers = np.square(atom.vectors).sum(1), np.full_like(atom.numbers, atom.number)
        gradients = kernels.eager(squares, numbers, atom.numbers)[1][:, None] * atom.vectors
    else:
        gradients = kernels.eager(atom.vectors, atom.number, atom.numbers)[1]
    if not np.isfinite(gradients).all():
        raise InputError(f"{kernels.term.name} has a NaN or infinite gradient at a made-up site")
    site = {"number": atom.number, "neighbors": atom.numbers.tolist(), "vectors": atom.vectors.tolist()}
    return site | {
        "energy": kernels.term.energy_without_kernel(atom) + offset,
        "gradients": gradients.tolist(),
    }


def _rendered(kernels: KernelSet, energies: dict[int, float]) -> tuple[str, bytes]:
    """Counts of neighbors share most of their code and tables, and each is written once."""
    codes, entries, tables = list(dict.fromkeys(each.code for each in kernels.by_count.values())), [], b""
    offsets: dict[bytes, int] = {}
    for kernel in kernels.by_count.values():
        contents = [array.tobytes() for array in (kernel.numbers, *kernel.tables)]
        for content in contents:
            if content not in offsets:
                offsets[content], tables = len(tables), tables + content + bytes(-len(content) % 64)
        places = ", ".join(str(offsets[content]) for content in contents)
        entries.append(f"    {{kernel_{codes.index(kernel.code)}, {kernel.work}, {{{places}}}}},\n")
    by_number = ", ".join(str(energies.get(number, "NAN")) for number in range(max(energies) + 1))
    functions = "".join(f"#define kernel kernel_{k}\n{code}#undef kernel\n" for k, code in enumerate(codes))
    constants = f"""
const double CUTOFF = {kernels.term.cutoff}, ELEMENT_ENERGIES[] = {{{by_number}}};
const long ELEMENTS = {max(energies) + 1}, TABLE_BYTES = {len(tables)};
const bool PAIRS = {int(kernels.is_pair)}, NEEDS_NUMBERS = {int(kernels.needs_numbers)};
// By the count of neighbors. The offsets are of its numbers and then its tables, in bytes.
const struct {{ Kernel run; long work; std::vector<long> offsets; }} KERNELS[] = {{\n{"".join(entries)}}};
"""
    ending = Path(__file__).with_name("saved.cpp").read_text("utf-8")
    return source_of(kernels.real, "external.cpp") + functions + constants + ending, tables


class SavedKernels:
    """Loads a folder and compares it with its reference results. This runs its C++, so it must be trusted."""

    def __init__(self, folder: Path) -> None:
        self.manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
        if (version := self.manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, which is too new: upgrade mlpot")
        self._library = load_library((folder / "model.cpp").read_text("utf-8"))
        self._library.open_model.restype = c_void_p
        self._handle = c_void_p(self._library.open_model(bytes(folder / "tables.bin")))
        if not self._handle:
            raise InputError(f"{folder / 'tables.bin'} is missing or damaged")
        weakref.finalize(self, self._library.destroy, self._handle)
        for site in self.manifest["references"]:
            whole = [len(site["neighbors"])], [site["number"]], site["neighbors"]
            counts, numbers, neighbors = (np.array(values, np.intc) for values in whole)
            found = self(ExternalNeighbors(counts, numbers, neighbors, np.reshape(site["vectors"], (-1, 3))))
            errors = np.append(found[0] - site["energy"], found[1].ravel() - np.ravel(site["gradients"]))
            if np.abs(errors).max() > self.manifest["tolerance"] * np.abs(site["gradients"]).max(initial=1):
                raise CompileError(f"the kernels in {folder} do not give their reference results")

    def __call__(self, pairs: ExternalNeighbors) -> tuple[np.ndarray, np.ndarray]:
        """(atoms,) energies in eV, and their sum's (pairs, 3) gradient in eV/Å."""
        results = np.empty(len(pairs.counts)), np.empty_like(pairs.vectors)
        arrays = pairs.counts, pairs.numbers, pairs.neighbor_numbers, pairs.vectors, *results
        addresses = (c_void_p(array.ctypes.data) for array in arrays)
        if status := self._library.evaluate(self._handle, c_long(len(pairs.counts)), 1, *addresses):
            raise InputError(f"the saved kernels cannot do these atoms: {Status(status).name}")
        return results
