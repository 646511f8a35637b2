"""A rendered program."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlpot.compiler.lanes.program import Buffer
from mlpot.compiler.lanes.schedule import Life, allocated

_NUMBER = re.compile(r"@(\d+)@")


@dataclass(frozen=True)
class Source:
    """C++ with its numbers kept apart, so that one compiled form can serve several sizes."""

    template: str  # has @k@ in place of numbers[k], and @head@ where those that follow may be read
    numbers: tuple[float, ...]
    tables: tuple[Buffer, ...]
    work: int  # vectors of scratch memory
    offsets: Mapping[int, int]  # which numbers are places in that memory, and of which of `lives`
    lives: tuple[Life, ...]

    def text(self, like: Sequence["Source"]) -> str:
        """`like` is the same function at other sizes. Where all have one form, the numbers that differ are
        read at run time, so that one library serves every size. The others are written out."""
        variable = set(self.offsets)
        if all(other.template == self.template for other in like):
            rows = zip(self.numbers, *(other.numbers for other in like), strict=True)
            variable |= {index for index, row in enumerate(rows) if len(set(row)) > 1}

        def written(match: re.Match[str]) -> str:
            return f"n{match[1]}" if int(match[1]) in variable else _written(self.numbers[int(match[1])])

        def declared(part: str) -> str:
            own = sorted(variable.intersection(map(int, _NUMBER.findall(part))))
            kinds = {k: "long" if isinstance(self.numbers[k], int) else "double" for k in own}
            head = "".join(f"const {kind} n{k} = numbers[{k}]; " for k, kind in kinds.items())
            return head + _NUMBER.sub(written, part)

        return "".join(map(declared, self.template.split("@head@")))


class Sizes:
    """The numbers of a function at any size, from two of its sources. All extents must be linear in it.

    Args:
        sources: Of one template. The first gives the numbers that are not integers.
        sizes: Those at which they were recorded.
    """

    def __init__(self, sources: Sequence[Source], sizes: Sequence[int]) -> None:
        self._source, self._size, span = sources[0], sizes[0], sizes[1] - sizes[0]
        self._numbers, others = (np.array(each.numbers, float) for each in sources)
        self._slopes = (others - self._numbers) / span * [isinstance(x, int) for x in sources[0].numbers]
        lives = zip(sources[0].lives, sources[1].lives, strict=True)
        self._growths = [(second.size - first.size) // span for first, second in lives]
        self._layouts: dict[int, tuple[np.ndarray, int]] = {}

    def at(self, size: int) -> tuple[np.ndarray, int]:
        """The numbers, and the vectors of scratch memory."""
        numbers, offsets = self._numbers + (size - self._size) * self._slopes, self._source.offsets
        # A layout takes long to find, and serves any smaller size too.
        room = size + -size % max(8, 1 << max(0, size.bit_length() - 3))
        if room not in self._layouts:
            lives = zip(self._source.lives, self._growths, strict=True)
            starts, work = allocated(x._replace(size=x.size + (room - self._size) * by) for x, by in lives)
            self._layouts[room] = np.array(starts)[list(offsets.values())], work
        numbers[list(offsets)], work = self._layouts[room]
        return numbers, work


def _written(number: float) -> str:
    return f"({number!r})" if number < 0 else repr(number)
