"""A program that is run in parts, each a kernel, which keep what later ones need in one array."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from mlpot.compiler.lanes.cpp import render
from mlpot.compiler.lanes.program import Buffer, Program, Statement
from mlpot.compiler.lanes.schedule import needed, schedule
from mlpot.compiler.lanes.source import Source

# Arrays that begin a power of two apart would push each other out of the cache.
_STAGGER = 2


class Part(NamedTuple):
    """It reads its `inputs`, and whatever earlier parts have read or computed."""

    inputs: list[Buffer]
    statements: list[Statement]
    outputs: list[Buffer]


def rendered_parts(parts: Sequence[Part], sums: Buffer) -> Iterator[tuple[Source, list[int]]]:
    """Each one's kernel, which takes the kept array and `sums`.

    With it come the places in the kept array of its inputs and its outputs, and then that array's size.
    """
    parts, kept = _pruned(parts, sums)
    parts, kept = _pruned(_recomputing(parts, set(kept)), sums)
    *starts, end = accumulate((buffer.size + _STAGGER * (buffer.size > 1) for buffer in kept), initial=0)
    places = {buffer: (0, start) for buffer, start in zip(kept, starts, strict=True)} | {sums: (1, 0)}
    for inputs, statements, outputs in parts:
        source = render(schedule(Program(list(places), statements)), places)
        yield source, [*(places[buffer][1] for buffer in (*inputs, *outputs)), end]


def _varying(statement: Statement) -> list[Buffer]:
    return [access.buffer for access in statement.reads if access.buffer.values is None]


def _pruned(parts: Sequence[Part], sums: Buffer) -> tuple[list[Part], list[Buffer]]:
    """Without the statements that nothing needs; and the buffers that must be kept."""
    pruned, kept = [], dict.fromkeys(buffer for part in parts for buffer in (*part.inputs, *part.outputs))
    for part in reversed(parts):
        statements = needed(Program([sums, *kept], part.statements))
        written = {statement.target.buffer for statement in statements}
        kept |= dict.fromkeys(x for statement in statements for x in _varying(statement) if x not in written)
        pruned.append(part._replace(statements=statements))
    return pruned[::-1], list(kept)


def _recomputing(parts: Sequence[Part], kept: set[Buffer]) -> list[Part]:
    """Later parts repeat the elementwise work for which nothing more is kept. That beats reading it."""
    outputs = {buffer for part in parts for buffer in part.outputs}
    repeated: list[Statement] = []
    result, at_hand = [], set(kept)
    for part in parts:
        result.append(part._replace(statements=[*repeated, *part.statements]))
        stored = outputs | {each.target.buffer for each in part.statements if not each.is_plain}
        for statement in part.statements:
            if (target := statement.target.buffer) not in stored and at_hand.issuperset(_varying(statement)):
                at_hand.add(target)
            else:
                # Some of its entries may have been written before.
                stored.add(target)
                at_hand -= {target} - kept
        repeated += [each for each in part.statements if each.target.buffer not in stored]
    return result
