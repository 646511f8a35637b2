"""Evaluating a finished potential: ASE's calculator, many frames at once, errors, and `check`.

It may import `hessians`, `kernels`, `data`, `terms`, `networks`, `wrapping`, `core`, `func`, `compiler`,
`files` and `errors`.
"""
