"""Networks that share between like elements."""

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers

import mlpot
from mlpot.data.labelled import Frames
from mlpot.networks.extension import with_elements
from mlpot.networks.local import LocalNetwork
from mlpot.networks.message_passing import MessagePassingNetwork
from mlpot.testing import check_all
from mlpot.training.presets import PRESETS, choose_cutoff
from tests.helpers import evaluate, silicon_carbide
from tests.training.helpers import by_emt, shaken

NEW = {"cohesion": True, "shares": True}
NETWORKS = {
    "few": lambda: LocalNetwork([6, 14], 4.5, 6, 4, 4, 8, **NEW),
    "many": lambda: LocalNetwork([1, 6, 8, 14, 29, 79], 4.5, 6, 4, 4, 8, **NEW),
    "messages": lambda: MessagePassingNetwork([6, 14], 4.5, 6, 8, 4, 8, 2, **NEW),
}


@pytest.fixture(params=NETWORKS)
def model(request):
    built, generator = NETWORKS[request.param]().double(), torch.Generator().manual_seed(0)
    for tensor in (*built.parameters(), built.isolated_shifts):
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    return built


def test_symmetries_and_derivatives(model):
    check_all(model, silicon_carbide(), compile=False)


@pytest.mark.parametrize("added", [[3], [2, 3, 7, 26, 47]])
def test_new_elements_change_nothing_for_the_old(model, added, tmp_path):
    mlpot.save(with_elements(model, added), tmp_path / "more.mlpot")
    found, expected = (
        evaluate(each, silicon_carbide()) for each in (mlpot.load(tmp_path / "more.mlpot"), model)
    )
    for name in ("energy", "forces"):
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-10)


def test_a_frozen_table_stays_as_it_is_and_other_elements_rows_too():
    first = LocalNetwork([29, 79], 4.5, 6, 4, 4, 8, **NEW)
    options = {"freeze": ["readout", "*_weights"], "regularization": 0, "max_steps": 3, "compile": False}
    second = mlpot.fit(shaken("Au", 6), start_from=first, enable_progress_bar=False, **options)
    assert torch.equal(first.derived()["readout"], second.derived()["readout"])
    before, after = (each.correlation.derived()["biases"] for each in (first, second))
    assert torch.equal(before[0], after[0]) and not torch.equal(before[1], after[1])


@pytest.mark.slow
def test_pairs_that_never_met_are_learned_from_their_like():
    metals, random = ["Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au"], np.random.default_rng(0)

    def alloy(first, second):
        atoms = bulk(
            "Cu", a=(bulk(first).cell.lengths()[0] + bulk(second).cell.lengths()[0]) / 2**0.5, cubic=True
        )
        atoms.numbers = random.permutation([atomic_numbers[first], atomic_numbers[second]] * 2)
        atoms.rattle(0.12, rng=random)
        return by_emt(atoms)

    unseen = [("Ni", "Au"), ("Cu", "Pd"), ("Ag", "Pt")]
    pairs = [(a, b) for k, a in enumerate(metals) for b in metals[k:] if (a, b) not in unseen]
    train, test = ([alloy(*pair) for pair in each for _ in range(4)] for each in (pairs, unseen))
    fitted = mlpot.fit(
        train, preset="tiny", max_steps=150, batch_size=16, compile=False, enable_progress_bar=False
    )
    assert mlpot.evaluate(fitted, test).forces_rmse < 0.15 * np.std([atoms.get_forces() for atoms in test])


@pytest.mark.parametrize(
    ("atoms", "cutoff"), [(bulk("MgO", "rocksalt", a=4.2), 6.0), (bulk("SiC", "zincblende", a=4.36), 5.0)]
)
def test_an_ionic_crystal_gets_a_longer_cutoff(atoms, cutoff):
    atoms = atoms.copy()
    atoms.calc = SinglePointCalculator(atoms, energy=0.0)
    assert choose_cutoff(PRESETS["fast"], Frames.numbered([atoms], "frames")) == cutoff
