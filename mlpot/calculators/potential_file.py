"""The words and numbers of a LAMMPS potential file, with errors that name the file and the line."""

import math
import re
from pathlib import Path

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([ed][+-]?\d+)?", re.IGNORECASE)


class PotentialFile:
    """Reads line by line after `title_lines` of free text, passing over empty lines and `#` comments."""

    def __init__(self, path: str | Path, title_lines: int = 0) -> None:
        self.path = path
        self.line = 1
        # Titles and comments come in any encoding. A replaced byte in the data still fails as a bad word.
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise self.error("this is binary or UTF-16; save it as plain UTF-8 text")
        lines = text.split("\n")
        units = re.search(r"UNITS:\s*(\S+)", lines[0])
        if units and units[1] != "metal":
            raise self.error(f"the units are {units[1]!r}, but only 'metal' (eV and Å) is supported")
        numbered = [(number, line.partition("#")[0].split()) for number, line in enumerate(lines, start=1)]
        self._unread = [(number, words) for number, words in reversed(numbered[title_lines:]) if words]

    @property
    def finished(self) -> bool:
        return not self._unread

    def error(self, message: str) -> ValueError:
        """An error about the line that was read last."""
        return ValueError(f"{self.path}, line {self.line}: {message}")

    def words(self, what: str) -> list[str]:
        """The words of the next line, which should hold `what`."""
        if self.finished:
            raise self.error(f"the file ends before {what}")
        self.line, words = self._unread.pop()
        return words

    def number(self, word: str, what: str) -> float:
        """A finite number, whose exponent may be Fortran's `D`."""
        value = float(word.lower().replace("d", "e")) if NUMBER.fullmatch(word) else math.nan
        if not math.isfinite(value):
            raise self.error(f"expected a number for {what}, found {word!r}")
        return value

    def integer(self, word: str, what: str, minimum: int) -> int:
        value = self.number(word, what)
        if not value.is_integer() or value < minimum:
            raise self.error(f"{what} must be a whole number of at least {minimum}, found {word!r}")
        return int(value)

    def positive(self, word: str, what: str) -> float:
        value = self.number(word, what)
        if value <= 0:
            raise self.error(f"{what} must be positive, found {word!r}")
        return value
