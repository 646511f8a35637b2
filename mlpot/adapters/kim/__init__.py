"""A potential as an OpenKIM portable model: one native library, which LAMMPS runs as `pair_style kim`."""
