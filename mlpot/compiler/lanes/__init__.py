"""A small function of tensors as C++ that runs on many inputs at once, one in each vector lane.

Every number of the function becomes a whole vector, so any operation vectorizes, whatever its shapes
and strides, and all that is in flight stays in cache.
"""
