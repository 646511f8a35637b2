"""Which of a program's statements run, in which loops, and where their values are kept, for any target."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mlpot.compiler.lanes.program import (
    DIVISIONS,
    ROUNDINGS,
    Access,
    Buffer,
    Literal,
    Operation,
    Program,
    Statement,
    Value,
    leaves,
)

# Not "sgn", which is the sign in the gradient of `abs`: either side of that kink will do.
_JUMPING = frozenset([*ROUNDINGS, *DIVISIONS, "sign", "copysign", "atan2"])
_STAGGER = 6


class Life(NamedTuple):
    size: int  # vectors
    first: int  # nest
    last: int


class Schedule(NamedTuple):
    """A buffer that is no table, no argument and not in `starts` lives only within one step of a nest."""

    arguments: list[Buffer]
    nests: list[list[Statement]]  # each of one shape
    starts: dict[Buffer, int]  # in the scratch memory
    work: int  # vectors of scratch memory
    lives: tuple[Life, ...]  # of the buffers in `starts`, in their order


def schedule(program: Program) -> Schedule:
    nests = _fused(_starts_first(needed(_hoisted(program))))
    lives = _lives(nests, set(program.arguments))
    starts, work = allocated(lives.values())
    return Schedule(program.arguments, nests, dict(zip(lives, starts, strict=True)), work, (*lives.values(),))


def _hoisted(program: Program) -> Program:
    """Work that is the same all along an axis is done once, as when a table of (K, K) is one number.

    Those who read the result as it was written get the smaller one, and any others a copy of it.
    """
    result, writes = Program(program.arguments), Counter(each.target.buffer for each in program.statements)
    smaller: dict[tuple[tuple[int, ...], Access], Access] = {}
    for statement in program.statements:
        shape, target = statement.shape, statement.target
        if found := {
            access: smaller[shape, access] for access in statement.reads if (shape, access) in smaller
        }:
            reads = tuple(found.get(access, access) for access in statement.reads)
            statement = Statement(shape, target, _substituted(statement.value, found), reads)
        lengths = tuple(n if any(x.strides[k] for x in statement.reads) else 1 for k, n in enumerate(shape))
        is_work = isinstance(statement.value, Operation) and statement.is_plain
        if lengths != shape and is_work and writes[target.buffer] == 1:
            strides = tuple(math.prod(lengths[k + 1 :]) * (n > 1) for k, n in enumerate(lengths))
            smaller[shape, target] = once = Access(Buffer(math.prod(lengths), target.buffer.kind), 0, strides)
            result.add(lengths, once, statement.value)
            statement = Statement(shape, target, once, (once,))
        result.statements.append(statement)
    return result


def _jumps(statement: Statement) -> bool:
    """Whether its result can turn on the last digit of what it reads, as a comparison's does."""
    if isinstance(statement.value, Operation) and statement.value.name in _JUMPING:
        return True
    # Any flag or integer that is made from floats, unless it only tells whether they are finite.
    return statement.target.buffer.kind != "f" and not any(
        isinstance(leaf, Literal) and math.isinf(leaf.value) for leaf in leaves(statement.value)
    )


def _substituted(value: Value, accesses: dict[Access, Access]) -> Value:
    if isinstance(value, Operation):
        return value._replace(operands=tuple(_substituted(operand, accesses) for operand in value.operands))
    return accesses.get(value, value) if isinstance(value, Access) else value


def needed(program: Program) -> list[Statement]:
    """Those that an output depends on. Each is exact if one that jumps depends on it."""
    live, kept = set(program.arguments), []
    exact: set[Buffer] = set()
    for statement in reversed(program.statements):
        if statement.target.buffer in live:
            is_exact = statement.target.buffer in exact
            kept.append(statement._replace(exact=True) if is_exact else statement)
            live.update(access.buffer for access in statement.reads)
            if is_exact or _jumps(statement):
                exact.update(access.buffer for access in statement.reads if access.buffer.kind == "f")
    return kept[::-1]


def _starts_first(statements: list[Statement]) -> list[Statement]:
    """With a sum's zero in place from the start, the sum can join the loop that computes its terms."""
    firsts = {each.target.buffer: each for each in reversed(statements)}
    return sorted(
        statements, key=lambda each: bool(each.shape or each.reads) or firsts[each.target.buffer] is not each
    )


def _fused(statements: list[Statement]) -> list[list[Statement]]:
    """Each statement joins the earliest nest of its shape in which all that it reads is ready."""
    nests: list[list[Statement]] = []
    writers: dict[Buffer, list[tuple[int, Statement]]] = defaultdict(list)
    for statement in statements:
        before = () if statement.target.buffer.is_joined else writers[statement.target.buffer]
        earliest = max((nest + 1 for nest, _ in before), default=0)
        for access in statement.reads:
            for nest, writer in writers[access.buffer]:
                same_step = writer.is_plain and (writer.shape, writer.target) == (statement.shape, access)
                earliest = max(earliest, nest + (not same_step))
        alone = statement.target.form == "address"
        fitting = (
            k
            for k in range(earliest, len(nests))
            if nests[k][0].shape == statement.shape and nests[k][0].target.form != "address"
        )
        place = len(nests) if alone else next(fitting, len(nests))
        if place == len(nests):
            nests.append([])
        nests[place].append(statement)
        writers[statement.target.buffer].append((place, statement))
    return nests


def _lives(nests: list[list[Statement]], arguments: set[Buffer]) -> dict[Buffer, Life]:
    """Of each buffer that needs scratch memory."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    stored = {statement.target.buffer for nest in nests for statement in nest if not statement.is_plain}
    for index, nest in enumerate(nests):
        for statement in nest:
            for access in (statement.target, *statement.reads):
                uses[access.buffer].append(index)
    return {
        buffer: Life(buffer.size, indices[0], indices[-1])
        for buffer, indices in uses.items()
        if buffer.values is None and buffer not in arguments
        if indices[0] != indices[-1] or buffer in stored
    }


def allocated(lives: Iterable[Life]) -> tuple[list[int], int]:
    """Each one's start, and the size of all. The first gap that fits keeps them in little of the cache."""
    starts, work = [], 0
    taken: list[tuple[int, int, int]] = []
    for own, first, last in lives:
        taken = sorted(span for span in taken if span[2] >= first)
        # Arrays that begin a power of two apart would push each other out of the cache.
        start, size = 0, own + _STAGGER * (own % 16 == 0)
        for low, high, _ in taken:
            if start + size <= low:
                break
            start = high
        starts.append(start)
        taken.append((start, start + size, last))
        work = max(work, start + own)
    return starts, work
