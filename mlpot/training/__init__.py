"""Training with Lightning."""

from mlpot.training.data import StructureDataModule
from mlpot.training.module import PotentialModule

__all__ = ["PotentialModule", "StructureDataModule"]
