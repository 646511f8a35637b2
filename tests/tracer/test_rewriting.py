"""A function that is compiled again from its source differs only by what the passes did."""

import ast
import linecache
from types import FunctionType

import pytest

from mlpot.tracer.rewriting import rewritten


def sevens_to_eights(function):
    for node in ast.walk(function):
        if isinstance(node, ast.Constant) and node.value == 7:
            node.value = 8


def changed(function):
    code = rewritten(function.__code__, (sevens_to_eights,))
    return FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)


class Base:
    def value(self):
        return 100


class Derived(Base):
    __private = 20

    def value(self, scale=lambda x: x):
        return scale(super().value() + self.__private + Derived.__private + sum(7 for _ in range(1)))


def recursive(n):
    return 7 if n == 0 else recursive(n - 1) + 7


def fails():
    raise ValueError(7)


def test_methods_keep_super_and_private_names():
    assert changed(Derived.value)(Derived()) == 148


def test_closures_lambdas_and_globals():
    count = 0

    def bump():
        nonlocal count
        count += 7

    first, second = lambda: count + 7, lambda: count - 7
    changed(bump)()
    assert (count, changed(first)(), changed(second)(), changed(recursive)(1)) == (8, 16, 0, 15)


def test_errors_name_the_same_line():
    with pytest.raises(ValueError, match="8") as caught:
        changed(fails)()
    last = caught.traceback[-1]
    assert (last.name, str(last.statement).strip()) == ("fails", "raise ValueError(7)")


@pytest.mark.parametrize(("listed", "expected"), [("7", 8), ("7 + x", 7), ("7 +", 7), (None, 7)])
def test_only_the_true_source_is_used(listed, expected, monkeypatch):
    file, names = f"<cell {listed}>", {}
    exec(compile("def f(x):\n    return 7\n", file, "exec"), names)
    if listed:
        monkeypatch.setitem(linecache.cache, file, (1, None, ["def f(x):\n", f"    return {listed}\n"], file))
    assert changed(names["f"])(100) == expected
