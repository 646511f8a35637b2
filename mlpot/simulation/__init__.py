"""Molecular dynamics, relaxation, labelling and selection. `workflows.py` has the public functions."""
