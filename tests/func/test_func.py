"""`mlpot.func`, against the same functions written in torch."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from torch.func import grad, hessian, jacfwd, jvp, vmap

import mlpot
from mlpot.func import from_numpy, numerical, per_sample_gradients

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("convert", [from_numpy, numerical])


def in_numpy(x, scale, power=2, *, shift):
    x *= 1.0
    return np.sum(np.sin(x) ** power) * scale, np.outer(x, np.exp(x) + shift)


def in_torch(x, scale, power=2, *, shift):
    return (x.sin() ** power).sum() * scale, torch.outer(x, x.exp() + shift)


def scalar(function):
    def total(x, scale=None):
        number, matrix = function(x, x[0] if scale is None else scale, 3, shift=0.5)
        return number + (matrix**2).sum()

    return total


def point(*shape):
    return torch.rand(*shape, dtype=torch.float64)


TRANSFORMS = {
    "value": lambda f: f(point(3)),
    "backward": lambda f: (f(x := point(3).requires_grad_()).backward(), x.grad)[1],
    "grad": lambda f: grad(f, (0, 1))(point(3), point(())),
    "jvp": lambda f: jvp(f, (point(3),), (point(3),)),
    "vmap": lambda f: vmap(f, (1, None))(point(3, 4), point(())),
    "vmap of grad": lambda f: vmap(grad(f))(point(2, 3)),
    "hessian": lambda f: hessian(f)(point(3)),
    "third": lambda f: jacfwd(hessian(f))(point(2)),
    "inference": lambda f: torch.inference_mode()(f)(point(3)),
}


def assert_transform_agrees(transform, found, expected, tolerance):
    results = []
    for function in (found, expected):
        torch.manual_seed(1)
        results.append(transform(function))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@both
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(convert, name):
    tolerance = 1e-12 if convert is from_numpy else 1e-4 if name == "third" else 1e-7
    assert_transform_agrees(TRANSFORMS[name], scalar(convert(in_numpy)), scalar(in_torch), tolerance)


def branching(x):
    return np.sum(x**3) if x[0] > 0.5 else math.exp(x[1]) * x[x > 0.1].sum()


def branching_in_torch(x):
    return torch.where(x[0] > 0.5, (x**3).sum(), x[1].exp() * (x * (x > 0.1)).sum())


@both
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(f))(point(8, 3)),
        lambda f: vmap(hessian(f))(point(4, 3)),
        lambda f: torch.stack(
            [*map(torch.compile(grad(f), backend="aot_eager", fullgraph=True), point(6, 3))]
        ),
    ],
)
def test_each_sample_takes_its_own_path(convert, transform):
    torch.compiler.reset()
    assert_transform_agrees(transform, convert(branching), branching_in_torch, 1e-7)


@both
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_inside_torch_compile(convert, backend):
    def run(function):
        torch.compiler.reset()
        compiled, results = torch.compile(function, backend=backend, fullgraph=True), []
        for size in (3, 3, 5) if backend == "aot_eager" else (3, 3):
            x = point(size).requires_grad_()
            results += [value := compiled(x), *torch.autograd.grad(value, x)]
        return results

    assert_transform_agrees(run, scalar(convert(in_numpy)), scalar(in_torch), 1e-8)


@both
def test_any_other_argument_is_passed_on_also_inside_torch_compile(convert):
    function = convert(lambda x, table, options: {"picked": x[options["rows"]] * table, "best": np.argmax(x)})
    x, rows = point(3).requires_grad_(), torch.tensor([2, 0])
    for run in (function, torch.compile(function, backend="aot_eager")):
        result = run(x, np.array([2.0, 3.0]), {"rows": rows})
        assert result["best"].dtype == torch.int64 and result["best"] == x.argmax()
        assert torch.autograd.grad(result["picked"].sum(), x)[0].tolist() == pytest.approx([3, 0, 2])


@both
def test_a_number_that_varies_inside_torch_compile(convert):
    torch.compiler.reset()
    function, x = convert(lambda x, power, factor: factor * np.sum(x**power)), point(3)
    compiled = torch.compile(lambda *args: function(*args) + 1, backend="aot_eager")
    for power, factor in [(2, 0.5), (3, 1.5), (4, 2.5)]:
        torch.testing.assert_close(compiled(x, power, factor), factor * (x**power).sum() + 1)


@both
def test_a_list_of_numbers_is_one_result_and_a_list_of_arrays_is_several(convert):
    x = point(3)
    found = convert(lambda x: ([x[0], 2 * x[1]], [x, x[:2]]))(x)
    torch.testing.assert_close(found, (torch.stack([x[0], 2 * x[1]]), [x, x[:2]]))


@both
def test_gradcheck_and_gradgradcheck(convert):
    function = convert(lambda x, y: (np.sin(x @ y) + 5, scipy.special.j0(x) * y.sum(), 2 * y))
    inputs = point(2, 3).requires_grad_(), point(3).requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_forward_over_forward_through_scipy_and_linear_algebra():
    def function(x):
        matrix = np.outer(x, x) + np.diag([1.0, 2, 4])
        values, vectors = np.linalg.eigh(matrix)
        solved = np.linalg.solve(matrix, x).sum() + np.linalg.inv(matrix).sum() + vectors[0] ** 2 @ values**3
        return (
            scipy.special.j0(x).prod() + solved + np.linalg.det(matrix[:2, :2]) + np.linalg.slogdet(matrix)[1]
        )

    x = point(3)
    for second in (hessian, lambda f: jacfwd(jacfwd(f))):
        torch.testing.assert_close(
            second(from_numpy(function))(x), hessian(numerical(function))(x), rtol=1e-6, atol=1e-6
        )


@both
def test_float32_input(convert):
    x = torch.rand(3, requires_grad=True)
    value = convert(lambda x: np.sum(np.exp(x)) + 100)(x)
    value.backward()
    assert value.dtype == torch.float32
    torch.testing.assert_close(x.grad, x.detach().exp())


def test_numerical_of_code_that_works_in_float32():
    layer, x = torch.nn.Linear(3, 2), torch.rand(3)
    expected = grad(lambda x: layer(x).tanh().sum())(x)
    found = grad(numerical(lambda x: layer(x).tanh().sum(), tensors=True))(x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found = grad(numerical(lambda x: float(np.exp(x.astype(np.float32)).sum())))(x)
    torch.testing.assert_close(found, x.exp(), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (np.log, 1e-6, 1e6),
        (math.log, 1e-9, 1e9),
        (lambda x: np.exp(-((x / 1e-6) ** 2)), 1e-6, -2e6 / math.e),
        (math.sqrt, 1e-4, 50),
        (np.sin, 1e4, math.cos(1e4)),
        (lambda x: np.sin(x + 1) - np.sin(1), 1e-12, math.cos(1)),
        (lambda x: x**3, 0.0, 0.0),
        (lambda x: x + (x > 1), 1 - 1e-5, 1.0),
        (lambda x: x + (x > 1), 1.0, 1.0),
        (lambda x: np.round(np.exp(x), 9), 0.3, math.exp(0.3)),
    ],
)
def test_numerical_chooses_a_sound_step(function, x, gradient):
    assert grad(numerical(function))(torch.tensor(x, dtype=torch.float64)) == pytest.approx(
        gradient, rel=2e-6, abs=1e-9
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: scipy.special.zeta(x + 2), "zeta has no known derivative at .*test_func.py.*numerical"),
        (lambda x: x * np.random.default_rng().random(), "random"),
        (lambda x: x * hasattr(x, "tensor"), "another result"),
        (lambda x: "text", "must return numbers or arrays"),
    ],
)
def test_from_numpy_refuses(function, message):
    with pytest.raises(mlpot.MLPotError, match=message):
        from_numpy(function)(point(3))


def test_from_numpy_takes_inputs_on_a_kink_and_leaves_them_unchanged():
    def function(x):
        x -= 1
        return np.abs(x).sum() + np.maximum(x, 0).sum()

    x = torch.ones(3, dtype=torch.float64)
    assert from_numpy(function)(x) == 0 and x.tolist() == [1, 1, 1]


@both
def test_a_branch_that_returns_the_integer_zero(convert):
    function, x = convert(lambda x: 0 if x < 0 else x**2), torch.tensor([-1.0, 1.5], dtype=torch.float64)
    assert vmap(grad(function))(x).tolist() == pytest.approx([0, 3])
    assert torch.autograd.grad(function(x.requires_grad_()[0]), x)[0].tolist() == [0, 0]


def test_no_sample_fills_an_empty_buffer_for_the_next():
    def loss(layer, x):
        layer.first = x if layer.first is None else layer.first
        return layer(layer.first).sum()

    layer, samples = torch.nn.Linear(3, 1, bias=False).double(), point(4, 3)
    layer.register_buffer("first", None)
    torch.testing.assert_close(per_sample_gradients(loss, layer, samples), samples)
    assert layer.first is None


def test_numerical_never_differentiates_another_function_than_it_ran():
    x, factor, state = point(1).requires_grad_(), np.array([2.0]), [2.0]
    by_argument, by_closure = numerical(np.multiply)(x, factor), numerical(lambda a: a * state[0])(x)
    factor[0] = state[0] = 5
    assert torch.autograd.grad(by_argument, x)[0].item() == pytest.approx(2)
    with pytest.raises(mlpot.MLPotError, match="has changed"):
        by_closure.backward()
