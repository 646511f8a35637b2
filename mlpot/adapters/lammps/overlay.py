"""Coulomb and D3 terms, which LAMMPS's own styles add to a model through `hybrid/overlay`."""

from collections.abc import Sequence

from ase.units import Bohr

from mlpot.core.potential import Potential, Sum
from mlpot.errors import InputError
from mlpot.terms.coulomb import Coulomb
from mlpot.terms.dispersion import Dispersion
from mlpot.terms.offsets import Offsets

# In Å. Any will do, since the sum over waves makes up the rest.
_COULOMB_CUTOFF = 10.0
# In Å: the dftd3 library's, for pairs and for coordination numbers.
_D3_CUTOFFS = 60 * Bohr, 40 * Bohr
_MODIFIED = "b2-plyp b3-lyp b97-d b-lyp b-p lc-wpbe pbe pbe0"
_USUAL = f"{_MODIFIED} b3pw91 cam-b3lyp hf hse06 pbesol pw6b95 revpbe revpbe0 rpbe tpss tpss0 tpssh"
# By dftd3's name for a damping: LAMMPS's, and its names of functionals for which both give the same energy.
D3_STYLES = {
    "d3bj": ("bj", _USUAL.split()),
    "d3zero": ("original", f"{_USUAL} m06 m062x m06l".split()),
    "d3bjm": ("bjm", _MODIFIED.split()),
    "d3zerom": ("zerom", _MODIFIED.split()),
}


def split_off_overlay(potential: Potential) -> tuple[Potential, list[Potential]]:
    """What is left for mlpot to compute, and the terms for LAMMPS. Raises for one that LAMMPS has not."""
    overlay: list[Potential] = [term for term in potential.terms if type(term) in (Coulomb, Dispersion)]
    rest = [term for term in potential.terms if term not in overlay]
    if not overlay or all(isinstance(term, Offsets) for term in rest):
        return potential, []
    if len({type(term) for term in overlay}) < len(overlay):
        raise InputError("a sum with two Coulomb or two Dispersion terms cannot run in LAMMPS")
    for term in overlay:
        _style(term)
    return Sum(rest), overlay


def without_overlay(potential: Potential, left_out: list[str]) -> Potential:
    """`left_out` are the `settings_of` the terms that the input has lines for. The model may be newer."""
    rest, overlay = split_off_overlay(potential)
    if settings_of(overlay) != left_out:
        raise InputError(
            f"the model's long-range terms are now {settings_of(overlay)}, but the input lines were "
            f"printed for {left_out}: run `mlpot lammps` again, and use the new lines"
        )
    return rest


def settings_of(overlay: Sequence[Potential]) -> list[str]:
    """Equal for terms that take the same lines."""
    return [f"{type(term).__name__}({term.extra_repr()})" for term in overlay]


def overlay_lines(model_style: str, symbols: Sequence[str], overlay: Sequence[Potential]) -> list[str]:
    """The lines for a many-body pair style with its arguments, and for these terms on top of it."""
    types = " ".join(symbols)
    lines = [
        f"# The model leaves out {' and '.join(term.name for term in overlay)}, so every line is needed.",
        "special_bonds lj/coul 1 1 1",
        f"pair_style hybrid/overlay {model_style} {' '.join(map(_style, overlay))}",
        f"pair_coeff * * {model_style.split()[0]} {types}",
    ]
    for term in overlay:
        if isinstance(term, Dispersion):
            # So long a cutoff outgrows LAMMPS's default room for an atom's neighbors.
            lines += [f"pair_coeff * * dispersion/d3 {types}", "neigh_modify one 50000 page 500000"]
        else:
            lines += _coulomb_lines(term, symbols)
    return lines


def _coulomb_lines(term: Potential, symbols: Sequence[str]) -> list[str]:
    charges, accuracy = (term.constructor_call[1][name] for name in ("charges", "accuracy"))
    if charges == "initial":
        setting = ["# The charges are those of the data file."]
    else:
        setting = [f"set type {kind} charge {charges[symbol]}" for kind, symbol in enumerate(symbols, 1)]
    return [
        "# Coulomb needs `atom_style charge` or `full`, and a box that is periodic along all three axes.",
        *setting,
        "pair_coeff * * coul/long",
        f"kspace_style pppm {accuracy:g}",
    ]


def _style(term: Potential) -> str:
    settings = term.constructor_call[1]
    if isinstance(term, Coulomb):
        if term.network is not None:
            raise _refusal(term, "its charges are learned, and LAMMPS has only fixed ones")
        return f"coul/long {_COULOMB_CUTOFF}"
    if settings["three_body"]:
        raise _refusal(term, "its style dispersion/d3 has no three-body term")
    damping, names = D3_STYLES.get(settings["damping"].lower(), ("", []))
    for name in (name for name in names if _plain(name) == _plain(settings["functional"])):
        return f"dispersion/d3 {damping} {name} {_D3_CUTOFFS[0]:.6f} {_D3_CUTOFFS[1]:.6f}"
    known = f"those are {', '.join(sorted(names))}" if names else f"it has {', '.join(D3_STYLES)}"
    asked = f"{settings['damping']} parameters for {settings['functional']}"
    raise _refusal(term, f"its style dispersion/d3 is not known to have the same {asked}: {known}")


def _plain(functional: str) -> str:
    return functional.lower().replace("-", "")


def _refusal(term: Potential, reason: str) -> InputError:
    return InputError(f"{term.name} cannot run in LAMMPS: {reason}. Run it with `mlpot md`")
