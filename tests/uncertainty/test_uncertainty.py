"""Uncertainties and descriptors, of one network and of a committee."""

import copy
import pickle

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.calculator import PropertyNotImplementedError
from scipy.stats import spearmanr

import mlpot
from mlpot import MLPotCalculator
from mlpot.networks.extension import with_elements
from mlpot.networks.last_layer import Calibration
from mlpot.training import PotentialModule, StructureDataModule
from mlpot.uncertainty import calibrate
from tests.helpers import (
    ETHANOL_TEST,
    ETHANOL_TRAIN,
    assert_same,
    evaluate,
    message_passing,
    morse_pair,
    network,
    quiet_trainer,
    silicon_carbide,
    used_kernels,
)


@pytest.fixture(scope="module")
def frames():
    return mlpot.read(ETHANOL_TRAIN)


@pytest.fixture(scope="module")
def calibrated(ethanol_model, frames):
    return calibrate(ethanol_model, StructureDataModule(frames[::2], frames[1::10]))


def uncertainties(potential, atoms, **options):
    return MLPotCalculator(potential, compile=False, **options).get_property("uncertainties", atoms)


def is_uncertain(potential):
    return "uncertainties" in MLPotCalculator(potential).implemented_properties


def made_up_calibration(model):
    """Attaches one, and returns the formula that it stands for."""
    random, (count, width) = np.random.default_rng(0), model.readout.shape
    means, scales = random.normal(0, 0.1, (count, width)), random.uniform(0.1, 0.2, count)
    matrices = np.triu(random.normal(size=(count, width, width)))
    tensors = map(torch.tensor, (means, matrices, scales, np.array(1.2)))
    model.set_calibration(Calibration(*tensors, model.weights_digest()))

    def formula(atoms):
        sites = model.sites(mlpot.Batch.from_atoms(atoms, model.cutoff))
        features = model.features(sites, model.pairs(sites)).detach().numpy()
        kinds = [model.elements.index(number) for number in atoms.numbers]
        lengths = [np.linalg.norm((x - means[k]) @ matrices[k]) for x, k in zip(features, kinds, strict=True)]
        return scales[kinds] * np.array(lengths) ** 1.2

    return formula


def test_it_estimates_the_size_and_order_of_unseen_errors(calibrated, frames):
    calculator, unseen = MLPotCalculator(calibrated, compile=False), frames[3::10]
    estimates = np.array([calculator.get_property("uncertainties", atoms) for atoms in unseen])
    errors = np.array([np.linalg.norm(calculator.get_forces(a) - a.get_forces(), axis=1) for a in unseen])
    for number in (1, 6, 8):
        own = unseen[0].numbers == number
        assert 0.6 < estimates[:, own].mean() / errors[:, own].mean() < 1.7
    assert spearmanr(estimates.mean(1), errors.mean(1)).statistic > 0.5
    broken = unseen[0].copy()
    broken.set_distance(0, 1, 2.3, fix=0)
    assert calculator.get_property("uncertainties", broken).max() > 3 * np.median(estimates.max(1))


def test_a_wrong_validation_label_barely_moves_it(ethanol_model, calibrated, frames):
    validation = copy.deepcopy(frames[1::10])
    validation[7].calc.results["forces"] *= -10
    spoiled = calibrate(ethanol_model, StructureDataModule(frames[::2], validation))
    np.testing.assert_allclose(uncertainties(spoiled, frames[3]), uncertainties(calibrated, frames[3]), 0.1)


def test_it_survives_saving_casting_rotation_and_a_sum(calibrated, frames, tmp_path):
    expected, moved = uncertainties(calibrated, frames[3]), frames[3][::-1]
    moved.rotate(40, (1, 2, 3))
    mlpot.save(morse_pair() + calibrated, path := tmp_path / "model.mlpot")
    for dtype in ("float32", "float64"):
        np.testing.assert_allclose(
            uncertainties(path, moved, dtype=dtype, trust_code=True)[::-1], expected, 2e-3
        )


def test_a_model_without_one_says_how_to_get_it(ethanol_model, calibrated, frames):
    assert is_uncertain(calibrated) and not is_uncertain(ethanol_model)
    with pytest.raises(PropertyNotImplementedError, match="mlpot.uncertainty.calibrate"):
        uncertainties(ethanol_model, frames[0])
    calculator = MLPotCalculator(morse_pair())
    reasons = {
        "uncertainties": "this potential has no network",
        "descriptors": "a network's features: this potential has none",
    }
    for name, reason in reasons.items():
        assert name not in calculator.implemented_properties
        with pytest.raises(PropertyNotImplementedError, match=reason):
            calculator.get_property(name, frames[0])


def test_training_or_new_elements_leave_none_behind(calibrated, frames, tmp_path):
    assert not is_uncertain(with_elements(calibrated, [7]))
    module, data = PotentialModule(copy.deepcopy(calibrated)), StructureDataModule(frames[:8])
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(module, datamodule=data)
    mlpot.save(module.potential, tmp_path / "tuned.mlpot")
    assert not is_uncertain(module.potential) and not is_uncertain(tmp_path / "tuned.mlpot")
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    resumed = PotentialModule.load_from_checkpoint(tmp_path / "run.ckpt", potential=copy.deepcopy(calibrated))
    assert not is_uncertain(resumed.potential)


