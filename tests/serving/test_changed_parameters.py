"""No call gives the energy of an old parameter, wherever the code keeps it."""

import sys
import types
import warnings

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.lj import LennardJones
from ase.neighborlist import neighbor_list

import mlpot
from tests.helpers import used_kernels

pytestmark = pytest.mark.slow

IMPORTS = """import argparse, array, collections, enum, functools, types, mlpot, torch, numpy as np
from scipy import interpolate
GRID = np.linspace(0, 6, 40)
"""

# Each defines energy(r), and then doubles it.
CHANGES = {
    "global": ("k = 1.0\ndef energy(r): return k / r", "k = 2.0"),
    "class default, hidden": (
        "class M:\n k = 1.0\n def f(self, r): return self.k / r\nm = M(); energy = m.f",
        "m.k = 2.0",
    ),
    "base class": (
        "class B: k = 1.0\nclass M(B):\n def f(self, r): return self.k / r\nenergy = M().f",
        "M.k = 2.0",
    ),
    "method": (
        "class M:\n def k(self): return 1.0\n def f(self, r): return self.k() / r\nenergy = M().f",
        "M.k = lambda self: 2.0",
    ),
    "slot": ("class M: __slots__ = ['k']\nm = M(); m.k = 1.0\ndef energy(r): return m.k / r", "m.k = 2.0"),
    "normalized by the call": (
        "class M:\n def f(self, r):\n  self.k = float(self.k)\n  return self.k / r\n"
        "m = M(); m.k = 1.0; energy = m.f",
        "m.k = 2.0",
    ),
    "function attribute": ("def energy(r): return getattr(energy, 'k', 1.0) / r", "energy.k = 2.0"),
    "default": ("def f(r, k=1.0): return k / r\ndef energy(r): return f(r)", "f.__defaults__ = (2.0,)"),
    "keyword default": ("def energy(r, *, k=1.0): return k / r", "energy.__kwdefaults__['k'] = 2.0"),
    "reloaded code": ("def energy(r): return 1.0 / r", "energy.__code__ = (lambda r: 2.0 / r).__code__"),
    "partial": (
        "def f(r, k): return k / r\nenergy = functools.partial(f, k=1.0)",
        "energy.keywords['k'] = 2.0",
    ),
    "module": ("m = types.ModuleType('m')\ndef energy(r): return getattr(m, 'k', 1.0) / r", "m.k = 2.0"),
    "beside a cache": (
        "d = {'k': 1.0}\ndef energy(r):\n d[len(d)] = 0\n return d['k'] / r",
        "d['k'] = 2.0",
    ),
    "beside a counter": ("s = [0, 1.0]\ndef energy(r):\n s[0] += 1\n return s[1] / r", "s[1] = 2.0"),
    "cleared cache": (
        "k = 1.0\n@functools.cache\ndef f(): return k\ndef energy(r): return f() / r",
        "k = 2.0; f.cache_clear()",
    ),
    "large array": ("a = np.ones(50_000)\ndef energy(r): return a[31_416] / r", "a[31_416] = 2"),
    "strided array": ("a = np.ones(9)[::2]\ndef energy(r): return a[3] / r", "a.base[6] = 2"),
    "read-only view": (
        "b = np.ones(5000); a = b[:]; a.setflags(write=False)\ndef energy(r): return a[7] / r",
        "b[7] = 2",
    ),
    "thawed array": (
        "a = np.ones(5000); a.setflags(write=False)\ndef energy(r): return a[7] / r",
        "a.setflags(write=True); a[7] = 2",
    ),
    "array of objects": (
        "a = np.array([[1.0], None], object)\ndef energy(r): return a[0][0] / r",
        "a[0][0] = 2.0",
    ),
    "record array": (
        "a = np.ones(1, [('k', float)]).view(np.recarray)\ndef energy(r): return a.k[0] / r",
        "a.k *= 2",
    ),
    "buffer": ("a = array.array('d', [1])\ndef energy(r): return a[0] / r", "a[0] = 2"),
    "tensor": ("t = torch.ones(1)\ndef energy(r): return t.item() / r", "t.data *= 2"),
    "options": ("o = argparse.Namespace(k=1.0)\ndef energy(r): return o.k / r", "o.k = 2.0"),
    "dictionary's subclass": (
        "class D(dict): pass\nd = D(a={'k': 1.0})\ndef energy(r): return d['a']['k'] / r",
        "d['a']['k'] = 2.0",
    ),
    "chain map": (
        "d = collections.ChainMap({}, {'k': 1.0})\ndef energy(r): return d['k'] / r",
        "d['k'] = 2.0",
    ),
    "bound builtin": ("d = {'k': 1.0}; get = d.get\ndef energy(r): return get('k') / r", "d['k'] = 2.0"),
    "enum": (
        "class E(enum.Enum): A = [1.0]\ne = E.A\ndef energy(r): return e.value[0] / r",
        "e.value[0] = 2.0",
    ),
    "spline": ("s = interpolate.CubicSpline(GRID, np.exp(-GRID))\ndef energy(r): return s(r)", "s.c *= 2"),
    "spline itself": ("energy = s = interpolate.make_interp_spline(GRID, np.exp(-GRID))", "s.c[:] *= 2"),
    "polynomial": (
        "p = np.polynomial.Polynomial([1.0, 0.1])\ndef energy(r): return p(r)",
        "p.coef = 2 * p.coef",
    ),
}


