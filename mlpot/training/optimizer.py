"""Muon for weight matrices and Adam for the rest, in one optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlpot.legacy.base import WrappedFunction
from mlpot.networks.local import LocalNetwork
from mlpot.potential import Potential

_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.99
# Each step for so many parameters of one function takes an eigendecomposition of that size.
_MOST_TOGETHER = 64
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
        groups: dict[str, dict[Tensor, float]] = {}
        for term in potential.terms:
            for name, parameter in term.named_parameters():
                if parameter.requires_grad and not any(parameter in group for group in groups.values()):
                    rule, size = _treatment(term, name)
                    groups.setdefault(rule, {})[parameter] = size
        super().__init__(
            [
                {"params": list(group), "sizes": list(group.values()), "rule": rule}
                for rule, group in groups.items()
            ],
            {"weight_decay": weight_decay, "lr": learning_rate, "peak_lr": learning_rate},
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            present = [
                pair for pair in zip(group["params"], group["sizes"], strict=True) if pair[0].grad is not None
            ]
            if group["rule"] == "together" and present:
                self._step_together(group["params"], group["sizes"], group["lr"])
                continue
            for parameter, size in present:
                self._step_alone(parameter, size * group["lr"], group)
        return loss

    def _averaged(self, parameter: Tensor, gradient: Tensor, square_shape: Sequence[int]) -> dict[str, Any]:
        """The state of `parameter`, with `gradient` taken into its mean."""
        state = self.state[parameter]
        if not state:
            state.update(steps=0, mean=torch.zeros_like(gradient), square=gradient.new_zeros(square_shape))
        state["steps"] += 1
        state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        return state

    def _step_alone(self, parameter: Any, rate: float, group: dict[str, Any]) -> None:
        state = self._averaged(parameter, parameter.grad, parameter.shape)
        if group["rule"] == "muon":
            direction = orthogonalize(parameter.grad.lerp(state["mean"], _MOMENTUM))
            parameter.mul_(1 - rate * group["weight_decay"])
            # This factor gives the step about the root mean square of one of Adam's.
            parameter.sub_(direction, alpha=rate * 0.2 * max(parameter.shape[-2:]) ** 0.5)
        else:
            state["square"].lerp_(parameter.grad.square(), 1 - _SECOND_MOMENTUM)
            spread = (state["square"] / (1 - _SECOND_MOMENTUM ** state["steps"])).sqrt_().add_(1e-12)
            parameter.addcdiv_(state["mean"], spread, value=-rate / (1 - _MOMENTUM ** state["steps"]))

    def _step_together(self, parameters: list[Tensor], sizes: list[float], rate: float) -> None:
        """Adam with the whole covariance of the gradients.

        Physical constants trade off against each other, as a well's depth does against its width. Plain
        Adam crawls along such a valley, because the valley follows none of its axes.
        """
        parts = [
            p.new_zeros(p.shape) if p.grad is None else p.grad * size
            for p, size in zip(parameters, sizes, strict=True)
        ]
        gradient = torch.cat([part.flatten() for part in parts])
        state = self._averaged(parameters[0], gradient, (len(gradient),) * 2)
        state["square"].lerp_(torch.outer(gradient, gradient), 1 - _SECOND_MOMENTUM)
        variances, axes = torch.linalg.eigh(state["square"] / (1 - _SECOND_MOMENTUM ** state["steps"]))
        spreads = (variances.abs() + 1e-12 * variances[-1]).sqrt() + 1e-12
        direction = axes @ (state["mean"] @ axes / spreads) / (1 - _MOMENTUM ** state["steps"])
        for parameter, size, part in zip(
            parameters, sizes, direction.split([p.numel() for p in parameters]), strict=True
        ):
            parameter.sub_(part.view_as(parameter), alpha=rate * size)


def _treatment(term: Potential, name: str) -> tuple[str, float]:
    """The rule for a parameter's step, and the factor on its learning rate."""
    if isinstance(term, WrappedFunction):
        few = sum(parameter.numel() for parameter in term.parameters()) <= _MOST_TOGETHER
        # Physical constants differ by orders of magnitude, so each moves in proportion to its first value.
        return "together" if few else "adam", term._initial_size(name)
    return "muon" if isinstance(term, LocalNetwork) and name.endswith("_weights") else "adam", 1.0
