"""Energy functions in plain NumPy, as users have them: to wrap, or to copy from.

They import neither torch nor the rest of mlpot, which traces, watches and saves them like a user's own code.
A saved model holds a digest of the file, so any edit here makes such models warn when they are loaded.
"""
