"""Adam in the axes that suit each kind of parameter, in one optimizer."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpot.core.local import LocalPotential
from mlpot.core.potential import Potential
from mlpot.networks.base import Network
from mlpot.terms.subset import innermost
from mlpot.training.constants import Constant, is_formula
from mlpot.training.moments import SECOND_MOMENTUM, Moments, State, adopt
from mlpot.training.threads import one_thread
from mlpot.wrapping.base import WrappedFunction

# A batch with a far larger gradient than those before it would otherwise throw the weights off for long.
_LARGEST_JUMP, _NORM_MOMENTUM = 2.0, 0.95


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

    A step whose gradient is not finite moves no weight. That is decided on the parameters' device,
    from which nothing is read but to find eigenvectors.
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
        # Laid out at the first step, from whatever state has been loaded by then.
        self._moments: list[Moments] = []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._moments = []

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(False)
        # torch's own spends far longer on telling its profiler and Dynamo.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        states = [self.state[group["params"][0]] for group in self.param_groups]
        if not self._moments:
            self._lay_out(states)
        steps = states[0].get("steps", 0) + 1
        for state in states:
            state["steps"] = steps
        with one_thread(), torch.inference_mode():
            self._update(states[0], steps, loss)
        return loss

    @torch.no_grad()
    def _lay_out(self, states: list[State]) -> None:
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index, group in enumerate(self.param_groups):
            by_dtype.setdefault(group["params"][0].dtype, []).append(index)
        from_start = self._penalty.from_start and bool(self._penalty.strength)
        self._moments = [
            Moments([self.param_groups[k] for k in indices], [states[k] for k in indices], from_start)
            for indices in by_dtype.values()
        ]
        # Both are zero until they have had a value. A loaded state takes its parameter's dtype.
        first = self.param_groups[0]["params"][0]
        adopt(states[0], loss=first.new_zeros(()), usual_norm=first.new_zeros(()))

    def _update(self, shared: State, steps: int, loss: Tensor | None) -> None:
        for tensor, lower, upper in self._bounded:
            # The pull against a bound would otherwise steer the other parameters through their covariance.
            if (pull := tensor.grad) is not None:
                pull.masked_fill_((tensor <= lower) & (pull > 0) | (tensor >= upper) & (pull < 0), 0)
        for moments in self._moments:
            moments.gather()
        if self._penalty.strength and loss is not None:
            level = _level(shared["loss"], loss)
            for moments in self._moments:
                moments.penalize(self._penalty.strength, level)
        norms = (torch.linalg.vector_norm(moments.values) for moments in self._moments)
        norm = reduce(torch.hypot, norms).to(shared["usual_norm"].dtype)
        factor, is_finite = _clipping(shared["usual_norm"], norm)
        for moments in self._moments:
            moments.values.mul_(factor).nan_to_num_(0.0)
            moments.precondition(steps)
            moments.move(steps, is_finite)
        for tensor, lower, upper in self._bounded:
            tensor.clamp_(lower, upper)


def _level(average: Tensor, loss: Tensor) -> Tensor:
    """The `average` with `loss` taken in. A batch's own loss would tie the penalty to which frames it holds.

    It is stored only if it is finite.
    """
    level = loss.to(average.dtype, copy=True).reshape(())
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(level)
        level /= torch.distributed.get_world_size()
    level = level.lerp(torch.where(average.bool(), average, level), SECOND_MOMENTUM)
    torch.where(level < math.inf, level, average, out=average)
    return level


def _clipping(usual_norm: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
    """The factor on a gradient, and whether its `norm` is finite. Only then does `usual_norm` take that in.

    Otherwise the factor is zero or NaN, and so it is for a gradient of zero.
    """
    is_finite, usual = norm < math.inf, torch.where(usual_norm.bool(), usual_norm, norm)
    allowed = torch.minimum(norm, _LARGEST_JUMP * usual)
    torch.where(is_finite, allowed.lerp(usual, _NORM_MOMENTUM), usual_norm, out=usual_norm)
    return allowed / norm, is_finite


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
