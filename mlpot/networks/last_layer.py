"""How far an atom is from a network's training data, and from that its likely force error and its grade.

The readout is linear, so the gradient of an atom's energy by the readout weights is the atom's features.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.networks.domain import Domain, Surroundings

# In a kernel, a product with every element's matrix is cheaper than looking one up, for up to so many.
_ELEMENTS_AT_ONCE = 5
_COLUMNS = 16


class Calibration(NamedTuple):
    """An atom's distance is `|(features - mean) @ whitening|`, or the domain's if that is larger.

    Its uncertainty is `scale * distance ** power`, and its extrapolation grade
    `(distance / reference) ** (1 / exponent)`, with the tables of its element. All are on the CPU, and in
    float64 but for the digest. The names are part of the model file's format.
    """

    means: Tensor  # (elements, width)
    whitenings: Tensor  # (elements, width, width), upper triangular
    scales: Tensor | None  # (elements,) eV/Å; None if there were no force errors to calibrate on
    power: Tensor  # ()
    weights_digest: Tensor  # (32,) bytes: `digest_of` the network that it was made for
    domain: Domain | None = None  # None in a file of a format before version 4

    def distances(self, features: np.ndarray, atoms: Surroundings) -> np.ndarray:
        """(atoms,) from (atoms, width)."""
        own = mahalanobis(features, atoms.species.numpy(), self.means.numpy(), self.whitenings.numpy())
        return own if self.domain is None else np.maximum(own, self.domain.distances(atoms).numpy())

    def site_distance(self, features: Tensor, atom: Surroundings) -> Tensor:
        """The same for one atom, from (1, width), in operations that a local kernel has."""
        means, whitenings = self.means.to(features.dtype), self.whitenings.to(features.dtype)
        (count, width), species = means.shape, atom.species
        centered = features - means[species]
        if count <= _ELEMENTS_AT_ONCE:
            by_each = (centered @ whitenings.transpose(0, 1).flatten(1)).reshape(count, width)
            squares = (by_each.square().sum(1) * torch.eye(count, dtype=features.dtype)[species]).sum(1)
        else:
            squares = torch.stack(list(_squares_by_lookup(centered, whitenings, species))).sum(0)
        own = squares.sqrt()
        return own if self.domain is None else torch.maximum(own, self.domain.distances(atom))

    def uncertainties(self, distances: np.ndarray, species: np.ndarray) -> np.ndarray | None:
        """(atoms,) eV/Å, if it has them. `species` are indices of elements."""
        return None if self.scales is None else self.scales.numpy()[species] * distances ** self.power.item()

    def grades(self, distances: np.ndarray, species: np.ndarray) -> np.ndarray | None:
        """(atoms,), if it has them."""
        if self.domain is None:
            return None
        return (distances / self.domain.references.numpy()[species]) ** (1 / self.domain.exponent.item())

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a model file."""
        own = {f"uncertainty.{name}": each for name, each in self._asdict().items() if torch.is_tensor(each)}
        domain = {} if self.domain is None else self.domain._asdict()
        return own | {f"domain.{name}": each for name, each in domain.items()}

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor], prefix: str) -> "Calibration | None":
        """The one whose `tensors` these have under `prefix`, if any."""
        try:
            means, whitenings, power, digest = (
                tensors[f"{prefix}uncertainty.{name}"].cpu()
                for name in ("means", "whitenings", "power", "weights_digest")
            )
        except KeyError:
            return None
        scales, keys = (
            tensors.get(f"{prefix}uncertainty.scales"),
            [f"{prefix}domain.{x}" for x in Domain._fields],
        )
        domain = Domain(*(tensors[key].cpu() for key in keys)) if set(keys) <= tensors.keys() else None
        return cls(means, whitenings, None if scales is None else scales.cpu(), power, digest, domain)

    def fits(self, elements: int, width: int) -> bool:
        shapes = (elements, width), (elements, width, width), (elements,), (), (32,)
        own = all(each is None or each.shape == shape for each, shape in zip(self[:5], shapes, strict=True))
        return own and (self.domain is None or self.domain.fits(elements))


def mahalanobis(
    features: np.ndarray, species: np.ndarray, means: np.ndarray, whitenings: np.ndarray
) -> np.ndarray:
    """(atoms,) distances, from (atoms, width), (atoms,) indices of elements, and a calibration's tables."""
    centered, distances = features - means[species], np.empty(len(species))
    for each in np.flatnonzero(np.bincount(species)):
        members = species == each
        distances[members] = np.linalg.norm(centered[members] @ whitenings[each], axis=1)
    return distances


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
