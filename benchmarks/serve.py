"""The far end of `peers.other_calculator`: answers each line of atoms with a time and forces."""

import json
import os
import pkgutil
import sys
import time

from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

# Whatever the calculator prints must stay out of the answers.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
arguments, keywords = json.loads(sys.argv[2])
calculator = None
for line in sys.stdin:
    # Made after the first line is read, so that a failure does not break the pipe while that is written.
    calculator = calculator or pkgutil.resolve_name(sys.argv[1])(*arguments, **keywords)
    state, steps = json.loads(line)
    atoms = Atoms(**state, calculator=calculator)
    forces = atoms.get_forces().tolist()
    dynamics = VelocityVerlet(atoms, units.fs)
    start = time.perf_counter()
    dynamics.run(steps)
    print(json.dumps([(time.perf_counter() - start) / max(steps, 1), forces]), file=answers, flush=True)
