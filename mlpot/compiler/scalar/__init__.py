"""A function of tensors as a graph of operations on single numbers, and an interpreter for such graphs."""
