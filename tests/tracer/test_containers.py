"""Structured arrays, arrays of objects, and indices that are computed from the values."""

import math
from collections import defaultdict
from enum import Enum
from functools import singledispatch
from types import MappingProxyType

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline

from mlpot.errors import TraceError
from tests.tracer.tracing import agrees, traced

BEAD = np.dtype([("name", "U2"), ("kind", int), ("xyz", float, 3), ("size", float)])
BONDS = np.rec.fromrecords([(0, 1, 0.3), (1, 3, 0.5)], names="i,j,length")
ON_DEMAND = defaultdict(lambda: math.exp)
READ_ONLY = MappingProxyType({"f": lambda r: math.sin(r)})
SPLINES = np.array([[CubicSpline([0, 0.4, 0.7, 1], [k, 2, 0, 1])] for k in range(2)])


def beads(x):
    made = np.zeros(len(x), BEAD)
    made["xyz"], made["kind"], made["name"] = x, [0, 1, 1, 0], "C"
    made["size"][::2] = x[::2, 0]
    return made


def fields_and_slices(x):
    made = beads(x)
    tail = made[1:]
    tail["size"] += 2 * tail["xyz"][:, 1]
    return made["size"], made[made["kind"] == 1]["xyz"], made[["size", "kind"]]["size"] * made.size


def rows_pass_writes_on(x):
    made = beads(x)
    kept = made[1].copy()
    for bead in made:
        bead["size"] = bead["xyz"] @ bead[2]
    made[0] = "O", 2, x[3], x[1, 1]
    made[2] = made[1]
    _, _, place, size = made[3]
    return made["size"], made["xyz"], place * size, kept["size"] + kept["xyz"]


def attributes(x):
    made = beads(x).view(np.recarray)
    made.xyz = made.xyz**2
    other = np.recarray(2, [("r", float)])
    other.r = np.linalg.norm(made.xyz[BONDS.i] - made[BONDS.j].xyz, axis=1) - BONDS.length
    return other.r, [bond.length * x[bond.i, 0] for bond in BONDS]


def made_from_values(x):
    rows = np.array([(k, x[k, 0] * x[k, 1]) for k in range(4)], dtype=[("k", int), ("r", float)])
    columns = np.rec.fromarrays([np.arange(4), x[:, 2]], names="k,r")
    return rows["r"] * rows["k"], columns.r, np.array([rows[2], rows[0]])["r"], np.zeros_like(rows)["r"]


def moved(x):
    made = beads(x)
    return np.concatenate([np.delete(made, 1), np.roll(made, 1)])["xyz"], np.append(made, made[0])["size"]


def nested(x):
    made = np.zeros((2, 2), [("bead", BEAD), ("weight", float)])
    made["bead"]["xyz"] = x.reshape(2, 2, 3)
    made[1, 0]["weight"] = x[0, 0]
    return made.reshape(-1)["bead"]["xyz"].T * made["weight"].ravel()


def table_of_parameters(x):
    kinds = BONDS.flatten().astype(BONDS.dtype)
    return (
        x[:2, 0] * kinds["length"] * isinstance(BONDS, np.ndarray),
        beads(x)[..., 1:]["xyz"],
        x * BONDS[1].item()[2],
    )


def filled_on_demand(x):
    ON_DEMAND.clear()
    return ON_DEMAND["first"](x[0, 0])


class Decay(Enum):
    SLOW = 0.5

    def at(self, r):
        return math.exp(-self.value * r)


@singledispatch
def falling(r):
    return math.exp(-r)


falling.register(np.ndarray, lambda r: np.exp(-2 * r))


def code_in_objects_without_a_copy(x):
    return Decay.SLOW.at(x[0, 0]), READ_ONLY["f"](x[0, 1]), falling(x[1, 0]), falling(x[2])


def splines_by_type(x):
    return SPLINES[1, 0](x), SPLINES[:, 0][0](x)


def several_indices(x):
    grid = np.arange(36.0).reshape(3, 4, 3)
    a, b, c = (x[0] * 3).astype(int)
    picked = grid[a, b, c], grid[a, :, c], grid[..., b, ::-1], grid[None, 1, a], grid[a, [0, 2], 1]
    return *(each * x[1, 0] for each in picked), x[a, c], grid[0, :, [a, b]] * x[2, 0]


def writes_at_several_indices(x):
    grid, rows = np.zeros((3, 3)), np.zeros((3, 3))
    for point in x:
        index = tuple((point[:2] * 3).astype(int))
        grid[index] += point[2]
        rows[index[0]][index[1]] += point[0]
        np.add.at(grid, index[::-1], point[1])
    return grid, rows


@pytest.mark.parametrize(
    "function",
    [
        *(fields_and_slices, rows_pass_writes_on, attributes, made_from_values, moved, nested),
        code_in_objects_without_a_copy,
        *(table_of_parameters, filled_on_demand, splines_by_type, several_indices, writes_at_several_indices),
    ],
)
def test_it_traces_to_one_graph(function):
    agrees(function, 0, graph="required")


def test_records_that_are_sorted_and_chosen_by_value():
    def function(x):
        made = beads(x)
        made["size"] = x[:, 2]
        chosen = made[made["size"] > 0.5]
        made.sort(order="size")
        return made["xyz"], chosen["xyz"], made[np.argmax(x[:, 0])]["xyz"]

    agrees(function, 0)


@pytest.mark.parametrize("use", [lambda made: made.view(float), np.unique, lambda made: made.tobytes()])
def test_the_memory_of_traced_records_is_not_handed_out(use):
    def function(x):
        made = np.zeros(4, [("r", float)])
        made["r"] = x[:, 0]
        return use(made)

    with pytest.raises(TraceError):
        traced(function, torch.ones(4, 3, dtype=torch.float64))
