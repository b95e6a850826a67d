"""The share of a training loop lost to the mixture loader, at 64×2048 with a 10 ms step.

python -m benchmarks.stall
"""

import tempfile
from pathlib import Path

from benchmarks.corpora import write_corpus
from benchmarks.measure import machine
from nbkit import measure_throughput

if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = write_corpus(Path(name))
        for kind in ("wait", "torch", "python"):
            result = measure_throughput(
                "mixture", folder, depths=[0, 4], step_kind=kind, steps=100, repeats=7
            )
            for (*_, depth), row in result.summary().iterrows():
                spread = f"{row.stall_low:.1%} to {row.stall_high:.1%}"
                print(f"{kind:7} depth {depth}: stalled {row.stall:5.1%} ({spread})")
