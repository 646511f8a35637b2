"""Energy functions in plain NumPy, as users have them. None imports torch or mlpot."""
