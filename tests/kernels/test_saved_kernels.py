"""A saved model, in a C++ program that has no Python, against the eager potential."""

import subprocess

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.compiler.cache import find_compiler
from mlpot.errors import InputError
from mlpot.kernels.saved import saved_model
from mlpot.networks.message_passing import MessagePassingNetwork
from mlpot.terms.offsets import Offsets
from tests.adapters.lammps_functions import with_charges
from tests.helpers import ROOT, Gaussians, evaluate, network
from tests.user_terms import Yukawa, embedded

pytestmark = pytest.mark.slow

PROGRAM = r"""
#define MLPOT_TARGET plain
#include "model.cpp"
#include <fstream>
#include <iostream>

template <class T> std::vector<T> next() {
    size_t size;
    std::cin >> size;
    std::vector<T> values(size);
    for (T &value : values) std::cin >> value;
    return values;
}

int main() {
    alignas(64) static char tables[1 << 22];
    std::ifstream("tables.bin", std::ios::binary).read(tables, sizeof tables);
    const auto positions = next<double>();
    const auto numbers = next<int>(), contributing = next<int>();
    const int count = numbers.size();
    std::vector<std::vector<int>> rows(count);
    for (auto &row : rows) row = next<int>();
    auto neighbors = [](void *context, int particle, int *length, const int **list) {
        const auto &row = ((std::vector<int> *)context)[particle];
        *length = row.size(), *list = row.data();
        return true;
    };
    std::vector<double> results(7 + 10 * count, 1.0);
    double *all = results.data(), *each = all + 7;
    const Particles particles = {count, positions.data(), numbers.data(), contributing.data(), neighbors,
                                 rows.data(), all, each, each + count, all + 1, each + 4 * count};
    std::unique_ptr<Model> model(plain::create(tables));
    model->compute(particles);
    std::cout << model->compute(particles) << "\n";
    for (double result : results) std::printf(" %.17g", result);
}
"""
MAX_NEIGHBORS = 5


def molecules():
    """Clusters of one to six atoms, so that every count of neighbors occurs, and a chain, for messages."""
    random = np.random.default_rng(0)
    corners = 1.3 * np.concatenate([np.eye(3), -np.eye(3)])
    clusters = [corners[:size] + [5.0 * size**1.5, 0, 0] for size in range(1, 7)]
    positions = np.concatenate([np.outer(range(-13, -5), [0, 2.6, 0]), *clusters])
    return Atoms(random.choice([6, 14], 29), positions + random.normal(0, 0.1, positions.shape))


def built_program(terms, elements, folder):
    saved = saved_model(terms, elements, MAX_NEIGHBORS)
    (folder / "model.cpp").write_text(saved.source)
    (folder / "tables.bin").write_bytes(saved.tables)
    (folder / "main.cpp").write_text(PROGRAM)
    flags = "-std=c++17", "-O1", "-fno-strict-aliasing", "-Wno-psabi", f"-I{ROOT / 'mlpot/kernels'}"
    subprocess.run([*find_compiler(), *flags, "main.cpp", "-o", "main"], cwd=folder, check=True)

    def run(atoms, contributing=True):
        """The message, and the results."""
        first, second = neighbor_list("ij", atoms, saved.cutoff + 1)
        flags, count = np.broadcast_to(contributing, len(atoms)).astype(int), len(atoms)
        arrays = atoms.positions.ravel(), atoms.numbers, flags, *(second[first == k] for k in range(count))
        text = " ".join(str(value) for array in arrays for value in [len(array), *array.tolist()])
        done = subprocess.run("./main", input=text, cwd=folder, env={}, capture_output=True, text=True)
        assert done.returncode == 0
        message, numbers = done.stdout.split("\n")
        parts = np.split(np.array(numbers.split(), float), [1, 7, 7 + count, 7 + 4 * count])
        return message, dict(zip(["energy", "virial", "energies", "forces", "virials"], parts, strict=True))

    return run


def three_layers():
    model = MessagePassingNetwork([6, 14], cutoff=4.0, radial=6, width=9, channels=13, hidden=10, layers=3)
    model.energy_scale.fill_(30.0)
    return model.double()


