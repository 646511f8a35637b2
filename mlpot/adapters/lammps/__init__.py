"""A potential inside LAMMPS, through `pair_style mliap unified`."""

from typing import Any


def _from_pickle(pointer: dict[str, Any]) -> Any:
    """Every pickle that `mlpot lammps` has written calls this, so it can never move or be renamed."""
    from mlpot.adapters.lammps.host import stop_other_ranks
    from mlpot.adapters.lammps.libraries import keep_torch_to_its_own_blas
    from mlpot.adapters.lammps.pointer import follow
    from mlpot.errors import MLPotError

    try:
        # First, since a pickle's folder is found among all objects, and torch brings a great many.
        model = follow(pointer)
        keep_torch_to_its_own_blas()

        from mlpot.adapters.lammps.lifted import with_lifted_terms
        from mlpot.adapters.lammps.overlay import without_overlay
        from mlpot.adapters.lammps.pair_style import PairStyle
        from mlpot.core.placement import placed_copy
        from mlpot.core.store import load

        potential = placed_copy(load(model, trust_code=pointer["trust_code"]), dtype=pointer["dtype"])
        potential = without_overlay(potential, pointer.get("left_out", []))
        elements = pointer.get("lifted_for")
        return PairStyle(potential if elements is None else with_lifted_terms(potential, elements))
    except Exception as error:
        stop_other_ranks(error, ranks=None)
        raise error.with_traceback(None) if isinstance(error, MLPotError) else error from None
