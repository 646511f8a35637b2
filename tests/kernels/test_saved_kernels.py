"""A saved set of kernels, in a C++ program that has no Python, against the eager potential."""

import json
import subprocess

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.adapters.lammps.eager import eager_results
from mlpot.compiler.cache import find_compiler
from mlpot.core.geometry import Structure
from mlpot.errors import CompileError, InputError
from mlpot.kernels.external import ExternalNeighbors
from mlpot.kernels.loop import Status
from mlpot.kernels.saved import SavedKernels, save
from tests.adapters.lammps_functions import with_charges
from tests.helpers import Gaussians, evaluate, network
from tests.user_terms import Yukawa, embedded

pytestmark = pytest.mark.slow

PROGRAM = r"""
#include "model.cpp"
#include <cstdio>
#include <iostream>

template <class T> std::vector<T> next() {
    size_t size;
    std::cin >> size;
    std::vector<T> values(size);
    for (T &value : values) std::cin >> value;
    return values;
}

int main() {
    Model *model = open_model("tables.bin");
    const auto counts = next<int>(), numbers = next<int>(), others = next<int>();
    const auto vectors = next<double>();
    std::vector<double> results(counts.size() + vectors.size());
    std::printf("%d", evaluate(model, counts.size(), 1, counts.data(), numbers.data(), others.data(),
                               vectors.data(), results.data(), results.data() + counts.size()));
    for (double result : results) std::printf(" %.17g", result);
    destroy(model);
}
"""
MAX_NEIGHBORS = 5


def pairs_of(atoms):
    """Out to beyond any cutoff, as with a skin."""
    first, second, vectors = neighbor_list("ijD", atoms, 5.5)
    whole = np.bincount(first, minlength=len(atoms)), atoms.numbers, atoms.numbers[second]
    return ExternalNeighbors(*(values.astype(np.intc) for values in whole), vectors)


def molecules():
    """Clusters of one to six atoms, far apart, so that every count of neighbors occurs."""
    random = np.random.default_rng(0)
    corners = 1.3 * np.concatenate([np.eye(3), -np.eye(3)])
    positions = np.concatenate([corners[:size] + [5.0 * size**1.5, 0, 0] for size in range(1, 7)])
    return Atoms(random.choice([6, 14], 21), positions + random.normal(0, 0.1, positions.shape))


def built_program(folder):
    (folder / "main.cpp").write_text(PROGRAM)
    flags = "-std=c++17", "-O1", "-fno-strict-aliasing", "-Wno-psabi"
    subprocess.run([*find_compiler(), *flags, "main.cpp", "-o", "main"], cwd=folder, check=True)

    def run(atoms):
        pairs = pairs_of(atoms)
        arrays = pairs.counts, pairs.numbers, pairs.neighbor_numbers, pairs.vectors.ravel()
        text = " ".join(str(value) for array in arrays for value in [len(array), *array.tolist()])
        process = subprocess.run("./main", input=text, cwd=folder, env={}, capture_output=True, text=True)
        assert process.returncode == 0
        status, *results = map(float, process.stdout.split())
        assert np.isnan(results).all() if status else np.isfinite(results).all()
        return status, np.array(results[: len(atoms)]), np.reshape(results[len(atoms) :], (-1, 3))

    return run


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [(lambda: Yukawa().double(), 1e-10), (lambda: mlpot.wrap_site(embedded, 4.0), 1e-10), (network, 1e-4)],
    ids=["pair", "wrapped site", "network"],
)
def test_a_program_without_python_gives_the_eager_results_or_an_error(make, tolerance, tmp_path):
    term, atoms = make(), molecules()
    save(term, [14, 6], MAX_NEIGHBORS, tmp_path / "written")
    run = built_program((tmp_path / "written").rename(tmp_path / "moved"))
    status, energies, gradients = run(atoms)
    expected = eager_results(term, term, pairs_of(atoms), Structure.from_atoms(atoms))[1]
    assert status == Status.DONE and np.abs(expected).max() > 0.01
    np.testing.assert_allclose(energies, evaluate(term, atoms)["energies"], rtol=0, atol=tolerance)
    np.testing.assert_allclose(gradients, expected, rtol=0, atol=tolerance * np.abs(expected).max())

    for symbol in ("H", "Ge"):
        assert run(atoms + Atoms(symbol))[0] == Status.UNKNOWN_ELEMENT
    assert run(Atoms("C2"))[0] == Status.BAD_STRUCTURE
    crowded = atoms + Atoms("C", [atoms.positions[-6:].mean(0)])
    assert run(crowded)[0] == (Status.DONE if isinstance(term, Yukawa) else Status.NEEDS_KERNELS)


def with_a_core(r):
    # No one value stands for both sides, so a kernel has only the side that samples take.
    core = 100.0 if r < 0.01 else None
    return core or np.sqrt(abs(r - 0.05) - 0.02)


def test_loading_needs_no_potential_and_gives_no_number_that_it_cannot_vouch_for(tmp_path, monkeypatch):
    save(mlpot.wrap_pair(with_a_core, 3.0), [6], 0, folder := tmp_path / "model")
    monkeypatch.setattr("mlpot.kernels.kernel_set.record", None)
    loaded = SavedKernels(folder)

    def dimer(distance):
        pairs = pairs_of(Atoms("C2", [[0, 0, 0], [0, 0, 1]]))
        pairs.vectors[:, 2] *= distance
        return loaded(pairs)

    assert dimer(1.07)[0] == pytest.approx([0.5, 0.5])
    assert dimer(1.07)[1] == pytest.approx(np.array([[0, 0, 0.25], [0, 0, -0.25]]))
    for distance, status in [(0.005, "NOT_FINITE"), (0.05, "NOT_FINITE"), (np.nan, "BAD_STRUCTURE")]:
        with pytest.raises(InputError, match=status):
            dimer(distance)

    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["references"][0]["energy"] += 1e-6
    for changes, error, message in [
        ({}, CompileError, "reference"),
        ({"format_version": 2}, InputError, "new"),
    ]:
        (folder / "manifest.json").write_text(json.dumps(manifest | changes))
        with pytest.raises(error, match=message):
            SavedKernels(folder)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "tables.bin").write_bytes(b"short")
    with pytest.raises(InputError, match="tables.bin is missing or damaged"):
        SavedKernels(folder)


class Undefined(Yukawa):
    def pair_energy(self, r, numbers_i, numbers_j):
        return torch.sqrt(-r)


def test_what_cannot_be_saved_leaves_nothing_behind(tmp_path):
    for term, folder, message in [
        (Yukawa(), tmp_path, "exists already"),
        (Gaussians(4.0), tmp_path / "new", "no pair or site potential"),
        (mlpot.wrap_pair(with_charges, 4.0), tmp_path / "new", "takes charges"),
        (network([6, 8]), tmp_path / "new", "Si, an element"),
        (Undefined(), tmp_path / "new", "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            save(term, [6, 14], 2, folder)
    assert not list(tmp_path.iterdir())
