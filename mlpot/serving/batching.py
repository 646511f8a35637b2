"""Energies, forces and stresses of many structures, in as few calls as each term allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlpot.compiler.policy import CompileMode
from mlpot.core.batch import Batch, join_batches, search_batch
from mlpot.core.derivatives import differentiate
from mlpot.core.geometry import Structure
from mlpot.core.placement import placed_copy
from mlpot.core.potential import Potential, cutoffs_of, device_of
from mlpot.errors import CompileError, InputError, MLPotError
from mlpot.networks.base import Network, featured_term
from mlpot.serving.calculator import MLPotCalculator
from mlpot.terms.subset import innermost, with_innermost
from mlpot.wrapping.own_results import Calculate, OwnResults, calculator_of

# In torch, a larger call is no faster for each atom, and takes more memory. Kernels take next to none.
_ATOMS_PER_TORCH_CALL, _ATOMS_PER_KERNEL_CALL = 500, 4000
# Beyond the cutoff, so that no neighbor list's skin reaches from one molecule to the next. In Å.
_GAP = 2.0
# In Å. Laid out beside a wider molecule, the others would be so far away as to lose digits.
_WIDEST = 1000.0

Item = TypeVar("Item")


class Prediction(NamedTuple):
    energy: float  # eV
    forces: np.ndarray  # (atoms, 3) eV/Å, whatever the constraints
    stress: np.ndarray | None  # (6,) eV/Å³
    uncertainties: np.ndarray | None = None  # (atoms,) eV/Å


def labelled(atoms: Atoms, prediction: Prediction) -> Atoms:
    """The same `atoms`, now with the prediction as its calculator's results."""
    energy, forces, stress, _ = prediction
    atoms.calc = SinglePointCalculator(atoms, energy=energy, free_energy=energy, forces=forces, stress=stress)
    return atoms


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
    """Gives each frame its prediction, or the error that it alone causes.

    Args:
        wants_stress: Also find the stress, of periodic frames that have one.
        wants_uncertainties: Also find these, if the potential has them.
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

    def __call__(self, frames: Sequence[Atoms]) -> Sequence[Prediction | MLPotError]:
        found = self._terms[0](frames)
        for term in self._terms[1:]:
            sound = {index: each for index, each in enumerate(found) if isinstance(each, Prediction)}
            for (index, first), more in zip(sound.items(), term([frames[k] for k in sound]), strict=True):
                found[index] = _added(first, more) if isinstance(more, Prediction) else more
        return found


def _added(first: Prediction, second: Prediction) -> Prediction:
    stress = None if first.stress is None or second.stress is None else first.stress + second.stress
    uncertainties = second.uncertainties if first.uncertainties is None else first.uncertainties
    return Prediction(first.energy + second.energy, first.forces + second.forces, stress, uncertainties)


def _split(values: np.ndarray | None, sizes: list[int]) -> list[Any]:
    """Each structure's rows. `np.split` takes ten times as long."""
    if values is None:
        return [None] * len(sizes)
    return [values[end - size : end] for end, size in zip(accumulate(sizes), sizes, strict=True)]


