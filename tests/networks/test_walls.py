"""The heights that keep a trained network's dimers from falling into a hole."""

import copy

import numpy as np
import pytest
import torch
from ase import Atoms

import mlpot
from mlpot import testing
from mlpot.networks.extension import with_elements
from mlpot.networks.walls import raise_walls
from tests.helpers import ETHANOL_TRAIN, message_passing, network


def dimer_energies(model, symbols, distances, **options):
    dimers = [Atoms(symbols, [[0, 0, 0], [0.6 * r, 0, 0.8 * r]]) for r in distances]
    found = mlpot.predict(model, dimers, **{"compile": False} | options)
    return np.array([atoms.get_potential_energy() for atoms in found])


def deepest_fall(model, points=36):
    """In eV, of any dimer on its way in from the core distance."""
    falls = []
    for first, second in zip(*np.triu_indices(len(model.elements)), strict=True):
        distances = model.core_distances[first, second].item() * np.linspace(1, 0.3, points)
        energies = dimer_energies(model, [model.elements[first], model.elements[second]], distances)
        falls.append((np.maximum.accumulate(energies) - energies).max())
    return max(falls)


def steep(model):
    """With the sign that digs the deeper hole."""
    models = [copy.deepcopy(model).double() for _ in range(2)]
    for each, sign in zip(models, (1, -1), strict=True):
        each.energy_scale.fill_(sign * 3e4)
    return max(models, key=deepest_fall)


@pytest.mark.parametrize("make", [network, message_passing])
def test_a_hole_is_filled_and_nothing_changes_outside_the_cores(make):
    model = steep(make())
    outside = model.core_distances.max().item() + np.linspace(0, 2, 9)
    pair = model.elements[0], model.elements[-1]
    before, fall = dimer_energies(model, pair, outside), deepest_fall(model, 200)
    raise_walls(model)
    # These networks already plunge at the core's edge, where the switch is flat.
    assert fall > 5 and deepest_fall(model) < 0.251 and deepest_fall(model, 200) < 0.07 * fall
    assert np.array_equal(dimer_energies(model, pair, outside), before)


def test_the_heights_are_saved_compiled_and_extended(tmp_path):
    model = steep(network())
    raise_walls(model)
    first, second = divmod(model.core_heights.argmax().item(), len(model.elements))
    pair = model.elements[first], model.elements[second]
    distances = model.core_distances[first, second].item() * np.array([0.6, 0.8, 0.95])
    expected = dimer_energies(model, pair, distances)
    mlpot.save(model, tmp_path / "m.mlpot")
    for other, compile in [(tmp_path / "m.mlpot", False), (model, True), (with_elements(model, [1]), False)]:
        assert dimer_energies(other, pair, distances, compile=compile) == pytest.approx(expected, rel=1e-6)
    testing.check_forces(model, Atoms(pair, [[0, 0, 0], [0, 0.1, distances[1]]]))


def test_a_sound_network_keeps_its_format():
    model = network()
    version = model.format_version
    raise_walls(model)
    assert model.core_heights is None and model.format_version == version < 5


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fit_raises_the_walls_of_what_it_trains(is_frozen):
    start = steep(network((1, 6, 8))).requires_grad_(not is_frozen)
    frames = mlpot.read(ETHANOL_TRAIN)[:6]
    options = {"preset": "tiny", "max_steps": 1, "learning_rate": 1e-9, "enable_progress_bar": False}
    trained = mlpot.fit(frames, terms=start, **options).terms[0]
    assert torch.equal(trained.energy_scale, start.energy_scale)
    assert (deepest_fall(trained) > 5) if is_frozen else (deepest_fall(trained) < 0.251)
