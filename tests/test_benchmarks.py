import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_for_the_card_measures_each_route():
    command = [sys.executable, "-m", "benchmarks.card", "--quick"]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    ratios = re.findall(r"nbkit is ([\d.]+) times this", said)
    assert len(ratios) == 6 and min(map(float, ratios)) > 0
    assert said.count("holds the thread") == 3
