"""Graphs built by Inductor, which serve all but the local terms on a CPU, and every term on a GPU."""

import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from ase import Atoms

import mlpot
from mlpot import MLPotCalculator
from mlpot.calculators import lennard_jones
from mlpot.compiler import inductor
from mlpot.compiler.tracing import Trace
from mlpot.core.local import LocalPotential
from mlpot.errors import CompileError, NotOneGraphError
from mlpot.serving import runner as serving
from tests.helpers import ROOT, Gaussians, assert_same, evaluate, morse_pair, network, served, silicon_carbide

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def only_inductor(monkeypatch):
    monkeypatch.setattr(serving, "ScalarLoop", lambda *_: None)
    monkeypatch.setattr(LocalPotential, "is_local", False)


def compilations(calculator):
    return [runner.compilations for runner in calculator.evaluator.runners]


@pytest.mark.parametrize(("build", "tolerance"), [(morse_pair, 1e-9), (network, 2e-4)])
def test_one_graph_serves_other_sizes_cells_and_compositions(build, tolerance, monkeypatch):
    potential, state = build(), torch.get_rng_state()
    calculator = MLPotCalculator(potential, compile=True)
    cluster = silicon_carbide(2)[:37]
    cluster.pbc = False
    frames = [
        silicon_carbide(),
        silicon_carbide(3),
        cluster,
        Atoms("Si2", [[0, 0, 0], [0, 0, 9]]),
        cluster[:19],
    ]
    expected = [evaluate(potential, atoms) for atoms in frames]
    for atoms, results in zip(frames, expected, strict=True):
        assert_same(served(calculator, atoms), results, tolerance)
    assert_same(served(calculator, Atoms("C")), evaluate(potential, Atoms("C")))
    assert compilations(calculator) == [1]
    assert torch.equal(torch.get_rng_state(), state)
    # The answers come from the kernel, not from a quiet fall back to eager.
    monkeypatch.setattr(serving, "differentiate_term", None)
    assert_same(served(calculator, frames[2]), expected[2], tolerance)


def test_many_steps_with_varying_neighbors_neither_recompile_nor_grow():
    """benchmarks/long_runs.py does the same for 100,000 steps of MD."""
    atoms, widths = silicon_carbide(), set()
    cell = atoms.cell.array.copy()
    atoms.calc = MLPotCalculator(morse_pair(), compile=True)

    def breathe(steps):
        for step in range(steps):
            atoms.set_cell(cell * (1.2 + 0.2 * np.sin(step * np.pi / 50)), scale_atoms=True)
            atoms.positions += 0.05
            atoms.wrap()
            atoms.get_forces()
            widths.add(atoms.calc.evaluator._caches[0]._built[1].indices.shape[1])
        gc.collect()  # also empties the interpreter's free lists, which would look like growth
        return tracemalloc.get_traced_memory()[0]

    breathe(100)
    tracemalloc.start()
    try:
        before = breathe(100)
        assert breathe(1000) - before < 100_000
    finally:
        tracemalloc.stop()
    assert len(widths) > 3 and compilations(atoms.calc) == [1]


def test_whole_structure_function_compiles_with_stress():
    potential, atoms = mlpot.wrap(lennard_jones.box_energy, params={"sigma": 1.6}), silicon_carbide(2)
    calculator = MLPotCalculator(potential, compile=True)
    for seed in range(2):
        atoms.rattle(0.1, seed=seed)
        assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert compilations(calculator) == [1]


def test_accumulating_into_zeros_compiles():
    def embedded(positions):
        first, second = np.triu_indices(len(positions), 1)
        density = np.zeros(len(positions))
        np.add.at(density, first, np.sum((positions[first] - positions[second]) ** 2, axis=1))
        return np.sum(density**2)

    atoms = silicon_carbide()
    calculator = MLPotCalculator(mlpot.wrap(embedded), compile=True)
    assert calculator.get_potential_energy(atoms) == pytest.approx(embedded(atoms.positions))


def test_whole_structure_graph_is_not_reused_for_another_composition(without_inductor):
    def weighted(positions, numbers):
        return np.sum(numbers * np.sin(positions).sum(axis=1))

    calculator, atoms = MLPotCalculator(mlpot.wrap(weighted), compile=True), silicon_carbide()
    for frame in (atoms, atoms[::-1], atoms[:5], atoms):
        assert calculator.get_potential_energy(frame) == pytest.approx(
            weighted(frame.positions, frame.numbers)
        )
    assert compilations(calculator) == [3]


