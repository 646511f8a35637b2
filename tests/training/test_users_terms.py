"""Labels and classes as a newcomer first writes them."""

import warnings

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.neighborlist import neighbor_list

import mlpot
from tests.helpers import evaluate, silicon_carbide
from tests.user_terms import Yukawa


class Table(mlpot.PairPotential):
    def __init__(self, heights):
        super().__init__(3.5, elements=["C", "Si"])
        self.heights = torch.nn.Parameter(torch.tensor(heights))

    def pair_energy(self, r, numbers_i, numbers_j):
        return self.heights[numbers_i, numbers_j] * torch.exp(-3 * r) * (3.5 - r) ** 2


def table(carbon, first, second, silicon):
    heights = np.zeros((15, 15))
    heights[np.ix_([6, 14], [6, 14])] = [[carbon, first], [second, silicon]]
    return Table(heights)


def copper(count=3):
    frames = [bulk("Cu", cubic=True) for _ in range(count)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed=seed)
    return frames


@pytest.mark.parametrize("build", [EMT, lambda: mlpot.MLPotCalculator(mlpot.wrap(EMT()))])
def test_labels_of_another_geometry_are_refused(build):
    frames, calculator, model = copper(), build(), mlpot.wrap(EMT())
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
    with pytest.raises(mlpot.MLPotError, match="frame 0: the results in its calculator are those of another"):
        mlpot.evaluate(model, frames)
    frames[-1].rattle(0.05)
    with pytest.raises(mlpot.MLPotError, match="another geometry"):
        mlpot.fit(frames[-1:], max_steps=1)


def test_frames_may_be_shifted_and_wrapped_after_labelling_but_others_are_warned_of():
    model = mlpot.wrap(EMT())
    frames = mlpot.predict(model, copper())
    frames[0].translate([2.0, -7.0, 0.3])
    frames[0].wrap()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*after they were labelled")
        mlpot.evaluate(model, frames)
    frames[1].rattle(0.05)
    with pytest.warns(UserWarning, match="changed after they were labelled"):
        mlpot.evaluate(model, frames)


def test_a_fitted_table_that_is_not_symmetric_gets_its_mean():
    atoms = silicon_carbide()
    first, second, r = neighbor_list("ijd", atoms, 3.5)
    heights = table(5.0, 8.0, 8.0, 3.0).heights.detach().numpy()[atoms.numbers[first], atoms.numbers[second]]
    expected = np.bincount(first, heights * np.exp(-3 * r) * (3.5 - r) ** 2) / 2
    for compile in (False, True):
        calculator = mlpot.MLPotCalculator(table(5.0, 6.0, 10.0, 3.0), compile=compile)
        with pytest.warns(UserWarning, match="mean of both orders"):
            assert calculator.get_potential_energies(atoms) == pytest.approx(expected)
    assert calculator.evaluator.routes()[0].backend == "compiled"


def test_a_table_by_atomic_number_moves_in_proportion_to_its_entries():
    frames = mlpot.predict(table(500.0, 800.0, 800.0, 300.0), [silicon_carbide(seed=k) for k in range(8)])
    fitted = mlpot.fit(frames, terms=table(500.0, 960.0, 960.0, 300.0), preset="none", max_steps=100)
    assert fitted.terms[0].heights[6, 14].item() == pytest.approx(800, rel=0.03)


def test_saving_warns_of_an_attribute_that_would_be_lost(tmp_path):
    term = Yukawa()
    with warnings.catch_warnings(action="error"):
        mlpot.save(term.eval(), tmp_path / "model.mlpot")
    term.cutoff = 4.0
    with pytest.warns(UserWarning, match="will not give back cutoff of Yukawa"):
        mlpot.save(term + Yukawa(), tmp_path / "model.mlpot")


def test_a_site_may_loop_over_no_neighbors():
    class Looped(mlpot.SitePotential):
        def site_energy(self, vectors, number, neighbor_numbers):
            return sum((2 - vector.norm()) ** 2 for vector in vectors)

    atoms = bulk("Cu")
    assert evaluate(Looped(2.0), atoms)["energy"] == 0
    assert mlpot.MLPotCalculator(Looped(2.0), compile=True).get_potential_energy(atoms) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield next(iter([]))", r"a.dat, frame 0: .*fails with RuntimeError"),
        ("yield Atoms('H', info={'energy': 1, 'forces': [[0, 0, 0]]})", r"must put the forces into arrays"),
    ],
)
def test_a_readers_mistakes_are_named(body, message, tmp_path):
    (tmp_path / "a.dat").write_text("1\n")
    (tmp_path / "reader.py").write_text(f"from ase import Atoms\n\ndef read(path):\n    {body}\n")
    with pytest.raises(mlpot.MLPotError, match=message):
        mlpot.read(tmp_path / "a.dat", format=f"{tmp_path / 'reader.py'}:read")


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(mlpot.MLPotError, match="one ase.Atoms, not a list"):
        mlpot.hessian(Yukawa(), [silicon_carbide()])
    with pytest.raises(mlpot.MLPotError, match="file.py:function"):
        mlpot.read("a.dat", format=print)
