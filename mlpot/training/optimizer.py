"""Adam in the axes that suit each kind of parameter, in one optimizer."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential
from mlpot.networks.base import Network
from mlpot.terms.subset import innermost
from mlpot.training.constants import Constant, is_formula
from mlpot.wrapping.base import WrappedFunction

_MOMENTUM, _SECOND_MOMENTUM = 0.95, 0.99
# A matrix's axes are found anew at each of the first steps, and then this rarely.
_EARLY_STEPS, _STEPS_PER_ROTATION, _STEPS_PER_COVARIANCE = 10, 40, 2
# A batch with a far larger gradient than those before it would otherwise throw the weights off for long.
_LARGEST_JUMP, _NORM_MOMENTUM = 2.0, 0.95

# Variances below this share of a matrix's mean are taken for that much. Without it, directions that the data
# hardly constrain would get steps as large as any, and fill with noise.
_DAMPING = 1e-3

State = dict[str, Any]


class Penalty(NamedTuple):
    """On the squares of a network's weights, in proportion to the loss.

    That makes it a prior against a noise level taken from the data: noisy labels are smoothed, and precise
    ones are followed. Unlike a decay beside the step, it has an optimum that a longer run does not pass.
    """

    strength: float = 0.0
    from_start: bool = False  # measure the weights from where they start, not from zero


class RotatedAdam(torch.optim.Optimizer):
    """Parameters of one kind and shape are stacked, so that a step is a few large operations.

    - A network's matrices step in the eigenvectors of their gradients' row and column covariances (SOAP:
      N. Vyas et al., arXiv:2409.11321).
    - The few constants of a formula step in the eigenvectors of their whole covariance. They trade off
      against each other, as a well's depth does against its width, and such a valley follows no axis.
    - All else takes plain Adam steps.

    Those of `constants` that have bounds are put back within them after each step.
    """

    def __init__(
        self, potential: Potential, learning_rate: float, penalty: Penalty, constants: Sequence[Constant] = ()
    ) -> None:
        groups: dict[Hashable, dict[str, Any]] = {}
        seen: set[Tensor] = set()
        for term in map(innermost, potential.terms):
            for name, parameter in term.named_parameters():
                if parameter.requires_grad and parameter not in seen:
                    seen.add(parameter)
                    rule, size = _treatment(term, name)
                    key = rule, parameter.dtype, parameter.shape[-2:] if rule == "matrix" else None
                    empty = {"params": [], "sizes": [], "rule": rule}
                    groups.setdefault(key, empty)["params"].append(parameter)
                    groups[key]["sizes"].append(size)
        super().__init__(list(groups.values()), {"lr": learning_rate, "peak_lr": learning_rate})
        self._penalty = penalty
        self._bounded = [
            (each.tensor, each.tensor.new_tensor(each.lower), each.tensor.new_tensor(each.upper))
            for each in constants
            if each.is_bounded
        ]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for tensor, lower, upper in self._bounded:
            # The pull against a bound would otherwise steer the other parameters through their covariance.
            if (pull := tensor.grad) is not None:
                pull.masked_fill_((tensor <= lower) & (pull > 0) | (tensor >= upper) & (pull < 0), 0)
        gradients = [_stacked_gradient(group) for group in self.param_groups]
        if self._penalty.strength and loss is not None:
            self._penalize(gradients, loss)
        factor = self._clipping(
            torch.stack([gradient.norm().double() for gradient in gradients]).norm().item()
        )
        if factor is None:
            return loss
        for group, gradient in zip(self.param_groups, gradients, strict=True):
            parameters, state = group["params"], self.state[group["params"][0]]
            gradient *= factor
            state["steps"] = steps = state.get("steps", 0) + 1
            direction = _DIRECTIONS[group["rule"]](state, gradient).flatten()
            rate = group["lr"] * (1 - _SECOND_MOMENTUM**steps) ** 0.5 / (1 - _MOMENTUM**steps)
            parts = direction.split([parameter.numel() for parameter in parameters])
            for parameter, size, part in zip(parameters, group["sizes"], parts, strict=True):
                parameter.sub_(part.view_as(parameter), alpha=rate * size)
        for tensor, lower, upper in self._bounded:
            tensor.clamp_(lower, upper)
        return loss

    def _penalize(self, gradients: list[Tensor], loss: Tensor) -> None:
        level = loss.detach().clone()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(level)
            level /= torch.distributed.get_world_size()
        state = self.state[self.param_groups[0]["params"][0]]
        # A batch's own loss would tie the penalty to which frames it holds.
        state["loss"] = level.item() + _SECOND_MOMENTUM * (state.get("loss", level.item()) - level.item())
        for group, gradient in zip(self.param_groups, gradients, strict=True):
            if group["rule"] == "matrix":
                weights = _stacked(group["params"])
                if self._penalty.from_start:
                    weights = weights - self.state[group["params"][0]].setdefault("start", weights)
                gradient.add_(weights, alpha=2 * self._penalty.strength * state["loss"])

    def _clipping(self, norm: float) -> float | None:
        """The factor on this step's gradient, or None if it is not finite and would spoil the weights."""
        if not norm < float("inf"):
            return None
        state = self.state[self.param_groups[0]["params"][0]]
        usual = state.get("usual_norm") or norm
        allowed = min(norm, _LARGEST_JUMP * usual)
        state["usual_norm"] = allowed + _NORM_MOMENTUM * (usual - allowed)
        return allowed / norm if norm else 1.0


