"""mlpot inside other programs, and their models inside mlpot.

It may import `simulation`, `kernels`, `data`, `terms`, `wrapping`, `core`, `func`, `tracer`, `compiler`,
`files` and `errors`.
"""
