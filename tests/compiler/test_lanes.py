"""Kernels in vector lanes against torch, operation by operation, and the cache that keeps them."""

import errno
import io
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from ase.calculators.lj import LennardJones
from scipy.special import expit
from torch._inductor import config

import mlpot
from mlpot.compiler import cache
from mlpot.compiler.inductor import require_compiler
from mlpot.compiler.lanes import cpp, program
from mlpot.compiler.lanes.kernel import Kernel, record
from mlpot.errors import CompileError, NotOneGraphError
from tests.helpers import (
    ROOT,
    Gaussians,
    assert_same,
    evaluate,
    morse_pair,
    network,
    served,
    silicon_carbide,
    used_kernels,
)

pytestmark = pytest.mark.slow

TABLE = torch.linspace(0, 1, 40, dtype=torch.float64).sin().reshape(10, 4)
UNARY = [name for name in program.FLOAT_FUNCTIONS if hasattr(torch, name)]
UNARY = [name for name in UNARY if name not in ("acosh", "div", "atan2", "copysign")]
UNARY += [*program.ROUNDINGS, "abs", "sign", "neg"]


def in_place(x):
    y = torch.zeros(5, 3, dtype=x.dtype)
    y[1:] += x
    y[0, 1] = x[2, 2]
    return y.mul_(y.clone()).sum(0) * x[0]


def tiles(x):
    """Products with every remainder of rows and columns, by a table and by what varies."""
    big, table = (
        (x.repeat(3, 5) * torch.arange(180).reshape(12, 15) / 50).sin(),
        TABLE.repeat(1, 4).to(x.dtype),
    )
    sizes = (1, 13), (3, 4), (7, 15), (10, 6), (5, 1)
    return sum((big[:m, :3] @ each[:3, :n]).sin().sum() for m, n in sizes for each in (big, table))


FUNCTIONS = {
    "tiles": tiles,
    "rows that share tables": lambda x: (x[:, None] @ TABLE[:9].reshape(3, 3, 4)[[0, 1, 1, 0]]).sin(),
    "joins": lambda x: (
        torch.cat([torch.stack([x[0] * x[1], x[0] > 0.5, TABLE[0, :3]], -1), x[:0], x.exp()], -2) ** 3 * x[2]
    ),
    "unary": lambda x: (
        sum(getattr(torch, name)(x) * (k + 1) for k, name in enumerate(UNARY)) + torch.acosh(x + 1)
    ),
    "binary": lambda x: (
        torch.atan2(x, x[0] - 0.5) + x % 0.3 + torch.fmod(x, -0.3) + torch.maximum(x, x[1] + 0.01) / x[2]
    ),
    "powers": lambda x: x**-7 + x**2.5 + x**0.37 + x ** x[0] + 2**x + (-x) ** (x * 4).round().detach(),
    "choices": lambda x: (
        torch.where((x > 0.3) & ~(x >= 0.7) | (x < 0.15), x.clamp(0.4, 0.6), x**2) * (x != x[0])
    ),
    "reductions": lambda x: (
        x.amax(0) * x.amin() + x.mean(0) ** 2 + (x > 0.5).sum() * x[0] * (x > 0.2).all(1).any()
    ),
    "products": lambda x: (x @ x.T @ x @ TABLE[:3].to(x.dtype)).sum(0) @ (TABLE[:4].to(x.dtype) @ x) @ x[0],
    "batches": lambda x: torch.einsum("ia,ja,ib->jb", x, x, x).sin() + torch.linalg.cross(x, x.flip(0)) ** 2,
    "moves": lambda x: (
        torch.cat([x.T, x[[2, 0, 0], :2], x.tril().roll(1, 0).T, x[:3].diagonal()[:, None]], 1).sum(0) ** 3
    ),
    "sums at indices": lambda x: x[0].index_add(0, torch.tensor([2, 0, 2, 1]), x[:, 1]) ** 3,
    "tables": lambda x: (
        TABLE.to(x.dtype)[(x * 9).long()].sum(-1) * x + TABLE.to(x.dtype)[:, (x * 3).long() - 4].sum(0) * x
    ),
    "search": lambda x: (
        torch.searchsorted(torch.linspace(0, 1, 7, dtype=x.dtype), x.detach(), right=True) * x
    ),
    "network": lambda x: torch.nn.functional.silu(x - 0.5) * torch.cos(40 * x) * torch.exp(-30 * x),
    "layers": lambda x: (
        torch.nn.functional.linear(x, TABLE[:2, :3], TABLE[5, :2]).sub(0.1).relu().sum(1) * x.norm(dim=1)
        + torch.nn.functional.embedding((x[:, 0] * 9).long(), TABLE).sum(1) * (x - 0.5).norm(3)
        + torch.nn.functional.normalize(x)[:, 0]
    ),
    "in place": in_place,
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in FUNCTIONS]
    + [(name, torch.float32) for name in ("unary", "powers", "tables", "network")],
)
def test_operations(name, dtype):
    function, x = FUNCTIONS[name], (0.1 + 0.8 * torch.rand(21, 4, 3, dtype=dtype)).requires_grad_()
    values = torch.stack([function(row).sum() for row in x])
    (gradients,) = torch.autograd.grad(values.sum(), x)
    found = Kernel(record(function, [x[0].detach()], True), [], may_build=True)([x.detach().numpy()])
    for result, expected in zip(found, (values.detach(), gradients), strict=True):
        tolerance = 1e-12 if dtype == torch.float64 else 2e-5
        np.testing.assert_allclose(
            result, expected, rtol=tolerance, atol=tolerance * expected.abs().median().item()
        )


