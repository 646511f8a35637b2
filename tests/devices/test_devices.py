"""Runs `on_stand_in.py`, which registers a device for good, in a process of its own."""

import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no backends in Python")
def test_every_path_works_on_a_device_with_cudas_rules(tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "cases"]
    command = [sys.executable, "-m", "pytest", "tests/devices/on_stand_in.py", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout + process.stderr
