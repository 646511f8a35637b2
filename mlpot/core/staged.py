"""Potentials whose sites pass messages, in the form that kernels need."""

from typing import NamedTuple

from torch import Tensor

from mlpot.core.local import LocalPotential


class Handed(NamedTuple):
    """What one stage gives the next."""

    messages: Tensor  # (neighbors, pair_width): for each neighbor as they are sent, and from it as received
    pair_state: Tensor  # (neighbors, pair_width)
    site_state: Tensor  # (site_width,)


class StagedPotential(LocalPotential):
    """A sum over sites, computed in stages. Between two of them, each pair's atoms swap a message.

    A message must have no effect at the cutoff.
    """

    has_stages = True

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of stages, `pair_width` and `site_width`."""
        raise NotImplementedError

    def site_stage(
        self, stage: int, vectors: Tensor, number: Tensor, neighbor_numbers: Tensor, given: Handed | None
    ) -> Handed | Tensor:
        """With the arguments of `site_energy`. The first stage is given nothing, and the last gives eV."""
        raise NotImplementedError
