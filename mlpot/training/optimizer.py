"""Muon for weight matrices and Adam for the rest, in one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlpot.legacy.base import WrappedFunction
from mlpot.networks.local import LocalNetwork
from mlpot.potential import Potential

_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.99
# A quintic that drives all singular values toward one (K. Jordan et al., "Muon", 2024).
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Nearly the orthogonal factor of each matrix in (..., rows, columns), by Newton-Schulz iteration."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).reshape(-1, *sorted(matrices.shape[-2:]))
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-20)
    linear, cubic, quintic = _QUINTIC
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if tall else x).reshape(matrices.shape)


class MuonWithAdam(torch.optim.Optimizer):
    """`torch.optim.Muon` takes no stacks of matrices, and iterates in bfloat16, which is slow on CPUs."""

    def __init__(self, potential: Potential, learning_rate: float, weight_decay: float) -> None:
        groups: dict[tuple[bool, float], list[Tensor]] = {}
        for term in potential.terms:
            for name, parameter in term.named_parameters():
                if parameter.requires_grad and not any(
                    parameter is p for group in groups.values() for p in group
                ):
                    groups.setdefault(_treatment(term, name), []).append(parameter)
        super().__init__(
            [
                {
                    "params": parameters,
                    "matrix": matrix,
                    "peak_lr": scale * learning_rate,
                    "lr": scale * learning_rate,
                }
                for (matrix, scale), parameters in groups.items()
            ],
            {"weight_decay": weight_decay},
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(
                        steps=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter)
                    )
                state["steps"] += 1
                state["mean"].lerp_(parameter.grad, 1 - _MOMENTUM)
                if group["matrix"]:
                    direction = orthogonalize(parameter.grad.lerp(state["mean"], _MOMENTUM))
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    # This factor gives the step about the root mean square of one of Adam's.
                    parameter.sub_(direction, alpha=group["lr"] * 0.2 * max(parameter.shape[-2:]) ** 0.5)
                else:
                    state["square"].lerp_(parameter.grad.square(), 1 - _SECOND_MOMENTUM)
                    spread = (state["square"] / (1 - _SECOND_MOMENTUM ** state["steps"])).sqrt_().add_(1e-12)
                    parameter.addcdiv_(
                        state["mean"], spread, value=-group["lr"] / (1 - _MOMENTUM ** state["steps"])
                    )
        return loss


def _treatment(term: Potential, name: str) -> tuple[bool, float]:
    """Whether a parameter takes Muon's step, and the factor on its learning rate."""
    if isinstance(term, WrappedFunction):
        # Physical constants differ by orders of magnitude, so each moves in proportion to its first value.
        return False, term._initial_size(name)
    return isinstance(term, LocalNetwork) and name.endswith("_weights"), 1.0
