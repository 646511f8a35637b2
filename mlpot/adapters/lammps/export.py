"""Writing what LAMMPS needs to run a potential."""

import re
from collections.abc import Sequence
from pathlib import Path

from ase.data import atomic_numbers

from mlpot.adapters.lammps.atom_types import elements_of_types, order_comment
from mlpot.adapters.lammps.lifted import with_lifted_terms
from mlpot.adapters.lammps.overlay import overlay_lines, settings_of, split_off_overlay
from mlpot.adapters.lammps.pointer import write_pointer
from mlpot.adapters.lammps.suitability import admit, require_elements, require_local
from mlpot.core.potential import Potential
from mlpot.core.store import serialized
from mlpot.errors import InputError
from mlpot.files import write_atomically


def export(
    potential: Potential,
    path: Path,
    model: Path,
    *,
    named: Sequence[str],
    data: Path | None,
    saves_model: bool,
    trust_code: bool,
    dtype: str | None,
) -> list[str]:
    """Write the pickle, and give the lines of LAMMPS's input. Earlier files are kept.

    Args:
        model: The potential's file, which is written too if `saves_model`.
        named, data: What tells the element of each atom type, as `elements_of_types` takes them.
    """
    word = _input_word(path)
    local, overlay = split_off_overlay(potential)
    require_local(local, before_lifting=True)
    symbols = elements_of_types(named, data, potential.elements)
    elements = sorted({atomic_numbers[symbol] for symbol in symbols})
    require_elements(potential, elements)
    runnable = with_lifted_terms(local, elements)
    require_local(runnable)
    for term in runnable.terms:
        if term.cutoff is not None:
            admit(term, elements)
    if saves_model:
        write_atomically(model, serialized(potential, model), keep_earlier=True)
    write_pointer(
        path,
        model,
        trust_code=trust_code,
        dtype=dtype,
        lifted_for=None if runnable is local else elements,
        left_out=settings_of(overlay),
    )
    style = f"mliap unified {word} 0"
    alone = [f"pair_style {style}", f"pair_coeff * * {' '.join(symbols)}"]
    return [
        "# Needs `units metal`, and cannot run under KOKKOS (-sf kk). These lines go after the box is made.",
        "# If LAMMPS fails to allocate lmp_firstneigh, use more ranks: about 10,000 atoms each.",
        order_comment(symbols),
        *(overlay_lines(style, symbols, overlay) if overlay else alone),
    ]


def _input_word(path: Path) -> str:
    """The path as one argument of a LAMMPS command, which expands `$` and cuts at `#` outside quotes."""
    text = str(path)
    if text == "EXISTS" or text.endswith((".pt", ".pth")):
        raise InputError(f"LAMMPS would not read {text} as a pickle: choose another --output")
    if not re.fullmatch(r"[ !#-&(-~]+", text):
        raise InputError(
            f"LAMMPS takes only ASCII paths without quotes, not {text!r}: choose another --output"
        )
    return text if re.fullmatch(r"[\w./+-]+", text) else f'"{text}"'
