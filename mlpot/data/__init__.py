"""Reading structures and their labels.

It may import `core`, `files` and `errors`.
"""
