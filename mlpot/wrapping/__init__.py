"""Turning NumPy energy functions, unedited, into potentials."""
