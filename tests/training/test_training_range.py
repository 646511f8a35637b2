"""What a network records of its training data. The counts are those of the fcc lattice's shells."""

import pytest
from ase import Atoms
from ase.build import molecule

import mlpot
from mlpot.networks.base import TrainingRange, training_range
from mlpot.networks.local import LocalNetwork
from mlpot.training import PotentialModule, StructureDataModule
from tests.helpers import morse_pair, network, quiet_trainer
from tests.training.helpers import by_emt, crystals


def trained(frames, potential=None, data=None, **options):
    module = PotentialModule(potential, compile=False, **({} if potential else {"cutoff": 4.0}) | options)
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(module, datamodule=StructureDataModule(frames, validation_fraction=0, **data or {}))
    return module.potential, trainer


def test_range_is_recorded_saved_and_widened_by_fine_tuning(tmp_path):
    alone = by_emt(Atoms("Cu", cell=[20, 20, 20], pbc=True))
    first, trainer = trained([*crystals(3.6, 3.6), alone])
    expected = TrainingRange((pytest.approx(4 / 3.6**3),) * 2, (18, 18), 4.0, False)
    assert training_range(first) == expected
    assert training_range(morse_pair() + first) == expected
    assert (
        first.state_dict().keys() == LocalNetwork([29], 4.0, 6, 4, 8, 16, cohesion=True).state_dict().keys()
    )
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert training_range(PotentialModule.load_from_checkpoint(tmp_path / "last.ckpt").potential) == expected

    mlpot.save(first, tmp_path / "model.mlpot")
    loaded = mlpot.load(tmp_path / "model.mlpot")
    assert training_range(loaded) == expected
    # A new element also gives the network's place to a copy.
    tuned, _ = trained(crystals(4.2, 4.2, element="Au"), loaded)
    densities = pytest.approx((4 / 4.2**3, 4 / 3.6**3))
    assert training_range(tuned) == TrainingRange(densities, (12, 18), 4.0, True)


@pytest.mark.parametrize(
    ("frames", "options", "fixes_pressure"),
    [
        (crystals(3.6, 3.6, stress=True), {}, True),
        (crystals(3.6, 3.6, stress=True), {"stress_weight": 0}, False),
        (crystals(3.6, 3.7), {}, True),
        ([*crystals(3.6), by_emt(crystals(3.6)[0][:3])], {}, False),
        ([*crystals(3.6), by_emt(crystals(3.6)[0].repeat((2, 1, 1)))], {}, False),
    ],
)
def test_pressure_needs_stress_labels_or_two_volumes(frames, options, fixes_pressure):
    assert training_range(trained(frames, **options)[0]).fixes_pressure is fixes_pressure


def test_molecules_have_no_density_and_other_models_no_record():
    water, _ = trained([by_emt(molecule("H2O"))])
    assert training_range(water) == TrainingRange(None, (2, 2), 4.0, False)
    for potential in (network(), morse_pair(), mlpot.Subset(water, [0, 1])):
        assert training_range(potential) is None


def test_cached_data_give_the_same_range(tmp_path):
    for atoms in crystals(3.6, 4.2, 3.7):
        atoms.write(tmp_path / "train.xyz", append=True)
    potential, _ = trained(tmp_path / "train.xyz", data={"cache": tmp_path})
    densities = pytest.approx((4 / 4.2**3, 4 / 3.6**3))
    assert training_range(potential) == TrainingRange(densities, (12, 18), 4.0, True)
