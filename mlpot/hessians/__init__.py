"""Second derivatives of any potential, term by term.

It may import `kernels`, `networks`, `core`, `func`, `compiler` and `errors`.
"""
