"""Models as people write them for DGL. Each reads ndata Z and pos, and edata d, r and offset."""

import dgl
import dgl.function as fn
import torch
from dgl.nn import (
    AvgPooling,
    CFConv,
    EGNNConv,
    GATConv,
    GlobalAttentionPooling,
    GraphConv,
    MaxPooling,
    SumPooling,
)
from dgl.nn.functional import edge_softmax
from torch import nn

WIDTH = 4


class Base(nn.Module):
    def __init__(self, sharpness=1.0):
        super().__init__()
        self.sharpness = sharpness
        self.embedding = nn.Embedding(20, WIDTH)
        self.radial = nn.Linear(1, WIDTH)
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, g):
        g.ndata["h"] = self.embedding(g.ndata["Z"])
        g.edata["w"] = torch.sin(self.sharpness * self.radial(self.distances(g)[:, None]))
        return self.energy(g)

    def distances(self, g):
        return g.edata["d"]

    def energy(self, g):
        return self.readout(torch.tanh(self.gathered(g)))

    def gathered(self, g):
        g.update_all(fn.u_mul_e("h", "w", "m"), fn.sum("m", "x"))
        return g.ndata["x"]


class Reductions(Base):
    def gathered(self, g):
        g.update_all(fn.u_add_e("h", "w", "m"), fn.mean("m", "mean"))
        g.update_all(fn.u_mul_e("h", "w", "m"), fn.max("m", "max"))
        g.update_all(fn.e_sub_v("w", "h", "m"), fn.min("m", "min"))
        g.apply_edges(fn.u_dot_v("mean", "max", "dot"))
        g.update_all(fn.u_div_e("h", "d", "m"), fn.sum("m", "x"), lambda nodes: {"x": nodes.data["x"] / 9})
        spread = dgl.ops.copy_e_sum(g, dgl.ops.e_mul_u(g, g.edata["dot"], g.ndata["min"]))
        return g.ndata["x"] + spread / (1 + g.in_degrees() + g.out_degrees())[:, None] / 9


class EdgeFunctions(Base):
    def gathered(self, g):
        with g.local_scope():
            g.apply_edges(lambda edges: {"w": edges.data["w"] / edges.data["r"].norm(dim=1, keepdim=True)})
            g.update_all(self.message, fn.mean("m", "h"))
            g.apply_nodes(lambda nodes: {"h": nodes.data["h"] ** 2})
            inner = g.ndata["h"]
        return inner + super().gathered(g.local_var()) / 9

    def message(self, edges):
        return {"m": torch.cos(edges.src["h"] - 2 * edges.dst["h"]) * edges.data["w"]}


class Attention(Base):
    def gathered(self, g):
        g.edata["w"] = (
            edge_softmax(g, 3 * g.edata["w"]) + edge_softmax(g, g.edata["d"], norm_by="src")[:, None]
        )
        return super().gathered(g)


class Layers(Base):
    def __init__(self):
        super().__init__()
        self.filtered = CFConv(WIDTH, WIDTH, WIDTH, WIDTH)
        self.attention = GATConv(WIDTH, WIDTH, 2, allow_zero_in_degree=True)
        self.mixing = GraphConv(WIDTH, WIDTH, allow_zero_in_degree=True)

    def gathered(self, g):
        return self.mixing(g, self.attention(g, self.filtered(g, g.ndata["h"], g.edata["w"])).mean(1))


class Readouts(Base):
    def __init__(self):
        super().__init__()
        self.pools = nn.ModuleList(
            [SumPooling(), AvgPooling(), MaxPooling(), GlobalAttentionPooling(nn.Linear(WIDTH, 1))]
        )

    def energy(self, g):
        g.edata["w"] = g.edata["w"] + dgl.broadcast_edges(g, dgl.mean_edges(g, "w"))
        g.edata["share"] = dgl.softmax_edges(g, "w")
        x = torch.tanh(self.gathered(g) / 9 + dgl.broadcast_nodes(g, dgl.max_edges(g, "w")))
        pooled = sum(pool(g, x) for pool in self.pools) + dgl.sum_edges(g, "w", "share")
        return torch.squeeze(self.readout(pooled) / g.batch_num_nodes()[:, None])