def test_the_float32_sigmoid_over_all_its_range():
    x = np.array([*np.linspace(-100, 100, 4001), -1e30, 1e30, -np.inf, np.inf, np.nan], np.float32)
    found = Kernel(record(torch.sigmoid, [torch.ones(1)], False), [], may_build=True)([x[:, None]])[0]
    np.testing.assert_allclose(found, expit(x.astype(float)), rtol=5e-6, atol=1e-37)
    assert np.abs(found - expit(x.astype(float)))[:-1].max() < 2e-7


@pytest.mark.parametrize(
    "function", [torch.exp, torch.log, torch.sin, torch.cos, torch.floor, lambda x: x**0.3]
)
def test_elementary_functions_over_their_whole_range(function):
    sizes = np.geomspace(1e-12, 700, 300)
    x = np.concatenate([sizes, -sizes, [0, 1, np.inf, -np.inf, np.nan]])[:, None]
    kernel = Kernel(record(function, [torch.ones(1, dtype=torch.float64)], True), [], may_build=True)
    expected = function(torch.tensor(x[:, 0])).numpy()
    np.testing.assert_allclose(
        kernel([x])[0][:-2], expected[:-2], rtol=1e-14, atol=1e-15 * (function in (torch.sin, torch.cos))
    )
    assert np.isnan(kernel([x])[0][-1])


def test_work_that_is_the_same_along_an_axis_is_done_once():
    def function(x):
        rows = torch.sin(x / torch.full((4, 3), 2.0, dtype=x.dtype))
        written = rows * 3
        written[1] += x
        return (rows * TABLE[:4, :3]).sum() + (rows.T @ TABLE[:4]).square().sum() + written.square().sum()

    x = torch.tensor([[0.3, -1.1, 2.0], [1.7, 0.2, -0.6]], dtype=torch.float64, requires_grad=True)
    recording = record(function, [x[0].detach()], True)
    values, gradients = Kernel(recording, [], may_build=True)([x.detach().numpy()])
    expected = torch.stack([function(row) for row in x])
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-13)
    np.testing.assert_allclose(gradients, torch.autograd.grad(expected.sum(), x)[0], rtol=1e-13)
    before_sine = recording.source.text([]).partition("v_sin")[0]
    assert before_sine.rpartition("for (")[2].startswith("long i0 = 0; i0 < 3;")


