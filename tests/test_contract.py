"""Every kind of term, alone and nested, through all that takes a potential.

Derivatives are held to finite differences, and a nested term to the same term alone.
"""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
from ase.calculators.lj import LennardJones
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.core.potential import differentiate
from mlpot.serving.batching import BatchPredictor, labelled
from mlpot.terms import Coulomb, Dispersion
from mlpot.terms.dispersion import _LibraryEnergy
from mlpot.terms.offsets import Offsets
from mlpot.training import PotentialModule, StructureDataModule
from tests import user_terms
from tests.helpers import (
    Gaussians,
    assert_same,
    evaluate,
    message_passing,
    network,
    quiet_trainer,
    silicon_carbide,
)
from tests.user_terms import Halved


def offsets():
    term = Offsets([6, 14])
    term.offsets.data += torch.tensor([-1030.125, -7870.5])
    return term


def with_extra(module, build):
    pytest.importorskip(module)
    return build()


def graph_model():
    from mlpot.adapters.dgl import DGLPotential

    fields = {"ndata": {"kind": "types"}, "edata": {"d": "distances[:, None]"}, "elements": ["C", "Si"]}
    return DGLPotential("tests.release.inputs.graph_model:Messages", 3.6, params={"width": 2}, **fields)


KINDS = {
    "wrap_pair": lambda: mlpot.wrap_pair(user_terms.yukawa, 4.5, trainable=["strength"]),
    "wrap_site": lambda: mlpot.wrap_site(user_terms.embedded, 4.0, trainable=["depth"]),
    "wrap": lambda: mlpot.wrap(user_terms.springs, trainable=["stiffness"]),
    "lifted": lambda: mlpot.wrap(user_terms.pair_loop, cutoff=4.0, trainable=["height"]),
    "ase": lambda: mlpot.wrap(LennardJones, params={"sigma": 1.7, "rc": 3.6, "smooth": True}),
    "PairPotential": user_terms.Yukawa,
    "SitePotential": user_terms.Embedded,
    "Potential": lambda: Gaussians(4.0),
    "fast": network,
    "accurate": message_passing,
    "offsets": offsets,
    "coulomb": lambda: with_extra("torchpme", lambda: Coulomb({"Si": 0.5, "C": -0.5}, accuracy=1e-8)),
    "dispersion": lambda: with_extra("dftd3", lambda: Dispersion("PBE")),
    "dgl": lambda: with_extra("dgl", graph_model),
}
MEMBERS = [0, 1, 2, 3, 4, 7]
PLACES = {
    "alone": lambda term: term,
    "in_a_model": Halved,
    "in_a_subset": lambda term: mlpot.Subset(term, MEMBERS),
    "deep": lambda term: Halved(mlpot.Subset(Halved(term + user_terms.Yukawa(3.0).double()), MEMBERS)),
}


@functools.cache
def built(kind):
    torch.manual_seed(0)
    return KINDS[kind]().double()


def cases(names, slow):
    return [pytest.param(name, marks=[pytest.mark.slow] if name in slow else []) for name in names]


# The quick run keeps the deepest place, since that contains the others.
NOT_DEEP = set(PLACES) - {"deep"}


@pytest.fixture(params=cases(KINDS, slow={"lifted", "accurate", "coulomb", "dispersion", "dgl"}))
def kind(request):
    return request.param


@pytest.fixture(params=cases(PLACES, slow=NOT_DEEP))
def place(request):
    return request.param


@pytest.fixture
def potential(kind, place):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(stopped agreeing|finite differences)")
        yield PLACES[place](built(kind)).double()


def moved(atoms, direction, strain, step):
    result = atoms.copy()
    result.positions += step * direction
    result.set_cell(atoms.cell.array @ (np.eye(3) + step * strain), scale_atoms=True)
    return result


def test_calculator(potential, kind, place):
    atoms, random = silicon_carbide(), np.random.default_rng(0)
    atoms.calc = calculator = mlpot.MLPotCalculator(potential, compile=False)
    # Forces first, since a term may leave out the stress until it is asked for.
    energy, forces, stress = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress(voigt=False)
    direction, strain = random.normal(size=forces.shape), 0.2 * random.normal(size=(3, 3))
    after, before = (
        calculator.get_potential_energy(moved(atoms, direction, strain, step)) for step in (1e-5, -1e-5)
    )
    derivative = atoms.get_volume() * np.sum(stress * strain) - np.sum(forces * direction)
    # D3 has hard cutoffs of its own.
    assert derivative == pytest.approx((after - before) / 2e-5, abs=1e-3 if kind == "dispersion" else 1e-5)
    alone = evaluate(built(kind), atoms if place in ("alone", "in_a_model") else atoms[MEMBERS])["energy"]
    if place == "deep":
        alone += evaluate(user_terms.Yukawa(3.0).double(), atoms[MEMBERS])["energy"]
    assert energy == pytest.approx(alone * {"in_a_model": 0.5, "deep": 0.25}.get(place, 1), rel=1e-12)


