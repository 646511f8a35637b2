"""The model as a config describes it: terms by name, a saved model to start from, and a preset."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

from mlpot.core.potential import Potential
from mlpot.core.references import find_code
from mlpot.core.store import potential_from
from mlpot.errors import InputError
from mlpot.files import files_named_in
from mlpot.training.module import PotentialModule
from mlpot.training.network_data import last_network
from mlpot.training.presets import is_of_preset
from mlpot.training.reference_energies import sum_of
from mlpot.wrapping.pair import wrap_pair
from mlpot.wrapping.site import wrap_site
from mlpot.wrapping.wrap import wrap

_WRAPPERS: dict[str, Any] = {"pair": wrap_pair, "site": wrap_site, "structure": wrap}


@dataclass
class Term:
    """A NumPy function, or a ready potential, as a term of the model.

    Args:
        function: "file.py:name", relative to the working directory, or "package.module:name". It may
            name an ASE calculator or its class, or a method of a class.
        kind: "pair" for mlpot.wrap_pair, "site" for mlpot.wrap_site, or "structure" for mlpot.wrap.
            Or "potential", for a subclass of mlpot.Potential or a function that returns one, which is
            called with `params`.
        cutoff: In Å. A structure function takes one, or "auto", if it is a sum over pairs or sites.
        shift: Shift a pair energy to zero at the cutoff.
        params: Values for the function's keyword arguments.
        trainable: Which of them to fit, or which parts, as in "table[Si, O].depth". The others stay frozen.
        bounds: `[lower, upper]` by the same names, with null for no bound.
        units: The function's units of energy and length.
        returns: "energy,forces" or "energy,gradient", where it returns such a pair.
        bind: What to fill a structure function's arguments with, where their names do not tell.
    """

    function: str
    kind: Literal["pair", "site", "structure", "potential"]
    cutoff: float | Literal["auto"] | None = None
    shift: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    trainable: list[str] = field(default_factory=list)
    units: list[str | float] = field(default_factory=lambda: ["eV", "Angstrom"])
    returns: str | None = None
    bind: dict[str, str] = field(default_factory=dict)
    bounds: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Potential:
        if self.kind not in (*_WRAPPERS, "potential"):
            raise InputError(f"a term's kind must be pair, site, structure or potential, not {self.kind!r}")
        return self._constructed() if self.kind == "potential" else self._wrapped()

    def _constructed(self) -> Potential:
        plain = Term(self.function, self.kind, params=self.params)
        for name in (name for name, value in vars(self).items() if value != getattr(plain, name)):
            raise InputError(f"term {self.function}: {name} does not apply to `kind: potential`; use params")
        constructor = self.function if callable(self.function) else find_code(self.function)[0]
        try:
            inspect.signature(constructor).bind(**self.params)
        except TypeError as error:
            raise InputError(f"term {self.function} cannot be called with its params: {error}") from error
        potential = constructor(**self.params)
        if not isinstance(potential, Potential):
            raise InputError(f"term {self.function} gives a {type(potential).__name__}, not a Potential")
        return potential

    def _wrapped(self) -> Potential:
        wrapper, settings = _WRAPPERS[self.kind], vars(self).items()
        options = {name: value for name, value in settings if value and name not in ("function", "kind")}
        for name in options.keys() - inspect.signature(wrapper).parameters.keys():
            raise InputError(f"term {self.function}: {name} does not apply to `kind: {self.kind}`")
        return wrapper(self.function, **options | {"cutoff": self.cutoff})


class ConfiguredModule(PotentialModule):
    """The model: wrapped functions, plus the preset's network to learn what they miss.

    Args:
        terms: NumPy functions to add to the network.
        start_from: A saved model to fine-tune. A preset adds a network only if it has none.
    """

    def __init__(
        self,
        terms: list[Term] | None = None,
        preset: str | None = None,
        start_from: str | None = None,
        trust_code: bool = False,
        **kwargs: Any,
    ) -> None:
        # From Python, a term may also be a potential or a model's path, and `start_from` a potential.
        given: list[Any] = [*(terms or ()), *([] if start_from is None else [start_from])]
        parts = [x.build() if isinstance(x, Term) else potential_from(x, trust_code) for x in given]
        if start_from is None:
            preset = preset or "fast"
        elif (network := last_network(parts[-1])) is not None:
            name = "start_from" if start_from is parts[-1] else start_from
            if preset not in (None, "none") and not is_of_preset(network, preset):
                raise InputError(f"the network in {name} is not that of --preset {preset}")
            if kwargs.get("cutoff") not in (None, network.cutoff):
                raise InputError(f"the network in {name} must keep its cutoff of {network.cutoff:g} Å")
            preset = None
        if preset == "none" and not parts:
            raise InputError("with --preset none there is no network, so model.terms must name a function")
        super().__init__(sum_of(parts) if parts else None, None if preset == "none" else preset, **kwargs)
        self.input_files = list(files_named_in([x.params if isinstance(x, Term) else x for x in given]))
