"""Run by .ci/installed with the Python of a clean venv: the widgets of its nbkit draw, and reach the kernel.

python installed.py FOLDER, where `nbkit lab` has filled FOLDER
"""

import sys
from pathlib import Path

from lab import start_lab
from playwright.sync_api import expect

folder = Path(sys.argv[1])
with start_lab(folder) as lab:
    with lab.open(folder / "notebooks/01_mixture_tuning.ipynb", to_widget=True) as tab:
        box = tab.panel.get_by_label("english in per cent")
        box.fill("50")
        box.press("Enter")
        tab.wait_until("abs(tuner.weights['english'] - 0.5) < 1e-9")
    with lab.open(folder / "notebooks/02_token_distributions.ipynb", to_widget=True) as tab:
        expect(tab.panel.locator(".nbkit-chart svg").first).to_be_visible()
    with lab.open(folder / "notebooks/03_puzzle_inspection.ipynb", to_widget=True) as tab:
        tab.panel.locator(".nbkit-grids:not(.nbkit-cards) .nbkit-grid").first.hover()
        expect(tab.panel.locator(".nbkit-tip:visible")).to_contain_text("colour")
