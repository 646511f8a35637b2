"""Calling a user's module on a real graph or on a stand-in, and reading energies from what it returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mlpot.adapters.dgl.conversion import bare_graph
from mlpot.adapters.dgl.fields import EdgeList, Quantities, quantity_in
from mlpot.adapters.dgl.kernels import own_kernels
from mlpot.adapters.dgl.library import import_dgl
from mlpot.adapters.dgl.modes import Float64, OnStandIn, OwnGradients
from mlpot.adapters.dgl.stand_in import Rows, StandInGraph
from mlpot.compiler.modes import allowing_requires_grad, with_autograd
from mlpot.compiler.weights import call_with
from mlpot.errors import NotOneGraphError, WrapError
from mlpot.tracer.source_lines import place_of

_ENERGY_KEYS = ("energy", "energies", "total_energy", "e")


@dataclass(frozen=True)
class Interface:
    """How a module is to be called. The user gives the first part, and `examine` finds out the rest."""

    name: str
    cutoff: float
    quantities: Quantities
    ndata: Mapping[str, str]
    edata: Mapping[str, str]
    arguments: Mapping[int | str, str]  # after the graph, by place or by keyword
    output: int | str | None
    energy_unit: float  # in eV

    per_atom: bool = True
    takes_batches: bool = True
    takes_gradients: bool = False
    names_float32: bool = False

    def reads(self, *quantities: str) -> bool:
        given = (*self.ndata.values(), *self.edata.values(), *self.arguments.values())
        return any(quantity_in(text) in quantities for text in given)


@dataclass(frozen=True, eq=False)
class Call:
    """A module with the weights and the arithmetic to run it with. Energies are (atoms,) eV, in float64."""

    interface: Interface
    module: nn.Module
    weights: Mapping[str, Tensor]
    dtype: torch.dtype

    def on_real_graph(self, edges: EdgeList) -> Tensor:
        count, structures = len(edges.numbers), len(edges.cells)
        if structures > 1 and not self.interface.takes_batches:
            return torch.cat([self.on_real_graph(edges.structure(index)) for index in range(structures)])
        if not len(edges.sources) and self.interface.takes_batches:
            # With no edge at all, DGL never calls a user's reduce function, and its fields go missing.
            return self.on_real_graph(edges.with_dimer(0.5 * self.interface.cutoff))[:count]
        values = self.real_output(edges)
        rows, kind = (count, "atom") if self.interface.per_atom else (structures, "graph")
        if values.numel() != rows:
            raise WrapError(
                f"{self.interface.name} gives energies of shape {tuple(values.shape)} for {structures} "
                f"graph(s) of {count} atoms in all, where there should be one for each {kind}"
            )
        return self._energies(values, edges, edges.structure_index.bincount())

    def real_output(self, edges: EdgeList) -> Tensor:
        """The energies as the module gives them."""
        try:
            return self._output(bare_graph(edges), edges, None)
        except WrapError:
            raise
        except Exception as error:
            raise WrapError(f"{self.interface.name} {_failure(error)}{self._advice(error)}") from error

    def on_stand_in(self, rows: Rows) -> Tensor:
        """Raises `NotOneGraphError` with the reason, if the module cannot run there."""
        try:
            return self._energies(
                self._output(StandInGraph(rows), rows.edges, rows), rows.edges, rows.node_counts
            )
        except NotOneGraphError as error:
            raise NotOneGraphError(f"{error}{place_of(error)}") from error
        except Exception as error:
            if any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape")):
                reason = f"its path or an array's size depends on the values{place_of(error)}"
            else:
                reason = f"on the stand-in graph it {_failure(error)}"
            raise NotOneGraphError(reason) from error

    def observed(self, edges: EdgeList) -> "Call":
        """With the modes that it turns out to need, when it is run in float64."""
        gradients, widening = OwnGradients(), Float64()
        with with_autograd(), widening, gradients:
            self.real_output(edges)
        found = replace(self.interface, takes_gradients=gradients.used, names_float32=widening.used)
        return replace(self, interface=found)

    def _output(self, graph: Any, edges: EdgeList, rows: Rows | None) -> Tensor:
        interface, fill = self.interface, self.interface.quantities.fill
        graph.ndata.update(fill(interface.ndata, "ndata", edges, self.dtype))
        graph.edata.update(fill(interface.edata, "edata", edges, self.dtype))
        given = fill(interface.arguments, "arguments", edges, self.dtype)
        arguments = [value for key, value in given.items() if isinstance(key, int)]
        keywords = {key: value for key, value in given.items() if isinstance(key, str)}
        with ExitStack() as stack:
            stack.enter_context(_in_evaluation_mode(self.module))
            stack.enter_context(own_kernels(rows))
            if rows is not None:
                stack.enter_context(OnStandIn(rows))
            if interface.names_float32 and self.dtype == torch.float64:
                stack.enter_context(Float64())
            if interface.takes_gradients:
                for context in (torch.enable_grad(), allowing_requires_grad(), OwnGradients()):
                    stack.enter_context(context)
            result = call_with(self.module, dict(self.weights), graph, *arguments, **keywords)
        return self._picked(graph if result is None else result)

    def _picked(self, result: Any) -> Tensor:
        key = self.interface.output
        result = result.ndata if isinstance(result, import_dgl().DGLGraph) else result
        if isinstance(key, str) and hasattr(result, "_asdict"):
            result = result._asdict()
        if isinstance(result, Mapping):
            likely = [name for name in result if str(name).lower() in _ENERGY_KEYS]
            key = likely[0] if key is None and len(likely) == 1 else key
            if key not in result:
                raise WrapError(
                    f"{self.interface.name} gives {', '.join(map(repr, result))}: "
                    "name the one that is the energy in `output`"
                )
            result = result[key]
        elif isinstance(result, Sequence) and not isinstance(key, str) and abs(key or 0) < len(result):
            result = result[key or 0]
        elif key is not None:
            raise WrapError(f"{self.interface.name} gives a {type(result).__name__}, with no output {key!r}")
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            found = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise WrapError(
                f"{self.interface.name} must give its energies as a tensor of floats, not {found}"
            )
        return result

    def _energies(self, values: Tensor, edges: EdgeList, sizes: Tensor) -> Tensor:
        """A graph's energy is shared evenly among its atoms."""
        values = values.reshape(-1).double() * self.interface.energy_unit
        return values if self.interface.per_atom else (values / sizes)[edges.structure_index]

    def _advice(self, error: Exception) -> str:
        interface = self.interface
        if isinstance(error, KeyError):
            return (
                f". Its graph has ndata {list(interface.ndata)} and edata {list(interface.edata)}: name the "
                "fields that it reads, as in ndata={'Z': 'numbers'} and edata={'d': 'distances'}"
            )
        if isinstance(error, TypeError) and "required" in str(error):
            return ". Say what follows the graph, as in arguments=['numbers', 'distances']"
        given = (*interface.edata.values(), *interface.arguments.values())
        if "distances" in given and any(word in str(error) for word in ("size", "shape", "Dimension")):
            return ". If it expects distances as a column, ask for 'distances[:, None]'"
        return ""


def _failure(error: Exception) -> str:
    return f"failed with {type(error).__name__}: " + str(error).strip().partition("\n")[0] + place_of(error)


@contextmanager
def _in_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """With dropout or a batch's statistics, forces would not be the gradient of one structure's energy.

    What a call leaves on the module is dropped too, since it may be a tensor that only stood for one.
    """
    states = [(vars(part), dict(vars(part))) for part in module.modules()]
    for state, _ in states:
        state["training"] = False
    try:
        yield
    finally:
        for state, before in states:
            for name in state.keys() - before.keys():
                del state[name]
            state.update(before)
