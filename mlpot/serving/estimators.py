"""Serving uncertainties and descriptors along with the forces, of one network or of a committee."""

import copy
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.policy import KERNEL_SECONDS, CompileMode
from mlpot.core.batch import Batch
from mlpot.core.derivatives import Derivatives
from mlpot.core.snapshot import Results, Snapshot, State, added
from mlpot.networks.base import Network
from mlpot.networks.last_layer import Calibration
from mlpot.serving.runner import TermRunner

# In eV/Å. A kernel is compared with eager relative to each output's size, and whitening amplifies float32
# rounding to about that tolerance. Raised by this, a small uncertainty cannot make a sound kernel fail.
_KERNEL_OFFSET = 1.0


class NetworkRunner(TermRunner):
    """Keeps what a step's own evaluation gives: the features in torch, or the uncertainties in a kernel."""

    term: Network

    def __init__(self, term: Network, mode: CompileMode, skin: float | None, reported: set[str]) -> None:
        super().__init__(term, mode, skin, reported)
        self.calibration = term.calibration()
        self._features = torch.empty(0)
        self._features_of: State | None = None

    def start_estimating(self) -> None:
        """Have the local kernels compute the uncertainties too, from now on."""
        assert self.calibration is not None
        if self._is_local and self._local_term is self.term:
            # A copy that shares the weights, since the term's `_local_energy` has other users.
            twin = copy.copy(self.term)
            vars(twin)["_local_energy"] = partial(_with_uncertainty, self.term, self.calibration)
            vars(twin)["_reference_energy"] = self.term._reference_energy
            self._local_term, self.local = twin, None
            if (self._seconds_waited or 0) < KERNEL_SECONDS:
                # The cache may have this kernel, although it lacked the plain one.
                self._seconds_waited = None

    def uncertainties(self, snapshot: Snapshot) -> np.ndarray:
        """(atoms,) eV/Å, of the last call."""
        assert self.calibration is not None
        if self.local is not None and self.local.auxiliary is not None:
            return np.maximum(self.local.auxiliary - _KERNEL_OFFSET, 0)
        species = self.term.species_in(snapshot.numbers)
        return self.calibration.uncertainties(self.descriptors(snapshot), species)

    def descriptors(self, snapshot: Snapshot) -> np.ndarray:
        """(atoms, width), of the last call. After a local kernel they take an eager evaluation."""
        if self._features_of is snapshot.state:
            return self._features.cpu().numpy().astype(np.float64)
        with torch.inference_mode(False):
            return self.term.descriptors(snapshot.batch(self.term.cutoff, self._device))

    def _in_torch(self, snapshot: Snapshot) -> Results:
        results = super()._in_torch(snapshot)
        self._features_of = snapshot.state
        return results

    def _outputs(self, energy: Callable[[Batch], Tensor], batch: Batch) -> Sequence[Tensor]:
        # The graph has the features anyway, and handing them out spares a second minute of compiling later.
        with self.term.watching_features() as seen:
            return [*super()._outputs(energy, batch), seen[-1].detach()]

    def _received(self, outputs: Sequence[Tensor]) -> Derivatives:
        self._features = outputs[-1]
        return super()._received(outputs[:-1])


def _with_uncertainty(
    network: Network, calibration: Calibration, vectors: Tensor, number: Tensor, numbers: Tensor
) -> tuple[Tensor, Tensor]:
    with network.watching_features() as seen:
        energy = network._local_energy(vectors, number, numbers)
    return energy, _KERNEL_OFFSET + calibration.site_uncertainty(seen[-1], network.species_of[number[None]])


class Committee:
    """The mean of several potentials, each given as the runners of its terms."""

    def __init__(self, members: Sequence[Sequence[TermRunner]]) -> None:
        self._members = members
        self._forces: list[np.ndarray] = []

    def __call__(self, snapshot: Snapshot) -> Results:
        each = [reduce(added, (runner(snapshot) for runner in member)) for member in self._members]
        self._forces = [results[2] for results in each]
        energy, energies, forces, strain = reduce(added, each)
        return energy / len(each), energies / len(each), forces / len(each), strain / len(each)

    def start_estimating(self) -> None:
        """The members' forces are all that it takes."""

    def uncertainties(self, snapshot: Snapshot) -> np.ndarray:
        """(atoms,) eV/Å, of the last call: the RMS distance of the members' forces from their mean."""
        return np.sqrt(np.var(self._forces, axis=0).sum(1))
