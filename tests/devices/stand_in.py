"""A torch device with CUDA's rules, whose tensors live in the host's memory and are computed by the CPU.

NumPy cannot read them, and they mix with no CPU tensor but a single number or an index. Wherever CUDA would
make the host wait, the place is noted. A process cannot take a backend back, so this needs its own.
"""

import traceback
from functools import partial

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These give the host a number, or need one for the shape of their result or to report a failure.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"),
}
_INDEXING = {"index", "_index_put_impl_"}


class StandIn:
    """Registers `device`. `waits` gets the cause of each wait, and the calls that led to it."""

    def __init__(self):
        _setup_privateuseone_for_python_backend("standin")
        # Autograd's thread for the device would run Python while the interpreter shuts down.
        torch.autograd.set_multithreading_enabled(False)
        self.device, self.waits = torch.device("standin", 0), []
        self._library = torch.library.Library("aten", "IMPL")
        own = {
            "empty.memory_format": partial(self._allocate, aten.empty.memory_format),
            "empty_strided": partial(self._allocate, aten.empty_strided.default),
            "_efficientzerotensor": partial(self._allocate, aten.zeros.default),
            "_copy_from": self._copy,
        }
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
            space, _, name = name.partition("::")
            packet, _, overload = name.partition(".")
            if space == "aten" and name not in own:
                operation = getattr(getattr(aten, packet), overload or "default")
                # These touch no values, and the CPU's code for them serves any device.
                is_layout = operation.is_view or packet == "set_"
                own[name] = (
                    partial(operation.redispatch, _CPU)
                    if is_layout
                    else partial(self._run, packet, operation)
                )
        for name, kernel in own.items():
            self._library.impl(name, kernel, "PrivateUse1")

    def _allocate(self, operation, *arguments, **options):
        return self._placed(operation(*arguments, **options | {"device": "cpu", "pin_memory": False}))

    def _storage(self, memory):
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), self.device, memory.nbytes()
        )
        # The device has no allocator, which torch's own `clone` would ask when a tensor is deep-copied.
        storage.memory, storage.clone = memory, lambda: self._storage(memory.clone())
        return storage

    def _placed(self, values, tensor=None):
        """A tensor on the device, new or given, that shares the memory of `values`."""
        storage = self._storage(values.untyped_storage())
        if tensor is None:
            tensor = torch._C._acc.create_empty_tensor((0,), values.dtype)
        layout = values.storage_offset(), values.shape, values.stride()
        return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)

    def _copy(self, source, target, non_blocking=False):
        if target.is_cpu or (source.is_cpu and not non_blocking):
            self._wait("copy to the host" if target.is_cpu else "blocking copy to the device")
        _on_host(target).copy_(_on_host(source))
        return target

    def _run(self, name, operation, *arguments, **options):
        originals = {}

        def unpacked(value, is_index=False):
            if isinstance(value, list | tuple):
                return [unpacked(each, name in _INDEXING) for each in value]
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not isinstance(value, Tensor):
                return value
            if is_index and (value.is_cpu or value.dtype == torch.bool):
                self._wait("a mask or an index from the host")
            elif value.is_cpu and value.ndim:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got a CPU's")
            alias = _on_host(value)
            originals[id(alias)] = value
            return alias

        def packed(value):
            if isinstance(value, list | tuple):
                return type(value)(list(map(packed, value)))
            if not isinstance(value, Tensor):
                return value
            if (tensor := originals.get(id(value))) is None:
                return self._placed(value)
            return tensor if tensor.shape == value.shape else self._placed(value, tensor)

        if name in _WAITING:
            self._wait(name)
        arguments, options = list(map(unpacked, arguments)), {k: unpacked(v) for k, v in options.items()}
        return packed(operation(*arguments, **options))

    def _wait(self, cause):
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        places = [f"{file.rpartition('/mlpot/')[2]}:{line}" for file, line in frames if "/mlpot/" in file]
        self.waits.append(" < ".join([cause, *places[:3]]))


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", None) or torch.UntypedStorage()
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias
