"""The kernels of a term that passes messages. `stages.h` says how they are run."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.kernel import Kernel, Recording, record_outputs
from mlpot.core.local import AtomEnvironment, LocalPotential
from mlpot.core.staged import Handed, StagedPotential
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.samples import Kind, element_pairs, site_samples

_SITE_SAMPLES = 4


class StagedKernels(KernelSet):
    """For each count of neighbors, a kernel for each pass: forward through all stages but the last, then
    backward through all. `by_count` has them at count × passes + pass.

    All take a site, then what the stage before has handed on. Going forward, they give what they hand on.
    Going backward they also take its gradient, and give the energy and the gradients of the vectors and of
    what they were handed.
    """

    term: StagedPotential

    def __init__(self, term: StagedPotential, *, may_build: bool = True) -> None:
        super().__init__(term, may_build=may_build)
        self.sizes, self._has_read_numbers = term.sizes, True
        self._last = self.sizes[0] - 1
        self._passes = 2 * self._last + 1

    def _recordings(self, atom: AtomEnvironment) -> list[Recording]:
        site = self._tensors(self._shaken_inputs(atom))
        return [
            record_outputs(partial(self._pass, index), self._inputs(index, site), self.is_guarded)
            for index in range(self._passes)
        ]

    def _stage(self, stage: int, vectors: Tensor, *others: Tensor) -> Any:
        given = Handed(*others[2:5]) if stage else None
        return self.term.site_stage(stage, vectors, *self._numbers_in(others), given)

    def _inputs(self, index: int, site: Sequence[Tensor]) -> list[Tensor]:
        """Of a pass. The site is sent its own messages, which are of the right size."""
        stage, given = min(index, 2 * self._last - index), list[Tensor]()
        with torch.no_grad():
            for earlier in range(stage):
                given = list(self._stage(earlier, *site, *given))
        shapes = [*[(len(site[0]), self.sizes[1])] * 2, self.sizes[2:]] if index > self._last else []
        return [*site, *given, *self._tensors(map(partial(np.random.default_rng(0).normal, 0, 0.1), shapes))]

    def _pass(self, index: int, *inputs: Tensor) -> list[Tensor]:
        stage = min(index, 2 * self._last - index)
        if index < self._last:
            with torch.no_grad():
                return list(self._stage(stage, *inputs))
        by = [x.requires_grad_() for x in (inputs[0], *(inputs[3:6] if stage else ()))]
        result = self._stage(stage, *inputs)
        if stage < self._last:
            gradients = torch.autograd.grad(result, by, inputs[-3:], materialize_grads=True)
            return [inputs[0].new_zeros(()), *gradients]
        energy, *auxiliary = (x.sum() for x in (result if isinstance(result, tuple) else [result]))
        return [energy, *torch.autograd.grad(energy, by, materialize_grads=True), *auxiliary]

    def _compare(self, kernel: Kernel, index: int, kinds: Iterable[tuple[Kind, Kind]]) -> None:
        if kernel.code in self.codes and kinds is self._compared:
            # Only the count is new, and the kernel has matched its own recording.
            return
        count = kernel.input_shapes[0][0]
        pairs = element_pairs(kinds)
        # It looks its elements up in tables, for which one of the pairs can stand.
        pair = pairs[np.random.default_rng(count).integers(len(pairs))]
        for site in site_samples(self._sites[count], [pair], self.term.cutoff, _SITE_SAMPLES, False):
            with torch.inference_mode(False), torch.enable_grad():
                inputs = self._inputs(index, self._tensors(site[:3]))
                both = inputs, self._pass(index, *inputs)
            kernel.require_same(*([x.detach().numpy()[None] for x in each] for each in both))


def kernels_of(term: LocalPotential, *, may_build: bool = True) -> KernelSet:
    """For energies and forces."""
    if isinstance(term, StagedPotential):
        return StagedKernels(term, may_build=may_build)
    return KernelSet(term, may_build=may_build)
