"""The earlier home of `mlpot.calculators`, which programs, configs and model files may still name.

Each file puts the real module in its own place, so that a constant set under one name is set under both.
"""
