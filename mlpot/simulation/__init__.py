"""What the simulation commands do, on ASE's integrators and optimizers."""
