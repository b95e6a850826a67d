"""Building arrays, starting from JSON, drawing pairs at random, and stepping and hovering in the inspector.

python -m benchmarks.puzzles [FOLDER of ARC-AGI-1's Kaggle files] [--browser]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Measured, by_turns, in_fresh_process, machine, seconds_per_call

warnings.filterwarnings("ignore", "Training leaves out")  # ARC-AGI-1's two leaks

STEPS = 100
SHEET = ".nbkit-grids:not(.nbkit-cards)"
# Runs in the page, so that the figure holds no time of Playwright's.
CLICK_TO_PAINT = """async (panel) => {
    const grid = () => panel.querySelector(".nbkit-grids:not(.nbkit-cards) svg");
    const before = grid(), start = performance.now();
    panel.querySelector("button[title=next]").click();
    while (grid() == before) {
        if (performance.now() - start > 10000) throw Error("the picture did not change");
        await new Promise(requestAnimationFrame);
    }
    await new Promise((painted) => setTimeout(painted));
    return performance.now() - start;
}"""


def build(tasks: Path, out: Path) -> str:
    from nbkit import build_puzzles

    with Measured() as run:
        build_puzzles(tasks, out, augment=100)
    written = sum(file.stat().st_size for file in out.rglob("*.*")) / 1e6
    return (
        f"build, 100 variants: {run.seconds:.2f} s, {run.megabytes:.0f} MB private, {written:.0f} MB written"
    )


def opening(count: int) -> str:
    """The worst case for the search for leaks: every grid has the same colour counts."""
    import numpy as np

    from nbkit import Pair, PuzzleDataset, Task

    rng, cells = np.random.default_rng(0), np.arange(100, dtype=np.uint8) % 4

    def task() -> Task:
        pairs = [Pair(*(rng.permutation(cells).reshape(10, 10) for _ in range(2))) for _ in range(4)]
        return Task(pairs[:3], pairs[3:])

    training, held_out = ({f"{half}{n}": task() for n in range(count)} for half in "ab")
    with Measured() as run:
        PuzzleDataset(training, held_out=held_out)
    return f"opening {count:,} + {count:,} tasks with equal colour counts: {run.seconds:.2f} s"


def start(tasks: Path, augment: int) -> str:
    from nbkit import PuzzleDataset

    with Measured() as run:
        batches = iter(PuzzleDataset(tasks, augment=augment, epochs_per_iter=100))
        next(batches)
    each = seconds_per_call(batches.__next__, 1) * 1000
    first = f"first batch in {run.seconds:.2f} s and {run.megabytes:.0f} MB private"
    return f"augment={augment:,}: {first}, then {each:.1f} ms a batch"


def random_pairs(name: str, puzzles: Path, mode: str, augment: int = 0) -> str:
    from nbkit import PuzzleDataset

    def endless(pairs: str) -> Callable[[], object]:
        dataset = PuzzleDataset(puzzles, epochs_per_iter=100, output_mode=mode, augment=augment, pairs=pairs)
        return itertools.chain.from_iterable(itertools.repeat(dataset)).__next__

    seconds = by_turns({pairs: endless(pairs) for pairs in ("last", "random")}, rounds=5, budget=0.2)
    times = ", ".join(f"{pairs} {each * 1000:.3f} ms" for pairs, each in seconds.items())
    return f"a batch of 64, {name}, {mode}: {times}; random takes {seconds['random'] / seconds['last']:.2f}×"


def spread(milliseconds: list[float]) -> str:
    return f"median {statistics.median(milliseconds):.0f} ms, worst {max(milliseconds):.0f} ms"


def step_in_kernel(name: str, puzzles: Path) -> None:
    from nbkit.widgets import PuzzleInspector

    inspector = PuzzleInspector(puzzles, augment=1000)
    for tab in (0, 1):
        inspector.tabs.selected_index, inspector.variant.value, times = tab, 1, []
        for _ in range(STEPS):
            began = time.perf_counter()
            inspector.index.value = inspector.index.value % inspector.index.max + 1
            times.append((time.perf_counter() - began) * 1000)
            assert inspector.error is None
        print(f"next puzzle, {name}, {inspector.tabs.titles[tab]}, in the kernel: {spread(times)}")


def step_in_browser(tasks: Path, folder: str) -> None:
    from benchmarks.pointer import time_moves
    from tests.browser.lab import start_lab

    source = f"from nbkit.widgets import PuzzleInspector\nPuzzleInspector({str(tasks)!r}, augment=1000)"
    with start_lab(folder) as lab, lab.open(source) as tab:
        for title in ("Task", "Model's view"):
            tab.panel.get_by_text(title, exact=True).click()
            tab.page.wait_for_timeout(1000)
            times = [tab.panel.evaluate(CLICK_TO_PAINT) for _ in range(STEPS // 2)]
            print(f"next puzzle, {title}, click to paint in JupyterLab: {spread(times)}")
            grid = tab.panel.locator(f"{SHEET} .nbkit-grid").last
            grid.scroll_into_view_if_needed()
            box = grid.bounding_box()
            points = [
                (box["x"] + box["width"] * at / 42, box["y"] + box["height"] / 2) for at in range(1, 41)
            ]
            time_moves(tab, f"hover over a grid, {title}", SHEET, points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    real = os.environ.get("NBKIT_REAL_DATA")
    parser.add_argument(
        "tasks", type=Path, nargs="?" if real else None, default=Path(real or "", "arc1/kaggle")
    )
    parser.add_argument("--browser", action="store_true", help="also time the inspector in chromium")
    args = parser.parse_args()
    tasks = args.tasks.resolve()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "arrays")
        print(in_fresh_process(build, tasks, out))
        command = [sys.executable, "-m", "nbkit", "build-puzzles", tasks, "--augment=100", f"--out={out}2"]
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"the same as a command, imports included: {time.perf_counter() - began:.2f} s")
        for count in (100, 800):
            print(in_fresh_process(opening, count))
        print("arrays,", in_fresh_process(start, out, 0))
        for augment in (0, 1000, 1_000_000):
            print(in_fresh_process(start, tasks, augment))
        for mode in ("v3", "sequence"):
            print(in_fresh_process(random_pairs, "JSON", tasks, mode, 1000))
            print(in_fresh_process(random_pairs, "arrays", out, mode))
        step_in_kernel("JSON", tasks)
        step_in_kernel("arrays", out)
        if args.browser:
            step_in_browser(tasks, folder)


if __name__ == "__main__":
    main()
