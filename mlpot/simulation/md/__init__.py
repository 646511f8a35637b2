"""`mlpot md`: one of ASE's integrators, with its output, its limits and an exact restart."""