class _TermPredictor:
    def __init__(self, term: Potential, compile: CompileMode, wants_stress: bool, estimates: bool) -> None:
        self._estimates = estimates
        self._term, self._compile, self._wants_stress = placed_copy(term), compile, wants_stress
        has_kernels = term._local_form is not None and compile is not False and device_of(term).type == "cpu"
        # A user's torch model may sum over a whole structure without saying so, so its `reach` is no proof.
        is_local = term._local_form is not None or isinstance(term, Network)
        self._spreads = is_local and term.reach < np.inf and not term._reads_details
        # A function of a whole structure is called once for each anyway, and only then can it be compiled.
        is_whole = (term._wraps_function and term.cutoff is None) or isinstance(innermost(term), OwnResults)
        self._joins = not has_kernels and not is_whole
        self._most_atoms = _ATOMS_PER_KERNEL_CALL if has_kernels else _ATOMS_PER_TORCH_CALL
        self._calculators: dict[tuple[int, bool], MLPotCalculator] = {}

    def __call__(self, frames: Sequence[Atoms]) -> list[Prediction | MLPotError]:
        # Frames that can share a call: are they molecules to be spread out, and do they have charges?
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, atoms in enumerate(frames):
            kind = self._spreads and True not in atoms.pbc.tolist(), "initial_charges" in atoms.arrays
            kinds.setdefault(kind, []).append(index)
        found: dict[int, Prediction | MLPotError] = {}
        for (spread, _), indices in kinds.items():
            groups = in_groups((frames[index] for index in indices), self._most_atoms, len)
            predictions = [each for group in groups for each in self._predict(group, spread)]
            found.update(zip(indices, predictions, strict=True))
        return [found[index] for index in range(len(frames))]

    def _predict(self, group: list[Atoms], spread: bool) -> Sequence[Prediction | MLPotError]:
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

    def _results(self, atoms: Atoms, wants_stress: bool) -> dict:
        # Kernels have a lone element built in, and would be made again whenever the next frame had another.
        numbers = atoms.numbers
        only = int(numbers[0]) if self._term._local_form and (numbers == numbers[:1]).all() else 0
        key = only, "initial_charges" in atoms.arrays
        if key not in self._calculators:
            self._calculators[key] = MLPotCalculator(self._term, compile=self._compile)
        calculator = self._calculators[key]
        calculator.calculate(atoms, ["stress"] * wants_stress + ["uncertainties"] * self._estimates)
        return calculator.results

    def _alone(self, atoms: Atoms) -> Prediction:
        wants_stress = self._wants_stress and bool(atoms.pbc.any())
        results = self._results(atoms, wants_stress)
        stress = results.get("stress") if wants_stress else None
        return Prediction(results["energy"], results["forces"], stress, results.get("uncertainties"))

    def _spread_out(self, molecules: list[Atoms]) -> list[Prediction]:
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
        results = self._results(whole, False)
        energies = np.add.reduceat(results["energies"], starts).tolist()
        forces, uncertainties = (_split(results.get(name), sizes) for name in ("forces", "uncertainties"))
        return list(map(Prediction, energies, forces, repeat(None), uncertainties))

    def _joined(self, frames: list[Atoms]) -> list[Prediction]:
        """As one batch, eagerly."""
        term, structures = self._term, [Structure.from_atoms(atoms) for atoms in frames]
        batch = join_batches([search_batch(structure, cutoffs_of(term)) for structure in structures])
        batch = replace(batch, _wants_stress=self._wants_stress).to(device_of(term))
        with torch.no_grad():
            (found,) = differentiate([term], batch)
        energies = batch.sum_per_structure(found.energies).cpu().numpy()
        forces, strains = found.forces.cpu().numpy(), found.strain_gradients.cpu().numpy()
        if not np.isfinite(energies.sum() + forces.sum()):
            raise InputError(f"{term._label} gives a NaN or infinite energy or force")
        sizes, stresses = list(map(len, frames)), map(self._stress, structures, strains)
        uncertainties = _split(self._uncertainties(batch), sizes)
        return list(map(Prediction, energies.tolist(), _split(forces, sizes), stresses, uncertainties))

    def _uncertainties(self, batch: Batch) -> np.ndarray | None:
        term = self._term
        if not (self._estimates and isinstance(term, Network) and (calibration := term.calibration())):
            return None
        return calibration.uncertainties(
            term.descriptors(batch), term.species_in(batch.numbers.cpu().numpy())
        )

    def _stress(self, structure: Structure, strain_gradient: np.ndarray) -> np.ndarray | None:
        if not (self._wants_stress and self._term.has_stress and structure.pbc.any() and structure.volume):
            return None
        return strain_gradient / structure.volume if np.isfinite(strain_gradient).all() else None
