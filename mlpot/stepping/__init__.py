"""The MD step of a local term on the CPU: a neighbor list and a force loop in C++, around its kernel."""
