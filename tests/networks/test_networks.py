"""What the presets' networks have beyond the physics that every potential is checked for."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from scipy.special import eval_legendre
from torch.utils.flop_counter import FlopCounterMode

import mlpot
from mlpot import testing
from mlpot.core.geometry import Structure
from mlpot.data.labelled import Frame
from mlpot.networks.basis import degrees_up_to, lobe, lobe_basis
from mlpot.training import PotentialModule, StructureDataModule
from mlpot.training.presets import PRESETS, choose_cutoff
from tests.helpers import (
    ETHANOL_TEST,
    ETHANOL_TRAIN,
    assert_same,
    evaluate,
    message_passing,
    quiet_trainer,
    silicon_carbide,
)


@pytest.mark.parametrize("degree", [3, 4])
def test_lobes_give_harmonics_that_obey_the_addition_theorem(degree):
    axes, from_lobes = lobe_basis(degree)
    points = torch.nn.functional.normalize(torch.randn(3, 20, dtype=torch.float64), dim=0)
    harmonics = from_lobes @ lobe(axes.T @ points, degree)
    for each in range(degree + 1):
        rows = harmonics[degrees_up_to(degree) == each]
        expected = (2 * each + 1) * eval_legendre(each, (points.T @ points).numpy())
        np.testing.assert_allclose(rows.T @ rows, expected, atol=1e-11)


def test_messages_reach_two_cutoffs_and_no_further():
    model, chain = message_passing().double(), Atoms("C4", [[3.0 * k, 0.3 * k * k, 0] for k in range(4)])

    def felt_by_the_first(atom):
        moved = chain.copy()
        moved.positions[atom, 2] += 0.3
        return evaluate(model, moved)["energies"][0] - evaluate(model, chain)["energies"][0]

    assert model.reach == 2 * model.cutoff
    assert abs(felt_by_the_first(2)) > 1e-7 and abs(felt_by_the_first(3)) < 1e-11


@pytest.mark.slow
def test_message_passing_traces_to_one_graph_and_is_saved(tmp_path, without_inductor):
    model, atoms = message_passing(), silicon_carbide()
    testing.check_compiled(model, atoms)
    mlpot.save(model, tmp_path / "model.mlpot")
    assert_same(evaluate(mlpot.load(tmp_path / "model.mlpot"), atoms), evaluate(model, atoms), 0)


@pytest.mark.parametrize("name", PRESETS)
def test_fifty_elements_take_about_the_arithmetic_of_five(name):
    preset, atoms, counts = PRESETS[name], silicon_carbide(2), []
    for elements in (5, 50):
        atoms.numbers = 1 + np.arange(len(atoms)) % elements
        model = preset.network(range(1, elements + 1), 5.0, **preset.sizes)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(mlpot.Batch.from_atoms(atoms, 5.0))
        counts.append(counter.get_total_flops())
    assert 0 < counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize(
    ("name", "atoms", "cutoff"),
    [
        ("fast", bulk("C"), 5.0),
        ("fast", bulk("Li", a=3.5), 6.4),  # 2.1 bonds of 3.03 Å
        ("fast", bulk("Cs"), 8.0),
        ("fast", Atoms("H"), 5.0),
        ("tiny", bulk("C"), 4.0),
        ("tiny", bulk("Li", a=3.5), 5.5),
        ("accurate", bulk("C"), 5.0),
        ("accurate", molecule("C6H6"), 5.0),
        ("accurate", bulk("Li", a=3.5), 6.4),
    ],
)
def test_the_cutoff_follows_the_bonds(name, atoms, cutoff):
    frame = Frame(Structure.from_atoms(atoms), {}, (1.0, 1.0, 1.0), "")
    assert choose_cutoff(PRESETS[name], [frame]) == cutoff


@pytest.mark.slow
def test_the_accurate_preset_learns_unseen_frames():
    module, frames = PotentialModule(preset="accurate"), mlpot.read(ETHANOL_TEST)[::3]
    data = StructureDataModule(mlpot.read(ETHANOL_TRAIN)[::4], batch_size=4, validation_fraction=0)
    quiet_trainer(max_steps=120).fit(module, datamodule=data)
    labels = np.array([atoms.get_forces() for atoms in frames])
    errors = np.array([evaluate(module.potential, atoms)["forces"] for atoms in frames]) - labels
    assert errors.std() < 0.25 * labels.std()
