"""Random NumPy expressions of flags, integers and floats, built as kernels and compared with NumPy.

A long run: `python -m tests.compiler.expressions COUNT [FIRST_SEED]`.
"""

import itertools
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.special
import torch

from mlpot.compiler.lanes.kernel import Kernel, record
from mlpot.errors import MLPotError, NotOneGraphError
from mlpot.tracer.watch import Watch
from mlpot.wrapping.user_function import UserFunction

NEIGHBORS, ORDINARY_ROWS, EDGE_ROWS = 4, 6, 26
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 2.0, 3.0, 8.0, 49.0, 0.1, 0.3, 10.0, np.pi, 7.0]
EXTREMES = [np.inf, -np.inf, np.nan, 1e-20, 1e20, -720.0, 709.0, 2.0**51 + 0.5, 2.0**22 + 0.5]
WHOLES = [0, 1, -1, 2, 3, -3, 4, 7, 8, 29, 49, 79]
LITERALS = {
    "f": ["0.0", "1.0", "-1.0", "0.5", "2.0", "3.0", "0.1", "0.3", "49.0", "-2.5", "10.0", "(1 / 3)"],
    "i": ["0", "1", "2", "3", "7", "49", "(-1)", "(-2)"],
    "b": ["True", "False"],
}
NAMESPACE = {
    "np": np,
    "special": scipy.special,
    "FLOAT_TABLE": np.array([0.5, -1.0, 49.0, 0.1, 3.0]),
    "WHOLE_TABLE": np.array([3, 0, -2, 49, 1]),
    "FLAG_TABLE": np.array([True, False, False, True, True]),
    "CUBICS": np.arange(20.0).reshape(5, 4) % 7,
    "KNOTS": np.array([-1.0, 0.0, 0.5, 1.0, 3.0]),
    "MATRIX": np.arange(16.0).reshape(4, 4) % 5 - 1,
}


def calls(names, arity, module="np"):
    return [f"{module}.{name}({', '.join(f'{{{k}}}' for k in range(arity))})" for name in names.split()]


# Their last digits are the library's own choice.
ROUGH = [
    *calls("exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh cbrt sinc", 1),
    *calls("arcsin arccos arctan arcsinh arccosh arctanh", 1),
    *calls("erf erfc expit", 1, "special"),
    *calls("arctan2 hypot logaddexp float_power", 2),
    *("{0} ** {1}", "{0} ** 3", "{0} ** -2.0", "{0} ** 1.5", "2 ** {0}", "10.0 ** {0}"),
    *("np.interp({0}, KNOTS, FLOAT_TABLE)", "np.polyval(FLOAT_TABLE, {0})"),
]
JUMPING = [
    *calls("floor ceil rint trunc round sign", 1),
    *calls("fmod copysign heaviside", 2),
    *("{0} % {1}", "{0} // {1}"),
]
PLAIN = [
    *calls("negative abs sqrt square reciprocal invert logical_not isfinite isinf isnan signbit", 1),
    *calls("maximum minimum fmax fmin logical_and logical_or logical_xor", 2),
    *(f"{{0}} {symbol} {{1}}" for symbol in "+ - * / == != < <= > >= & | ^".split()),  # noqa: SIM905
    *(f"np.asarray({{0}}).astype({kind})" for kind in ("float", "int", "bool")),
    *("np.where({0}, {1}, {2})", "np.clip({0}, {1}, {2})", "49 / {0}", "1 - {0}"),
    *(f"{kind}_TABLE[{{0}} % 5]" for kind in ("FLOAT", "WHOLE", "FLAG")),
    *("CUBICS[{0} % 5 - 5][..., 2]", "np.searchsorted(KNOTS, {0})", "np.searchsorted(KNOTS, {0}, 'right')"),
]
# These take arrays, so a pair has none.
SUMS = [
    *calls("sum mean prod var", 1),
    *("np.sum({0}, axis=0)", "np.mean({0}, axis=-1)", "np.linalg.norm({0}, axis=-1)", "np.dot({0}, {1})"),
    *("MATRIX @ {0}", "{0} @ {1}", "np.einsum('...i,...i->...', {0}, {1})", "added_at({0}, {1})"),
    "np.resize(np.cross({0}[..., :3], {1}[..., 1:]), np.shape({0}))",
]
MOVES = [
    *calls("max min any all count_nonzero ptp transpose flip diag tril", 1),
    *(f"np.{name}({{0}}, axis={axis})" for name in ("max", "min", "any", "all") for axis in (0, -1)),
    *("{0}[1]", "{0}[::-1]", "{0}[[2, 0, 0, 3]]", "np.roll({0}, 1, 0)", "np.outer({0}, {1})"),
    *("{0}[:, None] - {1}", "np.concatenate([{0}[1:], {1}[:1]])", "np.stack([{0}, {1}, {1}, {0}])"),
    *("np.tile({0}[:2], 2)", "np.sum({0}[{1}])", "assigned({0}, slice(1, 3), {1})"),
    *("assigned({0}, {1}, 2)", "assigned({0}, [3, 0], {1}[:2])"),
]
ELEMENTWISE = ROUGH + JUMPING + PLAIN
HELPERS = """
def assigned(target, key, value):
    target = target.copy()
    target[key] = value
    return target

def added_at(target, values):
    target = target.copy()
    np.add.at(target, [2, 0, 2, 1], values)
    return target
"""
exec(HELPERS, NAMESPACE)
# In a kernel's order: the variable that is differentiated, then others.
INPUTS = ("x", "y", "m", "n")
FLAGS = {"p": "x > y", "q": "m > 2"}


