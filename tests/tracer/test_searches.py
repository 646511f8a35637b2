"""A graph with a neighbor search in it holds for as long as the search gives the same, and no longer."""

import numpy as np
import pytest
import torch
import vesin
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import NeighborList, NewPrimitiveNeighborList, neighbor_list
from scipy.spatial import KDTree, cKDTree

import mlpot
from mlpot.compiler.scalar.graph import record_graph
from mlpot.tracer.call import tracing
from tests.compiler.test_scalar_graph import evaluated
from tests.helpers import used_kernels
from tests.tracer.tracing import agrees

CELL = np.array([[1.0, 0, 0], [0.2, 0.9, 0], [0, 0.1, 1.1]])
RANGE = 0.6


def atoms_at(x, pbc=True):
    """A fifth row strains the cell."""
    return Atoms("HHeHHe", x[:4], cell=CELL * (1 + x[4]) if len(x) > 4 else CELL, pbc=pbc)


def by_ase(x):
    return neighbor_list("d", atoms_at(x, False), RANGE).sum()


def by_elements(x):
    return neighbor_list("d", atoms_at(x, [1, 1, 0]), {("H", "He"): RANGE, (1, 1): 0.4}).sum()


def by_kept_list(x, **options):
    atoms, total = atoms_at(x), 0
    near = NeighborList([0.2, 0.3, 0.3, 0.25], skin=0.02, self_interaction=False, **options)
    near.update(atoms)
    for i in range(4):
        j, shifts = near.get_neighbors(i)
        total += np.sum((atoms.positions[j] + shifts @ atoms.cell - atoms.positions[i]) ** 2)
    return total


def by_binned_list(x):
    return by_kept_list(x, primitive=NewPrimitiveNeighborList, bothways=True)


def by_matscipy(x):
    from matscipy.neighbours import first_neighbours, neighbour_list, triplet_list

    i, r = neighbour_list("id", atoms_at(x), {(1, 2): RANGE, (2, 2): 0.5})
    first, second = triplet_list(first_neighbours(4, i), r, 0.55)
    return r.sum() + r[first] @ r[second]


def by_vesin(x):
    return (
        vesin.NeighborList(cutoff=RANGE, full_list=False)
        .compute(x[:4], atoms_at(x).cell.array, True, "d")[0]
        .sum()
    )


def by_tree_pairs(x):
    i, j = cKDTree(x[:4] % 1, boxsize=1).query_pairs(0.5, output_type="ndarray").T
    return np.sum((x[i] - x[j]) ** 2)


def by_balls(x):
    tree = KDTree(x)
    balls = [*tree.query_ball_point(x[:2], RANGE), *tree.query_ball_tree(KDTree(x[2:]), 0.5)]
    return sum(np.sum(x[ball] ** 2) for ball in balls)


def by_nearest(x):
    return np.sum(cKDTree(x[1:]).query(x[:1], 2)[0] * [1, 2])


def by_sparse_distances(x):
    first, second = cKDTree(x[:2]), cKDTree(x[2:])
    records, matrix = (
        first.sparse_distance_matrix(second, RANGE, output_type=k) for k in ("ndarray", "coo_matrix")
    )
    return records["v"] @ records["i"] + matrix.data @ matrix.col + np.sum(matrix.toarray() ** 2)


def by_sorted_keys(x):
    return x[np.lexsort((x[:4, 0], x[:4, 1] > 0.5)), 2] @ np.arange(4)


SEARCHES = [by_ase, by_elements, by_kept_list, by_binned_list, by_matscipy, by_vesin]
SEARCHES += [by_tree_pairs, by_balls, by_nearest, by_sparse_distances, by_sorted_keys]


@pytest.mark.parametrize("function", SEARCHES)
def test_a_graph_is_right_wherever_its_guards_hold(function):
    if function is by_matscipy:
        pytest.importorskip("matscipy")
    agrees(function, 0)

    def traced(x):
        with tracing(function, x.dtype, x.device) as (tracer, rebind):
            return tracer.tensor(rebind(function)(tracer.wrap(x)))

    random = np.random.default_rng(0)
    start = np.concatenate([random.uniform(0.1, 0.9, (4, 3)), np.zeros((1, 3))])
    graph, held = record_graph(traced, [torch.tensor(start)]), []
    for size in np.geomspace(1e-4, 0.3, 60):
        x = start + random.normal(0, size, start.shape) * (random.random((5, 1)) < 0.5)
        values = evaluated(graph, torch.tensor(x))
        held.append(all(values[node] == value for node, value in graph.guards))
        if held[-1]:
            assert values[int(graph.outputs[0])] == pytest.approx(function(x), abs=1e-12)
    assert all(held[:10])
    assert not all(held)


def test_a_pair_from_far_away_is_noticed():
    def traced(x):
        with tracing(by_ase, x.dtype, x.device) as (tracer, rebind):
            atoms = rebind(atoms_at)(tracer.wrap(x))
            return tracer.tensor(rebind(neighbor_list)("d", atoms, 0.12).sum())

    start = np.array([[0, 0, 0], [0.05, 0, 0], [0.5, 0.5, 0.5], [0, 0, 0.5], [0, 0, 0]])
    graph = record_graph(traced, [torch.tensor(start)])
    for row, place in [(2, [0, 0.05, 0.5]), (4, [0, 0, -0.54])]:
        x = start.copy()
        x[row] = place
        assert len(neighbor_list("d", atoms_at(x), 0.12)) > 2
        values = evaluated(graph, torch.tensor(x))
        assert any(values[node] != value for node, value in graph.guards)


def over_a_list(atoms):
    return np.sum((3.2 - neighbor_list("d", atoms, 3.2)) ** 3) / 2


def over_a_tree(x):
    i, j = cKDTree(x).query_pairs(3.2, output_type="ndarray").T
    return np.sum((3.2 - np.linalg.norm(x[i] - x[j], axis=1)) ** 3)


@pytest.mark.slow
@pytest.mark.parametrize("function", [over_a_list, over_a_tree])
def test_with_a_cutoff_a_search_gives_way_to_a_kernel(function):
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.05)
    calculator = mlpot.MLPotCalculator(mlpot.wrap(function, cutoff=3.2), compile=True)
    assert calculator.get_potential_energy(atoms) == pytest.approx(over_a_list(atoms), rel=1e-12)
    assert used_kernels(calculator)
