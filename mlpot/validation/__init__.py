"""Whether a potential is fit to simulate with, and its properties. `workflow.py` has `mlpot.validate`.

It may import `simulation`, `testing`, `serving`, `data`, `compiler`, `core`, `files` and `errors`.
"""
