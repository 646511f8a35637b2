"""The extrapolation grade: which atoms it flags, which models have it, and the routes that serve it."""

import copy

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from benchmarks.emt_frames import alloyed, crystal, far_frames, free_atoms, labelled, scaled
from benchmarks.extrapolation import judged
from mlpot import MLPotCalculator
from mlpot.core.store import describe
from mlpot.training import StructureDataModule
from mlpot.uncertainty import calibrate
from tests.helpers import ROOT, message_passing, morse_pair, network, silicon_carbide, used_kernels

pytestmark = pytest.mark.slow


def grades(potential, atoms):
    return MLPotCalculator(potential, compile=False).get_property("extrapolation_grades", atoms)


def with_energy(atoms):
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0)
    return atoms


def graded(model, frames):
    with pytest.warns(UserWarning, match="grade but no uncertainty"):
        return calibrate(model, StructureDataModule(list(map(with_energy, frames))))


def test_it_flags_the_atoms_that_are_wrong_and_few_others(alloy_model, crystals):
    validation, fresh = (judged(alloy_model, frames) for frames in crystals[1:])
    assert np.mean(validation[0] > 1) < 0.01 and np.mean(fresh[0] > 1) < 0.01
    limit = 10 * np.sqrt(np.mean(validation[1] ** 2))
    far = far_frames((0, 0.5, 1), np.random.default_rng(1))
    for kind, frames in far.items():
        found, errors, *_ = judged(alloy_model, frames)
        # Slabs are not far enough off for so short a training.
        wrong = errors > (limit / 3 if kind == "slabs" else limit)
        assert wrong.sum() > 10 and np.mean(found[wrong] > 1) >= 0.95, kind


def test_free_atoms_in_the_data_do_not_make_a_gas_usual(alloy_model):
    found, errors, uncertainties, _ = judged(alloy_model, far_frames([0.5], np.random.default_rng(1))["gas"])
    assert found.min() > 4 and 0.5 < np.median(uncertainties) / np.median(errors) < 20
    assert uncertainties.max() < 5


def test_a_surface_flags_the_layer_under_it_but_not_the_middle(alloy_model):
    slab = fcc111("Cu", (3, 3, 9), 3.61, 8.0)
    slab.rattle(0.05, seed=0)
    calculator = MLPotCalculator(alloy_model, compile=False)
    served, own = calculator.get_property("extrapolation_grades", slab), calculator.own_grades(slab)
    depths = 4 - abs(slab.get_tags() - 5)
    assert own[depths == 1].max() < 1 < served[depths <= 1].min() and served.max() == own.max()
    np.testing.assert_array_equal(served[depths > 1], own[depths > 1])
    assert served[depths > 1].max() < 1


def test_a_pair_that_never_met_or_never_came_so_close_is_flagged_among_80_elements():
    """The network is blind to both, since its features are all zero."""
    model, random = network(range(1, 81)), np.random.default_rng(0)
    for weight in model.parameters():
        weight.data.zero_()

    def mixed(first, second):
        atoms = alloyed(crystal(), 0, random, 0.05)
        atoms.numbers = random.permutation([first, second] * 16)
        return atoms

    model = graded(model, [mixed(number, number + 1) for number in range(1, 81, 2) for _ in range(4)])
    assert np.mean([grades(model, mixed(number, number + 1)) > 1 for number in range(1, 81, 8)]) < 0.02
    assert grades(model, mixed(29, 79)).min() > 2
    close = mixed(29, 30)
    close.set_distance(0, 1, 1.5)
    assert grades(model, close)[:2].min() > 2


