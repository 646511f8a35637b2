"""Training with Lightning."""

from mlpot.training.data import StructureDataModule
from mlpot.training.module import PotentialModule
from mlpot.training.stopping import TrainingStopped

__all__ = ["PotentialModule", "StructureDataModule", "TrainingStopped"]
