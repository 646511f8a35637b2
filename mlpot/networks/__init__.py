"""Neural potentials.

It may import `core`, `compiler` and `errors`.
"""
