"""`mlpot lammps`"""

import argparse
import re
from pathlib import Path

from mlpot.cli.potentials import add_source_arguments, potential_files, potential_from
from mlpot.errors import InputError
from mlpot.files import require_output


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="mlpot lammps",
        description="Write the pickle that `pair_style mliap unified` loads, and print LAMMPS's input lines.",
    )
    add_source_arguments(parser)
    parser.add_argument(
        "--elements",
        nargs="+",
        metavar="SYMBOL",
        help="the element of each LAMMPS atom type, in order; by default the model's, by atomic number",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the pickle; by default NAME.lammps.pkl in this folder"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], help="of the arithmetic; by default the potential's own"
    )
    options = parser.parse_args(arguments)

    (name,), inputs = options.potential, potential_files(options)
    is_function = inputs != [name]
    stem = _function_stem(name) if is_function else Path(name).stem
    output = options.output or Path(f"{stem}.lammps.pkl")
    word = _input_word(output)
    require_output(output, inputs)

    from ase.data import chemical_symbols

    from mlpot.adapters.lammps.pointer import write_pointer
    from mlpot.adapters.lammps.suitability import admit, require_elements, require_local
    from mlpot.store import save

    potential = potential_from(options)
    require_local(potential)
    named = " ".join(options.elements or ()).replace(",", " ").split()
    symbols = named or [chemical_symbols[number] for number in potential.elements or ()]
    if not symbols:
        raise InputError("name the element of each LAMMPS atom type, as in --elements Si C")
    for symbol in (symbol for symbol in symbols if symbol not in chemical_symbols):
        raise InputError(f"--elements takes chemical symbols, and {symbol!r} is none")
    elements = sorted(set(map(chemical_symbols.index, symbols)))
    require_elements(potential, elements)
    for term in potential.terms:
        if term.cutoff is not None:
            admit(term, elements)

    model = output.with_name(f"{output.name}.mlpot") if is_function else Path(name)
    if is_function:
        require_output(model, inputs)
        save(potential, model)
    write_pointer(output, model, trust_code=is_function or options.trust_code, dtype=options.dtype)
    print("# Needs `units metal`. These lines go after the box is made.")
    print("# If LAMMPS fails to allocate lmp_firstneigh, use more ranks: about 10,000 atoms each.")
    print(f"pair_style mliap unified {word} 0")
    print(f"pair_coeff * * {' '.join(symbols)}")


def _function_stem(name: str) -> str:
    """With its file's name, since many files call their function `energy`."""
    source, _, function = name.rpartition(":")
    return f"{Path(source).name.removesuffix('.py')}.{function}"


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
