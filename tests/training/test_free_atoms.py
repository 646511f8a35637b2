"""The energy of a free atom, and how binding fades toward it, against EMT."""

import logging

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

import mlpot
from mlpot.errors import InputError
from mlpot.terms import Coulomb
from tests.helpers import morse_pair
from tests.training.helpers import by_emt, shaken

FREE_COPPER = by_emt(Atoms("Cu")).get_potential_energy()


def fitted(*arguments, **options):
    return mlpot.MLPotCalculator(trained(*arguments, **options), compile=False)


def trained(frames, steps=3, **options):
    settings = {
        "preset": "tiny",
        "cutoff": 5.0,
        "batch_size": 8,
        "compile": False,
        "enable_progress_bar": False,
    }
    return mlpot.fit(frames, max_steps=steps, **settings | options)


def dimers():
    return [by_emt(Atoms("Cu2", [[0, 0, 0], [r, 0, 0]])) for r in np.arange(2.3, 5.05, 0.1)]


def test_without_free_atoms_cohesion_is_the_measured_one_and_fit_says_so(caplog):
    with caplog.at_level(logging.INFO, "mlpot.training"):
        calculator = fitted(shaken("Cu", 20))
    assert "no free atoms" in caplog.text and "Cu 3.49 eV" in caplog.text and "atom_energies" in caplog.text
    # Kittel's figure, from the mean of the frames.
    mean = np.mean([atoms.get_potential_energy() / 4 for atoms in shaken("Cu", 20)])
    assert calculator.get_potential_energy(Atoms("Cu")) - mean == pytest.approx(3.49, abs=0.15)


@pytest.mark.parametrize("given", [{}, {"atom_energies": {"Cu": FREE_COPPER}}], ids=["frame", "given"])
def test_binding_fades_with_no_wall(given, caplog):
    with caplog.at_level(logging.INFO, "mlpot.training"):
        calculator = fitted(
            shaken("Cu", 30) + [by_emt(Atoms("Cu"))] * (not given), 60, validation_fraction=0, **given
        )
    assert "no free atoms" not in caplog.text
    assert calculator.get_potential_energy(Atoms("Cu")) == pytest.approx(FREE_COPPER, abs=1e-6)
    pulls, true = np.array([[calculator.get_forces(x)[0, 0], x.get_forces()[0, 0]] for x in dimers()]).T
    assert np.abs(pulls[-14:] - true[-14:]).max() < 1 < true.max()
    # From the crystal out to free atoms, the energy rises at every step until it is theirs.
    energies = [calculator.get_potential_energy(bulk("Cu", a=a)) for a in np.arange(3.9, 7.2, 0.1)]
    assert np.diff(energies).min() > -0.01 and energies[-1] == pytest.approx(FREE_COPPER, abs=1e-6)


def test_a_given_energy_overrides_a_frame_and_leaves_the_other_elements_their_prior():
    frames = [*shaken("Cu", 10), *shaken("Au", 10), by_emt(Atoms("Cu"))]
    calculator = fitted(frames, atom_energies={"Cu": 2.5, "Pt": 1.0}, validation_fraction=0)
    assert calculator.get_potential_energy(Atoms("Cu")) == pytest.approx(2.5, abs=1e-6)
    assert calculator.get_potential_energy(Atoms("Au")) == pytest.approx(3.81, abs=0.4)


def test_frames_of_gas_teach_the_free_atom():
    """With labels that bind twice as strongly as copper does, so that the prior cannot pass."""
    random, frames = np.random.default_rng(0), shaken("Cu", 24)
    for _ in range(16):
        grid = np.indices([2, 2, 2]).reshape(3, -1).T + random.uniform(-0.3, 0.3, (8, 3))
        frames.append(by_emt(Atoms("Cu8", random.uniform(5, 8) * grid)))
    for atoms in frames:
        atoms.calc.results = {name: 2 * value for name, value in atoms.calc.results.items()}
    calculator = fitted(frames, 150, validation_fraction=0)
    assert calculator.get_potential_energy(Atoms("Cu")) == pytest.approx(2 * FREE_COPPER, abs=0.1)
    errors = [(calculator.get_potential_energy(x) - x.get_potential_energy()) / len(x) for x in frames[24:]]
    assert np.abs(errors).mean() < 0.05


def test_a_baseline_is_not_given_a_second_cohesive_energy():
    model = trained(shaken("Cu", 10), terms=morse_pair())
    assert not model.terms[1].isolated_shifts.any()


