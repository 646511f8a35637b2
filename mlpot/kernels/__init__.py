"""A local term's kernels, and the C++ loops that feed them from our own neighbor list or another's.

It may import `terms`, `core`, `func`, `compiler`, `files` and `errors`.
"""