@pytest.mark.filterwarnings("ignore:.*do not fix the pressure")
@pytest.mark.parametrize("kind", ["no validation", "one frame", "energies", "perfect crystals", "one atom"])
def test_any_data_give_a_grade(kind, recwarn):
    random = np.random.default_rng(0)
    frames = [labelled(alloyed(crystal(), 0, random, 0.08)) for _ in range(1 if kind == "one frame" else 6)]
    if kind == "energies":
        frames = [with_energy(atoms) for atoms in frames]
    elif kind == "perfect crystals":
        frames = [labelled(scaled(crystal(), factor)) for factor in np.linspace(0.97, 1.03, 6)]
    elif kind == "one atom":
        frames = [labelled(bulk("Cu"))]
    options = {"validation_fraction": 0} if kind == "no validation" else {}
    model = mlpot.fit(frames, preset="tiny", max_steps=2, compile=False, enable_progress_bar=False, **options)
    assert np.median(grades(model, frames[0])) < 1
    assert grades(model, Atoms("Cu2", [[0, 0, 0], [0, 0, 2.3]])).min() > 2
    has_errors = kind in ("no validation", "one frame")
    assert any("grade but no uncertainty" in str(each.message) for each in recwarn) != has_errors
    (found,) = mlpot.predict(model, frames[0], compile=False)
    assert "extrapolation_grade" in found.info and ("uncertainty" in found.info) == has_errors
    if not has_errors:
        with pytest.raises(PropertyNotImplementedError, match="no force errors to calibrate"):
            MLPotCalculator(model).get_property("uncertainties", frames[0])


def test_data_with_no_bonds_are_refused():
    with pytest.raises(mlpot.MLPotError, match="no atom of the training frames has a neighbor"):
        calibrate(network((29, 79)), StructureDataModule(free_atoms()))


def test_a_stray_validation_frame_does_not_blind_it(alloy_model, crystals):
    gas = far_frames([0.5], np.random.default_rng(1))["gas"]
    model = calibrate(alloy_model, StructureDataModule(crystals[0], crystals[1] + gas[:1]))
    assert grades(model, gas[1]).min() > 2


def test_an_older_file_has_none_until_it_is_calibrated_again(crystals, tmp_path):
    old, atoms = mlpot.load(ROOT / "tests/release/v0.1.0/models/calibrated.mlpot"), crystals[2][0]
    with pytest.raises(PropertyNotImplementedError, match="mlpot.uncertainty.calibrate"):
        grades(old, atoms)
    new = calibrate(old, StructureDataModule(*crystals[:2]))
    assert [describe(model, tmp_path)["format_version"] for model in (old, new)] == [1, 4]
    for model in (new, graded(old, copy.deepcopy(crystals[1]))):
        mlpot.save(model, path := tmp_path / "model.mlpot")
        np.testing.assert_array_equal(grades(path, atoms), grades(model, atoms))
        assert MLPotCalculator(path).implemented_properties == MLPotCalculator(model).implemented_properties


def test_a_committee_has_the_mean_if_all_its_models_have_one(alloy_model, crystals):
    other, atoms = calibrate(network((29, 79)), StructureDataModule(*crystals[:2])), crystals[2][0]
    mean = (grades(alloy_model, atoms) + grades(other, atoms)) / 2
    np.testing.assert_allclose(grades([alloy_model, morse_pair() + other], atoms), mean)
    with pytest.raises(PropertyNotImplementedError, match="in each model of a committee"):
        grades([alloy_model, morse_pair()], atoms)


@pytest.mark.parametrize("kind", ["one element", "two", "many", "stages"])
def test_kernels_give_the_same_grades(kind):
    elements = {"one element": [14], "many": range(6, 15)}.get(kind, (6, 14))
    *frames, usual = (silicon_carbide(seed=seed) for seed in range(13))
    for atoms in (*frames, usual) if kind == "one element" else ():
        atoms.numbers[:] = 14
    model = graded(message_passing() if kind == "stages" else network(elements), frames)
    close = usual.copy()
    close.set_distance(0, 1, 1.2)
    calculator = MLPotCalculator(model, compile=True)
    for atoms in (usual, close, scaled(usual, 1.15), usual[1:]):
        found = calculator.get_property("extrapolation_grades", atoms)
        np.testing.assert_allclose(found, grades(model, atoms), 5e-3)
        assert used_kernels(calculator) and calculator.evaluator.runners[0].local.auxiliary is not None
