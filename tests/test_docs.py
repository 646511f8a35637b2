"""The Python blocks of the manual run as they stand."""

import re
import shutil

import pytest

from tests.helpers import ROOT, morse_pair


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/wrapping.md",
        "docs/derivatives.md",
        "docs/training.md",
        "docs/data.md",
        "docs/model-format.md",
    ],
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    for folder in ("calculators", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"potential": morse_pair()})