def test_auto_starts_eagerly_and_compiles_once_the_work_adds_up(without_inductor):
    calculator = MLPotCalculator(morse_pair())
    calculator.get_forces(silicon_carbide())
    assert compilations(calculator) == [0]
    (graph,) = calculator.evaluator.runners[0]._graphs._graphs.values()
    graph.cost.build_seconds = 1e-9
    for seed in range(1, 4):
        atoms = silicon_carbide(seed=seed)
        assert_same(served(calculator, atoms), evaluate(morse_pair(), atoms))
    assert compilations(calculator) == [1]


def test_a_branching_term_runs_eagerly_and_does_not_stop_the_others(without_inductor):
    def branching(positions):
        while positions[0, 0] > 1:
            positions = positions / 2
        return np.sum(positions**2)

    potential, atoms = mlpot.wrap(branching) + morse_pair(), silicon_carbide()
    calculator = MLPotCalculator(potential, compile=True)
    with pytest.warns(UserWarning, match=r"branching stays in eager mode.*while positions\[0, 0\] > 1"):
        calculator.get_forces(atoms)
    atoms.positions += 2
    assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert compilations(calculator) == [0, 1]


def test_a_wrong_graph_is_never_used(monkeypatch):
    monkeypatch.setattr(
        inductor, "_build", lambda trace: lambda *inputs: [1.01 * x for x in trace.graph(*inputs)]
    )
    monkeypatch.setattr(serving, "GRAPH_SECONDS", 0.0)
    atoms = silicon_carbide()
    with pytest.raises(CompileError, match="differs from eager"):
        MLPotCalculator(morse_pair(), compile=True).get_forces(atoms)
    with pytest.warns(UserWarning, match="differs from eager"):
        assert_same(served(MLPotCalculator(morse_pair()), atoms), evaluate(morse_pair(), atoms))


def test_a_graph_knows_the_sizes_that_it_holds_at():
    trace = Trace(lambda x: [x * 2 if x.shape[0] > 10 else x], [torch.ones(20)], [("atoms",)])
    assert trace.holds_at((11,)) and not trace.holds_at((10,))
    with pytest.raises(NotOneGraphError, match="as a Python integer"):
        Trace(lambda x: [x / len(x)], [torch.ones(20)], [("atoms",)])
    with pytest.raises(NotOneGraphError, match="as a Python integer"):
        Trace(lambda x: [x / len(x.flatten())], [torch.ones(20, 5)], [("atoms", "slots")])


def test_pair_function_may_allocate_by_len(without_inductor):
    def allocating(r):
        energies = np.zeros(len(r))
        energies += np.exp(-r)
        return energies

    potential = mlpot.wrap_pair(allocating, 4.0, shift=True)
    calculator = MLPotCalculator(potential, compile=True)
    for atoms in (silicon_carbide(), silicon_carbide(2)):
        assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert compilations(calculator) == [1]


def test_without_a_compiler_auto_warns_once_and_true_raises(tmp_path):
    script = """
import warnings, pytest, mlpot, mlpot.serving.runner
from tests.helpers import *
mlpot.serving.runner.GRAPH_SECONDS = mlpot.serving.runner.KERNEL_SECONDS = 0.0
potential = morse_pair() + network() + Gaussians(4.0)
with pytest.raises(mlpot.MLPotError, match="no C.. compiler"):
    mlpot.MLPotCalculator(potential, compile=True).get_forces(silicon_carbide())
calculator = mlpot.MLPotCalculator(potential)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for atoms in (silicon_carbide(seed=1), silicon_carbide(seed=2)):
        calculator.get_forces(atoms)
        assert_same(calculator.results, evaluate(potential, atoms))
assert sum("no C++ compiler" in str(warning.message) for warning in caught) == 1
"""
    environment = os.environ | {"CXX": "no-such-compiler", "MLPOT_CACHE": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment).returncode == 0


def test_a_layer_with_two_names_keeps_its_own_weights(without_inductor):
    potential = Gaussians(4.0).double()
    potential.alias = potential.layer
    expected = evaluate(potential, silicon_carbide())
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert_same(served(calculator, silicon_carbide()), expected)
    assert type(calculator.evaluator.members[0].layer.weight) is torch.nn.Parameter
