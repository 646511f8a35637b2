"""The work on one atom that both networks share: from its neighbor density to many-body features."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from mlpot.networks.base import random_weights
from mlpot.networks.basis import DEGREES, MAXIMUM_DEGREE, lobe_basis, sphere_grid

_EXACT = ("from_lobes", "to_grid", "from_grid", "degree_sums")


class Correlated(NamedTuple):
    """Both are zero where the density is."""

    scalars: Tensor  # (atoms, hidden)
    tensors: Tensor  # (16, atoms, channels), by spherical harmonic


class Correlation(nn.Module):
    """Mixes densities into channels within each degree, and multiplies those on a spherical grid.

    Rotation invariants of the result, with up to five bodies, feed a small MLP.
    """

    whitening: Tensor
    degrees: Tensor
    from_lobes: Tensor
    to_grid: Tensor
    from_grid: Tensor
    degree_sums: Tensor

    def __init__(
        self, elements: int, densities: int, channels: int, hidden: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        degree_count = MAXIMUM_DEGREE + 1
        invariants = degree_count * channels
        # With one element, `forward` skips them.
        self.center_gains = nn.Parameter(torch.ones(elements, 2, channels), requires_grad=elements > 1)
        self.center_biases = nn.Parameter(torch.zeros(elements, hidden))
        self.density_weights = random_weights(
            generator, degree_count, densities, 3 * channels, fan_in=densities
        )
        self.product_weights = random_weights(generator, degree_count, channels, channels, fan_in=channels)
        self.radial_weights = random_weights(generator, hidden, densities, fan_in=4 * densities)
        self.input_weights = random_weights(generator, 2, hidden, invariants, fan_in=2 * invariants)
        self.hidden_weights = random_weights(generator, hidden, hidden, fan_in=hidden)
        # Set from the training data, and stored with the weights.
        self.register_buffer("whitening", torch.eye(densities).repeat(degree_count, 1, 1) / 4)

        degrees = torch.tensor(DEGREES)
        members = (torch.arange(degree_count)[:, None] == degrees).double()
        exact = lobe_basis()[1], *sphere_grid(), members / members.sum(1, keepdim=True)
        for name, constant in [("degrees", degrees), *zip(_EXACT, exact, strict=True)]:
            self.register_buffer(name, constant, persistent=False)

    def forward(self, density: Tensor, species: Tensor) -> Correlated:
        """From (16, atoms, densities), by spherical harmonic."""
        weights = self.by_harmonic(self.whitening @ self.density_weights).chunk(3, dim=-1)
        left, right, probe = (torch.bmm(density, each) for each in weights)  # (16, atoms, channels)
        if len(self.center_gains) > 1:
            gains = self.center_gains[species]
            left, probe = left * gains[:, 0], probe * gains[:, 1]
        on_grid = transform(self.to_grid, left) * transform(self.to_grid, right)
        product = transform(self.from_grid / 4, on_grid)
        remixed = torch.bmm(product, self.by_harmonic(self.product_weights))
        tensors = right + remixed
        inputs = density[0] @ (self.whitening[0] @ self.radial_weights.T)
        # Three- and four-body invariants, then four- and five-body ones.
        for squares, each in zip(
            (probe * tensors, product * (left + remixed)), self.input_weights, strict=True
        ):
            inputs = inputs + linear(transform(self.degree_sums, squares).transpose(0, 1).flatten(1), each)
        biases = self.center_biases
        return Correlated(self._mlp(inputs + biases[species]) - self._mlp(biases)[species], tensors)

    def by_harmonic(self, by_degree: Tensor) -> Tensor:
        """(4, rows, columns) to (16, rows, columns). As a product, since an index's gradient is a scatter."""
        return transform(self.degree_sums.T.sign(), by_degree)

    def _mlp(self, values: Tensor) -> Tensor:
        first = silu(values)
        return first + silu(linear(first, self.hidden_weights))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {name: getattr(self, name) for name in _EXACT}
        super()._apply(fn, recurse)
        for name, tensor in exact.items():
            setattr(self, name, tensor.to(self.degrees.device))
        return self


def transform(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply `matrix` to the first of three axes."""
    return (matrix.to(values.dtype) @ values.flatten(1)).unflatten(1, values.shape[1:])
