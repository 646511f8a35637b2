"""The gradient of each sample's own loss, as the rows of one matrix."""

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlpot.compiler.inductor import compare
from mlpot.compiler.modes import RandomState, allowing_requires_grad, for_autograd
from mlpot.compiler.orders import tolerance_for
from mlpot.compiler.places import Places
from mlpot.compiler.products import factored_gradients
from mlpot.errors import InputError
from mlpot.func.programs import uncompiled
from mlpot.func.trees import split

# By default a chunk has no more samples than this, and no more entries in its rows.
_MOST_SAMPLES, _MOST_ENTRIES = 2048, 2**23
# Products are formed in blocks that stay in the processor's cache until they are copied to their columns.
_ENTRIES_PER_BLOCK = 2**17


def per_sample_gradients(
    loss: Callable[..., Tensor], module: nn.Module, *samples: Any, chunk_size: int | None = None
) -> Tensor:
    """The gradient of each sample's loss by the parameters of `module`, which is left as it is.

    Args:
        loss: `loss(module, *one_sample)` gives one number. It may take derivatives itself, with
            `torch.func` or with `torch.autograd.grad(..., create_graph=True)`.
        module: Its `parameters()`, flattened in that order, are the columns. Those that are frozen or
            unused have zeros.
        samples: Tensors whose first axis runs over the samples, or tuples and dictionaries of them.
        chunk_size: How many samples to work on at once, which bounds the memory beside the result's.

    Returns:
        (samples, parameters), with no gradient of its own. `unflatten` gives views of it by name.
    """
    if not isinstance(module, nn.Module):
        raise InputError(
            f"per_sample_gradients takes the loss and then a module, not a {type(module).__name__}"
        )
    if chunk_size is not None and not (isinstance(chunk_size, Integral) and chunk_size > 0):
        raise InputError(f"chunk_size must be a positive whole number, not {chunk_size!r}")
    with uncompiled():
        problem = _Problem(loss, module, samples)
        rows = empty_rows(problem.count, module)
        size = chunk_size or max(1, min(_MOST_SAMPLES, _MOST_ENTRIES // rows.shape[1]))
        if len(rows):
            _fill(rows, problem, size)
    return rows


def unflatten(rows: Tensor, module: nn.Module) -> dict[str, Tensor]:
    """Views of `rows` by the names in `module.named_parameters()`. Nothing is copied.

    Args:
        rows: (..., parameters): a matrix of gradients, or one of its rows.
        module: Gives each view its shape, (..., *parameter.shape).
    """
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]
    if not isinstance(rows, Tensor) or rows.shape[-1:] != (sum(sizes),):
        found = (
            f"has shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else f"is a {type(rows).__name__}"
        )
        raise InputError(f"the module has {sum(sizes):,} parameters, but the tensor of rows {found}")
    parts = zip(shapes.items(), rows.split(sizes, dim=-1), strict=True)
    return {name: part.view((*rows.shape[:-1], *shape)) for (name, shape), part in parts}


def empty_rows(count: int, module: nn.Module) -> Tensor:
    """(count, parameters), in a dtype that holds the gradient of each."""
    parameters = list(module.parameters())
    if not any(parameter.requires_grad and parameter.numel() for parameter in parameters):
        raise InputError(f"{type(module).__name__} has no parameter that requires a gradient")
    dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters))
    shape = count, sum(parameter.numel() for parameter in parameters)
    if parameters[0].is_cpu and dtype in (torch.float32, torch.float64):
        # NumPy asks Linux for huge pages. With small ones, first touching the rows takes half of the time.
        return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))
    return parameters[0].new_empty(shape, dtype=dtype)


def gradient_row(loss: Any, parameters: Sequence[Tensor]) -> Tensor:
    """(parameters,) by ordinary autograd, with zeros for those that are frozen or unused."""
    loss, trained = _number(loss), [parameter for parameter in parameters if parameter.requires_grad]
    if not loss.requires_grad:
        return torch.cat([torch.zeros_like(parameter).flatten() for parameter in parameters])
    found = iter(torch.autograd.grad(loss, trained, materialize_grads=True))
    return torch.cat(
        [(next(found).to_dense() if x.requires_grad else torch.zeros_like(x)).flatten() for x in parameters]
    )


