import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

CELL = """
from nbkit.widgets import MixtureTuner
MixtureTuner({"code_c": 0.1, "english": 0.4, "math": 0.4, "synth_tools": 0.1}, tokens="1M")
"""


def test_a_slider_moves_the_weights_losses_and_batch(lab):
    with lab.open(CELL, theme="dark") as tab:
        boxes, first_row = (
            tab.panel.locator(".nbkit-grid input[type=text]"),
            tab.panel.locator(".nbkit-numbers tr"),
        )
        expect(boxes.first).to_have_value("10%")
        for shown in ("10.5%", "11%", "11.5%"):
            tab.panel.locator(".noUi-handle").first.press("ArrowRight")
            expect(boxes.first).to_have_value(shown)
        expect(first_row.nth(1)).to_contain_text("115K")
        expect(first_row.nth(1).locator(".nbkit-down")).to_be_visible()

        tab.panel.get_by_label("Budget").fill("lots")
        tab.panel.get_by_label("Budget").press("Enter")
        expect(tab.panel.locator(".nbkit-error")).to_contain_text("'lots' is not a finite number")
        # By now the browser has sent back any slider that it rounded, which would have moved these.
        expect(boxes.nth(8)).to_have_value("39.3%")
        expect(boxes.nth(9)).to_have_value("39.3%")

        boxes.first.fill("100%")
        boxes.first.press("Enter")
        expect(tab.panel.locator(".widget-tab-contents b:visible")).to_have_text(["code_c"] * 4)
        expect(tab.panel).to_contain_text("Past the cap of 4 epochs: code_c")
