"""What a set of kernels records again, and what it does not, when weights or elements change."""

import copy
import pickle

import numpy as np
import pytest
import torch

import mlpot
from mlpot.core.geometry import Structure
from mlpot.kernels import kernel_set
from mlpot.kernels.samples import made_up_site
from tests.helpers import assert_same, evaluate, network, served, silicon_carbide, used_kernels
from tests.hessians.helpers import assert_close, small_carbide
from tests.user_terms import Embedded, Yukawa

pytestmark = pytest.mark.slow


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], kernel_set.record
    monkeypatch.setattr(kernel_set, "record", lambda *args: made.append(record(*args)) or made[-1])
    return made


def train(potential):
    potential.train()
    mlpot.MLPotCalculator(potential, compile=False).get_forces(small_carbide())
    for parameter in potential.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)


def assert_right_hessian(potential, monkeypatch, tolerance=1e-9):
    expected = mlpot.hessian(copy.deepcopy(potential), small_carbide(), compile=False)
    with monkeypatch.context() as patch:
        patch.setattr("mlpot.hessians.routes.GeneralCurvature", None)
        assert_close(mlpot.hessian(potential, small_carbide(), compile=True), expected, tolerance)


@pytest.mark.parametrize(("make", "tolerance"), [(lambda: Embedded().double(), 1e-9), (network, 2e-4)])
def test_hessians_of_a_model_in_training_record_once(make, tolerance, recordings, monkeypatch):
    potential = make()
    assert_right_hessian(potential, monkeypatch, tolerance)
    assert recordings
    recordings.clear()
    for _ in range(2):
        train(potential)
        assert_right_hessian(potential, monkeypatch, tolerance)
    assert not recordings
    assert pickle.loads(pickle.dumps(potential)).verifier.built is None


class ReadsItsWeight(Embedded):
    def site_energy(self, vectors, number, neighbor_numbers):
        return self.depth.item() * super().site_energy(vectors, number, neighbor_numbers)


class KeepsAView(Embedded):
    """Its second factor changes with the weight, unseen by any recording or watch."""

    def site_energy(self, vectors, number, neighbor_numbers):
        return float(self.depth_now()) * super().site_energy(vectors, number, neighbor_numbers)


@pytest.mark.parametrize("kind", [ReadsItsWeight, KeepsAView])
def test_a_weight_that_cannot_be_bound_is_recorded_again(kind, recordings, monkeypatch):
    potential, site = kind().double(), made_up_site(4, [6, 14], 4.0)
    potential.depth_now = potential.depth.detach().numpy().item
    kernels = kernel_set.KernelSet(potential, order=2, names_weights=True)
    kernels.bind()
    kernels.prepare(Structure.from_atoms(small_carbide()))
    kernels.kernel_for(site)
    potential.depth.data *= 2
    kernels.bind()
    assert not kernels.by_count
    inputs = site.vectors, np.array(site.number), site.numbers, site.vectors[::-1]
    product = kernels.kernel_for(site)([x[None] for x in inputs])[1][0]
    assert_close(product, kernels.eager(*inputs)[1], 1e-9)


def test_frozen_weights_are_named_only_once_they_have_changed(recordings, monkeypatch):
    potential, counts = Embedded().double().requires_grad_(False), []
    for _ in range(3):
        assert_right_hessian(potential, monkeypatch)
        counts.append(len(recordings))
        train(potential)
    assert 0 < counts[0] < counts[1] == counts[2]


@pytest.mark.parametrize("order", [1, 2])
def test_a_pair_kernel_takes_new_weights(order):
    potential, site = Yukawa().double(), made_up_site(1, [6], 4.5)
    kernels = kernel_set.KernelSet(potential, order, names_weights=True)
    kernels.prepare(Structure.from_atoms(small_carbide()))
    kernel, inputs = kernels.kernel_for(site), np.array([4.0, 6, 14, 0, 0, 1][: 4 + order])[:, None, None]
    before = kernel(inputs)
    potential.strength.data *= 3
    kernels.bind()
    assert kernels.kernel_for(site) is kernel and before[1].all()
    assert kernel(inputs)[1] == pytest.approx(3 * before[1])


class AnyPair(Yukawa):
    def pair_energy(self, r, numbers_i, numbers_j):
        return super().pair_energy(r, 2, 3)


class AnySite(Embedded):
    def site_energy(self, vectors, number, neighbor_numbers):
        return super().site_energy(vectors, 2, 3)


class ByComparison(Yukawa):
    def pair_energy(self, r, numbers_i, numbers_j):
        return super().pair_energy(r, 2, 3) * (1 + (numbers_i != numbers_j) + numbers_i + numbers_j)


class OnlyWhenCrowded(Embedded):
    def site_energy(self, vectors, number, neighbor_numbers):
        return super().site_energy(vectors, number if len(vectors) > 11 else 2, 3)


@pytest.mark.parametrize("kind", [AnyPair, AnySite, ByComparison, OnlyWhenCrowded])
def test_only_code_that_reads_the_numbers_is_given_them_or_recorded_for_each_element(kind, recordings):
    potential, reads = kind().double(), kind in (ByComparison, OnlyWhenCrowded)
    calculator, counts, atoms = mlpot.MLPotCalculator(potential, compile=True), [], silicon_carbide()
    calculator.get_forces(atoms[:2])
    for numbers in ([6], [14], [6, 14]):
        atoms.numbers = np.resize(numbers, len(atoms))
        assert_same(served(calculator, atoms), evaluate(potential, atoms))
        counts.append(len(recordings))
    assert used_kernels(calculator) and len(set(counts)) == (3 if reads else 1)
    assert calculator.evaluator.runners[0].local.kernels.needs_numbers == reads


class Screened(Yukawa):
    def pair_energy(self, r, numbers_i, numbers_j):
        return 14.4 * numbers_i * numbers_j * torch.exp(-(numbers_i**0.23 + numbers_j**0.23) * r) / r


class ScreenedSite(Embedded):
    def site_energy(self, vectors, number, neighbor_numbers):
        return Screened.pair_energy(self, vectors.norm(dim=1), number, neighbor_numbers).sum()


@pytest.mark.parametrize("kind", [Screened, ScreenedSite])
def test_float64_code_in_which_torch_turns_the_numbers_into_float32_compiles(kind):
    potential, atoms = kind().double(), silicon_carbide()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert_same(served(calculator, atoms), evaluate(potential, atoms), 1e-5)
    assert used_kernels(calculator)