def _number(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise InputError(f"the loss of one sample must be a tensor that holds one number, not {found}")
    return loss.reshape(())


class _Problem:
    """A loss with its module and samples, none of which is written to."""

    def __init__(self, loss: Callable[..., Tensor], module: nn.Module, samples: tuple[Any, ...]) -> None:
        self.module, self._loss = module, loss
        given, template = split(samples)
        objects = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in template.objects()]
        given, self._template = split(template.filled(given, objects))
        if len({tensor.shape[:1] for tensor in given}) != 1 or not given[0].ndim:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in given) or "none"
            raise InputError(
                f"samples must be tensors with first axes of one length, but their shapes are {shapes}"
            )
        self.count = len(given[0])
        self._tensors = [for_autograd(tensor) for tensor in given]
        self._are_variables = [tensor.requires_grad for tensor in given]
        self._parameters = list(module.parameters())
        # Not `call_with`, which would let one sample fill an empty buffer for the next.
        self._places = Places()
        for part in module.modules():
            self._places.contents(part._parameters, "parameters")
            self._places.contents(part._buffers, "buffers")

    def row(self, index: int) -> Tensor:
        sample = [tensor[index].clone() for tensor in self._tensors]
        return gradient_row(self._evaluate({}, sample), self._parameters)

    def factors(self, chunk: slice) -> list[tuple[Tensor, ...]]:
        """As `factored_gradients` gives them, for each parameter, with a first axis for the samples."""
        trained = {id(tensor): tensor.detach() for tensor in self._parameters if tensor.requires_grad}

        def of_one(weights: dict[int, Tensor], *sample: Tensor) -> tuple[Tensor, Any]:
            return torch.zeros(()), factored_gradients(
                self._evaluate(weights, sample), list(weights.values())
            )

        # Of `grad`, only the level of autograd that it opens beneath `vmap` is used.
        vectorized = torch.func.vmap(
            lambda *sample: torch.func.grad(of_one, has_aux=True)(trained, *sample)[1], randomness="different"
        )
        with torch.no_grad(), allowing_requires_grad():
            found = iter(vectorized(*(tensor[chunk].clone() for tensor in self._tensors)))
        return [next(found) if tensor.requires_grad else () for tensor in self._parameters]

    def _evaluate(self, stand_ins: dict[int, Tensor], sample: Sequence[Tensor]) -> Tensor:
        given = (
            x.requires_grad_() if flag else x for x, flag in zip(sample, self._are_variables, strict=True)
        )
        buffers = {id(buffer): buffer.clone() for buffer in self.module.buffers()}
        with self._places.restored(stand_ins | buffers):
            return _number(self._loss(self.module, *self._template.filled(given)))


def _fill(rows: Tensor, problem: _Problem, size: int) -> None:
    # One sample by plain autograd, which raises the loss's own errors, and is what the rest must agree with.
    state = RandomState.now()
    first = problem.row(0).to(rows.dtype)
    after = RandomState.now()
    is_random = after != state
    try:
        if after.of_numpy_and_python != state.of_numpy_and_python:
            raise RuntimeError("it draws random numbers outside torch, which all samples would share")
        for start in range(0, len(rows), size):
            chunk = slice(start, start + size)
            for columns, factors in zip(
                unflatten(rows[chunk], problem.module).values(), problem.factors(chunk), strict=True
            ):
                _multiply(factors, columns)
            if not (start or is_random):
                dtypes = {parameter.dtype for parameter in problem.module.parameters()}
                compare([rows[0]], [first], tolerance_for([first], dtypes))
    except (RuntimeError, NotImplementedError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise
        cause = str(error).partition("\n")[0].partition(". ")[0]
        warnings.warn(
            f"the loss cannot be vectorized, so it runs one sample at a time: {cause}", stacklevel=3
        )
        for index in range(len(rows)):
            rows[index] = problem.row(index)


def _multiply(factors: tuple[Tensor, ...], columns: Tensor) -> None:
    if len(factors) < 2:
        columns[...] = factors[0] if factors else 0
        return
    size = max(1, _ENTRIES_PER_BLOCK // max(1, columns[0].numel())) if columns.is_cpu else len(columns)
    for block, first, second in zip(*(tensor.split(size) for tensor in (columns, *factors)), strict=True):
        block.copy_(first.mT @ second)
