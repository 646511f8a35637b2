"""Long-range terms and subsets in training, and beside each other."""

import numpy as np
import pytest
import yaml
from ase.build import molecule

import mlpot
from mlpot import MLPotCalculator, Subset
from mlpot.cli import main
from mlpot.networks.base import featured_term
from mlpot.terms import Coulomb
from mlpot.training import PotentialModule, StructureDataModule
from tests.helpers import ROOT, evaluate, morse_pair, needs, network, quiet_trainer
from tests.terms.helpers import learned
from tests.training.helpers import labelled


@pytest.mark.slow
@needs("dftd3")
def test_the_manuals_config_learns_the_charges_of_distant_ions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/terms.md").read_text(encoding="utf-8")
    (tmp_path / "fit.yaml").write_text(yaml.dump(yaml.safe_load(page.split("```yaml")[1].split("```")[0])))
    train = f"--data.train={ROOT}/data/charged_dimers_train.xyz"
    options = ["--trainer.max_steps=120", "--data.batch_size=6", "--model.compile=false"]
    assert main(["fit", "--config=fit.yaml", train, *options]) == 0
    calculator, pulls = MLPotCalculator("model.mlpot", compile=False), []
    for atoms in mlpot.read(ROOT / "data/charged_dimers_test.xyz")[::7]:
        # A network alone gives no net force on either ion.
        left = atoms.positions[:, 0] < 3
        pulls.append([forces[left, 0].sum() for forces in (calculator.get_forces(atoms), atoms.get_forces())])
    found, expected = np.transpose(pulls)
    assert np.linalg.norm(found - expected) < 0.5 * np.linalg.norm(expected)


def test_a_region_does_not_take_the_whole_structures_charge():
    water, term = molecule("H2O"), learned()
    atoms = water + molecule("Cl", charges=[-1])
    atoms.positions[-1] += 3
    atoms.info["charge"] = -1
    assert evaluate(Subset(term, "0-2"), atoms)["energy"] == pytest.approx(evaluate(term, water)["energy"])
    del atoms.arrays["initial_charges"]
    with pytest.raises(mlpot.MLPotError, match="give the atoms initial charges"):
        evaluate(Subset(term, "0-2"), atoms)


def test_charges_come_only_from_one_term_on_all_atoms():
    term = Coulomb({"H": 0.4, "O": -0.8})
    for potential in (term + term, term + Subset(term, "0-1", weight=-1), Subset(term, "0-1")):
        assert "charges" not in MLPotCalculator(potential).implemented_properties


def test_a_later_network_on_a_region_leaves_no_uncertainty():
    whole, region = network(), Subset(network(), "0-2")
    assert featured_term(whole + region) is None and featured_term(region + whole) is whole


@pytest.mark.parametrize(
    "make", [lambda net: Subset(net, "0-2", weight=0.5), lambda net: net + Subset(net, "0-2")]
)
def test_a_network_that_does_not_count_once_is_not_trained(make):
    with pytest.raises(mlpot.MLPotError, match="train it first"):
        data = StructureDataModule(labelled(morse_pair(), 3))
        quiet_trainer(max_steps=1).fit(PotentialModule(make(network())), data)
