"""Serving a network's uncertainties, extrapolation grades and descriptors along with its forces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.policy import CompilePolicy
from mlpot.core.batch import Batch
from mlpot.core.local import AtomEnvironment, LocalPotential, SitePotential
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot, State
from mlpot.core.staged import Handed, StagedPotential
from mlpot.networks.base import Network
from mlpot.networks.domain import Surroundings
from mlpot.networks.last_layer import Calibration
from mlpot.serving.estimates import distances_in
from mlpot.serving.runner import TermRunner

# A kernel is compared with eager relative to each output's size, and whitening amplifies float32 rounding
# past that tolerance. Raised by this, a small distance cannot make a sound kernel fail.
_KERNEL_OFFSET = 256.0


class NetworkRunner(TermRunner):
    """Keeps what a step's own evaluation gives: the features in torch, or the distances in a kernel."""

    term: Network

    def __init__(self, term: Network, policy: CompilePolicy, skin: float | None) -> None:
        super().__init__(term, policy, skin)
        self.calibration = term.calibration()
        self._features = torch.empty(0)
        self._features_of: State | None = None

    def start_estimating(self) -> None:
        """Have the kernels compute the distances from the training data too, from now on."""
        assert self.calibration is not None
        if self._local_term is self.term:
            kind = _StagesWithDistance if isinstance(self.term, StagedPotential) else _SiteWithDistance
            self._local_term = kind(self.term, self.calibration)
            # The cache may have this kernel, although it lacked the plain one.
            self.local, self._has_tried_cache = None, False

    def estimates(self, snapshot: Snapshot) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Of the last call, where it has them: (atoms,) uncertainties in eV/Å, and the atoms' own grades."""
        calibration, species = self.calibration, self.term.species_in(snapshot.numbers)
        assert calibration is not None
        if self.local is not None and self.local.auxiliary is not None:
            distances = self.local.auxiliary - _KERNEL_OFFSET
        else:
            with torch.inference_mode(False):
                batch = snapshot.batch(self.term.cutoff, self._device)
                distances = distances_in(batch, self.descriptors(snapshot), self.term, calibration)
        return calibration.uncertainties(distances, species), calibration.grades(distances, species)

    def descriptors(self, snapshot: Snapshot) -> np.ndarray:
        """(atoms, width), of the last call. After a kernel they take an eager evaluation."""
        if self._features_of is snapshot.state:
            return self._features.cpu().numpy().astype(np.float64)
        with torch.inference_mode(False):
            return self.term.descriptors(snapshot.batch(self.term.cutoff, self._device))

    def _in_torch(self, snapshot: Snapshot) -> Results[np.ndarray]:
        results = super()._in_torch(snapshot)
        self._features_of = snapshot.state
        return results

    def _outputs(self, energy: Callable[[Batch], Tensor], batch: Batch) -> Sequence[Tensor]:
        # The graph has the features anyway, and handing them out spares a second minute of compiling later.
        with self.term.watching_features() as seen:
            return [*super()._outputs(energy, batch), seen[-1].detach()]

    def _received(self, outputs: Sequence[Tensor]) -> Results[Tensor]:
        self._features = outputs[-1]
        return super()._received(outputs[:-1])


class _WithDistance(LocalPotential):
    """Only for recording kernels, whose auxiliary output is then the distance from the training data."""

    is_smooth = takes_padding = True

    def __init__(self, network: Any, calibration: Calibration) -> None:
        super().__init__(network.cutoff)
        self.to(network.dtype)
        self.network, self.name, self._calibration = network, network.name, calibration

    def offsets_beside_kernel(self, numbers: np.ndarray) -> np.ndarray:
        return self.network.offsets_beside_kernel(numbers)

    def energy_without_kernel(self, atom: AtomEnvironment) -> float:
        return self.network.energy_without_kernel(atom)

    def _with_distance(self, energy: Callable[[], Any], *site: Tensor) -> Any:
        """Unless it is a stage before the last, which reads no features out."""
        with self.network.watching_features() as seen:
            result = energy()
        if not seen:
            return result
        vectors, number, neighbor_numbers = site
        atom = Surroundings.of_site(
            vectors, number, neighbor_numbers, self.network.radius, self.network.species_of
        )
        return result, _KERNEL_OFFSET + self._calibration.site_distance(seen[-1], atom)


class _SiteWithDistance(_WithDistance, SitePotential):
    def site_energy(self, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor) -> Any:
        site = vectors, number, neighbor_numbers
        return self._with_distance(lambda: self.network.site_energy(*site), *site)


class _StagesWithDistance(_WithDistance, StagedPotential):
    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.network.sizes

    def forward(self, batch: Batch) -> Tensor:
        return self.network(batch)

    def site_stage(
        self, stage: int, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor, given: Handed | None
    ) -> Any:
        site = vectors, number, neighbor_numbers
        return self._with_distance(lambda: self.network.site_stage(stage, *site, given), *site)
