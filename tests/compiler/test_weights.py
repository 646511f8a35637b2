"""Kernels with other weights than the recorded ones, against torch."""

import copy

import numpy as np
import pytest
import torch

from mlpot.compiler.lanes.kernel import REFERENCE_COUNTS, Kernel, record
from mlpot.compiler.lanes.preparation import BakedWeightError
from mlpot.compiler.weights import weights_of
from mlpot.errors import InputError, NotOneGraphError
from tests.helpers import network

ROWS = torch.linspace(0.1, 0.9, 15, dtype=torch.float64).reshape(5, 3)


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def built(function, weights, dtype=torch.float64):
    recording = record(lambda x: function(x, **weights), [ROWS[0].to(dtype)], True, weights)
    return Kernel(recording, [], may_build=True)


def assert_right(kernel, function, weights):
    rows = ROWS.clone().requires_grad_()
    values = torch.stack([function(row, **weights).sum() for row in rows])
    expected = values.detach(), *torch.autograd.grad(values.sum(), rows)
    for found, wanted in zip(kernel([ROWS.numpy()]), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-13)


def in_place(x, w, matrix):
    total = torch.ones(2, 3, dtype=x.dtype)
    total[1] += w
    early = x + total[1]
    total.mul_(matrix[:2])
    total[0] = x * total[0].clone()
    return early * total


def products(x, w, matrix):
    whitened = torch.linalg.inv(matrix + 4 * torch.eye(3)).T.float().double() @ matrix
    return (x[None] @ whitened).sin() / w.sum().exp() + x ** w[1] + (matrix @ x[:, None]).T ** 2


def choices(x, w, matrix):
    picked = matrix[w.argmax()[None]] * matrix.T[(3 * x).long(), (w > 0).long()]
    knots = torch.searchsorted(w.sort().values.float(), x.detach())
    return torch.where(w > 0, x, x**2) * picked * (1 + knots)


def moves(x, w, matrix):
    turned = torch.complex(matrix, matrix.T).conj()
    moved = torch.cat([x, w, turned.imag[0]]) * torch.cat([(turned @ turned).imag[0], x, x])
    return moved.sin().sum() * x.index_add(0, torch.tensor([2, 0, 2]), w) ** 2


@pytest.mark.parametrize("function", [in_place, products, choices, moves])
def test_other_weights_need_no_new_recording(function):
    # Zeros and ones, which would be literals if they were constants.
    first = {"w": vector(0, 0, 0).requires_grad_(), "matrix": torch.ones(3, 3, dtype=torch.float64)}
    second = {"w": vector(0.4, 1.7, -0.3), "matrix": torch.arange(9.0).double().cos().reshape(3, 3).T}
    before, kernel = copy.deepcopy([first, second]), built(function, first)
    addresses = [table.ctypes.data for table in kernel.tables]
    for weights in (second, first, second):
        kernel.bind(weights)
        assert_right(kernel, function, weights)
    assert [table.ctypes.data for table in kernel.tables] == addresses
    assert built(function, second).code == kernel.code
    torch.testing.assert_close([first, second], before, rtol=0, atol=0)


class Scaled(torch.autograd.Function):
    """Reads the weight only for its gradient."""

    @staticmethod
    def forward(context, x, w):
        context.w = w
        return x * w[0]

    @staticmethod
    def backward(context, gradient):
        return gradient * context.w.tolist()[0], None


class First(torch.autograd.Function):
    forward = setup_context = staticmethod(lambda *_: None)

    @staticmethod
    def vmap(info, axes, w):
        return torch.tensor([w.tolist()[0][0]]), 0


READS = {
    "item": lambda x, w: x * (2 * w)[0].item(),
    "float": lambda x, w: x * float(w[0]),
    "if": lambda x, w: x * 2 if w[0] > 0 else x * 3,
    "numpy": lambda x, w: x * float(w.detach().numpy()[0]),
    "asarray": lambda x, w: x * float(np.asarray(w + 0)[0]),
    "tolist": lambda x, w: x * w.tolist()[0],
    "text": lambda x, w: x * float(f"{w[0]:.1f}"),
    "equal": lambda x, w: x * (3 - torch.equal(w, vector(2, 1, -1))),
    "as a number": lambda x, w: x * torch.full((), w[0], dtype=x.dtype),
    "list": lambda x, w: x * torch.tensor([w[0]]),
    "legacy list": lambda x, w: x * torch.DoubleTensor([w[0]]),
    "under grad": lambda x, w: x * torch.func.grad(lambda y: y * (y * w).tolist()[0])(w.new_ones(())),
    "mask": lambda x, w: x[w > 0],
    "mask of weights": lambda x, w: x * w[w > 0].sum(),
    "indices": lambda x, w: x[w.argsort()[:2]],
    "list of indices": lambda x, w: x[..., [w.argmin(), w.argmax()]] * vector(1, 2),
    "deep copy": lambda x, w: x * copy.deepcopy(w).tolist()[0],
    "custom gradient": Scaled.apply,
    "custom function under vmap": lambda x, w: x * torch.vmap(First.apply)(w[None]),
}


@pytest.mark.parametrize("name", READS)
def test_a_weight_whose_value_was_read_is_never_stale(name):
    def function(x, w, scale):
        return READS[name](x, w) * scale

    weights = {"w": vector(2, 1, -1), "scale": vector(1.5)}
    kernel = built(function, weights)
    if not name.startswith("custom"):
        weights["scale"] *= 2
    kernel.bind(weights)
    recorded = copy.deepcopy(weights)
    weights["w"][0] = -3
    weights["scale"] *= 2
    with pytest.raises(BakedWeightError):
        kernel.bind(weights)
    assert_right(kernel, function, recorded)


@pytest.mark.slow
@pytest.mark.parametrize("elements", [[14], [6, 14]])
def test_a_network_takes_the_weights_of_another(elements):
    def recording(model, count):
        def energy(vectors, *numbers):
            whole = (x.long() if len(elements) > 1 else torch.full(x.shape, 14) for x in numbers)
            return model.site_energy(vectors, *whole)

        vectors = 1.2 * torch.randn(count, 3, generator=torch.Generator().manual_seed(0)).double()
        inputs = vectors, vector(14)[0], vector(*np.resize(elements, count))
        return record(energy, inputs, False, weights_of(model)), energy, inputs

    first, second, random = network(elements).double(), network(elements).double(), torch.Generator()
    for weight in second.state_dict().values():
        weight += 0.05 * torch.randn(weight.shape, generator=random)
    like = [recording(first, count)[0].source for count in REFERENCE_COUNTS]
    kernel, (other, energy, inputs) = Kernel(recording(first, 9)[0], like, True), recording(second, 9)
    kernel.bind(weights_of(second))
    assert other.source.text(like) == kernel.code
    found = kernel([x[None].numpy() for x in inputs])
    value = energy(inputs[0].requires_grad_(), *inputs[1:])
    np.testing.assert_allclose(found[0], value.detach(), rtol=1e-10)
    np.testing.assert_allclose(found[1][0], torch.autograd.grad(value, inputs[0])[0], rtol=1e-9)


def test_weights_that_do_not_fit():
    weights = {"w": torch.tensor([1, 2, 3])}
    kernel = built(lambda x, w: x * w, weights, torch.float32)
    for wrong in ({}, weights | {"v": ROWS}, {"w": torch.tensor([1])}, {"w": torch.ones(3)}):
        with pytest.raises(InputError, match="weight"):
            kernel.bind(wrong)
    with pytest.raises(NotOneGraphError, match="too large"):
        kernel.bind({"w": torch.tensor([1, 2, 2**40])})
