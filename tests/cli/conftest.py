import pytest

from tests.cli.helpers import write_dimers


@pytest.fixture
def among_dimers(tmp_path, monkeypatch):
    """Works in a folder that holds train.xyz and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLPOT_CACHE", str(tmp_path / "cache"))
    write_dimers("train.xyz")
