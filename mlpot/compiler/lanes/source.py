"""A rendered program."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlpot.compiler.lanes.program import Buffer

_NUMBER = re.compile(r"@(\d+)@")


@dataclass(frozen=True)
class Source:
    """C++ with its numbers kept apart, so that one compiled form can serve several sizes."""

    template: str  # has @k@ in place of numbers[k]
    numbers: tuple[float, ...]
    tables: tuple[Buffer, ...]
    work: int  # vectors of scratch memory
    always_variable: frozenset[int]

    def text(self, like: Sequence["Source"]) -> str:
        """`like` is the same function at other sizes. Where all have one form, the numbers that differ are
        read at run time, so that one library serves every size. The others are written out."""
        variable = self.always_variable
        if all(other.template == self.template for other in like):
            rows = zip(self.numbers, *(other.numbers for other in like), strict=True)
            variable |= {index for index, row in enumerate(rows) if len(set(row)) > 1}

        def written(match: re.Match[str]) -> str:
            return f"n{match[1]}" if int(match[1]) in variable else _written(self.numbers[int(match[1])])

        kinds = {k: "long" if isinstance(self.numbers[k], int) else "double" for k in sorted(variable)}
        head = "".join(f"  const {kind} n{k} = numbers[{k}];\n" for k, kind in kinds.items())
        return _NUMBER.sub(written, self.template).replace("@head@", head)


def _written(number: float) -> str:
    return f"({number!r})" if number < 0 else repr(number)