def arity(form):
    return sum(f"{{{k}}}" in form for k in range(3))


def kind_of(value):
    return np.asarray(value).dtype.kind


@dataclass
class Expression:
    """Lines t0, t1 and so on, of which the last is the result."""

    is_site: bool
    lines: list = field(default_factory=list)  # each a form and its operands

    @cached_property
    def statements(self):
        named = [(name, text, text) for name, text in FLAGS.items()]
        return named + [(f"t{k}", form, form.format(*names)) for k, (form, names) in enumerate(self.lines)]

    def __str__(self):
        return "; ".join(f"{name} = {text}" for name, _, text in self.statements[len(FLAGS) :])

    @cached_property
    def function(self):
        body = "".join(f"    {name} = {text}\n" for name, _, text in self.statements)
        scope = dict(NAMESPACE)
        exec(
            f"{HELPERS}\ndef function({', '.join(INPUTS)}):\n{body}    return {self.statements[-1][0]}", scope
        )
        return UserFunction(scope["function"])

    def traced(self, x, y, m, n):
        given = dict(zip(INPUTS, (x, y, m.long(), n.long()), strict=True))
        return weighted(self.function.trace(given, x, lambda result: result, Watch()), x.new_tensor)

    @cached_property
    def _compiled(self):
        return [(name, form, compile(text, "<line>", "eval")) for name, form, text in self.statements]

    def values(self, row, change=lambda name, form, value: value):
        """Of every line, by NumPy."""
        scope = dict(zip(INPUTS, row, strict=True))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for name, form, code in self._compiled:
                scope[name] = change(name, form, eval(code, NAMESPACE, scope))
        return scope

    def result(self, *arguments):
        with np.errstate(all="ignore"):
            return weighted(np.asarray(self.values(*arguments)[self.statements[-1][0]], float), np.array)


def weighted(values, make):
    """One number, in which no entry can stand in for another."""
    flat = values.reshape(-1)
    return (flat * make(1 + np.arange(len(flat)) / 8)).sum()


def rows_for(is_site, random, real=np.float64):
    """Ordinary values first, then those at which operations have ties and special cases."""
    shape, rows = (NEIGHBORS,) if is_site else (1,), []
    for k in range(ORDINARY_ROWS + EDGE_ROWS):
        x, y = random.uniform(-1 if k % 2 else 0.1, 3 if k % 3 else 1, (2, *shape))
        m, n = random.integers(1, 6, (2, *shape))
        if k >= ORDINARY_ROWS:
            (x, y), (m, n) = random.choice(FLOATS, (2, *shape)), random.choice(WHOLES, (2, *shape))
            y, n = (np.where(random.random(shape) < 0.3, *pair) for pair in ((x, y), (m, n)))
            x = np.where(random.random(shape) < 0.15, m, x)
            if k % 3 == 0:
                (x if k % 2 else y)[0] = random.choice(EXTREMES)
        # A site has one number of its own.
        rows.append((x.astype(real).astype(float), y.astype(real).astype(float), m, n[0] if is_site else n))
    return rows


