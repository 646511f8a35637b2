"""Chemical symbols, and the way from atomic numbers to the rows of a potential's tables."""

from collections.abc import Sequence

import numpy as np

PERIODIC_TABLE = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br
    Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er
    Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md
    No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
SYMBOLS = dict(enumerate(PERIODIC_TABLE.split(), start=1))
ATOMIC_NUMBERS = {symbol: number for number, symbol in SYMBOLS.items()}


def table_rows(elements: Sequence[int]) -> np.ndarray:
    """An array that gives, at each atomic number, its place in `elements`.

    Other elements point past the end, so that they raise an IndexError and never get another's parameters.
    """
    rows = np.full(len(SYMBOLS) + 1, len(elements))
    rows[list(elements)] = np.arange(len(elements))
    return rows


def require_elements(numbers: np.ndarray, elements: Sequence[int], source: str) -> None:
    """Raise a ValueError that names `source` unless all atomic `numbers` are among `elements`."""
    missing = sorted(set(np.unique(numbers).tolist()) - set(elements))
    if missing:
        lacks = ", ".join(SYMBOLS.get(number, f"atomic number {number}") for number in missing)
        has = ", ".join(SYMBOLS[number] for number in elements)
        raise ValueError(f"{source} has no parameters for {lacks}, only for {has}")
