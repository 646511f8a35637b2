"""A small MACE for silicon, to be timed. Its weights are random, which costs the same."""

import mace  # noqa: F401  It prepares torch for e3nn, so it comes first.
import numpy as np
import torch
from e3nn import o3
from mace import modules
from mace.calculators import MACECalculator


def calculator() -> MACECalculator:
    model = modules.MACE(
        r_max=5.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=1,
        hidden_irreps=o3.Irreps("32x0e+32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(1),
        avg_num_neighbors=28.0,
        atomic_numbers=[14],
        correlation=3,
        gate=torch.nn.functional.silu,
    )
    return MACECalculator(models=[model], device="cpu", default_dtype="float32")
