"""The steps from a potential to its folder, and the lines of LAMMPS's input."""

import re
import shlex
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from ase.data import atomic_numbers, chemical_symbols

from mlpot.adapters.kim.folder import require_folder, staged
from mlpot.adapters.kim.library import build, find_kim_api, flags_by_set, require_loading
from mlpot.adapters.kim.samples import samples_of
from mlpot.adapters.kim.sources import sources_of
from mlpot.adapters.kim.terms import exportable_terms, require_exportable
from mlpot.adapters.lammps.atom_types import elements_of_types, order_comment
from mlpot.core.geometry import numbers_of
from mlpot.core.placement import placed_copy
from mlpot.errors import CompileError, InputError, TraceError
from mlpot.files import StrPath, write_atomically
from mlpot.kernels.saved import saved_model
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.outputs import claimed


def write_model(
    inputs: Inputs,
    output: StrPath,
    *,
    elements: Iterable[str | int] | str | None = None,
    data: StrPath | None = None,
    kim_prefix: StrPath | None = None,
    max_neighbors: int | None = None,
    instructions: str = "all",
    overwrite: bool = False,
) -> list[str]:
    """What `mlpot.export` does, with its options. Gives the lines of LAMMPS's input."""
    folder = Path(output)
    named = [] if elements is None else [chemical_symbols[number] for number in numbers_of(elements)]
    if max_neighbors is not None and max_neighbors < 1:
        raise InputError(f"--max-neighbors must be 1 or more, not {max_neighbors}")
    flags_by_set(instructions)
    kim = find_kim_api(None if kim_prefix is None else Path(kim_prefix))
    require_folder(folder, overwrite)
    with claimed(folder, "export"):
        potential = placed_copy(inputs.only_potential(), "cpu")
        require_exportable(potential, before_lifting=True)
        symbols = elements_of_types(named, None if data is None else Path(data), potential.elements)
        numbers = sorted({atomic_numbers[symbol] for symbol in symbols})
        terms = exportable_terms(potential, numbers)
        try:
            model = saved_model(terms, numbers, max_neighbors)
        except (CompileError, TraceError) as error:
            raise InputError(
                f"cannot export {folder.name}, since a term gets no kernels: {error}. `mlpot lammps` runs "
                "without them"
            ) from error
        samples = samples_of(terms, numbers, model.max_neighbors)
        lines = _input_lines(folder.name, symbols)
        with staged(folder, overwrite) as written:
            for name, text in sources_of(folder.name, model, numbers, samples, instructions, lines).items():
                write_atomically(written / name, text.encode())
            if kim is not None:
                build(written, kim, instructions)
                require_loading(written, kim)
    if kim is None:
        warnings.warn(
            f"no kim-api was found, so {folder} has the sources but no library. Build it with CMake, as "
            f"{folder / 'README.md'} says, or export again with LAMMPS's kim-api as --kim-prefix",
            stacklevel=2,
        )
    return [*_finding_comment(folder), *lines]


def _input_lines(name: str, symbols: Sequence[str]) -> list[str]:
    return [
        "# Needs `units metal` or `units real`. These lines go after the box is made.",
        order_comment(symbols),
        # LAMMPS ignores that kim-api refuses the word, and no model gets to see it.
        "# If you edit it, mind that LAMMPS takes a misspelt symbol, or NULL, for the element before it.",
        "# Without special_bonds, LAMMPS would hide bonded atoms from each other.",
        "special_bonds lj/coul 1 1 1",
        f"pair_style kim {name}",
        f"pair_coeff * * {' '.join(symbols)}",
    ]


def _finding_comment(folder: Path) -> list[str]:
    above = str(folder.parent.resolve())
    # kim-api splits at a colon. To LAMMPS, a line break ends a comment, and three quotes prolong it.
    shown = shlex.quote(above) if re.fullmatch(r'[^:"]*', above) and above.isprintable() else "FOLDER"
    return [
        f"# LAMMPS finds {folder.name} in its working folder. To run in another, first:",
        f"#     export KIM_API_PORTABLE_MODELS_DIR={shown}",
    ]
