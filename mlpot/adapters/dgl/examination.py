"""Finding out what a module gives, whether its derivatives are right, and whether the stand-in is.

All of it is measured in float64 on a few small structures, with real DGL as the reference.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor, nn

from mlpot.adapters.dgl.calling import Call, Interface
from mlpot.adapters.dgl.fields import OF_EDGES, EdgeList
from mlpot.adapters.dgl.stand_in import Rows
from mlpot.compiler.modes import with_autograd
from mlpot.compiler.weights import weights_of
from mlpot.core.batch import Batch
from mlpot.errors import NotOneGraphError, WrapError
from mlpot.func.comparison import Checker

_TOLERANCE = 1e-8
_PADDING = "it combines edges by other means than DGL's reductions, so padding would change its result"


class Findings(NamedTuple):
    """Each reason is None where all is well."""

    interface: Interface
    why_real_graph: str | None
    why_not_periodic: str | None
    why_not_trainable: str | None


def examine(interface: Interface, module: nn.Module, device: torch.device) -> Findings:
    """Raises `WrapError` if the module cannot be a potential at all."""
    with with_autograd(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Examination(interface, module, device).findings()


def sample_energies(interface: Interface, module: nn.Module, device: torch.device) -> Tensor:
    """Of one small molecule, to tell whether two modules are the same model."""
    with with_autograd():
        call = Call(interface, module, _in_float64(module, device), torch.float64)
        batch = Batch.from_atoms(_structures(interface)[0], interface.cutoff).to(device)
        return call.on_real_graph(EdgeList.of(batch, interface.cutoff)).detach()


def _in_float64(module: nn.Module, device: torch.device) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to(device, torch.float64 if tensor.is_floating_point() else None, copy=True)
        for name, tensor in weights_of(module).items()
    }


def _structures(interface: Interface) -> tuple[Atoms, Atoms, Atoms, Atoms]:
    """Two molecules, a crystal smaller than the cutoff, and a molecule with an atom that has no neighbor."""
    random, size = np.random.default_rng(0), interface.cutoff
    elements = cycle(interface.quantities.elements or (1,))

    def cluster(count: int, box: float) -> Atoms:
        points = 0.4 * np.array(list(islice(np.ndindex(4, 2, 2), count))) + random.uniform(0, 0.1, (count, 3))
        cell = box * (np.eye(3) + random.uniform(0, 0.1, (3, 3)))
        charges = random.uniform(-0.3, 0.3, count)
        return Atoms(list(islice(elements, count)), size * points, cell=size * cell, charges=charges)

    large, small, crystal, loose = cluster(11, 9), cluster(5, 8), cluster(3, 0.85), cluster(6, 7)
    crystal.pbc = True
    loose.positions[0] -= 2 * size
    return large, small, crystal, loose


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        ours.shape == theirs.shape
        and torch.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * max(theirs.abs().max().item(), 1e-3))
        for ours, theirs in zip(found, expected, strict=True)
    )


def _is_derivative(claimed: float, along: Callable[[float], float], value: float) -> bool:
    """At zero, where the function has this `value`."""
    noise = 1e-14 * max(abs(value), 1e-3)
    # One step may straddle a kink, but a shorter one must not hide a difference in its rounding.
    shorter = [step for step in (1e-7, 1e-9) if 10 * noise / step <= abs(claimed)]
    return Checker((1e-5, *shorter), 1e-4, noise=noise).compare(along, claimed).agrees


class _Examination:
    def __init__(self, interface: Interface, module: nn.Module, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        self._name, self._cutoff = interface.name, interface.cutoff
        self._large, self._small, self._crystal, self._loose = _structures(interface)
        weights = _in_float64(module, device)
        self._trained = [
            name
            for name, tensor in module.named_parameters()
            if tensor.is_floating_point() and tensor.numel()
        ]
        for name in self._trained:
            # A layer that starts at zero would hide all that comes before it.
            weights[name] += 0.05 * self._noise(weights[name]) * (weights[name] == 0)
            weights[name].requires_grad_()
        self._call = Call(interface, module, weights, torch.float64)

    def findings(self) -> Findings:
        self._call = self._call.observed(EdgeList.of(self._batch(self._large), self._cutoff))
        self._learn(per_atom=self._gives_atom_energies())
        self._learn(takes_batches=self._takes_batches())
        why_not_periodic = self._why_not_periodic()
        frames = [self._large, self._small if why_not_periodic else self._crystal]
        self._require_true_forces(frames)
        return Findings(
            self._call.interface, self._why_real_graph(frames), why_not_periodic, self._why_not_trainable()
        )

    def _learn(self, **facts: bool) -> None:
        self._call = replace(self._call, interface=replace(self._call.interface, **facts))  # type: ignore[arg-type]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float64).to(self._device)

    def _batch(self, *frames: Atoms) -> Batch:
        # Wider than the cutoff, as under a skin, so that there are pairs to mask as well as empty slots.
        batch = Batch.from_atoms(frames, 1.2 * self._cutoff).to(self._device)
        return replace(batch, positions=batch.positions.requires_grad_(), cells=batch.cells.requires_grad_())

    def _real(self, batch: Batch, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        call = self._call if weights is None else replace(self._call, weights=weights)
        return call.on_real_graph(EdgeList.of(batch, self._cutoff))

    def _with_gradients(self, energies: Tensor, batch: Batch) -> list[Tensor]:
        """The energies, then their sum's gradients by positions, cells and each weight."""
        variables = [batch.positions, batch.cells, *(self._call.weights[name] for name in self._trained)]
        total = energies.sum() + 0 * batch.positions.sum()
        return [energies.detach(), *torch.autograd.grad(total, variables, materialize_grads=True)]

    def _gives_atom_energies(self) -> bool:
        edges, count = EdgeList.of(self._batch(self._large), self._cutoff), len(self._large)
        values = self._call.real_output(edges)
        if values.numel() not in (1, count):
            raise WrapError(
                f"{self._name} gives a tensor of shape {tuple(values.shape)} for a graph of {count} atoms, "
                "which is neither one energy for the graph nor one for each atom: pick another `output`"
            )
        if not values.isfinite().all():
            raise WrapError(f"{self._name} gives a NaN or infinite energy for a small molecule")
        if not _agree([self._call.real_output(edges)], [values]):
            raise WrapError(f"{self._name} is random: it gives another energy at each call")
        return values.numel() == count

    def _takes_batches(self) -> bool:
        alone = torch.cat([self._real(self._batch(frame)) for frame in (self._large, self._small)])
        try:
            return _agree([self._real(self._batch(self._large, self._small))], [alone])
        except WrapError:
            return False

    def _why_not_periodic(self) -> str | None:
        """An atom moved by a lattice vector leaves the crystal as it was, and so must leave the energy."""
        interface, moved = self._call.interface, self._crystal.copy()
        moved.positions[0] += [1, -2, 0] @ moved.cell.array
        try:
            energies = [self._real(self._batch(frame)) for frame in (self._crystal, moved)]
        except WrapError as error:
            return str(error)
        if not energies[0].isfinite().all():
            fault = "gives a NaN or infinite energy where an atom is its own neighbor"
        elif interface.reads("positions") and not (interface.reads(*OF_EDGES) and _agree(*zip(energies))):
            fault = "takes its distances from the positions alone, which misses the periodic images"
        else:
            return None
        return (
            f"{self._name} {fault}. Have it read the edges' 'vectors' or 'distances', or add their 'offsets' "
            "to the destination's position. For a molecule, set pbc to False"
        )

    def _require_true_forces(self, frames: Sequence[Atoms]) -> None:
        batch = self._batch(*frames)
        energies, by_position, by_cell, *_ = self._with_gradients(self._real(batch), batch)
        move, strain = self._noise(batch.positions), self._noise(batch.cells)

        def energy(step: float) -> float:
            moved = replace(batch, positions=batch.positions + step * move, cells=batch.cells + step * strain)
            return self._real(moved).sum().item()

        claimed = ((by_position * move).sum() + (by_cell * strain).sum()).item()
        if not math.isfinite(claimed):
            raise WrapError(f"{self._name} has NaN or infinite forces on a small structure")
        if not _is_derivative(claimed, energy, energies.sum().item()):
            raise WrapError(
                f"the gradient of {self._name} disagrees with finite differences of its energy, so its "
                "forces would be wrong. Does the geometry pass through detach(), no_grad(), item() or NumPy?"
            )

    def _why_not_trainable(self) -> str | None:
        """A loss on forces needs their derivative by the weights, which a kernel may silently lack."""
        batch, weights = self._batch(self._small), self._call.weights
        move = self._noise(batch.positions)
        changes = {name: self._noise(weights[name]) * weights[name].detach().abs() for name in self._trained}

        def force(step: float) -> tuple[Tensor, Tensor]:
            along = move.new_tensor(step, requires_grad=True)
            changed = {name: weights[name] + along * change for name, change in changes.items()}
            moved = replace(batch, positions=batch.positions + along * move)
            total = self._real(moved, {**weights, **changed}).sum() + 0 * moved.positions.sum()
            return (torch.autograd.grad(total, moved.positions, create_graph=True)[0] * move).sum(), along

        try:
            value, along = force(0.0)
            claimed = torch.autograd.grad(value + 0 * along, along)[0].item()
            if _is_derivative(claimed, lambda step: force(step)[0].item(), value.item()):
                return None
            fault = "disagree with finite differences"
        except RuntimeError as error:
            fault = "fail with " + str(error).strip().partition("\n")[0]
        return (
            f"{self._name} can give forces, but can neither be trained on them nor give a Hessian: "
            f"its second derivatives {fault}"
        )

    def _why_real_graph(self, frames: Sequence[Atoms]) -> str | None:
        together = [frames] if self._call.interface.takes_batches else [[frame] for frame in frames]
        for group in (*together, [self._loose]):
            batch = self._batch(*group)
            try:
                expected = self._with_gradients(self._real(batch), batch)
            except WrapError:
                return "it refuses an atom that has no neighbors, which takes a look at the degrees"
            try:
                found = self._call.on_stand_in(Rows(batch, self._cutoff))
                poisoned = self._call.on_stand_in(Rows(batch, self._cutoff, poisoned=True))
                # A model that divides by a degree has nothing to compare for an atom with no neighbors.
                if not all(tensor.isfinite().all() for tensor in expected):
                    continue
                if not poisoned.isfinite().all():
                    return _PADDING
                if not _agree(self._with_gradients(found, batch), expected):
                    return (
                        "it gives other results on the stand-in graph, whose edges are padded and reordered"
                    )
            except (NotOneGraphError, RuntimeError) as error:
                return str(error).strip().partition("\n")[0]
        return None
