import pytest
from playwright.sync_api import expect

from tests.puzzles.plain import write_json

pytestmark = [pytest.mark.browser, pytest.mark.slow]

BLUE = [[1] * 29] * 29
ONE_WRONG = [[2] + [1] * 28, *BLUE[1:]]


def test_large_grids_beside_a_baseline_then_reading_on(lab, tmp_path):
    pair = {"input": BLUE, "output": BLUE}
    files = {
        "PUZZLES": {name: {"train": [pair], "test": [pair]} for name in ("hit", "miss")},
        "SUBMISSION": {"hit": [{"attempt_1": BLUE}], "miss": [{"attempt_1": ONE_WRONG}]},
        "BASELINE": {"hit": [{"attempt_1": BLUE}], "miss": [{"attempt_1": BLUE}]},
    }
    paths = {name: write_json(tmp_path / f"{name.lower()}.json", content) for name, content in files.items()}
    settings = "\n".join(f"{name} = {str(path)!r}" for name, path in paths.items())
    with lab.open(
        "notebooks/07_puzzle_predictions.ipynb", theme="dark", settings=settings, to_widget=True
    ) as tab:
        expect(tab.panel).to_contain_text("miss, test 0: 1 cell wrong")
        sheet = tab.panel.locator(".nbkit-grids:not(.nbkit-cards)").first
        expect(sheet).to_contain_text("attempt 1: right · baseline.json")
        expect(sheet.locator("circle")).to_have_count(1)
        attempt = sheet.locator(".nbkit-grid:has(circle)")
        assert attempt.bounding_box()["width"] > 250
        attempt.hover(position={"x": 4, "y": 4})
        expect(sheet.locator(".nbkit-tip:visible")).to_contain_text("colour 2 (red)")
        expect(sheet.locator(".nbkit-cell-mark:visible")).to_have_count(4)

        tab.panel.locator(".nbkit-cards .nbkit-block").first.click()
        tab.page.keyboard.press("ArrowRight")
        expect(tab.panel).to_contain_text("hit, test 0: right")
        tab.panel.get_by_role("textbox").nth(1).fill("figure.bmp")
        tab.panel.get_by_text("Save figure").click()
        expect(tab.panel.locator(".nbkit-error")).to_contain_text("'.png'")
        expect(tab.panel.locator(".nbkit-error")).to_be_in_viewport()
        tab.run_rest()
        assert tab.ask("viewer.index.value") == 2
