"""Evaluating a finished potential: ASE's calculator, many frames at once, errors, and `check`."""
