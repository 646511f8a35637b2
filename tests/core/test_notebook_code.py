"""Functions and classes that were typed into a notebook are saved with their source."""

import ast
import json
import linecache
import subprocess
import sys
import textwrap
import uuid
from types import ModuleType

import numpy as np
import pytest
import safetensors
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlpot
from mlpot.training import least_squares
from tests.helpers import assert_same, evaluate, morse_pair, silicon_carbide

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch):
    """Runs cells as IPython does: a statement at a time, in a `__main__` that has no file."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)

    def run_cells(*cells):
        for text in map(textwrap.dedent, ("import numpy as np\nimport mlpot", *cells)):
            name = f"<ipython-input-{uuid.uuid4().hex}>"
            monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
            for statement in ast.parse(text).body:
                exec(compile(ast.Module([statement], []), name, "exec"), vars(main))
        return main

    return run_cells


def header_of(path):
    with safetensors.safe_open(path, "pt") as stored:
        return json.loads(stored.metadata()["mlpot"])


def dimer(distance):
    return Atoms("Si2", [[0, 0, 0], [0, 0, distance]])


def test_a_trained_function_loads_in_another_process(run, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/my_units.py").write_text("from pathlib import Path\nPath('imported').touch()\nTWO = 2\n")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    notebook = run(
        "import scipy.special\nfrom math import pi\nimport my_units\nRATE, unused = 0.1, open",
        "def decay(r):\n    return np.exp(-RATE * r)",
        "def energy(r, depth=1.0):\n    return depth * decay(r) * scipy.special.erf(r / pi) * my_units.TWO",
        "term = mlpot.wrap_pair(energy, 5.0, trainable=['depth'])",
        "RATE = 0.7",
    )
    del sys.modules["my_units"]
    monkeypatch.setitem(sys.modules, "my_units", notebook.my_units)
    frames = [dimer(r) for r in (2.0, 3.0)]
    exact = [3 * np.exp(-0.7 * r) * notebook.scipy.special.erf(r / np.pi) * 2 for r in (2.0, 3.0, 2.5)]
    for atoms, energy in zip(frames, exact, strict=False):
        atoms.calc = SinglePointCalculator(atoms, energy=energy)
    mlpot.save(least_squares(notebook.term, frames).potential, "model.mlpot")
    (tmp_path / "imported").unlink()
    program = """
        import os, ase, mlpot
        try:
            mlpot.load("model.mlpot")
        except mlpot.MLPotError as error:
            print(error, os.path.exists("imported"))
        calculator = mlpot.MLPotCalculator("model.mlpot", trust_code=True, compile=False)
        print(calculator.get_potential_energy(ase.Atoms("Si2", [[0, 0, 0], [0, 0, 2.5]])))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusal, energy = done.stdout.splitlines()
    assert "the stored source of energy" in refusal and refusal.endswith("False")
    assert float(energy) == pytest.approx(exact[2], rel=1e-8)


