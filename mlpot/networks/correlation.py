"""The work on one atom that both networks share: from its neighbor density to many-body features."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from mlpot.core.potential import MixedPrecision
from mlpot.errors import InputError
from mlpot.networks.base import Pairs, random_weights
from mlpot.networks.basis import (
    DEGREES,
    PARITIES,
    PRODUCT_DEGREE,
    degrees_up_to,
    lobe,
    lobe_basis,
    sphere_grid,
    spherical_harmonics,
)
from mlpot.networks.sharing import sharing

_HARMONICS = (PRODUCT_DEGREE + 1) ** 2


class Correlated(NamedTuple):
    """Both are zero where the density is."""

    scalars: Tensor  # (atoms, hidden)
    tensors: Tensor  # (16, atoms, channels), by spherical harmonic


class Angular(NamedTuple):
    """Functions of each pair's direction that span the harmonics: those themselves, or lobes."""

    values: Tensor
    from_lobes: Tensor | None

    def to_harmonics(self, sums: Tensor) -> Tensor:
        """From (atoms, functions, features) sums over the values, to (harmonics, atoms, features)."""
        sums = sums.transpose(0, 1)
        return sums if self.from_lobes is None else transform(self.from_lobes, sums)

    def from_harmonics(self, coefficients: Tensor) -> Tensor:
        """The other way, for an expansion that is to be evaluated along the pairs."""
        own = coefficients if self.from_lobes is None else transform(self.from_lobes.T, coefficients)
        return own.transpose(0, 1)


