"""Molecular dynamics, relaxation, labelling and selection. `workflows.py` has the public functions.

It may import `uncertainty`, `serving`, `data`, `networks`, `wrapping`, `core`, `tracer`, `signals`,
`launchers`, `files` and `errors`.
"""
