"""Turning NumPy energy functions, unedited, into potentials.

It may import `core`, `func`, `tracer`, `compiler` and `errors`.
"""
