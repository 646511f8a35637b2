"""Whether the code's own forces are clearly faster than those of its trace."""

import numpy as np

# Below this ratio either is fast enough, and the trace has the stress too.
_CLEARLY = 2.0
# And below this difference, in seconds, mlpot's own work around a call would decide.
_SLACK = 3e-4
# A busy machine spoils single timings, so it takes this many that point one way.
_ROUNDS_TO_WIN = 3
# Unless a round is so long, in seconds, and its ratio so large, that no pause can explain it.
_LONG, _OVERWHELMING = 0.2, 10.0


class SpeedTrial:
    """A few timings of both at one structure each. Once decided it stays so, and results keep to one route.

    Attributes:
        is_open: Whether it needs more rounds.
        gain: How many times as fast the code's own forces are, if they have won.
    """

    def __init__(self) -> None:
        self.is_open, self._ratios = True, list[float]()
        self.gain: float | None = None
        self.random = np.random.default_rng(0)

    def add(self, traced_seconds: float, own_seconds: float) -> None:
        self._ratios.append(ratio := (traced_seconds - _SLACK) / max(own_seconds, 1e-9))
        wins = [each for each in self._ratios if each > _CLEARLY]
        if len(wins) == _ROUNDS_TO_WIN or traced_seconds > _LONG and ratio > _OVERWHELMING:
            self.is_open, self.gain = False, min(wins)
        elif len(self._ratios) - len(wins) == _ROUNDS_TO_WIN:
            self.is_open = False
