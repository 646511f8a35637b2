"""Running NumPy code, unedited, on tensors. It knows nothing of atoms.

It may import `compiler` and `errors`.
"""
