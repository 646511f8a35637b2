"""Turning NumPy energy functions, unedited, into potentials.

It may import `lifting`, `core`, `func`, `tracer`, `compiler` and `errors`.
"""
