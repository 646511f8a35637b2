"""What would make a term faster."""

from mlpot.core.potential import Potential
from mlpot.core.verifier import Route, potentials_in
from mlpot.wrapping.structure import WrappedStructure


def advice_for(term: Potential, route: Route, was_compiled: bool) -> tuple[str, ...]:
    """The largest gain first. `was_compiled` is whether compiling was asked for."""
    parts, advice = potentials_in(term), []
    if not route.linear and any(isinstance(x, WrappedStructure) and not x.may_be_lifted for x in parts):
        advice.append('if its atoms interact only within a range, wrap it with cutoff="auto" to make it O(N)')
    if not route.linear and term.verifier.why_not_lifted:
        advice.append(f"it would be O(N) if it could be lifted, but {term.verifier.why_not_lifted}")
    is_untried = any(part.verifier.is_untried for part in parts)
    if route.backend == "compiled":
        return tuple(advice)
    if not was_compiled and (route.backend == "eager" or term.verifier.is_untried):
        advice.append("let it be compiled, as a calculator does once that pays")
    elif is_untried and not term.verifier.is_untried:
        advice.append("a calculator is compiled only as a term of its own, or directly in a subset")
    elif any(part.verifier.opaque_route for part in parts):
        advice.append("give it that step in plain NumPy, so that it can be traced and compiled")
        if route.backend == "finite-difference":
            advice.append('or let it return its forces too, and wrap it with returns="energy,forces"')
    elif route.backend == "eager" and any(part.verifier.wraps_code for part in parts):
        advice.append("write that step as array expressions of a fixed size, with np.where for each `if`")
    elif route.backend == "eager":
        advice.append(
            "as a PairPotential or SitePotential that never branches on values, it would run on kernels"
        )
    return tuple(advice)
