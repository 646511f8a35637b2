"""Structures, neighbors, potentials, their first derivatives and their files."""
