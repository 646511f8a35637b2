import ase.io
import pytest

from mlpot.simulation.md import report
from tests.simulation.md_helpers import argon


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Holds argon.xyz. Nothing is plotted, since that would take most of each test's time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "write_plot", lambda *_: None)
    ase.io.write("argon.xyz", argon())
    return tmp_path
