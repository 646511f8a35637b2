"""Control flow on values that are not known: both sides of an `if` run, each under a mask.

`syntax` turns a function's statements into calls of `hooks`. `flow` keeps the masks, `merging` joins the
values of two sides, and `effects` masks what a side does to anything else. `picked` is a list that was
filled under masks, and `forms` has the builtins for it. Wherever none of that is possible, the mask's value
is asked for, which makes it a guard of a graph or another path of a kernel.
"""