def module_from(source, monkeypatch):
    module = types.ModuleType("users_code")
    monkeypatch.setitem(sys.modules, "users_code", module)
    exec(IMPORTS + source, vars(module))
    return vars(module)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_has_the_new_value(name, compile, monkeypatch):
    source, change = CHANGES[name]
    scope, atoms = module_from(source, monkeypatch), bulk("Cu", cubic=True)
    expected = np.sum(scope["energy"](neighbor_list("d", atoms, 4.0))) / 2
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap_pair(scope["energy"], 4.0), compile=compile)
    for _ in range(3):
        atoms.positions += 0.1
        assert atoms.get_potential_energy() == pytest.approx(expected)
    assert (
        not atoms.calc.calculation_required(atoms, ["energy"])
        and not atoms.calc.evaluator.members[0].verifier.changes
    )
    exec(change, scope)
    # The atoms have not moved, so a kept result is at stake too.
    assert atoms.get_potential_energy() == pytest.approx(2 * expected)
    assert used_kernels(atoms.calc) == compile


TETHER = "k = 1.0\ndef energy(positions): return k * np.sum(positions**2)"


def test_a_change_is_not_lost_on_a_new_composition(without_inductor, monkeypatch):
    scope = module_from(TETHER, monkeypatch)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(scope["energy"]), compile=True)
    calculator.get_forces(molecule("H2O"))
    scope["k"] = 2.0
    for atoms in map(molecule, ["CH4", "H2O"]):
        assert calculator.get_forces(atoms) == pytest.approx(-4 * atoms.positions)


@pytest.mark.parametrize(
    "ask",
    [
        lambda calculator, atoms: calculator.get_forces(atoms),
        lambda calculator, atoms: calculator.get_forces(),
        lambda calculator, atoms: calculator.get_property("energies"),
        lambda calculator, atoms: calculator.get_stress(atoms),
        lambda calculator, atoms: calculator.get_property("stresses"),
        lambda calculator, atoms: calculator.get_hessian(atoms),
    ],
)
@pytest.mark.parametrize("around", [lambda term: term, lambda term: mlpot.Subset(term + term, [0, 1, 2])])
def test_every_property(ask, around, monkeypatch, without_inductor):
    scope = module_from(CHANGES["global"][0], monkeypatch)
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1)
    calculator = mlpot.MLPotCalculator(around(mlpot.wrap_pair(scope["energy"], 4.0)), compile=True)
    calculator.get_stress(atoms)
    first = ask(calculator, atoms)
    scope["k"] = 2.0
    assert ask(calculator, atoms) == pytest.approx(2 * first)


def test_a_hessian_after_the_potential_was_called_in_between(monkeypatch):
    scope = module_from("k = 1.0\ndef energy(v, number): return k * np.sum((v**2).sum(1) ** 2)", monkeypatch)
    potential, atoms = mlpot.wrap_site(scope["energy"], 3.0), molecule("H2")
    first = mlpot.hessian(potential, atoms, compile=True)
    scope["k"] = 2.0
    potential(mlpot.Batch.from_atoms(molecule("CO"), 3.0))
    with warnings.catch_warnings(action="error"):
        assert mlpot.hessian(potential, atoms, compile=True) == pytest.approx(2 * first)


