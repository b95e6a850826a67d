import io

import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from nbkit import PuzzleDataset
from tests.puzzles.plain import ARC, write_json

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def test_pointing_stepping_and_enlarging_then_reading_on(lab, tmp_path):
    pair, name = {"input": [list(range(10))], "output": [[1] * 10]}, "b <i>$x$</i>"
    others = {letter: [{"input": [[0]], "output": [[0]]}] for letter in "acde"}
    others["six"] = [{"input": [[colour]], "output": [[colour] * 9] * 9} for colour in range(1, 7)]
    path = write_json(tmp_path / "set.json", others | {name: [pair] * 2})
    with lab.open(
        "notebooks/03_puzzle_inspection.ipynb", settings=f"PUZZLES = {str(path)!r}", to_widget=True
    ) as tab:
        sheet = tab.panel.locator(".nbkit-grids:not(.nbkit-cards)").first
        tab.panel.locator(".nbkit-cards .nbkit-block", has_text=name).click()
        expect(tab.panel).to_contain_text(f"{name}, variant 0")
        grid = sheet.locator(".nbkit-grid:has(svg[viewBox='0 0 10 1'])").first
        pixels = (imread(io.BytesIO(grid.screenshot()))[..., :3] * 255).round().astype("u1")
        height, width, _ = pixels.shape
        middles = pixels[height // 2, width // 20 :: width // 10]
        assert [f"#{colour.tobytes().hex().upper()}" for colour in middles] == ARC

        grid.hover(position={"x": width * 0.45, "y": height / 2})
        expect(sheet.locator(".nbkit-tip:visible")).to_have_text("row 0, column 4colour 4 (yellow)")
        expect(sheet.locator(".nbkit-cell-mark:visible")).to_have_count(2)

        grid.click()
        enlarged = sheet.locator("dialog")
        assert enlarged.locator(".nbkit-grid").first.bounding_box()["width"] > 2 * width
        tab.page.keyboard.press("ArrowRight")
        expect(enlarged).to_contain_text("c, variant 0")
        tab.page.keyboard.press("Escape")
        expect(enlarged).to_be_hidden()
        for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
            tab.page.keyboard.press(key)
        tab.wait_until("inspector._view.steps == 2 and inspector.index.value == 4")

        tab.panel.get_by_text("Model's view").click()
        expect(sheet).to_contain_text("slot 1: padded")
        dataset = PuzzleDataset(path, augment=1000, epochs_per_iter=11)
        ids = [int(batch.task_id[0]) for _ in range(4) for batch in dataset]
        for step in (1, 3):
            tab.panel.get_by_label("batch", exact=True).fill(str(step))
            tab.page.keyboard.press("Enter")
            expect(tab.panel).to_contain_text(f"Row 0 of batch {step}")
            expect(tab.panel).to_contain_text(f"id {ids[step]}:")

        tab.panel.locator(".nbkit-cards .nbkit-block", has_text="six").click()
        expect(tab.panel).to_contain_text("six, variant")
        tab.panel.get_by_label("pair", exact=True).select_option("pair 2")
        expect(sheet).to_contain_text("test: pair 2")
        tab.panel.get_by_text("Task", exact=True).click()
        expect(sheet.locator(".nbkit-blocks .nbkit-grid")).to_have_count(2)
        before, after = (grid.bounding_box() for grid in sheet.locator(".nbkit-blocks .nbkit-grid").all())
        assert 0 < after["x"] - before["x"] - before["width"] < 30

        tab.panel.get_by_text("Audit", exact=True).click()
        expect(tab.panel).to_contain_text("of 2 pages")
        tab.panel.locator("button[title=next]:visible").click()
        expect(tab.panel).to_contain_text("d and e are the same task")
        tab.run_rest()
        left = tab.ask("[inspector.index.value, inspector._audit.browser.page.value, len(batch)]")
        assert left == [6, 2, 7]