class Normalized(Base):
    def __init__(self, track_running_stats=True):
        super().__init__()
        self.edges = nn.Sequential(
            nn.BatchNorm1d(WIDTH, track_running_stats=track_running_stats), nn.Dropout()
        )

    def gathered(self, g):
        g.edata["w"] = self.edges(g.edata["w"])
        return super().gathered(g)


class Offsets(Base):
    def distances(self, g):
        source, destination = g.edges()
        vectors = g.ndata["pos"][destination] + g.edata["offset"] - g.ndata["pos"][source]
        return vectors.square().sum(1).sqrt()


class PositionsAlone(Base):
    def __init__(self):
        super().__init__()
        self.layer = EGNNConv(WIDTH, WIDTH, WIDTH, WIDTH)

    def gathered(self, g):
        return self.layer(g, g.ndata["h"], g.ndata["pos"], g.edata["w"])[0]


class OwnForces(Base):
    def forward(self, g):
        g.edata["r"] = vectors = g.edata["r"].clone().detach().requires_grad_(True)
        energies = super().forward(g)
        (g.edata["pull"],) = torch.autograd.grad(energies.sum(), vectors, create_graph=self.training)
        g.update_all(fn.copy_e("pull", "m"), fn.sum("m", "forces"))
        return {"forces": -2 * g.ndata["forces"], "energy": energies}

    def distances(self, g):
        return g.edata["r"].norm(dim=1)


class OwnBackward(Offsets):
    def forward(self, g):
        g.ndata["pos"] = positions = g.ndata["pos"].detach()
        positions.requires_grad = True
        energies = super().forward(g)
        energies.sum().backward()
        return energies, -positions.grad


class SinglePrecision(Base):
    def distances(self, g):
        return g.edata["d"].float()

    def gathered(self, g):
        return super().gathered(g) @ torch.eye(WIDTH)


class OneGraph(Base):
    def energy(self, g):
        return super().energy(g).sum() ** 2


class Mailbox(Base):
    def gathered(self, g):
        g.update_all(fn.u_mul_e("h", "w", "m"), self.spread)
        return g.ndata["x"]

    def spread(self, nodes):
        return {"x": nodes.mailbox["m"].logsumexp(1)}


class MailboxAttention(Mailbox):
    def gathered(self, g):
        g.edata["w"] = 5 * edge_softmax(g, 3 * g.edata["w"])
        return super().gathered(g)

    def energy(self, g):
        g.ndata["e"] = super().energy(g)
        return dgl.max_nodes(g, "e")


class Angles(Base):
    def gathered(self, g):
        lines = g.line_graph(shared=True)
        lines.apply_edges(fn.u_dot_v("r", "r", "cosine"))
        lines.update_all(fn.u_mul_e("w", "cosine", "m"), fn.mean("m", "w"))
        g.edata["w"] = lines.ndata["w"]
        return super().gathered(g)


class OwnScatter(Base):
    """Its last layer starts at zero, so at first the padding would change nothing."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.readout.weight)

    def gathered(self, g):
        return torch.zeros_like(g.ndata["h"]).index_add(0, g.edges()[1], g.edata["w"])


class EdgeCount(Base):
    def gathered(self, g):
        return super().gathered(g) * g.num_nodes() / g.num_edges()


class Branching(Base):
    def distances(self, g):
        return g.edata["d"] / 2 if g.edata["d"].min() < 0.5 else g.edata["d"]


class NeedsNeighbors(Base):
    def __init__(self):
        super().__init__()
        self.mixing = GraphConv(WIDTH, WIDTH)

    def gathered(self, g):
        return self.mixing(g, super().gathered(g))


class Detached(Base):
    def distances(self, g):
        return g.edata["d"] + g.edata["d"].detach()


class Random(Base):
    def gathered(self, g):
        return nn.functional.dropout(super().gathered(g))


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x.detach()
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class OnceDifferentiable(Base):
    def distances(self, g):
        return _Square.apply(g.edata["d"])


class Arguments(nn.Module):
    """Takes its features beside the graph, with the distances as a column."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, WIDTH)
        self.centers = nn.Parameter(torch.linspace(1, 3, 5), requires_grad=False)
        self.layer = CFConv(WIDTH, 5, WIDTH, 1)

    def forward(self, g, node_types, distances):
        basis = torch.exp(-((distances - self.centers) ** 2))
        with g.local_scope():
            g.ndata["e"] = self.layer(g, self.embedding(node_types), basis)
            return dgl.readout_nodes(g, "e")
