"""DGL's graphs from structures and back, and the SchNet-like example from training to serving."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

import mlpot
from mlpot.adapters.dgl import DGLPotential, from_dgl, to_dgl
from mlpot.cli import main
from mlpot.core.batch import Batch
from mlpot.data.labelled import Frames
from mlpot.errors import InputError
from mlpot.serving.samples import LazySamples, join_samples
from mlpot.training.loss import Objective
from mlpot.training.runner import LossRunner
from tests.adapters.dgl_reference import CUTOFF, FIELDS, dgl, expected_results, on_real_dgl, shaken_molecule
from tests.helpers import ETHANOL_TEST, ROOT, assert_same, evaluate, served, silicon_carbide

pytestmark = pytest.mark.slow

models = pytest.importorskip("tests.adapters.dgl_models")


def schnet():
    params = {"cutoff": CUTOFF, "width": 8, "gaussians": 6, "interactions": 1}
    return DGLPotential(f"{ROOT}/examples/dgl_schnet.py:SchNet", CUTOFF, params=params, **FIELDS).double()


def structures():
    outside, slab = silicon_carbide(), fcc111("Al", (1, 1, 2), vacuum=4)
    outside.positions[0] += 3 * outside.cell[1]
    outside.set_initial_charges(np.linspace(-1, 1, 8))
    return [outside, Atoms("O"), bulk("Cu"), shaken_molecule(), slab]


def test_graph_has_the_edges_that_ase_finds():
    graphs = dgl.unbatch(to_dgl(Batch.from_atoms(structures(), CUTOFF + 1), CUTOFF))
    for graph, atoms in zip(graphs, structures(), strict=True):
        (sources, destinations), positions, data = graph.edges(), graph.ndata["positions"], graph.edata
        found = np.column_stack([sources, destinations, data["shifts"], data["vectors"], data["distances"]])
        expected = np.column_stack(neighbor_list("ijSDd", atoms, CUTOFF))
        np.testing.assert_allclose(sorted(found.tolist()), sorted(expected.tolist()), atol=1e-12)
        vectors = positions[destinations] + data["offsets"] - positions[sources]
        torch.testing.assert_close(vectors, data["vectors"])


def test_structures_come_back_from_a_rebatched_graph():
    graph = dgl.batch(dgl.unbatch(to_dgl(Batch.from_atoms(structures(), CUTOFF), CUTOFF))[::-1])
    found, expected = from_dgl(graph, CUTOFF), Batch.from_atoms(structures()[::-1], CUTOFF)
    torch.testing.assert_close(found.tensors(), expected.tensors(), rtol=0, atol=0)
    assert [s.pbc.tolist() for s in found.structures] == [a.pbc.tolist() for a in structures()[::-1]]


def test_graph_under_the_users_names():
    atoms, graph = silicon_carbide(), dgl.graph(([], []), num_nodes=8)
    graph.ndata.update(kind=torch.tensor(atoms.numbers == 6).int()[:, None], x=torch.tensor(atoms.positions))
    options = {"ndata": {"kind": "types", "x": "positions"}, "elements": ["Si", "C"]}
    (structure,) = from_dgl(graph, cells=atoms.cell.array, **options).structures
    assert structure.to_atoms(structure.positions, structure.cell) == atoms
    assert not from_dgl(graph, **options).structures[0].pbc.any()
    with pytest.raises(InputError, match="no ndata.'numbers'., only 'kind', 'x'"):
        from_dgl(graph)
    with pytest.raises(InputError, match="no known element"):
        from_dgl(graph, **options | {"elements": ["Si"]})
    with pytest.raises(InputError, match="periodic but has no cells"):
        from_dgl(
            to_dgl(Batch.from_atoms(atoms, 3), 3, ndata={"numbers": "numbers", "positions": "positions"})
        )


def test_compiled_schnet_gives_the_energies_forces_and_stress_of_real_dgl():
    potential = schnet()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    # All under 29 atoms, where Inductor changes how it multiplies such small matrices.
    for atoms in (silicon_carbide((2, 1, 1)), *structures()):
        assert_same(served(calculator, atoms), expected_results(potential.module, atoms))
    assert (
        calculator.evaluator.runners[0].compilations == 1
        and calculator.evaluator.runners[0].policy.obstacle is None
    )


def test_compiled_schnet_gives_the_parameter_gradients_of_real_dgl():
    potential, random = schnet(), np.random.default_rng(0)
    runner, weights = LossRunner(potential, True, 0, None), list(potential.parameters())
    for frames in (
        structures(),
        [silicon_carbide((2, 1, 1))],
        [shaken_molecule("C6H6"), shaken_molecule("H2O")],
    ):
        expected = 0
        for atoms in frames:
            labels = {"energy": random.normal(), "forces": random.normal(size=(len(atoms), 3))}
            atoms.calc = SinglePointCalculator(atoms, **labels)
            energy, forces, _ = on_real_dgl(potential.module, atoms)
            expected += 3 * (energy - labels["energy"]).abs() / len(atoms)
            expected += (forces - torch.tensor(labels["forces"])).norm(dim=1).sum()
        sample = join_samples(list(LazySamples(Frames.numbered(frames, "frames"), potential)))
        found = runner(sample, Objective((3.0, 1.0, 0.0), (1e-12,) * 3))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (found, expected)))
    assert len(runner.compiled.kernels) == 1 and not runner._times


def test_check_names_the_stand_in(without_inductor):
    report = mlpot.check(schnet(), bulk("SiC", "zincblende", a=4.4))
    assert report.ok and report.route == "compiled" and "stand-in" in report.reason and not report.notes


def test_example_trains_and_its_file_needs_trust(tmp_path, monkeypatch):
    for folder in ("data", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    options = [
        "--data.train",
        "data/ethanol_test.xyz",
        "--data.batch_size",
        "4",
        "--trainer.max_steps",
        "150",
    ]
    assert not main(["fit", "--config", "examples/fit_dgl.yaml", "--model.compile", "false", *options])
    with pytest.raises(InputError, match="dgl_schnet.py:SchNet.*trust_code"):
        mlpot.load("output/schnet.mlpot")
    calculator = mlpot.MLPotCalculator("output/schnet.mlpot", trust_code=True, compile=False)
    frames = mlpot.read(ETHANOL_TEST)[::9]
    errors = [calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames]
    assert np.std(errors) < 0.8 * np.std([atoms.get_forces() for atoms in frames])
    assert abs(calculator.get_potential_energy(frames[0]) - frames[0].get_potential_energy()) < 1


@pytest.mark.parametrize(
    "arguments",
    [["types", "distances[:, None]"], {"distances": "distances[:, None]", "node_types": "types"}],
    ids=["by_place", "by_keyword"],
)
def test_arguments_types_and_units_survive_saving(arguments, tmp_path):
    module, atoms = models.Arguments().double(), silicon_carbide()
    potential = DGLPotential(
        module, CUTOFF, arguments=arguments, elements=["Si", 6], units=("kcal/mol", "Bohr")
    )

    def call(module, graph):
        types, distances = (graph.ndata["Z"] == 6).long(), graph.edata["d"][:, None] / units.Bohr
        return module(graph, types, distances) * units.kcal / units.mol

    mlpot.save(potential, tmp_path / "model.mlpot")
    loaded = mlpot.load(tmp_path / "model.mlpot", trust_code=True)
    for each in (potential, loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same(evaluate(each, atoms), expected_results(module, atoms, call=call))
    assert "energies" not in evaluate(potential, atoms) and potential.module is module
    with pytest.raises(InputError, match="is O, an element"):
        evaluate(potential, Atoms("O"))


def test_saving_is_refused_unless_loading_builds_the_same_module(tmp_path):
    module, atoms, file = models.Base(sharpness=2.0), shaken_molecule(), tmp_path / "model.mlpot"
    with pytest.raises(InputError, match="other energies.*`params`"):
        mlpot.save(DGLPotential(module, CUTOFF, **FIELDS), file)
    with pytest.raises(InputError, match="no other process could import"):
        mlpot.save(DGLPotential(lambda: copy.deepcopy(module), CUTOFF, **FIELDS), file)
    mlpot.save(DGLPotential(module, CUTOFF, params={"sharpness": 2.0}, **FIELDS), file)
    found = evaluate(mlpot.load(file, trust_code=True), atoms)
    assert_same(found, expected_results(module, atoms), 1e-4)
    assert found["energies"].std() > 0


def test_energies_left_on_the_graph():
    class Silent(models.Base):
        def forward(self, g):
            g.ndata["site"] = super().forward(g)

    with pytest.raises(InputError, match="'site'.*`output`"):
        DGLPotential(Silent, CUTOFF, **FIELDS)
    potential, plain, atoms = DGLPotential(Silent, CUTOFF, output="site", **FIELDS), models.Base(), bulk("Si")
    plain.load_state_dict(potential.module.state_dict())
    assert_same(evaluate(potential, atoms, dtype="float64"), expected_results(plain, atoms))
    assert potential._findings.why_real_graph is None
    with pytest.raises(InputError, match="for the element Au, Silent failed with IndexError.*dgl_models.py"):
        evaluate(potential, bulk("Au"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Base", {}, "KeyError: 'Z'.*name the fields"),
        ("Base", {"ndata": {"Z": "distances"}}, "choose from numbers"),
        ("Base", {"ndata": {"Z": "types"}}, "needs `elements`"),
        ("Base", {"elements": ["Xx"]}, "neither the symbol of an element nor an atomic number"),
        ("Base", {"params": {"depth": 3}}, "calling Base failed.*depth"),
        ("Base", FIELDS | {"output": "e"}, "no output 'e'"),
        ("OwnForces", FIELDS | {"output": "forces"}, r"shape \(11, 3\)"),
        ("Arguments", {}, "arguments="),
        ("Arguments", {"arguments": ["numbers", "distances"]}, "as a column"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        DGLPotential(getattr(models, name), CUTOFF, **options)
