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
            # A core's speed drifts by more than the stall, so it takes many runs to tell them apart.
            runs = measure_throughput("mixture", folder, depths=[0, 4], step_kind=kind, repeats=40).runs
            for depth, stalls in runs.groupby("depth")["stall"]:
                print(f"{kind:7} depth {depth}: stalled {stalls.mean():5.1%} ± {2 * stalls.sem():.1%}")
