import copy
import pickle
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator

import mlpot
from mlpot import MLPotCalculator
from mlpot.calculators import lennard_jones
from tests.helpers import ROOT, assert_same, evaluate, morse_pair, network, silicon_carbide


def coulomb(positions, charges):
    i, j = np.triu_indices(len(positions), 1)
    return np.sum(charges[i] * charges[j] / np.linalg.norm(positions[i] - positions[j], axis=1))


def hard_cutoff(cutoff):
    return mlpot.wrap_pair(lennard_jones.pair_energy, cutoff, params={"sigma": 1.6}, shift=True)


def results_of(atoms):
    atoms.get_forces()
    return atoms.calc.results


CHANGES = {
    "positions in place": lambda atoms: np.add.at(atoms.positions, (0, 0), 0.01),
    "cell in place": lambda atoms: np.add.at(atoms.cell.array, (0, 0), 0.01),
    "pbc": lambda atoms: atoms.set_pbc([True, False, True]),
    "species": lambda atoms: np.put(atoms.numbers, 0, 6),
    "charges": lambda atoms: np.put(atoms.arrays["initial_charges"], 0, 3.0),
    "count": lambda atoms: atoms.pop(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_gives_fresh_results(change):
    potential = network().double() + mlpot.wrap(coulomb)
    atoms = silicon_carbide()
    atoms.set_initial_charges([1, -1] * 4)
    atoms.calc = MLPotCalculator(potential)
    before = atoms.get_potential_energy()
    CHANGES[change](atoms)
    assert atoms.get_potential_energy() != before
    assert_same(results_of(atoms), evaluate(potential, atoms))


def test_shared_copied_and_pickled_calculators_keep_results_apart():
    potential = network().double() + morse_pair()
    calculator = MLPotCalculator(potential)
    images = [silicon_carbide(seed=seed) for seed in range(5)]
    calculator.get_forces(images[0])
    copies = [copy.copy(calculator), copy.deepcopy(calculator), pickle.loads(pickle.dumps(calculator))]
    for image, each in zip(images, [calculator, calculator, *copies], strict=True):
        image.calc = each
    for image in images * 2:
        assert_same(results_of(image), evaluate(potential, image))


def test_returned_forces_are_the_callers_own():
    atoms = silicon_carbide()
    atoms.calc = MLPotCalculator(morse_pair())
    atoms.get_forces()[:] = 0
    assert atoms.get_forces().any()


def test_no_neighbor_is_missed_under_wrapping_and_a_shrinking_cell():
    atoms, random = silicon_carbide(repeat=(2, 1, 1)), np.random.default_rng(0)
    atoms.calc = MLPotCalculator(hard_cutoff(4.0))
    for step in range(60):
        atoms.set_cell(
            atoms.cell.array @ (0.997 * np.eye(3) + random.normal(0, 0.002, (3, 3))), scale_atoms=step % 4 > 0
        )
        atoms.positions += random.normal(0, 0.01, atoms.positions.shape)
        if step % 25 == 24:
            atoms.wrap()
        expected = LennardJones(sigma=1.6, rc=4.0).get_forces(atoms)
        np.testing.assert_allclose(atoms.get_forces(), expected, atol=1e-8)


def test_each_term_sees_only_its_own_cutoff():
    atoms = silicon_carbide()
    expected = SumCalculator([LennardJones(sigma=1.6, rc=cutoff) for cutoff in (3.2, 6.0)])
    found = evaluate(hard_cutoff(3.2) + hard_cutoff(6.0), atoms, skin=2.0)
    for name in ("energy", "energies", "forces", "stress"):
        np.testing.assert_allclose(found[name], expected.get_property(name, atoms), atol=1e-10)


def test_free_energy_and_sum_with_an_ase_calculator():
    atoms = silicon_carbide()
    atoms.calc = SumCalculator([MLPotCalculator(hard_cutoff(4.0)), LennardJones(sigma=1.6, rc=4.0)])
    doubled = LennardJones(sigma=1.6, rc=4.0, epsilon=2.0)
    assert atoms.get_potential_energy(force_consistent=True) == pytest.approx(
        doubled.get_potential_energy(atoms)
    )
    assert atoms.calc.get_stress(atoms).shape == (6,)
    assert atoms.get_stress() == pytest.approx(doubled.get_stress(atoms))


def test_float32_keeps_offsets_and_geometry_in_float64():
    """benchmarks/long_runs.py does the same with 100,000 atoms."""
    small = silicon_carbide()
    large = small.repeat((250, 1, 1))
    exact, found = evaluate(network(), small, dtype="float64"), evaluate(network(), large, dtype="float32")
    assert found["energy"] / len(large) == pytest.approx(exact["energy"] / len(small), abs=2e-6)
    np.testing.assert_allclose(found["forces"], np.tile(exact["forces"], (250, 1)), atol=1e-4)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_forces_are_the_same_with_gradients_off(context):
    atoms = silicon_carbide()
    expected = evaluate(
        network() + morse_pair(trainable=["depth"]) + mlpot.wrap(lennard_jones.cluster_energy), atoms
    )
    with context():
        potential = network() + morse_pair(trainable=["depth"]) + mlpot.wrap(lennard_jones.cluster_energy)
        assert_same(evaluate(potential, atoms), expected)


@pytest.mark.slow
def test_import_is_lazy_and_torch_is_left_as_it_was():
    script = """
import sys, mlpot, mlpot.cli
assert "torch" not in sys.modules
import torch
state = lambda: (torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist())
before = state()
from tests.helpers import evaluate, morse_pair, network, silicon_carbide
evaluate(network() + morse_pair(), silicon_carbide())
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_the_callers_potential_is_neither_cast_nor_frozen():
    potential = network()
    MLPotCalculator(potential, dtype="float64")
    assert potential.readout.dtype == torch.float32 and potential.readout.requires_grad


def test_whole_structure_function_says_what_it_cannot_give():
    calculator = MLPotCalculator(mlpot.wrap(lennard_jones.cluster_energy) + morse_pair())
    with pytest.raises(PropertyNotImplementedError, match="cluster_energy .* does not take the cell"):
        calculator.get_stress(silicon_carbide())
    with pytest.raises(PropertyNotImplementedError, match="whole structure"):
        calculator.get_potential_energies(silicon_carbide())


@pytest.mark.parametrize("name", ["frame.traj", "frame.xyz", "frame.db"])
def test_ase_writes_the_results(tmp_path, name):
    atoms = silicon_carbide()
    atoms.calc = MLPotCalculator(morse_pair())
    forces = atoms.get_forces()
    ase.io.write(tmp_path / name, atoms)
    np.testing.assert_allclose(ase.io.read(tmp_path / name).get_forces(), forces, atol=1e-7)


def test_nan_from_a_term_is_an_error_that_names_it():
    def root(r):
        return np.sqrt(r - 1.0)

    with pytest.raises(mlpot.MLPotError, match=r"root gives a NaN .* atoms \[0, 1\]"):
        evaluate(mlpot.wrap_pair(root, 3.0), Atoms("H2", [[0, 0, 0], [0, 0, 0.7]]))


@pytest.mark.parametrize(
    "option", [{"compile": "yes"}, {"dtype": "float16"}, {"device": "gpu"}, {"skin": -1}]
)
def test_bad_options_are_named(option):
    with pytest.raises(mlpot.MLPotError, match=next(iter(option))):
        MLPotCalculator(morse_pair(), **option)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_equals_cpu(compile):
    potential, atoms = (
        network().double() + morse_pair() + mlpot.wrap(lennard_jones.box_energy),
        silicon_carbide(2),
    )
    atoms.calc = MLPotCalculator(potential, device="cuda", compile=compile)
    assert_same(results_of(atoms), evaluate(potential, atoms), 1e-8)
