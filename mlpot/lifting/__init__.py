"""Finding one atom's energy in code that gives a whole structure's, and proving it against that code.

It may import `core`, `tracer`, `compiler` and `errors`.
"""
