"""The MD step of a local term on the CPU: C++ loops around its kernels, over our own list or given pairs."""
