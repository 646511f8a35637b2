"""The gradient of a weight matrix as the two thin factors that it is the product of.

A loss that holds derivatives multiplies by each matrix many times. Autograd would form one outer product for
each use and each sample, and add them up; joined, the factors need a single product.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

# For each kind of node and each of its matrix operands: the other operand, and whether that is on the left.
_PRODUCTS = {
    "MmBackward0": {0: ("_saved_mat2", False), 1: ("_saved_self", True)},
    "AddmmBackward0": {1: ("_saved_mat2", False), 2: ("_saved_mat1", True)},
}


class _Use(NamedTuple):
    node: Any
    other: Tensor
    other_is_left: bool
    is_transposed: bool


def factored_gradients(loss: Tensor, weights: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """For each leaf: `(gradient,)`; or `(a, b)`, where the gradient is `a.T @ b`; or `()` if it is unused."""
    if not loss.requires_grad:
        return [() for _ in weights]
    users, leaves = _users(loss.grad_fn)
    uses = [
        _uses(leaves[id(weight)], users, False) if id(weight) in leaves and _is_matrix(weight) else None
        for weight in weights
    ]
    whole = [weight for weight, found in zip(weights, uses, strict=True) if found is None]
    nodes = list(dict.fromkeys(use.node for found in uses for use in found or ()))
    targets: list[Any] = [*whole, *(GradientEdge(node, 0) for node in nodes)]
    results = torch.autograd.grad(loss, targets, allow_unused=True)
    gradients, cotangents = iter(results), dict(zip(nodes, results[len(whole) :], strict=True))
    factors: list[tuple[Tensor, ...]] = []
    for found in uses:
        if found is None:
            factors.append(() if (gradient := next(gradients)) is None else (gradient,))
        else:
            pairs = [_factors(use, cotangents[use.node]) for use in found if cotangents[use.node] is not None]
            factors.append(tuple(torch.cat(side) for side in zip(*pairs, strict=True)))
    return factors


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.is_floating_point()


def _users(root: Any) -> tuple[dict[Any, list[tuple[Any, int]]], dict[int, Any]]:
    """For each node, those that take it and as which operand; and the node of each leaf, by the leaf's id."""
    users: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
    leaves, waiting = {}, [] if root is None else [root]
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = node
        for operand, (source, _) in enumerate(node.next_functions):
            if source is not None:
                if source not in users:
                    waiting.append(source)
                users[source].append((node, operand))
    return users, leaves


def _uses(node: Any, users: dict[Any, list[tuple[Any, int]]], is_transposed: bool) -> list[_Use] | None:
    """None unless all that is done with it is to transpose it and multiply by it."""
    found = []
    for user, operand in users[node]:
        kind = type(user).__name__
        if kind == "TBackward0" and (further := _uses(user, users, not is_transposed)) is not None:
            found += further
        elif operand in _PRODUCTS.get(kind, ()) and getattr(user, "_saved_alpha", 1) == 1:
            name, other_is_left = _PRODUCTS[kind][operand]
            found.append(_Use(user, getattr(user, name).detach(), other_is_left, is_transposed))
        else:
            return None
    return found or None


def _factors(use: _Use, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    first, second = (use.other, cotangent) if use.other_is_left else (cotangent.T, use.other.T)
    return (second, first) if use.is_transposed else (first, second)
