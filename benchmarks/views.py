"""How soon a hover or a drag is painted in each view, with the kernel asleep. The tuner has `slider`.

python -m benchmarks.views
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import machine
from benchmarks.pointer import LIMIT_MS, time_moves
from tests.browser.lab import start_lab

SOURCES = 100


def write_corpus(folder):
    rng = np.random.default_rng(0)
    for source in range(SOURCES):
        ids = rng.zipf(rng.uniform(1.05, 1.5), 50_000) % 5_000
        ids[rng.random(ids.size) < 1 / rng.uniform(50, 2_000)] = 5_000
        (folder / f"tok/train/source_{source:03}").mkdir(parents=True)
        ids.astype("<u2").tofile(folder / f"tok/train/source_{source:03}/0.bin")


def across(locator, start=(0.15, 0.3), end=(0.4, 0.7)):
    """Forty points on a line between two places, given as shares of the element's box."""
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return (np.linspace(start, end, 40) * (box["width"], box["height"]) + (box["x"], box["y"])).tolist()


def time_rule(tab, name):
    points = across(tab.panel.locator(".nbkit-grip").first, (0.5, 0.5), (-12, 0.5))
    return time_moves(tab, name, ".nbkit-rule", points, drag=True)


def time_views(lab):
    def opened(call):
        return lab.open(f"from nbkit.widgets import *\n{call}")

    with opened("TokenExplorer(data_dir='many', eos_id=5000, dtype='uint16')") as tab:
        chart = tab.panel.locator(".nbkit-chart:visible")
        yield time_moves(tab, f"hover, curves of {SOURCES} sources", ".nbkit", across(chart))
        yield time_rule(tab, f"drag T, {SOURCES} sources")
        tab.panel.get_by_text("Divergence", exact=True).click()
        tab.ask("0")
        yield time_moves(tab, f"hover, heat map of {SOURCES} sources", ".nbkit", across(chart))
    with opened("PromptExplorer()") as tab:
        yield time_rule(tab, "drag the prompts' limit")
    with opened("PuzzleInspector()") as tab:
        grid = tab.panel.locator(".nbkit-grids:not(.nbkit-cards) .nbkit-grid:visible").first
        yield time_moves(tab, "hover, a puzzle's grids", ".nbkit", across(grid, (0.05, 0.05), (0.95, 0.95)))


def main():
    print(machine())
    with tempfile.TemporaryDirectory() as scratch, start_lab(scratch) as lab:
        write_corpus(Path(scratch) / "many")
        return int(max(time_views(lab)) > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
