"""The second line of an extended XYZ frame, with the slips that people and programs make in it."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.data.formats.common import real
from mlpot.data.options import ReadOptions
from mlpot.errors import InputError

_PAIR = re.compile(
    r"""("[^"]*"|[^\s=]+) (?:\s*(=) (?:\s+(?!\w+=))?
    ( "[^"\\]*(?:\\.[^"\\]*)*" | '[^']*' | \{[^}]*\} | \[(?:[^][]|\[[^][]*\])*\] | \S* ))?""",
    re.VERBOSE,
)
_SEPARATORS = str.maketrans(",[]", "   ")
_LAYOUT_KEYS = {"lattice", "properties", "pbc", "config_type"}
_FLAGS = {"t": True, "true": True, "f": False, "false": False, "1": True, "0": False}
_MATTERS = re.compile(r"lattice|properties|pbc|energy|stress|virial|weight|unit|charge", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[]?(m?eV|Ha|Eh|hartrees?|Ry|rydbergs?|a\.?u\.?|k(?:cal|J)(?:/mol)?|[GM]Pa|k?bar|eV/\S+?)[)\]]?,?",
    re.IGNORECASE,
)
_OTHER_UNITS = re.compile(r"hartree|bohr|kcal|kj|mev|real|atomic|\b(ha|ry|a\.?u|nm)\b", re.IGNORECASE)
_CELL = re.compile(r"(lattice|cell|box)[^\d=]*=?\W*(-?\d[\d.e+-]*[\s,]+){2}-?\d", re.IGNORECASE)
_UNIT_KEY = re.compile(r"(.+)[-_]units?", re.IGNORECASE)
_LENGTHS = ("length", "pos", "position", "positions", "coord", "coords", "distance")


def flag(word: str) -> bool:
    if word.lower() not in _FLAGS:
        raise ValueError(f"{word!r} is neither T nor F")
    return _FLAGS[word.lower()]


def parse_comment(comment: str) -> dict[str, Any]:
    if "=" not in comment:
        return {"comment": _parse_value(comment.strip())} if comment.strip() else {}
    info: dict[str, Any] = {}
    for key, text in _pairs(comment):
        if text is None:
            info.setdefault(key, True)
            continue
        value = text.strip() if key in ("properties", "config_type") else _parse_value(text)
        earlier = info.get(key, True)
        if earlier is not True and _MATTERS.search(key) and not np.array_equal(earlier, value):
            raise InputError(f"{key} is given twice, as {earlier} and as {value}")
        info[key] = value
    cells = [key for key, value in info.items() if key.lower() == "cell" and np.size(value) == 9]
    if cells and "lattice" not in info:
        info["lattice"] = info.pop(cells[0])
    return info


def doubts_about(comment: str, atoms: Atoms, options: ReadOptions) -> Iterator[str]:
    """Where the comment of a frame may mean something else than it has been taken to."""
    if not atoms.cell.any() and _CELL.search(comment):
        yield 'it is read as a molecule. If the comment gives a cell, write Lattice="ax ay az bx ... cz".'
    if options.units is not None:
        return
    for key, value in atoms.info.items():
        if key.lower() in ("unit", "units") and _OTHER_UNITS.search(str(value)):
            yield f"it is read in eV and Å, though it has {key}={value}. The units option says otherwise."
    word = re.search(r"(?i)energy\s*=\s*\S+\s+(?!\W?ev)(\S+)", comment)
    if word and _UNIT.fullmatch(word[1]):
        yield f"all labels are read in {word[1]} and Å, as its energy is. Confirm that with the units option."


def _pairs(comment: str) -> list[tuple[str, str | None]]:
    """Each key, with the text of its value if it has one."""
    pairs: list[tuple[str, str | None]] = []
    is_open = False  # whether the last value had no quotes, and so may go on
    for match in _PAIR.finditer(comment):
        key, equals, text = match[1], match[2], match[3] or ""
        is_quoted = len(text) > 1 and text[0] + text[-1] in ('""', "''", "{}")
        last, before = pairs[-1] if pairs else ("", None)
        if '"' in match[0] and _MATTERS.search(comment):
            follower = comment[match.end() : match.end() + 1]
            if key.count('"') % 2 or (text[:1] == '"' and (not is_quoted or follower.strip(" \t\n,;"))):
                raise InputError(f"a quote is not closed, at or before {match[0][:40]}")
        if not equals and is_open and before:
            if not isinstance(_parse_value(f"{before} {key}"), str) and last != "config_type":
                pairs[-1] = last, f"{before} {key}"
                continue
            if (unit := _UNIT.fullmatch(key)) and re.search("(?i)energy|stress", last):
                pairs.append((f"{last}_unit", re.sub(r"(?i)(?<=hartree|rydberg)s", "", unit[1])))
                is_open = False
                continue
        if is_quoted:
            text = re.sub(r"\\(.)", r"\1", text[1:-1]) if "\\" in text else text[1:-1]
        pairs.append((_spelled(key), text if equals else None))
        is_open = bool(equals) and not is_quoted
    return pairs


@lru_cache(maxsize=256)
def _spelled(key: str) -> str:
    key = key.strip('"').lstrip("#") or key
    if unit := _UNIT_KEY.fullmatch(key):
        return "length_unit" if unit[1].lower() in _LENGTHS else f"{unit[1].replace('-', '_')}_unit"
    return key.lower() if key.lower() in _LAYOUT_KEYS else key


def _parse_value(text: str) -> Any:
    """Integers, reals, flags or JSON where the text is that, as ASE has it."""
    if text.startswith("_JSON "):
        content = json.loads(text[6:])
        try:
            return np.array(content) if np.array(content).dtype.kind in "ifb" else content
        except ValueError:  # ragged
            return content
    words = text.translate(_SEPARATORS).split()
    # Python would read 300_1 as a number.
    for convert in (int, real, flag) if words and "_" not in text else ():
        try:
            values = [convert(word) for word in words]
        except ValueError:
            continue
        return values[0] if len(values) == 1 else np.array(values)
    return text
