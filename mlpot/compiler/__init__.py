"""Inductor graphs, vector-lane kernels, their cache, and when to build them. It knows nothing of atoms.

It may import `files` and `errors`.
"""