def is_usable(expression, row):
    """Whether NumPy takes it, and gives one of the three types in a shape that other lines can use."""
    try:
        value = np.asarray(expression.values(row)[expression.statements[-1][0]])
    except (TypeError, ValueError, IndexError, ArithmeticError, AttributeError):
        return False
    sizes = {NEIGHBORS} if expression.is_site else {1}
    return value.dtype in (float, int, bool) and value.ndim <= 2 and set(value.shape) <= sizes


def every_operation():
    """Each form, with each type for each operand."""
    row = rows_for(True, np.random.default_rng(0))[0]
    for form in ELEMENTWISE + SUMS + MOVES:
        choices = [("x", "m", "p"), ("y", "m[::-1]", "q"), ("x[::-1]", "n", "p[::-1]")][: arity(form)]
        for operands in itertools.product(*choices):
            if is_usable(expression := Expression(True, [(form, operands)]), row):
                yield expression


def random_expression(seed, is_site):
    random, lines, names = np.random.default_rng(seed), [], [*INPUTS, *FLAGS]
    row, length = rows_for(is_site, random)[0], random.integers(2, 8)
    groups = [ROUGH, JUMPING, PLAIN, PLAIN, ["{0} * {1}", "{0} / {1}", "{0} - {1}", "{0} == {1}"]]
    groups += [SUMS, MOVES] * is_site
    while len(lines) < length:
        form = str(random.choice(groups[random.integers(len(groups))]))
        pools = [LITERALS[random.choice(list("ffiib"))] if random.random() < 0.3 else names for _ in range(2)]
        operands = [names[-1] if lines else random.choice(names), *map(random.choice, pools)][: arity(form)]
        line = form, tuple(map(str, random.permutation(operands)))
        with warnings.catch_warnings(action="ignore"):
            if is_usable(Expression(is_site, [*lines, line]), row):
                names.append(f"t{len(lines)}")
                lines.append(line)
    return Expression(is_site, lines)


def expected_value(expression, row, real):
    """NumPy's result, and how far rounding could move it. None if it has none, or only by luck."""
    epsilon, random = 4 * np.finfo(real).eps, np.random.default_rng(0)
    try:
        plain, value = expression.values(row), expression.result(row)
    except (ValueError, IndexError, ArithmeticError):
        return None

    def rounded_otherwise(sign, only=None):
        # A result that is a round number must be that number in any library.
        def change(name, form, value):
            if (
                only not in (None, name)
                or kind_of(value) != "f"
                or (real is np.float64 and form not in ROUGH + SUMS)
            ):
                return value
            is_round = (value * 2 % 1 == 0) & (abs(value) < 1e6)
            return np.where(is_round, value, value * (1 + sign * epsilon))[()]

        return change

    def shaken(name, form, value):
        # Without the jumps, which must not excuse a wrong tie.
        if kind_of(value) != "f" or form in JUMPING:
            return plain[name]
        noise = epsilon * random.uniform(-1, 1, np.shape(value))
        operands = expression.lines[int(name[1:])][1] if form in SUMS else ()
        inputs = [np.abs(np.asarray(plain[x], float)).max() for x in operands if x in plain]
        # Beside a root, a sine is right to a rounding of its argument only.
        value = value + noise * ("sin" in form or "cos" in form)
        return (value + noise * max([np.abs(value).max() if form in SUMS else abs(value), *inputs]))[()]

    for form, operands in expression.lines:
        # The sign of NaN is the processor's choice.
        if ("copysign" in form or "signbit" in form) and np.isnan(plain.get(operands[-1], 0)).any():
            return None
    for each in plain.values():
        sizes = np.abs(np.asarray(each, float))
        # NumPy's integer for NaN is the processor's choice, and float32 has less range than NumPy's floats.
        if kind_of(each) == "i" and (sizes == 2.0**63).any():
            return None
        if real is np.float32 and ((sizes > 1e15) & (sizes < np.inf) | (sizes > 0) & (sizes < 1e-15)).any():
            return None
    try:
        rough = [name for name, form, _ in expression.statements if form in ROUGH]
        changes = [rounded_otherwise(sign, name) for sign in (1, -1) for name in (None, *rough)] + [
            shaken
        ] * 3
        changes.append(lambda name, form, value: np.float64(real(value)) if kind_of(value) == "f" else value)
        spread = np.ptp([value, *(expression.result(row, change) for change in changes)])
    except (ValueError, IndexError, ArithmeticError):
        return None
    size = np.abs(np.asarray(plain[expression.statements[-1][0]], float)).sum()
    return (value, 30 * spread + 1000 * epsilon * (size + 1)) if spread < 0.01 * (abs(value) + 1) else None


