"""Per-sample gradients of a Burgers-equation residual on a small MLP, against a loop over the samples.

The loop runs the loss as written with `torch.autograd.grad`, which is the faster way for one sample.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import mlpot

VISCOSITY = 0.01 / math.pi


def with_autograd(model: nn.Module, t: Tensor, x: Tensor) -> Tensor:
    t, x = t.requires_grad_(), x.requires_grad_()
    u = model(torch.stack([t, x]))[0]
    u_t, u_x = torch.autograd.grad(u, (t, x), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x, x, create_graph=True)
    return (u_t + u * u_x - VISCOSITY * u_xx) ** 2


def with_func(model: nn.Module, t: Tensor, x: Tensor) -> Tensor:
    def field(t: Tensor, x: Tensor) -> Tensor:
        return model(torch.stack([t, x]))[0]

    (u_t, u_x), u = torch.func.grad_and_value(field, (0, 1))(t, x)
    u_xx = torch.func.grad(torch.func.grad(field, 1), 1)(t, x)
    return (u_t + u * u_x - VISCOSITY * u_xx) ** 2


def loop(loss: Callable[..., Tensor], model: nn.Module, t: Tensor, x: Tensor) -> Tensor:
    parameters, rows = list(model.parameters()), []
    for sample in zip(t, x, strict=True):
        gradients = torch.autograd.grad(loss(model, *(value.clone() for value in sample)), parameters)
        rows.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument(
        "--widths", type=int, nargs="+", default=[20, 32, 64], help="of the two hidden layers"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    def timed(work: Callable[..., Tensor], *arguments: object) -> tuple[float, Tensor]:
        start = clock()
        result = work(*arguments)
        return clock() - start, result

    torch.manual_seed(0)
    t, x = torch.rand(options.samples), 2 * torch.rand(options.samples) - 1
    print(f"{options.samples:,} samples, float32, {torch.get_num_threads()} threads")
    for width in options.widths:
        layers = nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        model = nn.Sequential(*layers)
        seconds: dict[Callable[..., Tensor], list[float]] = {loop: [], with_autograd: [], with_func: []}
        errors = []
        for _ in range(options.rounds):
            slow, expected = timed(loop, with_autograd, model, t, x)
            seconds[loop].append(slow)
            for loss in (with_autograd, with_func):
                arguments = mlpot.func.per_sample_gradients, loss, model, t, x
                errors.append(((timed(*arguments)[1] - expected).abs().max() / expected.abs().max()).item())
                # Each result is let go, as in training. Memory never touched before costs more than the work.
                seconds[loss].append(statistics.median(timed(*arguments)[0] for _ in range(3)))
        print(
            f"width {width}, {expected.shape[1]:,} parameters: "
            f"loop {statistics.median(seconds[loop]):.2f} s, relative difference {max(errors):.0e}"
        )
        for loss in (with_autograd, with_func):
            ratios = [slow / fast for slow, fast in zip(seconds[loop], seconds[loss], strict=True)]
            print(
                f"  {loss.__name__:<13} {1000 * statistics.median(seconds[loss]):6.1f} ms, "
                f"{statistics.median(ratios):.0f} times faster ({min(ratios):.0f} to {max(ratios):.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
