"""Tracing and Inductor. The only package that imports private torch names; it knows nothing of atoms."""