def expected_derivative(expression, row, direction, real):
    """By finite differences, where they show no kink."""
    step = 1e-5
    try:
        rows = [(row[0] + k * step * direction, *row[1:]) for k in range(-2, 3)]
        values, first, last = list(map(expression.result, rows)), *map(expression.values, rows[::4])
    except (ValueError, IndexError, ArithmeticError):
        return None
    # Many small steps look like a derivative.
    for name, form, _ in expression.statements:
        steps = kind_of(first[name]) != "f" or form in JUMPING
        if steps and np.abs(1.0 * first[name] - last[name]).max() > 0.01:
            return None
    derivatives = np.diff(values) / step
    size = abs(derivatives[1]) + abs(values[2]) + 1
    if not np.ptp(derivatives) < 1e-3 * (abs(derivatives[1]) + 1e-3):
        return None
    return derivatives[1:3].mean(), (1e-6 if real is np.float64 else 1e-2) * size


@np.errstate(all="ignore")
def compare(expressions, real, guarded, tally):
    """What is wrong with them. They share one kernel, whose last input picks among them."""
    random = np.random.default_rng(len(str(expressions[0])))
    rows = rows_for(expressions[0].is_site, random, real)
    example = [torch.tensor(np.array(column, real)) for column in rows[0]]
    usable = []
    for expression in expressions:
        try:
            record(expression.traced, example, guarded)
            usable.append(expression)
        except MLPotError as error:
            tally["no kernel"] += 1
            tally[f"no kernel: {str(error).partition(' at ')[0][:70]}"] += 1

    def chosen(*inputs):
        total = 0
        for k, expression in enumerate(usable):
            own = [torch.where(inputs[-1] == k, *pair) for pair in zip(inputs, example, strict=False)]
            total = total + torch.where(inputs[-1] == k, expression.traced(*own), 0)
        return total

    if not usable:
        return []
    try:
        kernel = Kernel(record(chosen, [*example, example[0].new_tensor(-1)], guarded), [], may_build=True)
    except NotOneGraphError:
        # One of them has an integer out of range on the example itself.
        tally["no kernel"] += len(usable) == 1
        return [
            fault for each in usable[len(usable) == 1 :] for fault in compare([each], real, guarded, tally)
        ]
    return [
        f"{expression} | {real.__name__}, guarded={guarded} | {fault}"
        for k, expression in enumerate(usable)
        for fault in itertools.islice(faults_of(expression, kernel, k, rows, real, tally), 1)
    ]


def faults_of(expression, kernel, which, rows, real, tally):
    tally["expressions"] += 1
    for index, row in enumerate(rows):
        if (expected := expected_value(expression, row, real)) is None:
            continue
        try:
            value, gradient = (x[0] for x in kernel([np.array([column], real) for column in (*row, which)]))
        except NotOneGraphError:
            value = np.nan
        # Whoever calls a kernel runs the function itself where a result is not finite.
        if not np.isfinite(value):
            tally["values left to the function"] += 1
            continue
        tally["values"] += 1
        if abs(value - expected[0]) > expected[1]:
            yield f"{value} for {expected[0]} at {row}"
        direction = np.cos(1 + np.arange(len(row[0])))
        derivative = index < ORDINARY_ROWS and expected_derivative(expression, row, direction, real)
        if derivative and np.isfinite(gradient).all():
            tally["derivatives"] += 1
            if abs(gradient @ direction - derivative[0]) > derivative[1] * (
                1 + (real is np.float32) * abs(gradient).sum()
            ):
                yield f"a derivative of {gradient @ direction} for {derivative[0]} at {row}"


def compare_random(first_seed, count, tally, together=10):
    faults = []
    for start in range(first_seed, first_seed + count, together):
        turn = start // together
        expressions = [random_expression(seed, turn % 3 != 0) for seed in range(start, start + together)]
        faults += compare(expressions, np.float32 if turn % 5 == 4 else np.float64, turn % 4 == 1, tally)
    return faults


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), 0][:2]
    counts = Counter()
    for start in range(first, first + count, 50):
        for message in compare_random(start, 50, counts):
            print(message, flush=True)
            counts["faults"] += 1
    print(*(f"{number:8,} {name}" for name, number in counts.most_common()), sep="\n")
    sys.exit(counts["faults"] > 0)
