"""Getting a trained potential ready for new data."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from mlpot.core.potential import Potential, Sum
from mlpot.errors import InputError
from mlpot.networks.base import Network
from mlpot.networks.extension import with_elements
from mlpot.terms.subset import innermost, with_innermost


def last_network(potential: Potential) -> Network | None:
    """It may be inside a subset, and then must not be given whole structures."""
    return next((term for term in map(innermost, potential.terms[::-1]) if isinstance(term, Network)), None)


def holder_of(network: Network, potential: Potential) -> Potential:
    """The term that is `network`, or a subset around it."""
    return next(term for term in potential.terms[::-1] if innermost(term) is network)


def sum_of(terms: Sequence[Potential]) -> Potential:
    return Sum(terms) if len(terms) > 1 else terms[0]


def is_calibrated(network: Network) -> bool:
    """False for one straight from its constructor."""
    return bool(network.offsets.any() or network.energy_scale != 1)


def covering(potential: Potential, elements: Sequence[int], in_region: Sequence[int] = ()) -> Potential:
    """`potential` itself, unless a network in it must give way to a copy that knows all of `elements`.

    If the last network is in a subset, it needs only those `in_region`.
    """

    def covered(term: Potential) -> Potential:
        network = innermost(term)
        wanted = elements if network is term else in_region if network is last_network(potential) else ()
        if isinstance(network, Network) and set(wanted) - set(network.elements or ()):
            return with_innermost(term, with_elements(network, wanted))
        return term

    terms = tuple(map(covered, potential.terms))
    return potential if terms == potential.terms else sum_of(terms)


def freeze_matching(potential: Potential, patterns: Sequence[str]) -> None:
    """Shell-style patterns, on a parameter's name within its term or within the whole sum."""
    terms = [innermost(term) for term in potential.terms]
    named = [pair for owner in (*terms, potential) for pair in owner.named_parameters()]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in named):
            names = dict.fromkeys(name for term in terms for name, _ in term.named_parameters())
            raise InputError(f"freeze: {pattern!r} matches none of the parameters: {', '.join(names)}")
    for name, parameter in named:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            parameter.requires_grad_(False)