def _stacked(matrices: list[Tensor]) -> Tensor:
    return torch.cat([matrix.reshape(-1, *matrix.shape[-2:]) for matrix in matrices])


def _stacked_gradient(group: dict[str, Any]) -> Tensor:
    """A copy: (matrices, rows, columns), or flat."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"]]
    if group["rule"] == "matrix":
        return _stacked(parts)
    return torch.cat([size * part.flatten() for part, size in zip(parts, group["sizes"], strict=True)])


def _average(state: State, name: str, value: Tensor, momentum: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].lerp_(value, 1 - momentum)


def _moments(state: State, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's two averages."""
    variances = _average(state, "square", gradient.square(), _SECOND_MOMENTUM)
    return _average(state, "mean", gradient, _MOMENTUM), variances


def _plain(state: State, gradient: Tensor) -> Tensor:
    mean, variances = _moments(state, gradient)
    return mean / variances.sqrt().add_(1e-12)


def _together(state: State, gradient: Tensor) -> Tensor:
    covariance = _average(state, "square", torch.outer(gradient, gradient), _SECOND_MOMENTUM)
    variances, axes = torch.linalg.eigh(covariance)
    mean = _average(state, "mean", gradient, _MOMENTUM)
    return axes @ (mean @ axes / ((variances.abs() + 1e-12 * variances[-1]).sqrt() + 1e-12))


def _matrix(state: State, gradient: Tensor) -> Tensor:
    early = state["steps"] <= _EARLY_STEPS
    if early or state["steps"] % _STEPS_PER_COVARIANCE == 0:
        _average(state, "rows", torch.bmm(gradient, gradient.mT), _SECOND_MOMENTUM)
        _average(state, "columns", torch.bmm(gradient.mT, gradient), _SECOND_MOMENTUM)
    if early or state["steps"] % _STEPS_PER_ROTATION == 0:
        left, right = _axes(state["rows"]), _axes(state["columns"])
        if "mean" in state:
            # Adam's averages are carried over, taking the entries along the old axes as independent.
            from_left, from_right = left.mT @ state["left"], state["right"].mT @ right
            state["mean"] = from_left @ state["mean"] @ from_right
            state["square"] = from_left.square() @ state["square"] @ from_right.square()
        state["left"], state["right"] = left, right
    left, right = state["left"], state["right"]
    mean, variances = _moments(state, torch.bmm(torch.bmm(left.mT, gradient), right))
    damped = variances + _DAMPING * variances.mean((1, 2), keepdim=True)
    return torch.bmm(torch.bmm(left, mean / damped.sqrt().add_(1e-12)), right.mT)


def _axes(covariances: Tensor) -> Tensor:
    scaled = covariances / (covariances.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30)
    scaled.diagonal(dim1=1, dim2=2).add_(1e-7)
    try:
        return torch.linalg.eigh(scaled)[1]
    except torch.linalg.LinAlgError:
        # In float32 the iteration now and then fails on many equal eigenvalues.
        return torch.linalg.svd(scaled.double())[0].to(scaled.dtype)


_DIRECTIONS = {"plain": _plain, "together": _together, "matrix": _matrix}


def _treatment(term: Potential, name: str) -> tuple[str, float]:
    """The rule for a parameter's step, and the factor on its learning rate."""
    parameter = term.get_parameter(name)
    # Physical constants differ by orders of magnitude, so each moves in proportion to its first value.
    if isinstance(term, WrappedFunction):
        return "together" if is_formula(term) else "plain", term.initial_size(name)
    if isinstance(term, LocalPotential) and not isinstance(term, Network):
        # A table by atomic number is mostly zeros.
        size = (parameter.detach().abs().sum() / parameter.count_nonzero().clamp(min=1)).item() or 1.0
        return ("together", size) if is_formula(term) else ("plain", max(size, 1.0))
    return "matrix" if isinstance(term, Network) and parameter.ndim > 1 else "plain", 1.0
