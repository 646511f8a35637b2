"""Which route each kind of DGL model takes, and that it is right on either."""

import copy
import threading

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

import mlpot
from mlpot.adapters.dgl import DGLPotential
from mlpot.adapters.dgl.stand_in import Rows
from mlpot.core.batch import Batch
from mlpot.core.derivatives import differentiate_term
from mlpot.core.potential import differentiate
from mlpot.errors import WrapError
from tests.adapters.dgl_reference import CUTOFF, FIELDS, dgl, expected_results, on_real_dgl, shaken_molecule
from tests.helpers import assert_same, evaluate, numerical_gradient, served, silicon_carbide

pytestmark = pytest.mark.slow

models = pytest.importorskip("tests.adapters.dgl_models")

COMPILING = [
    "Base",
    "Reductions",
    "EdgeFunctions",
    "Attention",
    "Layers",
    "Readouts",
    "Normalized",
    "Offsets",
]
EAGER = {
    "Mailbox": "reduce function `spread`.*dgl_models.py",
    "MailboxAttention": "reduce function",
    "Angles": "DGLGraph.line_graph",
    "OwnScatter": "padding",
    "EdgeCount": "other results on the stand-in",
}


def wrapped(name, *arguments):
    return DGLPotential(getattr(models, name)(*arguments).double(), CUTOFF, **FIELDS)


def with_loose_atom():
    return shaken_molecule() + Atoms("O", [[20, 0, 0]])


def on_stand_in(potential, frames):
    """Without tracing, and under a skin, so that a third of the slots are padding."""
    batch = Batch.from_atoms(frames, CUTOFF + 1).narrowed(CUTOFF)
    return differentiate_term(lambda batch: potential._call({}).on_stand_in(Rows(batch, CUTOFF)), batch)


@pytest.mark.parametrize("name", COMPILING)
def test_stand_in_and_real_graph_equal_plain_dgl(name):
    potential, frames = wrapped(name), [with_loose_atom(), silicon_carbide(), bulk("Si", "fcc", a=3.7)]
    assert potential._findings[1:] == (None, None, None)
    expected = [expected_results(potential.module, frame) for frame in frames]
    batch = Batch.from_atoms(frames, CUTOFF)
    for found in (on_stand_in(potential, frames), differentiate([potential], batch)):
        energies, forces, strain = (tensor.detach() for tensor in found)
        np.testing.assert_allclose(batch.sum_per_structure(energies), [each["energy"] for each in expected])
        np.testing.assert_allclose(forces, np.vstack([each["forces"] for each in expected]), atol=1e-10)
        np.testing.assert_allclose(strain[1] / frames[1].get_volume(), expected[1]["stress"], atol=1e-10)


@pytest.mark.parametrize("name", ["Attention", "Readouts", "Offsets"])
def test_traced_graph_serves_other_sizes(name, without_inductor):
    potential = wrapped(name)
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    for atoms in (silicon_carbide(), with_loose_atom()):
        assert_same(served(calculator, atoms), expected_results(potential.module, atoms))
    apart = Atoms("CO", [[0, 0, 0], [9, 0, 0]])
    assert_same(served(calculator, apart), evaluate(potential, apart))
    assert (
        calculator.evaluator.runners[0].compilations == 1
        and calculator.evaluator.runners[0].policy.obstacle is None
    )


@pytest.mark.parametrize("name", EAGER)
def test_what_the_stand_in_cannot_do_runs_on_real_dgl_and_says_why(name):
    potential, atoms = wrapped(name), silicon_carbide()
    torch.nn.init.normal_(potential.module.readout.weight)
    with pytest.warns(UserWarning, match=f"real DGL, because .*{EAGER[name]}"):
        found = served(mlpot.MLPotCalculator(potential, compile=True), atoms)
    assert_same(found, expected_results(potential.module, atoms))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("Mailbox", "reduce function"), ("Branching", ".min() < 0.5"), ("NeedsNeighbors", "no neighbors")],
)
def test_check_reports_real_dgl(name, reason):
    report = mlpot.check(wrapped(name), shaken_molecule("H2O"))
    assert report.ok and report.route == "eager"
    assert report.reason.startswith("it runs on real DGL, because") and reason in report.reason


@pytest.mark.parametrize("name", ["Attention", "MailboxAttention"])
def test_gradient_of_a_force_loss_through_softmax_and_maximum(name):
    """DGL's own kernels for these have no second derivative, so the reference is numerical."""
    potential, atoms = wrapped(name), shaken_molecule()
    differentiate([potential], Batch.from_atoms(atoms, CUTOFF)).forces.square().sum().backward()
    module = copy.deepcopy(potential.module)

    def loss(values):
        module.radial.bias.data = torch.tensor(values)
        return on_real_dgl(module, atoms)[1].square().sum().item()

    bias = potential.module.radial.bias
    np.testing.assert_allclose(
        bias.grad, numerical_gradient(loss, bias.detach().numpy()), rtol=1e-5, atol=1e-8
    )


