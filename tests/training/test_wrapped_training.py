"""Wrapped code as a part of what is trained."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.calculators import buckingham, morse
from mlpot.cli import main
from mlpot.training import PotentialModule, StructureDataModule
from tests.helpers import evaluate, quiet_trainer, shared

pytestmark = pytest.mark.slow

TRUE = {"depth": 0.35, "stiffness": 1.4, "distance": 2.85}


def morse_frames():
    """With forces from the derivative of the formula, and no energies."""
    frames = []
    for seed, edge in enumerate(np.linspace(3.4, 4.2, 8)):
        atoms = bulk("Cu", cubic=True, a=edge)
        atoms.rattle(0.15, seed=seed)
        i, r, vectors = neighbor_list("idD", atoms, 5.0)
        decay = np.exp(-TRUE["stiffness"] * (r - TRUE["distance"]))
        slopes = 2 * TRUE["depth"] * TRUE["stiffness"] * decay * (1 - decay)
        forces = np.zeros((4, 3))
        np.add.at(forces, i, (slopes / r)[:, None] * vectors)
        atoms.calc = SinglePointCalculator(atoms, forces=forces)
        frames.append(atoms)
    return frames


@pytest.mark.parametrize("factors", [(1.3, 0.7, 1.3), (0.7, 1.3, 0.7)])
def test_lightning_recovers_morse_parameters_from_forces(factors):
    start = {name: factor * value for (name, value), factor in zip(TRUE.items(), factors, strict=True)}
    potential = mlpot.wrap_pair(morse.pair_energy, 5.0, params=start, trainable=list(start))
    data = StructureDataModule(morse_frames(), validation_fraction=0)
    quiet_trainer(max_epochs=1000).fit(PotentialModule(potential), datamodule=data)
    assert potential.params == pytest.approx(TRUE, rel=1e-4)


def test_a_frozen_opaque_term_is_evaluated_once_per_frame():
    class Counting(EMT):
        calls = 0

        def calculate(self, *args, **kwargs):
            self.calls += 1
            super().calculate(*args, **kwargs)

    counts = []
    for epochs, repeats in ((1, 1), (4, 1), (4, 3)):
        calculator = Counting()
        data = StructureDataModule(morse_frames() * repeats, validation_fraction=0.2)
        quiet_trainer(max_epochs=epochs).fit(PotentialModule(mlpot.wrap(calculator), "fast"), datamodule=data)
        counts.append(calculator.calls)
    assert counts[1:] == [counts[0], counts[0] + 16]


def test_emt_is_the_baseline_of_a_network_for_copper(tmp_path, monkeypatch):
    frames = mlpot.read(shared("data/mlearn/Cu_train.xyz"))
    monkeypatch.chdir(tmp_path)
    ase.io.write("train.xyz", frames[::8])
    (tmp_path / "fit.yaml").write_text(
        "model:\n  terms:\n  - {function: 'ase.calculators.emt:EMT', kind: structure}\n"
    )
    assert main(["fit", "--config=fit.yaml", "--data.train=train.xyz", "--trainer.max_steps=250"]) == 0
    model = mlpot.load("model.mlpot", trust_code=True)
    errors = {"model": [], "emt": [], "network": []}
    for atoms in frames[4::40]:
        errors["model"].append(evaluate(model, atoms)["forces"] - atoms.get_forces())
        errors["network"].append(evaluate(model.terms[1], atoms)["forces"] - atoms.get_forces())
        errors["emt"].append(EMT().get_forces(atoms) - atoms.get_forces())
    sizes = {name: np.concatenate(values).std() for name, values in errors.items()}
    assert sizes["model"] < 0.5 * sizes["emt"] < 0.5 * sizes["network"]


def test_lightning_ends_at_the_best_values_within_the_bounds():
    def fitted(trainable, **options):
        start = {"depth": 0.4, "stiffness": 1.3, "distance": 2.9}
        potential = mlpot.wrap_pair(morse.pair_energy, 5.0, params=start, trainable=trainable)
        options |= {"validation_fraction": 0, "max_steps": 400, "enable_progress_bar": False}
        return mlpot.fit(morse_frames(), terms=potential, preset="none", **options)

    bounded = fitted(list(TRUE), bounds={"stiffness": (None, 1.3)})
    assert 1.2995 < bounded.params["stiffness"] <= 1.3 == bounded.bounds["stiffness"][1]
    assert bounded.params == pytest.approx(fitted(["depth", "distance"]).params, rel=5e-3)
    with pytest.raises(mlpot.MLPotError, match="depth starts at 0.4"):
        fitted(["depth"], bounds={"depth": (1, 2)})


def test_a_config_fits_a_table_with_bounds_and_offsets(tmp_path, monkeypatch, capsys):
    frames = morse_frames()
    for atoms in frames:
        r = neighbor_list("d", atoms, 4.0)
        energy = buckingham.pair_energy(r, 900.0, 0.3, 20.0).sum() / 2 - 50 * len(atoms)
        atoms.calc = SinglePointCalculator(atoms, energy=energy)
    monkeypatch.chdir(tmp_path)
    ase.io.write("train.xyz", frames)
    (tmp_path / "fit.yaml").write_text("""
model:
  free_offsets: true
  terms:
    - function: mlpot.calculators.buckingham:Buckingham.pair_energy
      kind: pair
      cutoff: 4.0
      params:
        table[Cu, Cu]: [1000, 0.3, 20]
      trainable: ["table[Cu, Cu][0]"]
      bounds:
        table.*: [9.5e2, null]
""")
    command = "fit --config fit.yaml --preset none --data.train train.xyz --trainer.max_steps 150"
    assert main(command.split()) == 0
    model = mlpot.load("model.mlpot", trust_code=True)
    assert model.params["table"]["Cu", "Cu"] == pytest.approx([950, 0.3, 20], rel=1e-3)
    assert model.params["table"]["Cu", "Cu"][0] >= 950 == model.terms[0].bounds["table[Cu, Cu][0]"][0]
    errors = [evaluate(model, atoms)["energy"] - atoms.get_potential_energy() for atoms in frames]
    assert np.abs(errors).max() < 0.5 and "Fitted the offsets Cu: -50.0" in capsys.readouterr().out
