"""Turning a user's `device` and `dtype` options into a private copy of a potential."""

import copy

import torch

from mlpot.core.potential import Potential, device_of
from mlpot.core.verifier import potentials_in
from mlpot.errors import InputError

DTYPES = {"float32": torch.float32, "float64": torch.float64}


def dtype_name(dtype: object) -> str:
    """ "float32" or "float64", from that name or from torch's or NumPy's type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype must be float32 or float64, not {dtype!r}")
    return name


def placed_copy(
    potential: Potential, device: torch.device | str | None = None, dtype: torch.dtype | str | None = None
) -> Potential:
    """A copy for inference, so that the caller's potential is neither moved nor cast."""
    try:
        target = device_of(potential) if device is None else torch.device(device)
    except RuntimeError as error:
        raise InputError(f'device must be "cpu" or "cuda", not {device!r}') from error
    if target.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device {device!r} was asked for, but torch finds no CUDA GPU")
    with torch.inference_mode(False):
        placed = copy.deepcopy(potential).to(target).requires_grad_(False).eval()
        for part in potentials_in(placed):
            part.verifier.make_private()
        return placed if dtype is None else placed.to(DTYPES[dtype_name(dtype)])
