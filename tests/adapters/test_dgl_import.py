"""DGL is an extra, and importing it leaves no trace."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, needs

pytestmark = pytest.mark.slow

WITHOUT_DGL = """
import sys
sys.modules["dgl"] = None
import ase.build, mlpot, mlpot.adapters.dgl as adapter, mlpot.serving.checking, mlpot.training
atoms = ase.build.bulk("Cu")
assert mlpot.check(mlpot.wrap_pair(lambda r: r**-6.0, 4.0), atoms, compile=False).ok
for use in (adapter.DGLPotential, adapter.to_dgl, adapter.from_dgl):
    try:
        use(mlpot.Batch.from_atoms(atoms, 3.0), 3.0)
    except mlpot.MLPotError as error:
        print(error)
"""
WITH_DGL = """
import os, ase.build, mlpot, mlpot.adapters.dgl as adapter
print(adapter.to_dgl(mlpot.Batch.from_atoms(ase.build.bulk("Cu"), 3.0), 3.0).num_edges())
assert "DGLBACKEND" not in os.environ
"""


def run(script, home):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DGL")}
    environment["HOME"] = str(home)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_without_dgl_the_rest_works_and_the_adapter_names_its_extra(tmp_path):
    assert run(WITHOUT_DGL, tmp_path).stdout.count("pip install 'mlpot[dgl]'") == 3


@needs("dgl")
def test_dgl_is_imported_silently_and_writes_nothing_at_home(tmp_path):
    done = run(WITH_DGL, tmp_path)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("12\n", "", [])