def test_calibration_needs_a_network_and_forces(ethanol_model, frames):
    with pytest.raises(mlpot.MLPotError, match="committee"):
        calibrate(morse_pair(), StructureDataModule(frames[:8]))
    bare = copy.deepcopy(frames[:2])
    for atoms in bare:
        del atoms.calc.results["forces"]
    with pytest.warns(UserWarning, match="no validation frames that have force errors"):
        assert is_uncertain(calibrate(ethanol_model, StructureDataModule(frames[:8], bare)))
    with pytest.warns(UserWarning, match="no uncertainty, which is calibrated on force errors"):
        assert not is_uncertain(calibrate(ethanol_model, StructureDataModule(bare)))
    with pytest.warns(UserWarning, match="no validation frames"):
        few = calibrate(with_elements(ethanol_model, [7]), StructureDataModule(frames[:1]))
    unseen = frames[0].copy()
    unseen.numbers[unseen.numbers == 8] = 7
    assert np.isfinite(uncertainties(few, unseen)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eager", "graph", "kernel", "kernel, many elements", "kernels in stages"])
def test_every_route_gives_it_along_with_the_forces(kind, without_inductor):
    is_kernel = kind.startswith("kernel")
    model = message_passing()
    if kind == "graph":
        # A hook is something that kernels would miss.
        model.register_forward_hook(lambda *_: None)
    elif kind not in ("eager", "kernels in stages"):
        model = network(range(6, 15) if "many" in kind else (6, 14))
    formula, atoms = made_up_calibration(model), silicon_carbide()
    calculator = MLPotCalculator(model, compile=kind != "eager")
    if kind != "kernel, many elements":
        calculator.get_forces(atoms)
        assert "uncertainties" not in calculator.results
        assert calculator.get_property("uncertainties", atoms, allow_calculation=False) is None
    np.testing.assert_allclose(calculator.get_property("uncertainties", atoms), formula(atoms), 1e-3)
    atoms.rattle(0.03, seed=1)
    calculator.get_forces(atoms)
    found = calculator.get_property("uncertainties", atoms, allow_calculation=False)
    np.testing.assert_allclose(found, formula(atoms), 1e-3)
    assert_same(calculator.results, evaluate(model, atoms), 1e-3)
    (runner,) = calculator.evaluator.runners
    if is_kernel:
        assert used_kernels(calculator) and runner.local.auxiliary is not None
    else:
        assert runner.compilations == (kind == "graph")
    expected = MLPotCalculator(model, compile=False).get_property("descriptors", atoms)
    np.testing.assert_allclose(calculator.get_property("descriptors", atoms), expected, atol=1e-5)


def test_descriptors_are_the_energys_gradient_by_the_readout():
    model, atoms = message_passing().double(), silicon_carbide()
    descriptors = MLPotCalculator(morse_pair() + model, compile=False).get_property("descriptors", atoms)
    energies = model(mlpot.Batch.from_atoms(atoms, model.cutoff))
    (gradient,) = torch.autograd.grad(energies[3], model.readout)
    assert descriptors.shape == (8, 32)
    np.testing.assert_allclose(descriptors[3], gradient.sum(0) / model.energy_scale, atol=1e-12)


def test_ase_and_pickle_take_the_extra_results(calibrated, tmp_path):
    atoms = ase.io.read(ETHANOL_TEST)
    atoms.calc = MLPotCalculator(calibrated, compile=False)
    atoms.calc.calculate(atoms, ["uncertainties", "extrapolation_grades", "descriptors"])
    expected = atoms.calc.results["uncertainties"]
    assert atoms.calc.results["descriptors"].shape == (9, 64)
    assert atoms.calc.results["extrapolation_grades"].shape == (9,)
    for name in ("out.xyz", "out.traj"):
        ase.io.write(tmp_path / name, atoms)
    assert "forces" in atoms.get_properties(["forces"])
    twin = pickle.loads(pickle.dumps(atoms.calc))
    np.testing.assert_array_equal(twin.get_property("uncertainties", atoms), expected)


def test_a_committee_serves_the_mean_and_the_spread(tmp_path):
    members, atoms = [network(), message_passing() + morse_pair(), morse_pair()], silicon_carbide()
    each = [evaluate(member, atoms) for member in members]
    mlpot.save(members[0], path := tmp_path / "first.mlpot")
    calculator = MLPotCalculator([path, *members[1:]], compile=False)
    for name in ("energy", "energies", "forces", "stress"):
        mean = sum(results[name] for results in each) / 3
        np.testing.assert_allclose(calculator.get_property(name, atoms), mean, atol=1e-6)
    deviations = [
        np.linalg.norm(results["forces"] - calculator.get_forces(atoms), axis=1) for results in each
    ]
    spread = np.sqrt(np.mean(np.square(deviations), axis=0))
    np.testing.assert_allclose(calculator.get_property("uncertainties", atoms), spread, atol=1e-6)
    assert calculator.get_property("descriptors", atoms).shape == (8, 16 + 32)
    assert not is_uncertain(members[:1])
    with pytest.raises(mlpot.MLPotError, match="at least one"):
        MLPotCalculator([])
