"""An atom's likely force error, from how unusual the gradient of its energy by the readout weights is.

The readout is linear, so that gradient is the atom's features.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# In a kernel, a product with every element's matrix is cheaper than looking one up, for up to so many.
_ELEMENTS_AT_ONCE = 5
_COLUMNS = 16


class Calibration(NamedTuple):
    """An uncertainty is `scale * |(features - mean) @ whitening| ** power`, with the element's own three.

    All are on the CPU, and in float64 but for the digest. The names are part of the model file's format.
    """

    means: Tensor  # (elements, width)
    whitenings: Tensor  # (elements, width, width), upper triangular
    scales: Tensor  # (elements,) eV/Å
    power: Tensor  # ()
    weights_digest: Tensor  # (32,) bytes: `digest_of` the network that it was made for

    def uncertainties(self, features: np.ndarray, species: np.ndarray) -> np.ndarray:
        """(atoms,) eV/Å, from (atoms, width) and (atoms,) indices of elements."""
        centered, whitenings = features - self.means.numpy()[species], self.whitenings.numpy()
        squares = np.empty(len(species))
        for each in np.flatnonzero(np.bincount(species)):
            members = species == each
            squares[members] = np.square(centered[members] @ whitenings[each]).sum(1)
        return self.scales.numpy()[species] * squares ** (self.power.item() / 2)

    def site_uncertainty(self, features: Tensor, species: Tensor) -> Tensor:
        """The same for one atom, from (1, width) and (1,), in operations that a local kernel has."""
        means, whitenings, scales = (table.to(features.dtype) for table in self[:3])
        (count, width), centered = means.shape, features - means[species]
        if count <= _ELEMENTS_AT_ONCE:
            by_each = (centered @ whitenings.transpose(0, 1).flatten(1)).reshape(count, width)
            squares = (by_each.square().sum(1) * torch.eye(count, dtype=features.dtype)[species]).sum(1)
        else:
            squares = torch.stack(list(_squares_by_lookup(centered, whitenings, species))).sum(0)
        return scales[species] * squares ** (self.power.item() / 2)

    def fits(self, elements: int, width: int) -> bool:
        shapes = (elements, width), (elements, width, width), (elements,), (), (32,)
        return tuple(tensor.shape for tensor in self) == shapes


def _squares_by_lookup(centered: Tensor, whitenings: Tensor, species: Tensor) -> Iterator[Tensor]:
    """In blocks of columns, to leave out most of the zeros below the diagonal."""
    for start in range(0, centered.shape[1], _COLUMNS):
        block = whitenings[:, : start + _COLUMNS, start : start + _COLUMNS]
        # A kernel looks entries up four at a time, if they are laid out so.
        table = block if block[0].numel() % 4 else block.reshape(len(block), -1, 4)
        yield (centered[:, : start + _COLUMNS] @ table[species].reshape(block.shape[1:])).square().sum(1)


def digest_of(weights: Mapping[str, Tensor]) -> Tensor:
    """It changes with any training, and not with the device or with a cast between float32 and float64."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].detach().cpu().float().numpy().tobytes())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