@pytest.mark.parametrize("compile", [True, False])
def test_a_change_that_ends_the_sum_over_pairs_is_refused(compile, monkeypatch):
    source = """k = 0.0
def energy(x):
    r = np.linalg.norm(x[:, None] - x, axis=2)[np.triu_indices(len(x), 1)]
    bonds = np.maximum(4 - r, 0) ** 3
    return bonds.sum() + k * (bonds.sum() ** 2 - (bonds**2).sum())"""
    scope, atoms = module_from(source, monkeypatch), molecule("CH4")
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap(scope["energy"], cutoff=4.0), compile=compile)
    atoms.get_forces()
    scope["k"] = 1.0
    with pytest.raises(mlpot.MLPotError, match="sum over pairs"):
        atoms.get_forces()


@pytest.mark.filterwarnings("ignore:.*finite differences")
def test_opaque_code_and_the_settings_of_a_calculator(monkeypatch):
    scope = module_from("k = 1.0\ndef energy(x): return k * float(repr(float(np.sum(x**2))))", monkeypatch)
    atoms, inner = molecule("H2"), LennardJones(sigma=0.7)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(scope["energy"]) + mlpot.wrap(inner))
    calculator.get_potential_energy(atoms)
    for k, epsilon in (2.0, 1.0), (2.0, 3.0):
        scope["k"] = k
        inner.set(epsilon=epsilon)
        expected = scope["energy"](atoms.positions) + LennardJones(
            sigma=0.7, epsilon=epsilon
        ).get_potential_energy(atoms)
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected)


def test_an_attribute_of_a_calculator():
    class Scaled(LennardJones):
        scale = 1.0

        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results = {name: self.scale * value for name, value in self.results.items()}

    atoms, inner = molecule("H2"), Scaled(sigma=0.7)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(inner))
    for inner.scale in (1.0, 2.0):
        assert calculator.get_forces(atoms) == pytest.approx(
            inner.scale * LennardJones(sigma=0.7).get_forces(atoms)
        )


TORCH_MODEL = """k, calls = 1.0, []
class Model(mlpot.Potential):
    scale = 1.0
    def forward(self, batch):
        calls.append(None)
        return k * self.scale * (batch.positions**4).sum(1)"""


@pytest.mark.parametrize("change", ["k = 2.0", "Model.scale = 2.0"])
def test_a_torch_model(change, without_inductor, monkeypatch):
    scope, atoms = module_from(TORCH_MODEL, monkeypatch), molecule("H2O")
    atoms.calc = mlpot.MLPotCalculator(scope["Model"]().double(), compile=True)
    for _ in range(3):
        atoms.rattle()
        assert atoms.get_forces() == pytest.approx(-4 * atoms.positions**3)
    assert atoms.calc.evaluator.runners[0].compilations == 1
    exec(change, scope)
    assert atoms.get_forces() == pytest.approx(-8 * atoms.positions**3)


def test_the_hessian_of_a_torch_model_whose_attribute_changes(without_inductor, monkeypatch):
    model, atoms = module_from(TORCH_MODEL, monkeypatch)["Model"]().double(), molecule("H2O")
    atoms.rattle(0.1)
    for model.scale in (1.0, 2.0):
        expected = np.diag(12 * model.scale * atoms.positions.ravel() ** 2)
        assert mlpot.hessian(model, atoms, compile=True) == pytest.approx(expected)


def test_the_same_value_again_outdates_nothing(monkeypatch):
    scope, atoms = module_from(CHANGES["global"][0], monkeypatch), bulk("Cu")
    atoms.calc = mlpot.MLPotCalculator(mlpot.wrap_pair(scope["energy"], 4.0), compile=True)
    for _ in range(6):
        scope["k"] = float("1.0")
        atoms.rattle()
        atoms.get_forces()
    assert used_kernels(atoms.calc)


@pytest.mark.parametrize("is_writable", [True, False])
def test_only_writable_arrays_are_compared_and_large_ones_are_mentioned(is_writable, recwarn):
    table = np.ones(2_000_000)
    table.setflags(write=is_writable)
    mlpot.MLPotCalculator(mlpot.wrap_pair(lambda r: table[5] / r, 4.0), compile=True).get_forces(bulk("Cu"))
    assert any("16 MB" in str(warning.message) for warning in recwarn) == is_writable