def test_an_index_out_of_range_and_a_read_of_a_value_are_never_passed_over():
    x = torch.ones(1, dtype=torch.float64)
    kernel = Kernel(record(lambda x: TABLE[x.long(), 0] * x, [x], True), [], may_build=True)
    with pytest.raises(NotOneGraphError, match="out of range"):
        kernel([np.array([[3.0], [10.0]])])
    with pytest.raises(NotOneGraphError, match="depends on the values"):
        record(lambda x: x * 2 if x > 0 else x, [x], True)


def test_a_wrong_kernel_is_never_used(monkeypatch):
    monkeypatch.setitem(cpp.CPP, ("exp", "f"), "(v_exp<{exact}>({0}) * real(1.001))")
    monkeypatch.setitem(cpp.CPP, ("cos", "f"), "(v_cos<{exact}>({0}) * real(1.001))")
    for potential in (morse_pair(), network().double()):
        with pytest.raises(CompileError, match="differs from eager"):
            mlpot.MLPotCalculator(potential, compile=True).get_forces(silicon_carbide())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are those of x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_older_processors(flag, monkeypatch):
    monkeypatch.setattr(cache, "_FLAGS", (*cache._FLAGS, flag))
    atoms, potential = silicon_carbide(2), morse_pair() + network([6, 14]).double()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert used_kernels(calculator)


SOURCE = 'extern "C" int answer() { return 42; }'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLPOT_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def in_new_process(code, **variables):
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | variables)


def test_several_processes_share_one_build_and_a_damaged_entry_is_built_again(folder, tmp_path):
    compiler, log = tmp_path / "compiler", tmp_path / "log"
    compiler.write_text(
        f'#!/bin/sh\necho built >> "{log}"\nsleep 0.5\nexec "{cache.find_compiler()[0]}" "$@"\n'
    )
    compiler.chmod(0o755)
    code = f"from mlpot.compiler.cache import *; assert load_library({SOURCE!r}).answer() == 42"
    processes = [in_new_process(code, CXX=str(compiler)) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4 and log.read_text() == "built\n"
    (entry,) = folder.iterdir()
    assert folder.stat().st_mode & 0o077 == 0
    whole = entry.read_bytes()
    for damaged in (whole[:5000], b"", whole[:4100] + bytes([whole[4100] ^ 1]) + whole[4101:]):
        entry.write_bytes(damaged)
        assert in_new_process(code, CXX="none").wait() == 1
        assert in_new_process(code).wait() == in_new_process(code, CXX="none").wait() == 0


def fake_compiler(tmp_path, monkeypatch, refused):
    compiler = tmp_path / "my compiler"
    refusal = f'case "$*" in *{refused}*) echo "error: unknown option {refused}" >&2; exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{refusal}\nexec "{cache.find_compiler()[0]}" "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


def test_a_build_without_openmp_is_announced_and_does_not_outlive_its_compiler(folder, tmp_path, monkeypatch):
    source = """extern "C" int threads() {
        int count = 0;
        #pragma omp parallel num_threads(2) reduction(+ : count)
        count++;
        return count;
    }"""
    with monkeypatch.context() as patch:
        fake_compiler(tmp_path, patch, "-fopenmp")
        for may_build in (True, False):
            with pytest.warns(UserWarning, match="one thread.*OpenMP.*unknown option"):
                assert cache.load_library(source, may_build).threads() == 1
    assert cache.load_library(source, may_build=False).threads() == 2


def test_an_old_compiler_is_told_the_least_version(folder, tmp_path, monkeypatch):
    fake_compiler(tmp_path, monkeypatch, "-std=c++17")
    with pytest.raises(CompileError, match=r"need g\+\+ 8 .*CXX"):
        cache.load_library(SOURCE)


def test_an_old_compiler_is_told_what_inductor_needs(tmp_path, monkeypatch):
    fake_compiler(tmp_path, monkeypatch, "-std=c++20")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: 1 / 0)
    with pytest.raises(CompileError, match=r"Inductor needs g\+\+ 10"):
        mlpot.MLPotCalculator(Gaussians(4.0), compile=True).get_forces(silicon_carbide())


