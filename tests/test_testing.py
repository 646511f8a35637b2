"""mlpot.testing passes sound potentials, and each of its checks fails the flaw that it is for."""

import pytest
import torch
from ase import Atoms

import mlpot
from mlpot import testing
from mlpot.calculators import lennard_jones
from mlpot.compiler import inductor
from tests.helpers import Gaussians, message_passing, morse_pair, network, silicon_carbide


@pytest.mark.slow
@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize(
    "build", [morse_pair, network, message_passing, lambda: network() + morse_pair(), lambda: Gaussians(4.0)]
)
def test_local_potentials_pass(build, periodic):
    atoms = silicon_carbide()
    testing.check_all(build(), atoms if periodic else Atoms(atoms.numbers, atoms.positions), compile=False)


@pytest.mark.slow
def test_network_with_many_elements_passes():
    atoms = silicon_carbide()
    atoms.numbers = [1, 6, 8, 14, 26, 29, 79, 92]
    testing.check_all(network(atoms.numbers), atoms, compile=False)


@pytest.mark.slow
def test_whole_structure_functions_pass():
    atoms = silicon_carbide()
    testing.check_all(
        mlpot.wrap(lennard_jones.cluster_energy), Atoms(atoms.numbers, atoms.positions), compile=False
    )
    testing.check_all(mlpot.wrap(lennard_jones.box_energy, params={"cutoff": 2.2}), atoms, compile=False)


@pytest.mark.slow
def test_a_users_torch_model_compiles():
    testing.check_compiled(Gaussians(4.0), silicon_carbide())


class Flawed(mlpot.Potential):
    def __init__(self, energy):
        super().__init__(cutoff=4.0)
        self.energy = energy

    def forward(self, batch):
        neighbors = batch.neighborhood(4.0)
        return self.energy(batch, (neighbors.mask * (4 - neighbors.distances) ** 3).sum(1))


FLAWS = {
    testing.check_translation: lambda batch, sound: sound + batch.positions.square().sum(1),
    testing.check_rotation: lambda batch, sound: sound + batch.positions[:, 0].var(),
    testing.check_permutation: lambda batch, sound: sound * torch.arange(len(sound)),
    testing.check_extensivity: lambda batch, sound: sound * len(sound),
    testing.check_forces: lambda batch, sound: sound * sound.detach(),
    testing.check_stress: lambda batch, sound: sound + batch.cells.detach().det()[batch.structure_index],
    testing.check_batching: lambda batch, sound: sound * sound.mean(),
}


@pytest.mark.parametrize("check", FLAWS)
def test_each_check_catches_its_flaw(check):
    for run in (check, lambda *arguments: testing.check_all(*arguments, compile=False)):
        with pytest.raises(AssertionError, match="off by"):
            run(Flawed(FLAWS[check]), silicon_carbide())


@pytest.mark.slow
def test_compile_check_catches_a_graph_that_goes_stale(monkeypatch):
    def stuck(trace):
        first = []
        return lambda *inputs: first[0] if first else first.append(trace.graph(*inputs)) or first[0]

    monkeypatch.setattr(inductor, "_build", stuck)
    with pytest.raises(AssertionError, match="compilation"):
        testing.check_compiled(Gaussians(4.0), silicon_carbide())


class Branching(mlpot.Potential):
    def forward(self, batch):
        energies = (batch.positions**2).sum(1)
        return energies if energies.sum().item() > 0 else -energies


@pytest.mark.filterwarnings("ignore:.*stays in eager mode")
def test_check_compiled_fails_where_nothing_was_compiled():
    with pytest.raises(AssertionError, match="nothing was compiled"):
        mlpot.testing.check_compiled(Branching(), silicon_carbide())
