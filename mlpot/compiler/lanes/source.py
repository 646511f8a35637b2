"""A rendered program."""

import re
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

    def text(self, variable: frozenset[int]) -> str:
        """With those numbers read at run time, and the others written out."""
        variable |= self.always_variable

        def written(match: re.Match[str]) -> str:
            return f"n{match[1]}" if int(match[1]) in variable else _written(self.numbers[int(match[1])])

        kinds = {k: "long" if isinstance(self.numbers[k], int) else "double" for k in sorted(variable)}
        head = "".join(f"  const {kind} n{k} = numbers[{k}];\n" for k, kind in kinds.items())
        return _NUMBER.sub(written, self.template).replace("@head@", head)


def _written(number: float) -> str:
    return f"({number!r})" if number < 0 else repr(number)
