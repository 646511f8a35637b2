"""Active learning: from a structure and a calculator to a potential. `workflow.py` has `mlpot.learn`.

It may import `validation`, `training`, `simulation`, `uncertainty`, `serving`, `data`, `networks`, `terms`,
`wrapping`, `core`, `compiler`, `files` and `errors`.
"""