def test_hessian_on_real_dgl_by_either_mode():
    potential, atoms = wrapped("Mailbox"), shaken_molecule("H2O")
    batch = Batch.from_atoms(atoms, CUTOFF)

    def energy(positions):
        return potential(batch.with_tensors([positions, *batch.tensors()[1:]])).sum()

    def force(positions):
        return expected_results(potential.module, Atoms(atoms.numbers, positions))["forces"][0, 1]

    expected = -numerical_gradient(force, atoms.positions)
    for outer in (torch.func.jacrev, torch.func.jacfwd):
        hessian = outer(torch.func.grad(energy))(batch.positions).detach()
        np.testing.assert_allclose(hessian[0, 1], expected, atol=1e-7)


@pytest.mark.parametrize("name", ["OwnForces", "OwnBackward", "SinglePrecision"])
def test_forward_that_differentiates_or_casts_compiles(name, without_inductor):
    potential, plain, atoms = wrapped(name), models.Base().double(), silicon_carbide()
    plain.load_state_dict(potential.module.state_dict())
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    expected = expected_results(plain, atoms)
    with torch.inference_mode():
        assert_same(served(calculator, atoms), expected)
        assert_same(evaluate(potential, atoms), expected)
    assert (
        calculator.evaluator.runners[0].compilations == 1
        and calculator.evaluator.runners[0].policy.obstacle is None
    )
    differentiate([potential], Batch.from_atoms(atoms, CUTOFF)).forces.square().sum().backward()
    on_real_dgl(plain, atoms)[1].square().sum().backward()
    torch.testing.assert_close(potential.module.radial.weight.grad, plain.radial.weight.grad)


@pytest.mark.parametrize(
    "arguments", [("OneGraph",), ("Normalized", False)], ids=["total", "batch_statistics"]
)
def test_structures_of_a_batch_never_affect_each_other(arguments):
    potential, frames = wrapped(*arguments), [shaken_molecule(), silicon_carbide()]
    found = differentiate([potential], Batch.from_atoms(frames, CUTOFF))
    expected = np.vstack([expected_results(potential.module, frame)["forces"] for frame in frames])
    np.testing.assert_allclose(found.forces.detach(), expected, atol=1e-10)


def test_atom_alone_with_a_reduce_function():
    potential = wrapped("Mailbox")
    found = evaluate(potential, Atoms("O"))
    assert (
        found["energy"] == pytest.approx(potential.module.readout.bias.item()) and not found["forces"].any()
    )


def test_distances_from_positions_serve_molecules_and_refuse_crystals():
    potential, atoms = wrapped("PositionsAlone"), with_loose_atom()
    expected = expected_results(potential.module, atoms)
    assert_same(evaluate(potential, atoms), expected)
    np.testing.assert_allclose(
        on_stand_in(potential, [atoms]).forces.detach(), expected["forces"], atol=1e-10
    )
    with pytest.raises(WrapError, match="misses the periodic images"):
        potential(Batch.from_atoms(silicon_carbide(), CUTOFF))
    assert mlpot.check(potential, silicon_carbide()).route == "refused"


@pytest.mark.parametrize(
    ("name", "message"), [("Detached", "forces would be wrong"), ("Random", "is random")]
)
def test_wrong_forces_are_refused(name, message):
    with pytest.raises(WrapError, match=message):
        wrapped(name)


def test_wrong_second_derivatives_serve_but_do_not_train():
    potential, atoms = wrapped("OnceDifferentiable"), shaken_molecule()
    assert_same(evaluate(potential, atoms), expected_results(potential.module, atoms))
    with pytest.raises(WrapError, match="second derivatives disagree"):
        differentiate([potential], Batch.from_atoms(atoms, CUTOFF)).forces.square().sum().backward()


def test_dgl_is_as_it_was_in_other_threads_and_afterwards():
    original, seen = dgl.ops.segment.segment_reduce, []

    def elsewhere():
        logits = torch.zeros(2, requires_grad=True)
        seen.append(type(dgl.ops.edge_softmax(dgl.graph(([0, 1], [1, 1])), logits).grad_fn).__name__)

    class Interrupted(models.Base):
        def gathered(self, g):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
            return super().gathered(g)

    potential = DGLPotential(Interrupted(), CUTOFF, **FIELDS)
    assert set(seen) == {"EdgeSoftmaxBackward"} and potential.module.training
    with pytest.raises(WrapError):
        evaluate(potential, Atoms("Au"))
    assert dgl.ops.segment.segment_reduce is original
