"""Energies, forces and stresses of many structures, in as few calls as each term allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, repeat
from typing import Any, TypeVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.compiler.policy import CompileMode
from mlpot.core.batch import Batch
from mlpot.core.geometry import volume_of
from mlpot.core.local import has_kernels, is_local
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, device_of, differentiate
from mlpot.core.results import Results
from mlpot.core.verifier import potentials_in
from mlpot.errors import CompileError, InputError, MLPotError
from mlpot.networks.base import Network, featured_term
from mlpot.serving.estimates import distances_in, with_estimates, with_neighbors
from mlpot.serving.evaluator import Evaluator
from mlpot.terms.subset import innermost, with_innermost
from mlpot.wrapping.own_results import Calculate, OwnResults, calculator_of
from mlpot.wrapping.structure import WrappedStructure

# In torch, a larger call is no faster for each atom, and takes more memory. Kernels take next to none.
_ATOMS_PER_TORCH_CALL, _ATOMS_PER_KERNEL_CALL = 500, 4000
# Beyond the cutoff, so that no neighbor list's skin reaches from one molecule to the next. In Å.
_GAP = 2.0
# In Å. Laid out beside a wider molecule, the others would be so far away as to lose digits.
_WIDEST = 1000.0

_NO_STRESS = np.full((1, 6), np.nan)

Item = TypeVar("Item")
# A frame's results, or the error that it alone causes.
Found = Results[np.ndarray] | MLPotError


def labelled(atoms: Atoms, results: Results[np.ndarray]) -> Atoms:
    """The same `atoms`, now with these as its calculator's results."""
    energy, stress = results.energy, results.stress(atoms.cell.volume)
    atoms.calc = SinglePointCalculator(
        atoms, energy=energy, free_energy=energy, forces=results.forces, stress=stress
    )
    return with_estimates(atoms, results.uncertainties, results.grades)


