"""Copies from the host to a device that do not wait for the work which is queued there."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Only a copy that starts on the host is safe to leave unfinished."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    # From memory that can be paged out, CUDA may wait all the same.
    source = tensor.contiguous().pin_memory() if device.type == "cuda" else tensor
    return source.to(device, non_blocking=True)