@pytest.mark.skipif(not os.environ.get("MLPOT_TEST_OLD_CXX"), reason="MLPOT_TEST_OLD_CXX names no g++ 8")
def test_the_oldest_compiler(folder, monkeypatch):
    monkeypatch.setenv("CXX", os.environ["MLPOT_TEST_OLD_CXX"])
    atoms, potential = silicon_carbide(2), morse_pair() + network([6, 14]).double()
    calculator = mlpot.MLPotCalculator(potential, compile=True)
    assert_same(served(calculator, atoms), evaluate(potential, atoms))
    assert used_kernels(calculator)
    field = mlpot.MLPotCalculator(mlpot.wrap(lambda x: np.sum(np.sin(x))), compile=True)
    assert field.get_forces(atoms) == pytest.approx(-np.cos(atoms.positions))


def test_a_wrapped_compiler_with_flags(folder, monkeypatch):
    compiler = cache.find_compiler()[0]
    monkeypatch.setenv("CXX", f"env {compiler} -DEXTRA=5")
    assert cache.load_library('extern "C" int extra() { return EXTRA; }').extra() == 5
    with config.patch({"cpp.cxx": (None, os.environ["CXX"])}):
        require_compiler(torch.device("cpu"))


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_disk_without_locks(folder, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert cache.load_library(SOURCE).answer() == 42 and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("text", ["", "model name : made up\nflags : fpu"])
def test_processor_information_that_is_empty_or_has_no_blank_line(text, monkeypatch):
    monkeypatch.setattr(cache, "open", lambda _: io.StringIO(text), raising=False)
    assert ("made up" if text else platform.node()) in cache._machine.__wrapped__()


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    cache.load_library(SOURCE)
    folder.chmod(0o777)
    with pytest.raises(cache.NotCachedError):
        cache.load_library(SOURCE, may_build=False)
    with pytest.warns(UserWarning, match="cannot be kept"):
        assert cache.load_library(SOURCE).answer() == 42


def test_a_second_process_is_compiled_from_its_first_call_with_no_compiler_and_no_dynamo():
    mlpot.MLPotCalculator(morse_pair() + network(), compile=True).get_forces(silicon_carbide())
    code = """
import sys, mlpot
from ase.build import bulk
from mlpot.calculators import morse
from mlpot.networks.local import LocalNetwork
model = LocalNetwork([6, 14], cutoff=4.5, radial=6, degree=4, channels=8, hidden=16)
model.energy_scale.fill_(30.0)
atoms = bulk("SiC", "zincblende", a=4.6, cubic=True).repeat(2)
atoms.calc = mlpot.MLPotCalculator(mlpot.wrap_pair(morse.smooth_pair_energy, 5.0) + model)
atoms.get_forces()
assert all(runner.local for runner in atoms.calc.evaluator.runners) and "torch._dynamo" not in sys.modules
"""
    assert in_new_process(code, CXX="none").wait() == 0


def test_an_edited_function_never_gets_the_old_kernel():
    atoms = silicon_carbide()
    for sigma in (1.6, 1.7):
        potential = mlpot.wrap_pair(lambda r, s=sigma: 4 * ((s / r) ** 12 - (s / r) ** 6), 4.0, shift=True)
        forces = mlpot.MLPotCalculator(potential, compile=True).get_forces(atoms)
        assert forces == pytest.approx(LennardJones(sigma=sigma, rc=4.0).get_forces(atoms))
