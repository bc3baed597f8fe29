"""`make gpu-check` in its small mode, so that it does not fail on a typo when a card is there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.__main__ import PARTS


@pytest.mark.timeout(600)  # The interpreter is slow, and slower on a loaded machine.
def test_every_part_of_the_small_gpu_check_passes():
    command = ["make", "gpu-check", "SMALL=1", "ARGS=", f"PYTHON={sys.executable}"]
    check = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    _, *sections = re.split(r"^## ", check.stdout, flags=re.MULTILINE)
    assert [section.split()[0].lower() for section in sections if "\nok " in section] == [*PARTS]
