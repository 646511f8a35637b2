"""Which lifted potential stands for wrapped code at each call."""

import time
from typing import Any

from mlpot.core.local import LocalPotential
from mlpot.core.snapshot import Snapshot
from mlpot.core.verifier import Verifier
from mlpot.kernels.recheck import RECHECK_RATIO


class LiftedChoice:
    """It is compared with the code itself now and then, in case something changed that cannot be watched."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier, self._next_recheck = verifier, 0.0
        self._chosen_for: Any = None
        self._potential: LocalPotential | None = None

    def __call__(self, snapshot: Snapshot) -> LocalPotential | None:
        if self._chosen(snapshot) is not None and (start := time.perf_counter()) > self._next_recheck:
            self._verifier.recheck_lifted(snapshot.structure)
            self._next_recheck = start + RECHECK_RATIO * (time.perf_counter() - start)
            return self._chosen(snapshot)
        return self._potential

    def _chosen(self, snapshot: Snapshot) -> LocalPotential | None:
        state, verifier = snapshot.state, self._verifier
        if (state.numbers, state.others, state.cell, verifier.version) != self._chosen_for:
            self._potential = verifier.lifted(snapshot.structure)
            self._chosen_for = state.numbers, state.others, state.cell, verifier.version
        return self._potential