class Correlation(MixedPrecision):
    """Mixes densities into channels within each degree, and multiplies those on a spherical grid.

    Rotation invariants of the result, with up to five bodies, feed a small MLP. With `degree` 4, that degree
    adds three-body invariants alone, which costs little. It is the lowest that sees a cubic crystal's shape.
    """

    # Rounded to float32, these would spoil rotation invariance after a later cast to float64.
    _kept_in_float64 = ("lobe_axes", "from_lobes", "to_grid", "from_grid", "degree_sums")
    whitening: Tensor
    lobe_axes: Tensor
    from_lobes: Tensor
    to_grid: Tensor
    from_grid: Tensor
    degree_sums: Tensor

    def __init__(
        self,
        elements: Sequence[int],
        densities: int,
        degree: int,
        channels: int,
        hidden: int,
        generator: torch.Generator,
        shares: bool,
    ) -> None:
        super().__init__()
        if degree not in (PRODUCT_DEGREE, PRODUCT_DEGREE + 1):
            raise InputError(f"degree must be {PRODUCT_DEGREE} or {PRODUCT_DEGREE + 1}, not {degree!r}")
        self.degree, count = degree, PRODUCT_DEGREE + 1
        random = partial(random_weights, generator)
        # With one element, `forward` skips them.
        self.center_gains = nn.Parameter(
            torch.full((len(elements), 2, channels), float(not shares)), requires_grad=len(elements) > 1
        )
        self.center_biases = nn.Parameter(torch.zeros(len(elements), hidden))
        self.center_gains_sharing = sharing(elements, self.center_gains, generator, shares)
        self.center_biases_sharing = sharing(elements, self.center_biases, generator, shares)
        self._shares = shares
        self.density_weights = random(count, densities, 3 * channels, fan_in=densities)
        self.product_weights = random(count, channels, channels, fan_in=channels)
        self.radial_weights = random(hidden, densities, fan_in=4 * densities)
        self.input_weights = random(2, hidden, count * channels, fan_in=2 * count * channels)
        self.hidden_weights = random(hidden, hidden, fan_in=hidden)
        if degree > PRODUCT_DEGREE:
            self.top_density_weights = random(densities, 2 * channels, fan_in=densities)
            self.top_input_weights = random(channels, hidden, fan_in=8 * channels)
        # Set from the training data, and stored with the weights.
        self.register_buffer("whitening", torch.eye(densities).repeat(degree + 1, 1, 1) / 4)

        members = (torch.arange(degree + 1)[:, None] == degrees_up_to(degree)).double()
        exact = *lobe_basis(degree), *sphere_grid(), members / members.sum(1, keepdim=True)
        for name, constant in zip(self._kept_in_float64, exact, strict=True):
            self.register_buffer(name, constant, persistent=False)

    def angular(self, pairs: Pairs, axis: int) -> Angular:
        """With the functions on a new `axis`: 1 or 2."""
        if pairs.unrolled:
            return Angular(spherical_harmonics(pairs.directions, self.degree, axis), None)
        axes = self.lobe_axes.to(pairs.fractions.dtype)
        both = zip(pairs.directions, axes[..., None] if axis == 1 else axes, strict=True)
        x, y, z = (component.unsqueeze(axis) * along for component, along in both)
        return Angular(lobe(x + y + z, self.degree), self.from_lobes)

    def derived(self) -> dict[str, Tensor]:
        """All that is computed from the weights alone, which kernels for training take as it is."""
        whitening, biases = self.whitening, self.center_biases_sharing(self.center_biases)
        found = {
            "mixing": whitening[: PRODUCT_DEGREE + 1] @ self.density_weights,
            "radial": whitening[0] @ self.radial_weights.T,
            "gains": 1 + self.center_gains_sharing(self.center_gains) if self._shares else self.center_gains,
            "biases": biases,
            "alone": self._mlp(biases),
        }
        return found | (
            {"top": whitening[-1] @ self.top_density_weights} if self.degree > PRODUCT_DEGREE else {}
        )

    def forward(self, density: Tensor, species: Tensor) -> Correlated:
        """From (harmonics, atoms, densities)."""
        derived, (low, *top) = self.derived(), density.split(_HARMONICS)
        weights = self.by_harmonic(derived["mixing"]).chunk(3, dim=-1)
        left, right, probe = (torch.bmm(low, each) for each in weights)  # (16, atoms, channels)
        if len(self.center_gains) > 1:
            gains = derived["gains"][species]
            left, probe = left * gains[:, 0], probe * gains[:, 1]
        product = self._product(left, right)
        remixed = torch.bmm(product, self.by_harmonic(self.product_weights))
        tensors = right + remixed
        inputs = low[0] @ derived["radial"]
        # Three- and four-body invariants, then four- and five-body ones.
        for squares, each in zip(
            (probe * tensors, product * (left + remixed)), self.input_weights, strict=True
        ):
            inputs = inputs + linear(transform(self._product_sums, squares).transpose(0, 1).flatten(1), each)
        if self.degree > PRODUCT_DEGREE:
            first, second = (top[0] @ each for each in derived["top"].chunk(2, dim=-1))
            inputs = inputs + (first * second).mean(0) @ self.top_input_weights
        return Correlated(self._mlp(inputs + derived["biases"][species]) - derived["alone"][species], tensors)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """A quarter of it. Even and odd parts are multiplied apart, which halves the work."""
        (left_even, left_odd), (right_even, right_odd) = (
            map(transform, self.to_grid.split(PARITIES, 1), each.split(PARITIES)) for each in (left, right)
        )
        parts = left_even * right_even + left_odd * right_odd, left_even * right_odd + left_odd * right_even
        return torch.cat(list(map(transform, (self.from_grid / 4).split(PARITIES), parts)))

    @property
    def _product_sums(self) -> Tensor:
        return self.degree_sums[: PRODUCT_DEGREE + 1, :_HARMONICS]

    def by_harmonic(self, by_degree: Tensor) -> Tensor:
        """(4, rows, columns) to (16, rows, columns). Not by an index, whose gradient is a scatter."""
        parts = by_degree.unbind()
        return torch.cat([parts[each].expand(2 * each + 1, -1, -1) for each in DEGREES[: len(parts)]])

    def _mlp(self, values: Tensor) -> Tensor:
        first = silu(values)
        return first + silu(linear(first, self.hidden_weights))


def transform(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply `matrix` to the first of three axes."""
    return (matrix.to(values.dtype) @ values.flatten(1)).unflatten(1, values.shape[1:])
