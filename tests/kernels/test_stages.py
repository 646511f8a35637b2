"""Message passing on the kernels, against the network's own `forward`."""

from functools import partial

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

import mlpot
from mlpot.networks.message_passing import MessagePassingNetwork
from tests.helpers import evaluate, silicon_carbide

pytestmark = pytest.mark.slow


def layered(layers):
    model = MessagePassingNetwork([6, 14], 3.6, radial=6, width=9, channels=13, hidden=10, layers=layers)
    model.energy_scale.fill_(30.0)
    return model.double()


def structures():
    """In the smallest cell, an atom gets messages from its own images, and many from one other atom."""
    smallest = bulk("SiC", "zincblende", a=4.6)
    smallest.rattle(0.1)
    slab = silicon_carbide(3)
    slab.pbc = [True, True, False]
    return [
        smallest,
        slab,
        Atoms("CSiCSi", np.outer([0, 1.8, 4.1, 30], [1, 0.1, 0]), cell=[50] * 3, pbc=True),
    ]


@pytest.mark.parametrize(("layers", "threads"), [(1, 1), (2, 2), (3, 1)])
def test_stages_give_what_the_whole_network_gives(layers, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model = layered(layers)
    calculator = mlpot.MLPotCalculator(model, compile=True)
    for atoms in structures():
        expected, atoms.calc = evaluate(model, atoms), calculator
        assert np.abs(expected["forces"]).max() > 0.01
        for name in ("energies", "forces", "stress"):
            np.testing.assert_allclose(
                calculator.get_property(name, atoms), expected[name], rtol=0, atol=1e-10
            )


def test_a_stage_that_differs_from_the_network_is_found_out(monkeypatch):
    def deaf(self, stage, vectors, number, others, given, right=MessagePassingNetwork.site_stage):
        return right(
            self, stage, vectors, number, others, given and given._replace(messages=0 * given.messages)
        )

    monkeypatch.setattr(MessagePassingNetwork, "site_stage", deaf)
    model, atoms = layered(2), structures()[0]
    with pytest.raises(mlpot.MLPotError, match="its own code gives"):
        mlpot.MLPotCalculator(model, compile=True).get_forces(atoms)
