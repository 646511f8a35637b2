"""A user's DGL module."""

import dgl.function as fn
import torch


class Messages(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, width)
        self.filter = torch.nn.Linear(1, width)
        self.readout = torch.nn.Linear(width, 1)

    def forward(self, graph):
        distances = graph.edata["d"]
        with graph.local_scope():
            graph.ndata["h"] = self.embedding(graph.ndata["kind"])
            graph.edata["w"] = torch.sin(self.filter(distances)) * (1 - distances / 4.0) ** 2
            graph.update_all(fn.u_mul_e("h", "w", "m"), fn.sum("m", "h"))
            return self.readout(torch.tanh(graph.ndata["h"]))[:, 0]