CASES = {
    "constants": """
        from types import SimpleNamespace
        TABLE = {"a": (np.float32(0.1), [1, None]), (1, 2): np.arange(6.0).reshape(2, 3) / 7, "z": -np.inf}
        P, NAMES = SimpleNamespace(k=0.3), {"x", "y"}
        def f(r: np.ndarray) -> "eV":
            return np.maximum(TABLE["z"], TABLE["a"][0] * TABLE[1, 2][1, 1] * len(NAMES) * P.k / r)
    """,
    "changed default and redefined helper": """
        A = 2.0
        def g(r): return 1 / r
        def f(r, a=A, *, h=g): return a * h(r) + g(r) + A
        A = 5.0
        def g(r): return 1 / r**2
    """,
    "lambda, closure and recursion": """
        def power(r, n): return r * power(r, n - 1) if n else 1.0
        def make(depth):
            return lambda r: depth / power(r, 3)
        f = np.vectorize(make(0.25))
    """,
    "decorators": """
        import functools
        from scipy.special import erfc
        def scaled(factor):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(*arguments, **keywords):
                    return factor * function(*arguments, **keywords)
                return wrapper
            return decorate
        @functools.cache
        def constant(n): return n / 7
        @scaled(3.0)
        @np.errstate(all="ignore")
        def g(r, a=1.0): return a * erfc(r / 3) * constant(2)
        f = functools.partial(g, a=0.5)
    """,
    "method": """
        from dataclasses import dataclass
        @dataclass
        class Model:
            depth: float = 1.0
            @property
            def twice(self): return 2 * self.depth
            def energy(self, r): return self.twice / r
        model = Model()
        model.depth = 0.4
        f = model.energy
    """,
    "potential": """
        import torch
        WIDTH, CENTERS = 3, torch.linspace(1, 3, 3)
        class Base(mlpot.Potential):
            scale = WIDTH / 2
            def __init__(self, cutoff, width=WIDTH):
                super().__init__(cutoff)
                self.layer = torch.nn.Linear(width, 1)
        class Net(Base):
            def forward(self, batch):
                near = batch.neighborhood(self.cutoff, self.dtype)
                bumps = torch.exp(-((near.distances[..., None] - CENTERS) ** 2)) * near.mask[..., None]
                return self.scale * self.layer(bumps.sum(1))[:, 0]
        WIDTH = 9
        term = mlpot.Subset(Net(4.0), [0, 1, 2, 3])
    """,
    "calculator": """
        from ase.calculators.lj import LennardJones
        class Soft(LennardJones):
            def calculate(self, *arguments, **keywords):
                super().calculate(*arguments, **keywords)
        term = mlpot.wrap(Soft(sigma=1.5, rc=4.0))
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_what_a_notebook_defines_survives_two_round_trips(run, tmp_path, case):
    notebook = run(CASES[case], "term = term if 'term' in globals() else mlpot.wrap_pair(f, 4.0)")
    expected, potential = evaluate(notebook.term, silicon_carbide()), notebook.term
    for name in ("first", "second"):
        mlpot.save(potential, tmp_path / name)
        vars(notebook).clear()
        with pytest.raises(mlpot.MLPotError, match="stored source.*trust_code"):
            mlpot.load(tmp_path / name)
        potential = mlpot.load(tmp_path / name, trust_code=True)
    assert abs(expected["forces"]).max() > 1e-3
    assert_same(evaluate(potential, silicon_carbide()), expected, 1e-12)
    assert header_of(tmp_path / "second")["format_version"] == 2


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (
            ["rng = np.random.default_rng()\ndef f(r): return r * rng.integers(1, 2)"],
            "f reads `rng`: a Generator",
        ),
        (["A = 1\ndef f(r): return r * globals()['A']"], r"f calls globals\(\)"),
        (["exec('def f(r): return r')"], "has not kept the source of f"),
        (["f, g = lambda r: r, lambda r: -r"], "other functions on its line"),
        (
            ["def f(r): return r / 2", "f.__code__ = f.__code__.replace(co_consts=(None, 3))"],
            "text of its cell",
        ),
        (["class C:\n    def f(self, r): return r * self.k", "C.k = 2\nf = C().f"], "does not give `C`"),
    ],
)
def test_what_source_cannot_give_is_refused_with_the_cause(run, tmp_path, cells, cause):
    with pytest.raises(mlpot.MLPotError, match=f"cannot be saved with its source, because.*{cause}"):
        mlpot.save(mlpot.wrap_pair(run(*cells).f, 3.0), tmp_path / "model.mlpot")
    assert not list(tmp_path.iterdir())


def test_a_file_without_source_stays_version_one(tmp_path):
    mlpot.save(morse_pair(), tmp_path / "model.mlpot")
    assert header_of(tmp_path / "model.mlpot")["format_version"] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        'inverse, 3.0, params={"table": {"Ar": Row(1.0)}}, trainable=["table", "FACTOR"]',
        'inverse, 3.0, params={"table": {"Ar": Entry(1.0)}}, trainable=["table[Ar].size"]',
        'Well.energy, 3.0, params={"width": 0.5}, trainable=["width"]',
        'Well(0.5).energy, 3.0, trainable=["size"]',
    ],
)
def test_records_classes_and_constants_that_hold_parameters(run, arguments, tmp_path):
    main = run(
        """
        from dataclasses import dataclass
        from typing import NamedTuple
        FACTOR = 2.0
        class Row(NamedTuple):
            size: float
        @dataclass
        class Entry:
            size: float
        def inverse(r, table):
            return FACTOR * table["Ar"].size / r
        class Well:
            def __init__(self, width):
                self.size = 1 / width
            def energy(self, r):
                return self.size / r
        """,
        f"potential = mlpot.wrap_pair({arguments})",
    )
    mlpot.save(main.potential, tmp_path / "model")
    vars(main).clear()
    mlpot.save(mlpot.load(tmp_path / "model", trust_code=True), tmp_path / "model")
    assert evaluate(mlpot.load(tmp_path / "model", trust_code=True), dimer(2.5))["energy"] == pytest.approx(
        0.8
    )
