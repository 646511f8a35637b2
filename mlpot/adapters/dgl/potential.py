"""A module written for DGL as a `Potential`."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlpot.adapters.dgl.calling import Call, Interface
from mlpot.adapters.dgl.examination import examine, sample_energies
from mlpot.adapters.dgl.fields import EdgeList, Quantities, distinct_numbers
from mlpot.adapters.dgl.library import import_dgl
from mlpot.adapters.dgl.stand_in import Rows
from mlpot.adapters.dgl.taped import Taped
from mlpot.compiler.modes import with_autograd
from mlpot.compiler.values import is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.potential import Potential
from mlpot.core.references import CodeReference, reference_to
from mlpot.core.units import Units
from mlpot.core.verifier import Route, Verifier
from mlpot.errors import InputError, NotOneGraphError, WrapError
from mlpot.wrapping.user_function import code_and_reference

_NDATA, _EDATA = {"numbers": "numbers"}, {"distances": "distances", "vectors": "vectors"}
_EAGERLY = "it runs on real DGL, because "


class _GraphVerifier(Verifier):
    def __init__(self, potential: Potential, why_real_graph: str | None) -> None:
        super().__init__(potential)
        self._why_real_graph = why_real_graph

    def explain(self, route: Route) -> Route:
        if route.backend == "compiled":
            return Route("compiled", f"{route.reason}, on a stand-in graph that agrees with real DGL")
        return Route(route.backend, _EAGERLY + (self._why_real_graph or route.reason).removeprefix(_EAGERLY))


class DGLPotential(Potential):
    """Gives a module a graph with an edge either way for each pair of neighbors, and takes its energy.

    Eager calls run on real DGL. Compiled ones run on a stand-in made of torch operations, if the module gives
    the same results there. The module always runs in evaluation mode.

    Fields and arguments are filled with quantities, by name. Of nodes: "numbers", "types" (the place in
    `elements`), "one_hot", "positions", "charges". Of edges: "distances", "vectors" (from source to
    destination), "shifts" and "offsets" (what to add to the destination, in cell vectors and as a length).
    Of any: "cells". "[:, None]" after a name makes it a column.

    Args:
        module: An `nn.Module`, which is shared, not copied. Or its class, a function that returns one, or
            the "file.py:name" of any of these.
        cutoff: The longest edge, in Å.
        params: Keyword arguments for that class or function. For a module that is already built, those that
            its class was called with, if it is to be saved.
        ndata: From the names of node fields to quantities. By default "numbers", under that name.
        edata: The same for edges. By default "distances" and "vectors".
        arguments: The quantities that follow the graph in `forward`: a list, or a mapping by keyword.
        output: Where the energies are: a place in a tuple, a key, or a node field if `forward` returns the
            graph or nothing. By default the first place, or the key "energy". They are per atom or per graph.
        elements: The symbols or atomic numbers that it is defined for, or None for all.
        units: The module's units of energy and length.

    Attributes:
        module: The user's module.
    """

    def __init__(
        self,
        module: nn.Module | Callable[..., nn.Module] | str | CodeReference,
        cutoff: float,
        *,
        params: Mapping[str, Any] | None = None,
        ndata: Mapping[str, str] | None = None,
        edata: Mapping[str, str] | None = None,
        arguments: Sequence[str] | Mapping[str, str] = (),
        output: int | str | None = None,
        elements: Iterable[int | str] | None = None,
        units: Sequence[str | float] = ("eV", "Angstrom"),
    ) -> None:
        # Before the user's file does, which would be noisy.
        import_dgl()
        numbers, sizes = distinct_numbers(elements), Units.named(units)
        super().__init__(cutoff, numbers)
        if self.cutoff is None:
            raise InputError("a DGL module needs a cutoff in Å, up to which its graph gets edges")
        self._params = copy.deepcopy(dict(params or {}))
        self.module, self._reference = _module_from(module, self._params)
        self.name = type(self.module).__name__
        floats = [tensor for tensor in self.module.state_dict().values() if _is_float(tensor)]
        if floats:
            self._precision = min(floats, key=Tensor.element_size).new_empty(0)

        quantities = Quantities(numbers, sizes.length)
        if isinstance(arguments, str) or not isinstance(arguments, Sequence | Mapping):
            raise InputError(f"arguments must be a list of quantities or a mapping, not {arguments!r}")
        by_key = dict(arguments) if isinstance(arguments, Mapping) else dict(enumerate(arguments))
        interface = Interface(
            self.name,
            self.cutoff,
            quantities,
            quantities.checked(_NDATA if ndata is None else ndata, "ndata"),
            quantities.checked(_EDATA if edata is None else edata, "edata"),
            quantities.checked(by_key, "arguments"),
            output,
            sizes.energy,
        )
        self._findings = examine(interface, self.module, self._precision.device)
        self.has_atom_energies = self._findings.interface.per_atom
        self.verifier = _GraphVerifier(
            self, self._findings.why_real_graph or self._findings.why_not_trainable
        )
        if type(self) is DGLPotential:
            # Defaults are spelled out, since a model file must outlive a change of them.
            settings = {
                "cutoff": self.cutoff,
                "params": self._params,
                "output": output,
                "units": tuple(units),
            }
            settings |= {"ndata": interface.ndata, "edata": interface.edata, "elements": numbers}
            self.constructor_call = (), settings | {"arguments": interface.arguments}

    @property
    def reach(self) -> float:
        """Unknown, since each round of messages adds a cutoff to it."""
        return math.inf

    def forward(self, batch: Batch) -> Tensor:
        batch = batch.narrowed(self.cutoff)
        # Buffers first, unlike in `weights_of`: `Taped` takes the leading tensors for constants.
        weights = dict(self.module.named_buffers()) | dict(self.module.named_parameters())
        if any(map(is_symbolic, (*batch.tensors(), *(batch.pair_vectors or ()), *weights.values()))):
            return self._on_stand_in(batch, weights)
        self._check_if_eager(batch)
        return self._on_real_graph(batch, weights)

    def _call(self, weights: Mapping[str, Tensor]) -> Call:
        return Call(self._findings.interface, self.module, weights, self.dtype)

    def _on_stand_in(self, batch: Batch, weights: Mapping[str, Tensor]) -> Tensor:
        interface, reason = self._findings.interface, self._findings.why_real_graph
        if reason is None and len(batch.structures) > 1 and not interface.takes_batches:
            reason = "it is written for one graph at a time"
        # No compiled graph may take a second derivative that is known to be wrong.
        reason = reason or self._findings.why_not_trainable
        if reason is not None:
            raise NotOneGraphError(_EAGERLY + reason)
        try:
            return self._call(weights).on_stand_in(Rows(batch, interface.cutoff))
        except NotOneGraphError as error:
            raise NotOneGraphError(_EAGERLY + str(error)) from error

    def _on_real_graph(self, batch: Batch, weights: Mapping[str, Tensor]) -> Tensor:
        names, own, call = list(weights), batch.tensors(), self._call(weights)

        def energies(*tensors: Tensor) -> Tensor:
            geometry = tensors[len(names) :]
            plain = replace(
                batch.with_tensors(geometry[: len(own)]), pair_vectors=geometry[len(own) :] or None
            )
            edges = EdgeList.of(plain, call.interface.cutoff)
            return replace(call, weights=dict(zip(names, tensors, strict=False))).on_real_graph(edges)

        taped = Taped(energies, len(list(self.module.buffers())), self._findings.why_not_trainable)
        return taped(*weights.values(), *own, *(batch.pair_vectors or ()))

    def check_inputs(self, batch: Batch) -> None:
        super().check_inputs(batch)
        reason = self._findings.why_not_periodic
        if reason is not None and any(structure.pbc.any() for structure in batch.structures):
            raise WrapError(f"the structure is periodic, and {reason}")
        # Compiled code cannot say what an index out of range means, so each element is first run eagerly.
        cutoff = self._findings.interface.cutoff
        present = {number for structure in batch.structures for number in structure.elements}
        for number in present - self.verifier.verified:
            dimer = Atoms([number] * 2, [[0, 0, 0], [0, 0, cutoff / 2]], cell=[9 * cutoff] * 3)
            try:
                with with_autograd():
                    edges = EdgeList.of(Batch.from_atoms(dimer, cutoff).to(self._precision.device), cutoff)
                    self._call({}).on_real_graph(edges)
            except WrapError as error:
                raise WrapError(f"for the element {chemical_symbols[number]}, {error}") from error
            self.verifier.verified.add(number)

    @property
    def code_reference(self) -> CodeReference:
        """For `save`, which is refused unless loading would give this model back."""
        if self._reference is None:
            raise InputError(
                f"{self.name} cannot be saved, because no other process could import what builds it: "
                "define its class, or a function that returns it, at the top of a .py file"
            )
        interface, device = self._findings.interface, self._precision.device
        try:
            with torch.random.fork_rng(devices=[]):
                twin = _module_from(self._reference, self._params)[0].to(device, self.dtype)
            twin.load_state_dict(self.module.state_dict())
            found, expected = (sample_energies(interface, each, device) for each in (twin, self.module))
            if torch.allclose(found, expected, rtol=1e-5, atol=1e-7, equal_nan=True):
                return self._reference
            fault = "it gives other energies"
        except (InputError, RuntimeError) as error:
            fault = " ".join(str(error).split())[:200]
        raise InputError(
            f"{self.name} cannot be saved, because {self._reference} with params {self._params} does not "
            f"build it again ({fault}): give the arguments that it was built with as `params`"
        )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)


def _module_from(source: Any, params: Mapping[str, Any]) -> tuple[nn.Module, CodeReference | None]:
    """With the code that builds it, if another process could import that."""
    if isinstance(source, nn.Module):
        return source, reference_to(type(source))
    code, reference = code_and_reference(source)
    if isinstance(code, nn.Module) and not params:
        # Two potentials loaded from one file must not share their weights.
        return copy.deepcopy(code), reference
    if not callable(code) or isinstance(code, nn.Module):
        raise InputError(
            f"expected a torch module, or a class or function to call with params, not {source!r}"
        )
    name = getattr(code, "__name__", repr(code))
    try:
        module = code(**copy.deepcopy(dict(params)))
    except Exception as error:
        raise InputError(f"calling {name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, not a torch module")
    return module, reference
