"""Getting a trained potential ready for new data."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.networks.extension import with_elements
from mlpot.potential import Potential, Sum


def last_network(potential: Potential) -> Network | None:
    return next((term for term in reversed(potential.terms) if isinstance(term, Network)), None)


def is_calibrated(network: Network) -> bool:
    """False for one straight from its constructor."""
    return bool(network.offsets.any() or network.energy_scale != 1)


def covering(potential: Potential, elements: Iterable[int]) -> Potential:
    """`potential` itself, unless a network in it must give way to a copy that knows all of `elements`."""
    wanted = set(elements)
    terms = tuple(
        with_elements(term, wanted)
        if isinstance(term, Network) and wanted - set(term.elements or ())
        else term
        for term in potential.terms
    )
    if terms == potential.terms:
        return potential
    return Sum(terms) if len(terms) > 1 else terms[0]


def freeze_matching(potential: Potential, patterns: Sequence[str]) -> None:
    """Shell-style patterns, on a parameter's name within its term or within the whole sum."""
    named = [pair for owner in (*potential.terms, potential) for pair in owner.named_parameters()]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in named):
            names = dict.fromkeys(name for term in potential.terms for name, _ in term.named_parameters())
            raise InputError(f"freeze: {pattern!r} matches none of the parameters: {', '.join(names)}")
    for name, parameter in named:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            parameter.requires_grad_(False)