_D3_RESULTS = {}


@pytest.fixture
def d3_once(monkeypatch):
    """The cases ask the library again and again for the same few hundred geometries."""
    calculate = _LibraryEnergy._calculate

    def remembered(self, *geometry):
        key = id(self._parameters), *(array.tobytes() for array in (self._numbers, *geometry))
        if key not in _D3_RESULTS:
            _D3_RESULTS[key] = calculate(self, *geometry)
        return copy.deepcopy(_D3_RESULTS[key])

    monkeypatch.setattr(_LibraryEnergy, "_calculate", remembered)


def test_hessian(potential, kind, d3_once):
    atoms = silicon_carbide()
    direction = np.random.default_rng(0).normal(size=(len(atoms), 3))
    calculator = mlpot.MLPotCalculator(potential, compile=False)
    after, before = (calculator.get_forces(moved(atoms, direction, 0, step)) for step in (1e-5, -1e-5))
    expected = (before - after) / 2e-5
    found = mlpot.hessian_vector_product(potential, atoms, direction, compile=False)
    tolerance = 1e-3 if kind in ("ase", "dispersion") else 1e-6
    assert found == pytest.approx(expected, abs=tolerance * max(1, np.abs(expected).max()))


def test_batching(potential):
    frames = [silicon_carbide(), silicon_carbide(seed=1)[::-1]]
    together = BatchPredictor(potential, False, wants_stress=True)(frames)
    calculator = mlpot.MLPotCalculator(potential, compile=False)
    for atoms, found in zip(frames, together, strict=True):
        calculator.get_stress(atoms)
        assert_same(labelled(atoms.copy(), found).calc.results, calculator.results)


def test_saving(potential, tmp_path):
    mlpot.save(potential, tmp_path / "model.mlpot")
    loaded = mlpot.load(tmp_path / "model.mlpot", trust_code=True)
    calculators = [mlpot.MLPotCalculator(each, compile=False) for each in (loaded, potential)]
    for calculator in calculators:
        calculator.get_stress(silicon_carbide())
    assert_same(*(calculator.results for calculator in calculators), 1e-12)


def test_gradient_of_a_force_loss(potential):
    """A term with no weights is trained as a baseline, beside one that has some."""
    model = potential + user_terms.Yukawa(3.0).double()
    batch = mlpot.Batch.from_atoms([silicon_carbide(), silicon_carbide(seed=1)], model.cutoff)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    directions = [torch.randn_like(weight) * 0.1 for weight in weights]

    def loss():
        return sum(part.square().mean() for part in differentiate(model.terms, batch)) ** 0.5

    def loss_after(step):
        with torch.no_grad():
            before = [weight.clone() for weight in weights]
            torch._foreach_add_(weights, directions, alpha=step)
            value = loss().item()
            torch._foreach_copy_(weights, before)
        return value

    gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
    found = sum((gradient * each).sum().item() for gradient, each in zip(gradients, directions, strict=True))
    assert found == pytest.approx((loss_after(1e-5) - loss_after(-1e-5)) / 2e-5, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("place", cases(["alone", "deep"], slow=NOT_DEEP))
def test_training(potential):
    """The labels are the model's own, plus a pair term that it has at twice the strength."""
    frames, teacher = [], mlpot.MLPotCalculator(potential + user_terms.Yukawa(3.2).double(), compile=False)
    for seed in range(4):
        atoms = silicon_carbide(seed=seed)
        energy, forces = teacher.get_potential_energy(atoms), teacher.get_forces(atoms)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
        frames.append(atoms)
    student = user_terms.Yukawa(3.2).double()
    student.strength.data *= 2
    module = PotentialModule(copy.deepcopy(potential) + student, compile=False)
    quiet_trainer(max_steps=3).fit(module, datamodule=StructureDataModule(frames, batch_size=4))
    (trained,) = (term for term in module.potential.terms if term.cutoff == 3.2)
    assert 0.125 < trained.strength.item() < 0.25
