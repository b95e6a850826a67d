import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# It stands in for the user's interpreter, and counts the installs.
PYTHON = """#!/bin/sh
if [ "$2" = pip ]; then echo install >>installs; sleep 1; else echo "$0"; fi
"""


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
def test_the_environment_is_set_up_once_for_two_terminals_and_again_when_its_inputs_change(tmp_path):
    for name in ("run", "environment.yml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python, installs = tmp_path / "python", tmp_path / "installs"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def start():
        return subprocess.Popen([tmp_path / "run", "true"], env=os.environ | {"NBKIT_PYTHON": str(python)})

    assert [terminal.wait() for terminal in [start(), start()]] == [0, 0]
    assert start().wait() == 0 and installs.read_text() == "install\n"
    (tmp_path / "environment.yml").write_text("changed")
    assert start().wait() == 0 and installs.read_text() == "install\n" * 2
