"""Structures, neighbors, potentials and their verifiers, first derivatives, and model files.

It may import `func`, `tracer`, `compiler`, `files` and `errors`.
"""