def test_fine_tuning_on_another_zero_moves_the_free_atom_along():
    first, frames = trained(shaken("Cu", 10), atom_energies={"Cu": FREE_COPPER}), shaken("Cu", 10)
    for atoms in frames:
        atoms.calc.results["energy"] -= 400
    second = fitted(frames, start_from=first, preset=None)
    assert second.get_potential_energy(Atoms("Cu")) == pytest.approx(FREE_COPPER - 100, abs=0.05)


def test_one_composition_keeps_cohesive_energies_near_the_elements_own():
    frames = shaken("Cu", 24)
    for atoms in frames:
        atoms.symbols[:2] = "Au"
        atoms.set_cell(1.07 * atoms.cell.array, scale_atoms=True)
    free = {symbol: by_emt(Atoms(symbol)).get_potential_energy() for symbol in ("Cu", "Au")}
    model = trained(list(map(by_emt, frames)), 20, atom_energies=free)
    # EMT's crystals have an energy of zero.
    assert model.isolated_shifts.tolist() == pytest.approx(list(free.values()), abs=0.5)


def test_the_energy_of_an_element_that_new_data_lack_leaves_its_crystal_alone():
    first = trained(shaken("Cu", 8) + shaken("Au", 8))
    second = fitted(shaken("Au", 8), start_from=first, atom_energies={"Cu": 4.2}, learning_rate=1e-9)
    before = mlpot.MLPotCalculator(first, compile=False).get_potential_energy(bulk("Cu"))
    assert second.get_potential_energy(bulk("Cu")) == pytest.approx(before, abs=0.05)
    assert second.get_potential_energy(Atoms("Cu")) == pytest.approx(4.2, abs=1e-6)


def test_a_frame_without_weight_sets_nothing():
    wrong = by_emt(Atoms("Cu", info={"config_weight": 0.0}))
    wrong.calc.results["energy"] = wrong.calc.results["free_energy"] = 9.0
    calculator = fitted([*shaken("Cu", 10), wrong], validation_fraction=0)
    assert calculator.get_potential_energy(Atoms("Cu")) == pytest.approx(FREE_COPPER, abs=0.4)


def test_a_given_energy_holds_beside_a_term_that_reads_charges_and_reaches_further():
    frames = [*shaken("Cu", 6), by_emt(Atoms("Cu", cell=[10, 10, 10], pbc=True))]
    for atoms in frames:
        atoms.set_initial_charges(np.zeros(len(atoms)))
    terms = [Coulomb(), mlpot.wrap_pair(lambda r: 1e-9 / r, 11.0)]
    calculator = fitted(
        list(map(by_emt, frames)), terms=terms, atom_energies={"Cu": 2.5}, validation_fraction=0
    )
    assert calculator.get_potential_energy(Atoms("Cu", charges=[0])) == pytest.approx(2.5, abs=1e-6)


def test_an_energy_on_another_zero_is_pointed_out(caplog):
    fitted(shaken("Cu", 10), atom_energies={"Cu": -1640.0})
    assert "cohesive energies that no element has: Cu -1.6" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atom_energies": {"Cx": 1.0}}, "'Cx' is no element"),
        ({"atom_energies": {"Cu": "low"}}, "that of Cu must be a number"),
        ({"atom_energies": {"Cu": float("nan")}}, "that of Cu must be a number"),
        ({"atom_energies": [3.5]}, "must map elements to eV"),
        ({"atom_energies": {"Cu": 3.5}, "region": "0-1"}, "for a network on all atoms"),
    ],
)
def test_bad_atom_energies_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        fitted(shaken("Cu", 4), **options)


def test_frames_of_little_weight_hardly_move_the_zero_of_energy():
    crystals, others = shaken("Cu", 20), dimers()[:10]
    for atoms in others:
        atoms.calc.results["energy"] += 2.0
        atoms.info["energy_weight"] = 0.01
    calculator = fitted(crystals + others, validation_fraction=0)
    errors = [
        (calculator.get_potential_energy(atoms) - atoms.get_potential_energy()) / 4 for atoms in crystals
    ]
    # Unweighted, a third of the dimers' 1 eV/atom would be left.
    assert abs(np.mean(errors)) < 0.005


def test_a_crushed_frame_of_little_weight_does_not_set_the_networks_scale():
    crystals, crushed = shaken("Cu", 20), by_emt(Atoms("Cu2", [[0, 0, 0], [0.9, 0, 0]]))
    crushed.info["config_weight"] = 1e-3
    usual = np.std([atoms.get_forces() for atoms in crystals])
    assert abs(crushed.get_forces()).max() > 100 * usual
    assert trained([*crystals, crushed], validation_fraction=0).energy_scale == pytest.approx(usual, rel=0.1)