def mixed_precisions():
    offsets = Offsets([1, 6, 14])
    offsets.offsets.data += torch.tensor([1.0, -20.0, 300.0])
    return Yukawa().double() + mlpot.wrap_site(embedded, 4.0) + network() + offsets


@pytest.mark.parametrize(("make", "tolerance"), [(mixed_precisions, 1e-4), (three_layers, 1e-10)])
def test_a_program_without_python_gives_the_eager_results_or_names_the_atom(make, tolerance, tmp_path):
    potential, atoms = make(), molecules()
    run = built_program(potential.terms, [14, 6], tmp_path)
    boxed = Atoms(atoms, cell=[200] * 3, pbc=True)
    expected = evaluate(potential, boxed)
    expected["virial"] = expected["stress"] * boxed.get_volume()
    expected["virials"] = mlpot.MLPotCalculator(potential, compile=False).get_stresses(boxed) * 200**3
    assert np.abs(expected["forces"]).max() > 0.01

    # As on two ranks, each with the other's atoms as ghosts. Then one's own atoms need not come first.
    for own in (np.arange(29) >= 0, np.arange(29) < 3, np.arange(29) % 5 == 1):
        (message, found), (other_message, rest) = run(atoms, own), run(atoms, ~own)
        assert message == other_message == "" and not found["energies"][~own].any()
        for name, values in found.items():
            allowed = tolerance * np.abs(expected["forces"]).max() * 10
            np.testing.assert_allclose(values + rest[name], np.ravel(expected[name]), rtol=0, atol=allowed)

    for extra, words in [
        (Atoms("H", [[0, 50, 0]]), "H atom at (0, 50, 0) Angstrom, of local index 29, is of an element"),
        (Atoms("Ge", [[0, 50, 0]]), "Ge atom at (0, 50, 0) Angstrom, of local index 29, is of an element"),
        (Atoms("C2", [[0, 50, 0]] * 2), "local index 29, is at"),
        (Atoms("C", [atoms.positions[-6:].mean(0)]), "has 6 neighbors, and the limit is 5"),
    ]:
        assert words in run(atoms + extra)[0]


def with_a_core(r):
    # No one value stands for both sides, so a kernel has only the side that samples take.
    core = 100.0 if r < 0.01 else None
    return core or np.sqrt(abs(r - 0.05) - 0.02)


def test_it_gives_no_number_that_it_cannot_vouch_for(tmp_path):
    run = built_program([mlpot.wrap_pair(with_a_core, 3.0)], [6], tmp_path)

    def dimer(distance):
        return run(Atoms("C5", [[9, 0, 0], [20, 0, 0], [0, 0, 0], [0, 0, distance], [30, 0, 0]]))

    assert dimer(1.07)[1]["energies"] == pytest.approx([0, 0, 0.5, 0.5, 0])
    assert dimer(1.07)[1]["forces"][6:12] == pytest.approx([0, 0, 0.5, 0, 0, -0.5])
    for distance in (0.005, 0.05):
        assert "local index 2, gets an energy or a force that is not finite" in dimer(distance)[0]


def looped(vectors):
    return sum(((3.0 - np.linalg.norm(vector)) ** 2 for vector in vectors), 0.0)


def test_a_kernel_for_each_count_of_neighbors_gets_a_warning(monkeypatch):
    monkeypatch.setattr("mlpot.kernels.saved._MANY_TEXTS", 1)
    with pytest.warns(UserWarning, match="looped.* has reached 2 of 3. A smaller --max-neighbors") as caught:
        saved_model([mlpot.wrap_site(looped, 3.0)], [6], 3)
    assert sum("--max-neighbors" in str(each.message) for each in caught) == 1


def test_what_cannot_be_saved_is_refused():
    for term, message in [
        (Gaussians(4.0), "no sum over pairs or sites"),
        (mlpot.wrap_pair(with_charges, 4.0), "takes charges"),
        (network([6, 8]), "Si, an element"),
        (Offsets([6, 14]), "no term that depends on the positions"),
    ]:
        with pytest.raises(InputError, match=message):
            saved_model([term], [6, 14], 2)
