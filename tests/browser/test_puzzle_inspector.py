import io

import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from tests.puzzles.plain import ARC, write_json

pytestmark = pytest.mark.browser


def test_a_click_shows_a_task_in_arcs_colours_and_its_name_stays_text(lab, tmp_path):
    pair, name = {"input": [list(range(10))], "output": [[1]]}, "b <i>$x$</i>"
    path = write_json(tmp_path / "set.json", {"a": [{"input": [[0]], "output": [[0]]}], name: [pair] * 2})
    with lab.open(f"from nbkit.widgets import PuzzleInspector\nPuzzleInspector({str(path)!r})") as tab:
        tab.panel.locator(".nbkit-card button").nth(1).click()
        expect(tab.panel).to_contain_text(f"{name}, variant 0")
        grid = tab.panel.locator(".widget-tab-contents svg[viewBox='0 0 10 1']").first
        pixels = (imread(io.BytesIO(grid.screenshot()))[..., :3] * 255).round().astype("u1")
        height, width, _ = pixels.shape
        middles = pixels[height // 2, width // 20 :: width // 10]
        assert [f"#{colour.tobytes().hex().upper()}" for colour in middles] == ARC
        tab.panel.get_by_text("Model's view").click()
        expect(tab.panel).to_contain_text("slot 1: padded")