def in_groups(
    frames: Iterable[Item], most_atoms: int, size_of: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Consecutive frames. One with more than `most_atoms` is a group by itself."""
    group: list[Item] = []
    atoms = 0
    for frame in frames:
        atoms += (size := size_of(frame))
        if group and atoms > most_atoms:
            yield group
            group, atoms = [], size
        group.append(frame)
    if group:
        yield group


def as_error(error: Exception) -> MLPotError:
    """What one structure raised, as a message of one line."""
    text = str(error) if isinstance(error, MLPotError) else f"{type(error).__name__}: {error}"
    return InputError(" ".join(text.split()))


class BatchPredictor:
    """Gives each frame its results, or the error that it alone causes.

    Args:
        wants_stress: Also find the stress, of periodic frames that have one.
        wants_uncertainties: Also find these and the extrapolation grades, if the potential has them.
        keeping: From an ASE calculator's call and its settings, one that looks for kept results first.

    Attributes:
        is_slow: Whether a term is an ASE calculator. That is called once for a frame, and gains nothing from
            being given several.
    """

    def __init__(
        self,
        potential: Potential,
        compile: CompileMode = "auto",
        *,
        wants_stress: bool = False,
        wants_uncertainties: bool = False,
        keeping: Callable[[Calculate, dict[str, Any]], Calculate] | None = None,
    ) -> None:
        network = featured_term(potential) if wants_uncertainties else None
        estimator = network if network is not None and network.calibration() else None
        fast, slow = [], []
        for term in potential.terms:
            if (calculator := calculator_of(innermost(term))) is None:
                fast.append(_TermPredictor(term, compile, wants_stress, term is estimator))
            else:
                own = OwnResults(innermost(term), keeping(*calculator) if keeping else calculator[0])
                slow.append(_TermPredictor(with_innermost(term, own), False, wants_stress, False))
        # The slow ones last, so that they are spared a frame that another term refuses.
        self._terms, self.is_slow = fast + slow, bool(slow)

    def __call__(self, frames: Sequence[Atoms]) -> list[Found]:
        found = self._terms[0](frames)
        for term in self._terms[1:]:
            sound = {index: each for index, each in enumerate(found) if isinstance(each, Results)}
            for (index, first), more in zip(sound.items(), term([frames[k] for k in sound]), strict=True):
                found[index] = first + more if isinstance(more, Results) else more
        return found


def _split(results: Results[np.ndarray], sizes: list[int], strains: Iterable[np.ndarray]) -> list[Found]:
    """Into each structure's, with these (1, 6) strain gradients. `np.split` takes ten times as long."""
    energies, forces = results.energies, results.forces
    uncertainties, grades = results.uncertainties, results.grades
    rows = (slice(end - size, end) for end, size in zip(accumulate(sizes), sizes, strict=True))
    return [
        Results(
            energies[own],
            forces[own],
            strain,
            uncertainties=None if uncertainties is None else uncertainties[own],
            grades=None if grades is None else grades[own],
        )
        for own, strain in zip(rows, strains, strict=False)
    ]


class _TermPredictor:
    """Puts frames together for one term, in whichever way suits it."""

    def __init__(self, term: Potential, compile: CompileMode, wants_stress: bool, estimates: bool) -> None:
        self._estimates = estimates
        self._term, self._compile, self._wants_stress = placed_copy(term), compile, wants_stress
        runs_kernels = is_local(term) and compile is not False and device_of(term).type == "cpu"
        # A user's torch model may sum over a whole structure without saying so, so its `reach` is no proof.
        is_confined = is_local(term) or isinstance(term, Network)
        self._spreads = is_confined and not any(part.reads_details for part in potentials_in(term))
        # A function of a whole structure is called once for each anyway, and only then can it be compiled.
        is_whole = isinstance(term, WrappedStructure) or isinstance(innermost(term), OwnResults)
        self._joins = not runs_kernels and not is_whole
        self._most_atoms = _ATOMS_PER_KERNEL_CALL if runs_kernels else _ATOMS_PER_TORCH_CALL
        self._evaluators: dict[tuple[int, bool], Evaluator] = {}

    def __call__(self, frames: Sequence[Atoms]) -> list[Found]:
        # Frames that can share a call: are they molecules to be spread out, and do they have charges?
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, atoms in enumerate(frames):
            kind = self._spreads and True not in atoms.pbc.tolist(), "initial_charges" in atoms.arrays
            kinds.setdefault(kind, []).append(index)
        found: dict[int, Found] = {}
        for (spread, _), indices in kinds.items():
            groups = in_groups((frames[index] for index in indices), self._most_atoms, len)
            predictions = [each for group in groups for each in self._predict(group, spread)]
            found.update(zip(indices, predictions, strict=True))
        return [found[index] for index in range(len(frames))]

    def _predict(self, group: list[Atoms], spread: bool) -> list[Found]:
        if len(group) == 1 or spread or self._joins:
            try:
                if len(group) == 1:
                    return [self._alone(group[0])]
                return self._spread_out(group) if spread else self._joined(group)
            except (CompileError, OSError):
                # No frame's fault. A wrapped function's own errors come as neither.
                raise
            except Exception as error:
                # Users' models can raise anything. The frames that are to blame show when each goes alone.
                if len(group) == 1:
                    return [as_error(error)]
        return [self._predict([atoms], spread)[0] for atoms in group]

    def _alone(self, atoms: Atoms) -> Results[np.ndarray]:
        # Kernels have a lone element built in, and would be made again whenever the next frame had another.
        numbers = atoms.numbers
        only = int(numbers[0]) if has_kernels(self._term) and (numbers == numbers[:1]).all() else 0
        key = only, "initial_charges" in atoms.arrays
        if key not in self._evaluators:
            self._evaluators[key] = Evaluator([placed_copy(self._term)], self._compile)
            if self._estimates:
                self._evaluators[key].start_estimating()
        evaluator = self._evaluators[key]
        results = evaluator(atoms, self._wants_stress and bool(atoms.pbc.any()))
        if results.grades is not None:
            results.grades = evaluator.with_neighbors(results.grades, atoms)
        return results if self._has_stress(evaluator.members[0], atoms) else results.without_stress()

    def _has_stress(self, term: Potential, atoms: Atoms) -> bool:
        return bool(
            self._wants_stress and term.has_stress and atoms.pbc.any() and volume_of(atoms.cell.array)
        )

    def _spread_out(self, molecules: list[Atoms]) -> list[Found]:
        """As one structure, on a grid so wide that they are not neighbors. That suits compiled code too."""
        parts = [atoms.arrays for atoms in molecules]
        sizes = [len(part["numbers"]) for part in parts]
        starts = np.cumsum(sizes) - sizes
        positions = np.concatenate([part["positions"] for part in parts])
        positions -= np.repeat(np.add.reduceat(positions, starts) / np.c_[sizes], sizes, axis=0)
        width = 2 * abs(positions).max()
        if not width < _WIDEST:
            raise InputError("a molecule is too wide to be laid out beside others")
        # Rounded up, so that the grid stays as it is from step to step, and the neighbor list with it.
        spacing = 4 * np.ceil((width + (self._term.cutoff or 0) + _GAP) / 4)
        side = int(len(sizes) ** (1 / 3)) + 1
        sites = np.stack(np.unravel_index(np.arange(len(sizes)), (side,) * 3), axis=1)
        whole = Atoms()
        whole.arrays = {
            name: np.concatenate([part[name] for part in parts])
            for name in ("numbers", "initial_charges")
            if name in parts[0]
        } | {"positions": positions + np.repeat(spacing * sites, sizes, axis=0)}
        return _split(self._alone(whole), sizes, repeat(_NO_STRESS))

    def _joined(self, frames: list[Atoms]) -> list[Found]:
        """As one batch, eagerly."""
        term, sizes = self._term, list(map(len, frames))
        batch = Batch.from_atoms(frames, term.cutoff)
        batch = replace(batch, wants_stress=self._wants_stress).to(device_of(term))
        with torch.no_grad():
            results = differentiate([term], batch).map(lambda values: values.cpu().numpy())
        if not results.is_finite:
            raise InputError(f"{term.name} gives a NaN or infinite energy or force")
        if self._estimates and isinstance(term, Network) and (calibration := term.calibration()):
            species = term.species_in(batch.numbers.cpu().numpy())
            distances = distances_in(batch, term.descriptors(batch), term, calibration)
            results.uncertainties = calibration.uncertainties(distances, species)
            if (grades := calibration.grades(distances, species)) is not None:
                each = zip(np.split(grades, np.cumsum(sizes)[:-1]), frames, strict=True)
                results.grades = np.concatenate([with_neighbors(*pair, term.radius) for pair in each])
        strains = (
            strain[None] if self._has_stress(term, atoms) else _NO_STRESS
            for atoms, strain in zip(frames, results.strain_gradients, strict=True)
        )
        return _split(results, sizes, strains)
