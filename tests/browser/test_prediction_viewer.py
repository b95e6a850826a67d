import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SOURCE = """
from nbkit.widgets import PredictionViewer
pair = {"input": [[1, 1]], "output": [[2, 2]]}
run = {"hit": [{"attempt_1": [[2, 2]]}], "miss": [{"attempt_1": [[2, 3]]}]}
PredictionViewer(run, {name: {"train": [pair], "test": [pair]} for name in run})
"""


def test_stepping_from_the_near_miss_and_a_bad_path(lab):
    with lab.open(SOURCE, theme="dark") as tab:
        expect(tab.panel).to_contain_text("miss, test 0: 1 cell(s) wrong")
        expect(tab.panel.locator("circle")).to_have_count(1)
        tab.panel.get_by_title("next").click()
        expect(tab.panel).to_contain_text("hit, test 0: right")
        tab.panel.get_by_role("textbox").nth(1).fill("figure.bmp")
        tab.panel.get_by_text("Save figure").click()
        expect(tab.panel.locator(".nbkit-error")).to_contain_text("'.png'")
