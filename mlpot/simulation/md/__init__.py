"""Molecular dynamics: an integrator, with its output, its limits and an exact restart."""
