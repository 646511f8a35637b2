"""The loss of one training step: eagerly at first, and compiled where the run is long enough to repay it."""

import logging
import statistics
import time
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from mlpot.compiler.policy import CompileMode, CompilePolicy, Cost
from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential, differentiate
from mlpot.core.results import Results
from mlpot.errors import CompileError
from mlpot.kernels.batches import trains_on_kernels
from mlpot.networks.base import Network
from mlpot.serving.samples import Sample, split_sample
from mlpot.terms.subset import innermost
from mlpot.training.compiled import CompiledLoss, Part, can_compile
from mlpot.training.constants import is_formula
from mlpot.training.kernel_loss import KernelLoss
from mlpot.training.loss import Objective, loss_of, targets_of
from mlpot.training.presets import RUN_OVER_COMPILING
from mlpot.training.threads import is_small, one_thread

_logger = logging.getLogger("mlpot.training")

_STEPS_TO_TIME = 10
_FEWEST_ATOMS_PER_THREAD = 30
# The backward pass takes about twice as long as the forward one, which alone is timed here.
_STEP_OVER_FORWARD = 3.0


class LossRunner:
    """Compiles one term: the last network, or else the last torch model.

    Args:
        potential: What is trained.
        mode: "auto", or True or False to decide.
        compile_seconds: About what compiling takes.
        seconds_left: Of the run, given the seconds that one step takes.
    """

    def __init__(
        self,
        potential: Potential,
        mode: CompileMode,
        compile_seconds: float,
        seconds_left: Callable[[float], float],
    ) -> None:
        self._potential, self._cost, self._seconds_left = potential, Cost(compile_seconds), seconds_left
        # A formula's step is mostly the trainer's own work, and its fit is done before a graph would be.
        worthwhile = (term for term in potential.terms if mode is True or not is_formula(innermost(term)))
        candidates = sorted(filter(can_compile, worthwhile), key=lambda x: isinstance(innermost(x), Network))
        self._term = candidates[-1] if candidates else potential
        self._rest = list(potential.terms)
        if candidates:
            self._rest.remove(self._term)
        self._policy = CompilePolicy(mode if candidates else False, f"the training of {self._term.name}")
        self._seconds_ahead, self._threads = 0.0, torch.get_num_threads()
        self._has_kernels, self._has_stress = trains_on_kernels(self._term), potential.has_stress
        # Wrapped code is not called for atoms without neighbors, and a user's model may leave weights unused,
        # but DDP waits for every gradient.
        self._may_be_unused = [
            parameter
            for term in potential.terms
            if not (term in candidates and isinstance(innermost(term), Network))
            for parameter in term.parameters()
            if parameter.requires_grad
        ]
        self._times: list[float] = []
        self.compiled: CompiledLoss | None = None
        self.kernels: KernelLoss | None = None
        self.seconds_compiling = 0.0

    @property
    def will_compile(self) -> bool:
        """Whether the next call may take a minute."""
        is_built = self.kernels or self.compiled and self.compiled.kernels
        return not is_built and self._policy.should_build(self._cost, self._seconds_ahead)

    def __call__(self, sample: Sample, objective: Objective) -> Tensor:
        zeros = (0 * parameter.sum() for parameter in self._may_be_unused)
        return sum(zeros, self._loss(sample, objective))

    def results(self, sample: Sample) -> Results[Tensor]:
        """For validation, which has the kernels too once they are built."""
        known = dict(sample.known)
        if self.kernels and self._policy.may_compile and not self.kernels.is_outdated:
            known[self._term] = self.kernels.results(sample.batch)
        return differentiate(self._potential.terms, sample.batch, known)

    def _loss(self, sample: Sample, objective: Objective) -> Tensor:
        if self._policy.should_build(self._cost, self._seconds_ahead):
            try:
                compute = self._loss_by_kernels if self._has_kernels else self._compiled_loss
                if (loss := compute(sample, objective)) is not None:
                    return loss
            except CompileError as error:
                self._policy.failed(error)
        start = time.perf_counter()
        with one_thread(is_small(self._potential, sample)):
            found = differentiate(self._potential.terms, sample.batch, sample.known)
            loss = loss_of(found, sample.batch, targets_of(sample, objective, self._has_stress))
        if len(self._times) < _STEPS_TO_TIME:
            self._times.append(_STEP_OVER_FORWARD * (time.perf_counter() - start))
            if len(self._times) == _STEPS_TO_TIME:
                # The rest of a run can be foreseen, so the eager steps so far count for nothing.
                self._seconds_ahead = self._seconds_left(statistics.median(self._times)) / RUN_OVER_COMPILING
        return loss

    def _loss_by_kernels(self, sample: Sample, objective: Objective) -> Tensor:
        if self.kernels is None or self.kernels.is_outdated:
            _logger.info("Building the training kernels, which takes about %.0f s", self._cost.build_seconds)
            start, self.kernels = (
                time.perf_counter(),
                KernelLoss(cast(LocalPotential, self._term), self._threads),
            )
            self.seconds_compiling += time.perf_counter() - start
        with one_thread(not self._rest or is_small(self._potential, sample)):
            others = differentiate(self._rest, sample.batch, sample.known) if self._rest else None
            return self.kernels(sample, objective, others, self._has_stress)

    def _compiled_loss(self, sample: Sample, objective: Objective) -> Tensor | None:
        if self.compiled is None:
            self.compiled = CompiledLoss(self._term)
            _logger.info("Compiling the training step, which can take about %.0f s", self._cost.build_seconds)
        threads = torch.get_num_threads() if sample.batch.positions.device.type == "cpu" else 1
        parts = [
            Part(
                part.batch,
                differentiate(self._rest, part.batch, part.known) if self._rest else None,
                targets_of(part, objective, self._has_stress),
            )
            for part in split_sample(
                sample, min(threads, len(sample.batch.numbers) // _FEWEST_ATOMS_PER_THREAD)
            )
        ]
        start, built = time.perf_counter(), len(self.compiled.kernels)
        loss = self.compiled(parts)
        if len(self.compiled.kernels) > built:
            self.seconds_compiling += time.perf_counter() - start
        return loss
