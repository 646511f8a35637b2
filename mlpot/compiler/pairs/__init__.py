"""Simplifying the program of a pair kernel, so that it does not matter how the energy was spelled."""
