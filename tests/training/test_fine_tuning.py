"""Training on from a saved model: other zeros of energy, new elements and frozen layers."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.errors import InputError
from mlpot.networks.extension import with_elements
from mlpot.training import PotentialModule, StructureDataModule, TrainingStopped
from mlpot.training.presets import PRESETS
from tests.helpers import assert_same, evaluate, morse_pair, network, quiet_trainer, silicon_carbide
from tests.training.helpers import Mishap, Rates, labelled

pytestmark = pytest.mark.slow


def made_of(numbers, seed=0):
    atoms = silicon_carbide(seed=seed)
    atoms.numbers = np.resize(numbers, len(atoms))
    return atoms


def relabelled(potential, frames, zeros):
    """As a code would label them that agrees with `potential` but for each element's zero of energy."""
    for atoms in frames:
        results = evaluate(potential, atoms)
        energy = results["energy"] + sum(zeros[number] for number in atoms.numbers)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=results["forces"])
    return frames


def fit(module, frames, checkpoint=None, **options):
    data = StructureDataModule(frames, validation_fraction=0, batch_size=2)
    quiet_trainer(**{"max_steps": 4} | options).fit(module, data, ckpt_path=checkpoint)
    return module.potential


def before_any_step(module, frames):
    return fit(module, frames, max_steps=0)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("known", "new"),
    [([14], [6]), ([6, 14], [1, 8]), ([6, 14], [1, 7, 8, 29]), ([1, 6, 8, 14], [7]), ([1, 6, 7, 8, 14], [3])],
)
def test_more_elements_leave_the_old_energies(preset, known, new, tmp_path):
    old = PRESETS[preset].network(known, 4.0, **PRESETS[preset].sizes, seed=3).double()
    for tensor in [*(p.data for p in old.parameters() if p.requires_grad), old.offsets, old.isolated_shifts]:
        tensor += 0.1 * torch.randn_like(tensor)
    for name, tensor in old.named_buffers():
        if name.endswith(("whitening", "core_distances")):
            tensor += 0.02 * torch.rand_like(tensor)
    extended = with_elements(old, new)
    mlpot.save(extended, tmp_path / "model.mlpot")
    assert extended.elements == tuple(sorted(known + new))
    assert_same(
        evaluate(mlpot.load(tmp_path / "model.mlpot"), made_of(known)), evaluate(old, made_of(known)), 1e-11
    )


def test_every_weight_of_the_larger_network_learns():
    old = network([14])
    start = with_elements(old, [6])
    tuned = fit(PotentialModule(old), labelled(morse_pair(), 4))
    assert old.elements == (14,)
    for name, parameter in tuned.named_parameters():
        assert parameter.requires_grad and parameter[start.get_parameter(name) == 0].all(), name


def test_offsets_follow_other_zeros_and_all_else_is_kept():
    model, zeros = network([1, 6, 14]), {6: 900.0, 14: -250.0}
    model.isolated_shifts += torch.tensor([1.0, 7.0, 4.0])
    model.core_distances.fill_(0.5)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    frames = relabelled(model, [made_of([6, 14]), made_of([6, 14], seed=1), Atoms("C")], zeros)
    with pytest.warns(UserWarning, match="other zeros of energy, but no H"):
        before_any_step(PotentialModule(model), frames)
    assert (model.offsets - before.pop("offsets")).tolist() == pytest.approx([0, 900, -250], abs=1e-4)
    torch.testing.assert_close({name: model.state_dict()[name] for name in before}, before, rtol=0, atol=1e-4)


def test_a_new_element_takes_its_own_offset_and_short_bonds_lower_the_core():
    model, frames = network(), [made_of([6, 14, 8, 14])]
    frames[0].positions[1] = frames[0].positions[0] + [1.0, 0, 0]
    frames[0].calc = SinglePointCalculator(frames[0], energy=-40_000.0)
    tuned = before_any_step(PotentialModule(model), frames)
    assert tuned.offsets[[0, 2]].tolist() == pytest.approx(model.offsets.tolist())
    assert evaluate(tuned, frames[0])["energy"] == pytest.approx(-40_000, abs=1e-3)
    assert tuned.core_distances[0, 2] == tuned.core_distances[2, 0] < 1.0


def test_frozen_layers_stay_and_the_rate_is_a_fifth():
    model, rates = network(), Rates()
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    fit(
        PotentialModule(model, freeze=["*_weights"]),
        labelled(morse_pair(), 4),
        callbacks=[rates],
        max_steps=25,
    )
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, before[name]) == name.endswith("_weights")
    assert max(rates.seen) == pytest.approx(PRESETS["fast"].recipe.learning_rate / 5, rel=0.1)
    with pytest.raises(InputError, match=r"'weights' matches none.*readout"):
        fit(PotentialModule(model, freeze=["weights"]), labelled(morse_pair(), 4))


def test_a_run_with_new_elements_resumes_and_opens(tmp_path):
    def module():
        return PotentialModule(morse_pair() + network([14]), freeze=["correlation.*"])

    frames = labelled(morse_pair(), 4)
    with pytest.raises(TrainingStopped) as caught:
        fit(
            module(),
            frames,
            callbacks=[Mishap(3, "SIGINT")],
            enable_checkpointing=True,
            default_root_dir=tmp_path,
        )
    path = caught.value.checkpoint
    resumed = fit(module(), frames, path, enable_checkpointing=True, default_root_dir=tmp_path / "rest")
    torch.testing.assert_close(resumed.state_dict(), fit(module(), frames).state_dict(), rtol=0, atol=0)
    opened = PotentialModule.load_from_checkpoint(path, potential=morse_pair() + network([14]))
    assert opened.potential.elements == (6, 14)


def test_validating_changes_nothing():
    model, frames = network(), labelled(morse_pair(), 2)
    quiet_trainer().validate(PotentialModule(model), StructureDataModule(frames, frames), verbose=False)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
