"""A SchNet-like model in plain DGL. It knows nothing of mlpot: examples/fit_dgl.yaml makes it a potential.

After K. T. Schütt et al., J. Chem. Phys. 148, 241722 (2018), with filters that go smoothly to zero.
"""

import math

import dgl
import dgl.function as fn
import torch
from torch import nn


class Interaction(nn.Module):
    """Each atom gathers its neighbors' features, through filters that depend on the distance."""

    def __init__(self, width, gaussians):
        super().__init__()
        self.filters = nn.Sequential(nn.Linear(gaussians, width), nn.SiLU(), nn.Linear(width, width))
        self.before = nn.Linear(width, width, bias=False)
        self.after = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, graph, features, basis, envelope):
        with graph.local_scope():
            graph.ndata["h"] = self.before(features)
            graph.edata["w"] = self.filters(basis) * envelope
            graph.update_all(fn.u_mul_e("h", "w", "m"), fn.sum("m", "h"))
            return features + self.after(graph.ndata["h"])


class SchNet(nn.Module):
    """From atomic numbers in ndata["Z"] and distances in edata["d"] to the energy of each graph."""

    def __init__(self, cutoff=5.0, width=64, gaussians=25, interactions=3):
        super().__init__()
        self.cutoff = cutoff
        self.register_buffer("centers", torch.linspace(0, cutoff, gaussians))
        self.embedding = nn.Embedding(100, width)
        self.interactions = nn.ModuleList(Interaction(width, gaussians) for _ in range(interactions))
        self.readout = nn.Sequential(nn.Linear(width, width // 2), nn.SiLU(), nn.Linear(width // 2, 1))

    def forward(self, graph):
        distances = graph.edata["d"].unsqueeze(-1)
        basis = torch.exp(-0.5 * ((distances - self.centers) / self.centers[1]) ** 2)
        envelope = 0.5 * (torch.cos(math.pi * distances / self.cutoff) + 1)
        features = self.embedding(graph.ndata["Z"])
        for interaction in self.interactions:
            features = interaction(graph, features, basis, envelope)
        with graph.local_scope():
            graph.ndata["energy"] = self.readout(features)
            return dgl.sum_nodes(graph, "energy")
