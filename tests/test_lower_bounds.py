"""The declared dependencies leave out the versions that were tried and failed."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("name", "failing"),
    [
        pytest.param("scipy", "1.16.3", id="sph_harm_y is not traced"),
        pytest.param("dftd3", "1.2.1", id="D3 differs from the library's own ASE calculator"),
        pytest.param("matplotlib", "3.8.3", id="matplotlib does not import under NumPy 2"),
    ],
)
def test_a_failing_version_is_excluded(name, failing):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = [each for group in groups for each in map(Requirement, group) if each.name == name]
    assert declared
    assert [str(each) for each in declared if failing in each.specifier] == []
