"""What no data can mend: the symmetries, and whether forces and stress are the energy's derivatives."""

from collections.abc import Iterator

import numpy as np
from ase import Atoms

from mlpot import testing
from mlpot.serving.batching import as_error
from mlpot.validation.structures import deformed, is_molecular
from mlpot.validation.subject import Check, Subject, is_nan

# What a self-consistent loop, a mesh or single precision leaves of a symmetry, as a share of the forces.
_NOISE = 2e-3
# The longest move in Å, and a strain. Both are far above the noise of another program's energies.
_MOVE, _STRAIN = 0.005, 0.001
# A change in energy may be off by this share, and by so many eV for each atom.
_SHARE, _LEAST = 0.01, 2e-5
_REMEDY = "correct the code, since no data can"


def check_symmetries(subject: Subject, atoms: Atoms) -> Iterator[Check]:
    """Of `atoms` that have forces on them."""
    tolerance = _NOISE * np.clip(abs(subject.results([atoms])[0].forces).max(), 0.01, 1)
    passed, failures = [], []
    for name in ("translation", "rotation", "permutation"):
        try:
            getattr(testing, f"check_{name}")(subject.potential, atoms, tolerance=tolerance)
            passed.append(name)
        except AssertionError as error:
            if name == "permutation" and is_molecular(atoms):
                yield Check(name, "skipped", "the atoms' order matters, as in a force field with fixed bonds")
            else:
                failures.append(str(error))
        except Exception as error:
            if is_nan(error):
                raise as_error(error) from error
            # Code that takes a box's three lengths cannot be turned, say.
            yield Check(name, "skipped", str(as_error(error)))
    for failure in failures:
        yield Check("symmetries", "failed", failure, _REMEDY)
    if passed and not failures:
        yield Check("symmetries", "passed", ", ".join(passed))


def check_derivatives(subject: Subject, atoms: Atoms) -> Iterator[Check]:
    """With a few calls, where `mlpot.testing` takes a hundred and needs energies that have no noise."""
    forces = subject.results([atoms])[0].forces
    move, moved = _MOVE * forces / (abs(forces).max() or 1), [atoms.copy(), atoms.copy()]
    moved[0].positions += move
    moved[1].positions -= move
    changes = {"forces": (moved, -2 * np.vdot(forces, move))}
    if subject.has_stress and atoms.pbc.all():
        # Under a pressure, so that there is a stress to be wrong.
        squeezed = deformed(atoms, 0.98)
        if (stress := subject.results([squeezed])[0].stress(squeezed.cell.volume)) is not None:
            strained = [deformed(squeezed, 1 + sign * _STRAIN) for sign in (1, -1)]
            changes["stress"] = strained, 2 * _STRAIN * squeezed.cell.volume * stress[:3].sum()
    is_sound = True
    for name, (frames, claimed) in changes.items():
        after, before = subject.results(frames)
        if abs((found := after.energy - before.energy) - claimed) > _SHARE * abs(found) + _LEAST * len(atoms):
            is_sound = False
            finding = (
                f"by its {name} the energy should change by {claimed:.3g} eV, but it does by {found:.3g}"
            )
            yield Check("derivatives", "failed", finding, _REMEDY)
    if is_sound:
        yield Check("derivatives", "passed", f"differences of the energy match the {' and '.join(changes)}")
