"""The share of a training loop lost to a loader, with a 10 ms step.

The mixture loader runs at 64×2048. The prompt loader runs on a file so small that an epoch is 40 steps.

python -m benchmarks.stall [mixture] [prompts]
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.corpora import write_corpus
from benchmarks.measure import machine
from nbkit import measure_throughput


def report(label: str, runs: pd.DataFrame) -> None:
    for depth, stalls in runs.groupby("depth")["stall"]:
        print(f"{label:7} depth {depth}: stalled {stalls.mean():5.1%} ± {2 * stalls.sem():.1%}")


def mixture() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = write_corpus(Path(name))
        for kind in ("wait", "torch", "python"):
            # A core's speed drifts by more than the stall, so it takes many runs to tell them apart.
            runs = measure_throughput("mixture", folder, depths=[0, 4], step_kind=kind, repeats=40).runs
            report(kind, runs)


def prompts() -> None:
    report("prompts", measure_throughput("prompts", depths=[0, 4, 32], batch_sizes=[15], repeats=5).runs)


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ["mixture", "prompts"]:
        {"mixture": mixture, "prompts": prompts}[name]()
